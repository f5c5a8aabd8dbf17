"""A clone is not the parent of earlier subprocesses, so they must count as killed.

Left alone, ``Popen.wait`` would report a false 0, and asyncio a false 255. A thread may get that
answer at any moment after a wake, so it is corrected where it is stored.
"""

import functools
import logging
import os
import signal
import subprocess
from asyncio.base_subprocess import BaseSubprocessTransport
from collections import deque
from contextlib import suppress
from typing import Any
from weakref import WeakSet

from .steps import members, results

KILLED = -signal.SIGKILL

# Stands for this process. Its pid would not do, as a clone may get the same one.
_this_process = deque([object()], maxlen=1)
RENEW_PROCESS = map(_this_process.append, results(object))

_children: WeakSet[Any] = WeakSet()
_transports: WeakSet[Any] = WeakSet()
_disowned: set[object] = set()


def watch_children() -> None:
    _watch_popen(subprocess.Popen)
    _watch_transports(BaseSubprocessTransport)
    logging.getLogger("asyncio").addFilter(_is_true_warning)


def note_children() -> None:
    """Records the status of each that has ended, and leaves it to whoever started it."""
    for child in members(_children):
        if child.returncode is None and not _is_orphan(child):
            try:
                child._takeback_status = _peek_status(child.pid)
            except OSError:
                # It has been waited for, by a thread that is about to store the true status.
                child._takeback_parent = None


def disown() -> list[str]:
    """Returns the names of those that were still running."""
    orphans = list(filter(_is_orphan, members(_children)))
    for child in orphans:
        _disowned.add(child.pid)
        _children.discard(child)
        child.returncode = KILLED
    for transport in members(_transports):
        if transport.get_returncode() is None and _is_orphan(transport._proc):
            # Its loop may be closed.
            with suppress(RuntimeError):
                transport._loop.call_soon_threadsafe(transport._process_exited, KILLED)
    return [_name(child.args) for child in orphans if child._takeback_status is None]


def _is_orphan(child: Any) -> bool:
    return getattr(child, "_takeback_parent", None) not in (None, _this_process[0])


def _true_status(child: Any, reported: int | None) -> int | None:
    if not _is_orphan(child):
        return reported
    noted: int | None = child._takeback_status
    return KILLED if noted is None else noted


class _ReturnCode:
    """It has no `__get__`, so a read goes straight to the instance."""

    def __set__(self, child: Any, reported: int | None) -> None:
        if reported is not None and not _is_orphan(child):
            # With a true status, it is no concern of any later clone.
            child._takeback_parent = None
        vars(child)["returncode"] = _true_status(child, reported)


def _watch_popen(kind: Any) -> None:
    original = kind.__init__

    @functools.wraps(original)
    def initialize(self: Any, *arguments: Any, **options: Any) -> None:
        before = _this_process[0]
        original(self, *arguments, **options)
        if (parent := _this_process[0]) is not before:
            try:
                _peek_status(self.pid)
            except OSError:
                parent = before
        self._takeback_status = None
        self._takeback_parent = parent if self.returncode is None else None
        with suppress(TypeError):
            _children.add(self)

    kind.__init__, kind.returncode = initialize, _ReturnCode()


def _watch_transports(kind: Any) -> None:
    original, original_exited = kind.__init__, kind._process_exited

    @functools.wraps(original)
    def initialize(self: Any, *arguments: Any, **options: Any) -> None:
        original(self, *arguments, **options)
        _transports.add(self)

    @functools.wraps(original_exited)
    def process_exited(self: Any, reported: int) -> None:
        # Both `disown` and asyncio's watcher report an orphan, in either order.
        if self.get_returncode() is None:
            original_exited(self, _true_status(self._proc, reported))

    kind.__init__, kind._process_exited = initialize, process_exited


def _peek_status(pid: int) -> int | None:
    """Raises if it is no child of this process."""
    if ended := os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
    return None


def _is_true_warning(record: logging.LogRecord) -> bool:
    """asyncio's watcher finds no such child, and names a status that nobody will get."""
    if "will report returncode 255" not in str(record.msg):
        return True
    # In this order, since `disown` moves them from the one to the other.
    orphans = {child.pid for child in members(_children) if _is_orphan(child)} | _disowned
    return not orphans.intersection(record.args or ())


def _name(arguments: Any) -> str:
    first = arguments[0] if isinstance(arguments, list | tuple) else arguments
    return os.path.basename(os.fsdecode(first).split(" ")[0])
