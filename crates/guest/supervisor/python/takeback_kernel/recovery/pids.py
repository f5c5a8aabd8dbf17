"""Libraries take a new pid to mean that their threads are gone, but the threads came along."""

import asyncio
import ctypes
import sys
from _thread import get_ident
from typing import Any

from .steps import Step, assign_pid

# One for each thread that is running an event loop.
loop_steps: dict[int, Step] = {}


def watch_event_loops() -> None:
    """Before Python 3.12, a thread forgets its running loop when the pid changes."""
    if sys.version_info >= (3, 12):
        return
    original = asyncio.events._set_running_loop
    thread_state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_GetDict", ctypes.pythonapi))

    def set_running_loop(loop: Any) -> None:
        loop_steps.pop(get_ident(), None)
        original(loop)
        if loop is None:
            return
        state: Any = ctypes.cast(thread_state(), ctypes.py_object).value
        holder = state.get("__asyncio_running_event_loop__")
        if type(holder).__basicsize__ == ctypes.sizeof(_LoopHolder):
            fields = _LoopHolder.from_address(id(holder))
            fields.keep_alive = holder
            loop_steps[get_ident()] = step = assign_pid(fields, "pid")
            # In case this thread has been woken since it set the loop.
            next(step)

    asyncio.events._set_running_loop = set_running_loop


def file_system_steps() -> list[Step]:
    kind = getattr(sys.modules.get("fsspec.asyn"), "AsyncFileSystem", None)
    return [assign_pid(holder, "_pid") for holder in _file_systems(kind)] if kind else []


def _file_systems(kind: Any) -> list[object]:
    found = [kind, *getattr(kind, "_cache", {}).values()]
    return found + [each for subclass in kind.__subclasses__() for each in _file_systems(subclass)]


class _LoopHolder(ctypes.Structure):
    """`PyRunningLoopHolder` in `_asynciomodule.c`, of Python 3.10 and 3.11."""

    _fields_ = (("head", ctypes.c_void_p * 2), ("loop", ctypes.c_void_p), ("pid", ctypes.c_int))
