"""A clone has none of multiprocessing's workers. Left alone, a pool would wait for ever."""

import sys
from contextlib import suppress
from typing import Any

from .children import KILLED
from .steps import Step, assign, assign_pid

_modules: dict[str, Any] = sys.modules


def note_pools() -> list[Any]:
    if not (kind := getattr(_modules.get("multiprocessing.pool"), "ThreadPool", None)):
        return []
    finalizers = list(_modules["multiprocessing.util"]._finalizer_registry.values())
    owners = [each() for one in finalizers if (each := getattr(one, "_weakref", None))]
    return [it for it in owners if isinstance(it, kind.__base__) and not isinstance(it, kind)]


def steps(pools: list[Any]) -> list[Step]:
    """A pool's threads see at once that the workers have gone, so these cannot wait."""
    found: list[Step] = []
    for pool in pools:
        # It would start new workers, which would wait for a lock that a dead one holds.
        ended = _modules["multiprocessing.pool"].TERMINATE
        found += [assign(each, "_state", ended) for each in (pool, pool._worker_handler)]
    for worker in list(getattr(_modules.get("multiprocessing.process"), "_children", ())):
        found.append(assign_pid(worker, "_parent_pid"))
        if (popen := worker._popen) is not None and popen.returncode is None:
            found.append(assign(popen, "returncode", KILLED))
    # These start their helper processes again once they have forgotten the old ones.
    for package in ("multiprocessing", "joblib.externals.loky.backend", "loky.backend"):
        module = _modules.get(f"{package}.resource_tracker")
        if tracker := getattr(module, "_resource_tracker", None):
            found += [assign(tracker, name, None) for name in ("_fd", "_pid")]
    if server := getattr(_modules.get("multiprocessing.forkserver"), "_forkserver", None):
        found.append(assign(server, "_forkserver_pid", None))
    return found


def fail_jobs(pools: list[Any]) -> None:
    for job in [job for pool in pools for job in list(pool._cache.values())]:
        failure = RuntimeError("the pool's workers were ended by a restore; make a new pool")
        if not isinstance(job, _modules["multiprocessing.pool"].ApplyResult):
            # A result that was already on its way may have completed it.
            with suppress(KeyError):
                job._set(job._index, (False, failure))
        elif not job.ready():
            job._success, job._value = False, failure
            job._event.set()
    for package in ("joblib.externals.loky", "loky"):
        if module := _modules.get(f"{package}.reusable_executor"):
            module._executor = None
