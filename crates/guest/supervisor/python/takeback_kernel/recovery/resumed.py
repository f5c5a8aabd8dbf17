"""Fits a process that comes from an image to its new sandbox: folders, variables and the clock."""

import asyncio
import gc
import heapq
import importlib
import json
import os
import sys
from contextlib import suppress
from types import ModuleType
from typing import Any

from ..link import Message
from ..snapshot import Woken

# Each folder that has moved: its old path and its new one.
Moves = list[tuple[str, str]]

_decode = json.JSONDecoder().decode
_SOON = 60
# Where the standard library keeps a path that it has worked out once.
_KEPT_PATHS = {
    "sys": ("path", "prefix", "exec_prefix", "executable"),
    "site": ("PREFIXES", "USER_BASE", "USER_SITE"),
    "sysconfig": ("_PREFIX", "_EXEC_PREFIX", "_CONFIG_VARS"),
    "tempfile": ("tempdir",),
    "multiprocessing.spawn": ("_python_exe",),
}


def settle(woken: Woken, loop: Any) -> list[Message]:
    """Returns what could not be restored. A snapshot may have been resumed several times over."""
    losses: list[Message] = []
    for notes in [_decode(loss.subject) for loss in woken.losses if loss.kind == "resumed"]:
        if moves := notes["moves"]:
            _move_modules(moves)
        _renew_environment(notes["old_environment"], notes["environment"], moves)
        # The folders may hold other files by now, under times that were set back.
        importlib.invalidate_caches()
        if multiprocessing := sys.modules.get("multiprocessing.process"):
            # It keeps its sockets in a folder of the old `/tmp`, and would not make another.
            multiprocessing.current_process()._config.pop("tempdir", None)
        if notes["clock_shift"]:
            _shift_timers(notes["clock_shift"] / 1e9, loop)
        losses += [{"kind": "changed", "path": path} for path in notes["missing"]]
        if folder := notes["lost_folder"]:
            try:
                # A restore of files may have made it again.
                os.chdir(folder)
            except OSError:
                losses.append({"kind": "closed", "path": folder})
    return losses


def _renew_environment(old: dict[str, str], new: dict[str, str], moves: Moves) -> None:
    """What a cell has set stays, unless today's flags say otherwise than the old ones."""
    for name, value in list(os.environ.items()):
        if (moved := _moved(value, moves)) != value:
            os.environ[name] = moved
    for name in old.keys() - new.keys():
        os.environ.pop(name, None)
    for name, value in new.items():
        if _moved(old.get(name), moves) != value:
            os.environ[name] = value


def _move_modules(moves: Moves) -> None:
    def move(holder: object, *names: str) -> None:
        # Not `getattr`, on which a lazy module would import itself.
        with suppress(AttributeError, TypeError):
            attributes = object.__getattribute__(holder, "__dict__")
            for name in attributes.keys() & names:
                attributes[name] = _moved(attributes[name], moves)

    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType):
            move(module, "__file__", "__cached__", "__path__", *_KEPT_PATHS.get(name, ()))
            attributes = object.__getattribute__(module, "__dict__")
            move(attributes.get("__spec__"), "origin", "_cached", "submodule_search_locations")
            move(attributes.get("__loader__"), "path")
    sys.path_importer_cache.clear()


def _moved(value: Any, moves: Moves) -> Any:
    """A list or a dictionary is changed in place, since others refer to it."""
    if type(value) is list:
        value[:] = [_moved(each, moves) for each in value]
    elif type(value) is dict:
        value.update({key: _moved(each, moves) for key, each in value.items()})
    elif type(value) is bytes:
        return os.fsencode(_moved(os.fsdecode(value), moves))
    elif type(value) is str and "/" in value:
        return ":".join(_moved_path(part, moves) for part in value.split(":"))
    return value


def _moved_path(path: str, moves: Moves) -> str:
    for old, new in moves:
        if path == old or path.startswith(old + "/"):
            return new + path[len(old) :]
    return path


def _shift_timers(seconds: float, own: Any) -> None:
    """The monotonic clock starts again at each boot."""
    loops: set[Any] = {
        each for each in gc.get_objects() if issubclass(type(each), asyncio.BaseEventLoop)
    }
    for loop in loops | {own}:
        for timer in list(loop._scheduled):
            # Another thread's loop is running already, and may have set this by the new clock.
            if loop is own or abs(timer._when - loop.time()) > min(_SOON, abs(seconds) / 2):
                timer._when += seconds
        if loop is not own and loop.is_running():
            # This also wakes it, as it is waiting for the old time.
            loop.call_soon_threadsafe(heapq.heapify, loop._scheduled)
