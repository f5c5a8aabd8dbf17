"""Mends what Python remembers of its old process, in a clone that has just been woken."""

import asyncio
import os
import sys
import threading
from contextlib import suppress
from typing import Any, NamedTuple

from ..link import Message
from ..snapshot import BRANCH, REPLACE, Woken
from . import children, handles, work
from .children import Children, note_children, watch_children

__all__ = ["note", "recover", "watch_children"]


class Notes(NamedTuple):
    """What a clone could not find out for itself."""

    children: Children
    threads: work.Threads
    folder: str | None


def note() -> Notes:
    return Notes(note_children(), work.note_threads(), _working_folder())


def recover(woken: Woken, earlier: Notes, loop: Any, greeting: Message) -> list[Message]:
    """Returns what could not be restored."""
    # First, and without any I/O, so that other threads have had no turn yet.
    orphans = children.disown(earlier.children)
    threading.main_thread()._native_id = os.getpid()  # type: ignore[attr-defined]
    work.renumber(woken, earlier.threads)
    if sys.version_info < (3, 12) and threading.active_count() > 1:
        _remind_event_loops()
    if kind := getattr(sys.modules.get("fsspec.asyn"), "AsyncFileSystem", None):
        _reassure_file_systems(kind)
    if earlier.folder and not _working_folder():
        # It was deleted, and a restore of files may have made it again.
        with suppress(OSError):
            os.chdir(earlier.folder)
    if greeting["seed"] is not None:
        _reseed(greeting["seed"])
    if woken.purpose not in (REPLACE, BRANCH):
        return []
    losses = work.account(woken, earlier.threads, loop, greeting) + handles.mend(woken.losses)
    if woken.purpose == BRANCH:
        losses += [{"kind": "subprocess_stays", "name": name} for name in orphans]
    return losses


def _working_folder() -> str | None:
    try:
        return os.getcwd()
    except OSError:
        return None


def _reseed(seed: int) -> None:
    """Gives a fresh session random numbers of its own."""
    modules: dict[str, Any] = sys.modules
    if "random" in modules:
        modules["random"].seed(seed)
    if "numpy.random" in modules:
        # It is the same generator as `random`'s, so the same words would give the same numbers.
        modules["numpy.random"].seed([seed & 0xFFFF_FFFF, seed >> 32, 1])
    if "torch" in modules:
        modules["torch"].manual_seed(seed)


def _reassure_file_systems(kind: Any) -> None:
    """fsspec takes a new pid to mean that its thread is gone, but the thread came along."""
    for holder in (kind, *list(getattr(kind, "_cache", {}).values())):
        holder._pid = os.getpid()
    for subclass in kind.__subclasses__():
        _reassure_file_systems(subclass)


def _remind_event_loops() -> None:
    """Before Python 3.12, a thread forgets its running loop when the pid changes."""
    for innermost in sys._current_frames().values():
        frame: Any = innermost
        while frame and frame.f_code.co_name != "run_forever":
            frame = frame.f_back
        loop: Any = frame and frame.f_locals.get("self")
        if isinstance(loop, asyncio.BaseEventLoop):
            reminder = asyncio.Handle(asyncio._set_running_loop, (loop,), loop)
            loop._ready.appendleft(reminder)  # type: ignore[attr-defined]
            # The loop may be part of the way through a count of callbacks, so it needs one more.
            loop.call_soon_threadsafe(int)
