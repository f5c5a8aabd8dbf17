"""Accounts for the threads and tasks that a clone has woken with, and stops the tasks to blame."""

import asyncio
import os
import sys
import threading
from _thread import _count
from typing import Any

from ..link import Message
from ..snapshot import BRANCH, Halt, Woken

# The threads that run Python code, by `ident`. None for one that `threading` did not start.
Threads = dict[int, threading.Thread | None]

_abandoned: list[object] = []


def note_threads() -> Threads:
    """For before a snapshot. In a clone, a thread may end before it can be listed."""
    if not _count():
        return {}
    known = {thread.ident: thread for thread in threading.enumerate()}
    return {ident: known.get(ident) for ident in sys._current_frames()}


def renumber(woken: Woken, threads: Threads) -> None:
    for kind, tid, subject in woken.losses:
        if kind in ("idle", "busy") and (thread := threads.get(int(subject))):
            thread._native_id = tid  # type: ignore[attr-defined]


def account(woken: Woken, threads: Threads, loop: Any, greeting: Message) -> list[Message]:
    """Says what was stopped, and what was under way and goes on from where it was."""

    def idents(kind: str) -> list[int]:
        return [int(loss.subject) for loss in woken.losses if loss.kind == kind]

    def names(chosen: list[int]) -> list[str]:
        return [_thread_name(threads.get(ident)) for ident in chosen]

    stopped, suspected, frames = idents("stopped"), idents("suspected"), sys._current_frames()
    # This frame would keep itself, and so all the others, alive.
    del frames[threading.get_ident()]
    under_way = [ident for ident in idents("busy") if ident in threads]
    under_way += [ident for ident in idents("idle") if _waits_in_a_job(frames.get(ident))]
    # An executor's thread loses only the job that it was running.
    workers = list(getattr(sys.modules.get("concurrent.futures.thread"), "_threads_queues", ()))
    ended = [ident for ident in stopped + suspected if threads.get(ident) not in workers]
    rewound = names([ident for ident in under_way if ident not in ended])

    tasks = _tasks(loop)
    culprits = [task for task, code in tasks.items() if _was_running(code, greeting["stack"])]
    is_unexplained = greeting["is_background"] and not culprits and not woken.is_explained
    suspects = list(tasks) if is_unexplained else []
    cancelled = [_cancel(task, tasks) for task in culprits]
    for task in filter(asyncio.isfuture, culprits):
        loop.call_soon(_abandon, task)
    cancelled_too = [_cancel(task, tasks) for task in suspects]

    losses: list[Message] = [{"kind": "thread_stopped", "name": name} for name in names(stopped)]
    if cancelled:
        losses.append({"kind": "tasks_cancelled", "names": cancelled})
    if suspected or cancelled_too:
        losses.append({"kind": "suspects_stopped", "names": names(suspected) + cancelled_too})
    if rewound or tasks:
        kind = "doubled" if woken.purpose == BRANCH else "rewound"
        losses.append({"kind": kind, "threads": rewound, "tasks": list(map(_name, tasks.values()))})
    return losses


def _tasks(loop: Any) -> dict[Any, Any]:
    """The loop's tasks and the callbacks that it has been given, each with what it runs."""
    found: dict[Any, Any] = {task: task.get_coro() for task in asyncio.all_tasks(loop)}
    for handle in (*loop._ready, *loop._scheduled):
        callback = handle._callback
        is_the_loops = (getattr(callback, "__module__", None) or "").startswith("asyncio")
        is_a_step = asyncio.isfuture(_owner(callback))
        if not (handle.cancelled() or is_the_loops or is_a_step):
            found[handle] = callback
    return found


def _was_running(work: Any, stack: list[Message]) -> bool:
    """Whether it is what the event loop had called, in a stack whose innermost frame is first."""
    code = getattr(work, "cr_code", None) or getattr(work, "__code__", None)
    return code is not None and any(
        (outer["function"], inner["file"], inner["function"])
        == ("_run", code.co_filename, code.co_name)
        for inner, outer in zip(stack, stack[1:], strict=False)
    )


def _cancel(task: Any, tasks: dict[Any, Any]) -> str:
    task.cancel()
    return _name(tasks.pop(task))


def _abandon(task: Any) -> None:
    """Ends a task that has caught its cancellation, by never waking it again."""
    if task.done():
        return
    # Collecting it would run it once more.
    _abandoned.append(task)
    waiter, loop = task._fut_waiter, task.get_loop()
    for callback, _ in getattr(waiter, "_callbacks", None) or ():
        if _owner(callback) is task:
            waiter.remove_done_callback(callback)
    for handle in loop._ready:
        if _owner(handle._callback) is task:
            handle.cancel()
    asyncio.Future.cancel(task)


def _owner(callback: object) -> Any:
    return getattr(callback, "__self__", None)


def _waits_in_a_job(frame: Any) -> bool:
    """Whether it is in the user's code or an executor's job, and not just a library's helper."""
    libraries = (os.path.dirname(os.__file__), "<frozen", "<takeback_")
    while frame and frame.f_code is not Halt.__new__.__code__:
        file, function = frame.f_code.co_filename, frame.f_code.co_name
        is_users = not (file.startswith(libraries) or "-packages/" in file)
        if is_users or (function == "run" and file.endswith("/futures/thread.py")):
            return True
        frame = frame.f_back
    return False


def _thread_name(thread: threading.Thread | None) -> str:
    if isinstance(thread, threading.Timer):
        return f"{thread.name} ({_name(thread.function)})"
    return thread.name if thread else "an unnamed thread"


def _name(work: Any) -> str:
    return str(getattr(work, "__name__", type(work).__name__))
