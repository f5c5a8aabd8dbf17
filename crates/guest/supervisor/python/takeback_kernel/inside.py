"""Looks inside a running cell: freezes it where it is, and evaluates in a copy of that."""

import asyncio
import os
import select
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import FrameType
from typing import Any

from . import errors
from .background import Background
from .link import Link, Message

_LIBRARIES = (os.path.dirname(os.__file__), "<")


def listen(
    link: Link, background: Background, freeze: Callable[[int], bool], serve: Callable[[], None]
) -> None:
    """Has a signal make a running cell obey the `freeze` commands that have come meanwhile."""
    is_freezing, getpid, leave = False, os.getpid, os._exit

    def obey(number: int, frame: object) -> None:
        nonlocal is_freezing
        if is_freezing or not background.in_user_code:
            return
        pid = getpid()
        try:
            is_freezing = True
            # Any other exception is from another signal's handler, and is meant for the cell.
            with suppress(MemoryError, RecursionError):
                while (channel := link.take_descriptor()) is not None:
                    if _is_abandoned(channel):
                        os.close(channel)
                    elif freeze(channel):
                        serve()
        finally:
            is_freezing = False
            if getpid() != pid:
                # A copy must never go on with the cell.
                leave(1)

    # Its default is to be ignored, so it cannot end a cell that has reset the handlers.
    signal.signal(signal.SIGURG, obey)


def evaluate(expression: str, cell: "asyncio.Task[Any] | None") -> Message:
    """Sees the locals of each of the user's functions that is under way, the innermost first.

    Which of them is innermost changes by the moment, so that one alone would be of little use.
    """
    # Threads fail here for want of their subprocesses and connections, which is no news.
    threading.excepthook = lambda failure: None
    session = vars(sys.modules["__main__"])
    frames = [frame for frame in _stack(cell) if _is_users(frame, session)]
    scope = dict(session)
    for frame in frames:
        scope.update(frame.f_globals)
    for frame in frames:
        if frame.f_locals is not frame.f_globals:
            scope.update(frame.f_locals)
    found = errors.try_evaluating(expression, scope)
    value = {"Ok": found["value"]} if "value" in found else {"Err": found["error"]}
    return {"value": value, "frame": _place(frames[-1]) if frames else None}


def _is_abandoned(channel: int) -> bool:
    """The supervisor gives up on a cell that stays in native code."""
    events = select.poll()
    events.register(channel, select.POLLHUP)
    return bool(events.poll(0))


def _stack(cell: "asyncio.Task[Any] | None") -> Iterator[FrameType]:
    """Outermost first. A cell that awaits is on no thread's stack."""
    waiting: Any = cell and cell.get_coro()
    if waiting is None or waiting.cr_running:
        yield from reversed([frame for frame, _ in traceback.walk_stack(sys._getframe())])
        return
    while frame := getattr(waiting, "cr_frame", None):
        yield frame
        waiting = waiting.cr_await


def _is_users(frame: FrameType, session: dict[str, Any]) -> bool:
    file = frame.f_code.co_filename
    is_library = file.startswith(_LIBRARIES) or "-packages/" in file
    return not is_library or (frame.f_globals is session and file != "<string>")


def _place(frame: FrameType) -> Message:
    file, line = frame.f_code.co_filename, frame.f_lineno or 0
    return {
        "file": file,
        "cell": errors.cell_number(file),
        "line": line,
        "function": frame.f_code.co_name,
        "excerpt": "",
    }
