"""A clone is not the parent of earlier subprocesses, so they must count as killed.

Left alone, ``Popen.wait`` would report a false 0, and process pools would wait for ever.
"""

import functools
import logging
import os
import signal
import subprocess
import sys
from asyncio.base_subprocess import BaseSubprocessTransport
from contextlib import suppress
from typing import Any
from weakref import WeakSet

# Each subprocess not yet waited for, with its status if it has ended.
Children = list[tuple[Any, int | None]]

_KILLED = -signal.SIGKILL
_processes: WeakSet[Any] = WeakSet()
_transports: WeakSet[Any] = WeakSet()
_disowned: set[object] = set()


def watch_children() -> None:
    _collect_instances(subprocess.Popen, _processes)
    _collect_instances(BaseSubprocessTransport, _transports)
    logging.getLogger("asyncio").addFilter(_is_true_warning)


def note_children() -> Children:
    if not _processes:
        return []
    waiting = [child for child in list(_processes) if child.returncode is None]
    return [(child, _peek_status(child.pid)) for child in waiting]


def disown(children: Children) -> list[str]:
    """Returns the names of those that were still running."""
    for child, status in children:
        child.returncode = _KILLED if status is None else status
        # A thread that was waiting for it finds no such child, and would record success.
        child._handle_exitstatus = lambda *arguments, **options: None
    for transport in list(_transports):
        if transport.get_returncode() is None and not transport._loop.is_closed():
            _disowned.add(transport.get_pid())
            transport._loop.call_soon_threadsafe(_end_transport, transport)
    if "multiprocessing" in sys.modules:
        _disown_workers()
    return [_name(child.args) for child, status in children if status is None]


def _collect_instances(kind: Any, instances: WeakSet[Any]) -> None:
    original = kind.__init__

    @functools.wraps(original)
    def initialize(self: Any, *arguments: Any, **options: Any) -> None:
        original(self, *arguments, **options)
        with suppress(TypeError):
            instances.add(self)

    kind.__init__ = initialize


def _peek_status(pid: int) -> int | None:
    """Leaves the child to be waited for by whoever started it."""
    with suppress(OSError):
        if ended := os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
    return None


def _is_true_warning(record: logging.LogRecord) -> bool:
    """asyncio's watcher finds no such child, and names a status that nobody will get."""
    is_about_status = "will report returncode 255" in str(record.msg)
    return not (is_about_status and _disowned.intersection(record.args or ()))


def _end_transport(transport: Any) -> None:
    if transport.get_returncode() is None:
        transport._process_exited(transport._proc.returncode)
        transport._process_exited = lambda status: None


def _disown_workers() -> None:
    modules: dict[str, Any] = sys.modules
    if pools := modules.get("multiprocessing.pool"):
        for finalizer in list(modules["multiprocessing.util"]._finalizer_registry.values()):
            pool = getattr(finalizer, "_weakref", None) and finalizer._weakref()
            if isinstance(pool, pools.Pool) and not isinstance(pool, pools.ThreadPool):
                _fail_pool(pool, pools)
    for worker in list(modules["multiprocessing.process"]._children):
        worker._parent_pid = os.getpid()
        if worker._popen is not None and worker._popen.returncode is None:
            worker._popen.returncode = _KILLED
    # These start their helper processes again once they have forgotten the old ones.
    for package in ("multiprocessing", "joblib.externals.loky.backend", "loky.backend"):
        if module := modules.get(f"{package}.resource_tracker"):
            module._resource_tracker._fd = module._resource_tracker._pid = None
    if module := modules.get("multiprocessing.forkserver"):
        module._forkserver._forkserver_pid = None
    for package in ("joblib.externals.loky", "loky"):
        if module := modules.get(f"{package}.reusable_executor"):
            module._executor = None


def _fail_pool(pool: Any, pools: Any) -> None:
    """It would start new workers, which would wait for a lock that a dead one holds."""
    pool._state = pool._worker_handler._state = pools.TERMINATE
    for job in list(pool._cache.values()):
        failure = RuntimeError("the pool's workers were ended by a restore; make a new pool")
        if isinstance(job, pools.ApplyResult):
            job._success, job._value = False, failure
            job._event.set()
        else:
            job._set(job._index, (False, failure))


def _name(arguments: Any) -> str:
    first = arguments[0] if isinstance(arguments, list | tuple) else arguments
    return os.path.basename(os.fsdecode(first).split(" ")[0])
