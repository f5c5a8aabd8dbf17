"""Accounts for the threads and tasks that a clone has woken with, and stops the tasks to blame."""

import asyncio
import os
import re
import sys
import threading
from typing import Any, NamedTuple

from ..link import Message
from ..snapshot import BRANCH, Halt, Woken
from .steps import members, results


class Thread(NamedTuple):
    """One that runs Python code, as it was in the snapshot."""

    # None if `threading` did not start it.
    handle: threading.Thread | None
    is_in_a_job: bool


# By `ident`.
Threads = dict[int, Thread]

# These wait for a subprocess, and end with it.
_WATCHER = re.compile(r"(asyncio-)?waitpid-\d+")
_abandoned: list[object] = []
_frames: dict[int, Any] = {}
_handles: dict[int, threading.Thread] = {}
LIST_THREADS = (
    map(_frames.update, results(sys._current_frames)),
    map(_handles.update, results(threading._active.copy)),  # type: ignore[attr-defined]
)


def take_threads(woken: Woken) -> Threads:
    """What `LIST_THREADS` found. Any of them may have moved on or ended since."""
    threads = {it: Thread(_handles.get(it), _waits_in_a_job(_frames[it])) for it in _frames}
    for kind, tid, subject in woken.losses:
        if kind in ("idle", "busy") and (handle := _handles.get(int(subject))):
            handle._native_id = tid  # type: ignore[attr-defined]
    _frames.clear()
    _handles.clear()
    return threads


def account(woken: Woken, threads: Threads, loop: Any, greeting: Message) -> list[Message]:
    """Says what was stopped, and what was under way and goes on from where it was."""

    def idents(kind: str) -> list[int]:
        return [int(loss.subject) for loss in woken.losses if loss.kind == kind]

    def handle(ident: int) -> threading.Thread | None:
        return threads[ident].handle if ident in threads else None

    def names(chosen: list[int]) -> list[str]:
        found = [_thread_name(handle(ident)) for ident in chosen]
        return [name for name in found if not _WATCHER.fullmatch(name)]

    stopped, suspected = idents("stopped"), idents("suspected")
    under_way = [ident for ident in idents("busy") if ident in threads]
    under_way += [it for it in idents("idle") if it in threads and threads[it].is_in_a_job]
    # An executor's thread loses only the job that it was running.
    queues = getattr(sys.modules.get("concurrent.futures.thread"), "_threads_queues", None)
    workers = members(queues) if queues else []
    ended = [ident for ident in stopped + suspected if handle(ident) not in workers]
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
    if all_suspects := names(suspected) + cancelled_too:
        losses.append({"kind": "suspects_stopped", "names": all_suspects})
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
    for handle in list(loop._ready):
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
