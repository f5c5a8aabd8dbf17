"""Mends what Python remembers of its old process, in a clone that has just been woken.

Other threads run while ``recover`` does. What they must find mended is done in steps, before it.
"""

import ctypes
import sys
import threading
from collections.abc import Iterable
from itertools import chain
from typing import Any, NamedTuple

from ..link import Message
from ..snapshot import BRANCH, REPLACE, Woken
from . import children, handles, pids, resumed, work, workers
from .steps import Step, assign_pid, results

__all__ = ["note", "recover", "watch"]

_libc = ctypes.PyDLL(None)
_libc.getcwd.restype = ctypes.c_char_p
_PATH_MAX = 4096
_folder = ctypes.create_string_buffer(_PATH_MAX)
_has_folder = map(bool, results(_libc.getcwd, ctypes.create_string_buffer(_PATH_MAX), _PATH_MAX))

_STEPS: list[Step] = [
    children.RENEW_PROCESS,
    *work.LIST_THREADS,
    assign_pid(threading.main_thread(), "_native_id"),
    # If the working folder was deleted, a restore of files may have made it again.
    map(_libc.chdir, map((_folder, b".").__getitem__, _has_folder)),
]


class Notes(NamedTuple):
    """What a clone could not find out for itself, or not in time."""

    steps: Iterable[Step]
    pools: list[Any]


def watch() -> None:
    children.watch_children()
    pids.watch_event_loops()


def note() -> Notes:
    """Comes just before a snapshot."""
    children.note_children()
    if not _libc.getcwd(_folder, _PATH_MAX):
        _folder.value = b""
    steps, pools = pids.file_system_steps(), []
    if "multiprocessing" in sys.modules:
        pools = workers.note_pools()
        steps += workers.steps(pools)
    return Notes(chain(_STEPS, pids.loop_steps.values(), steps), pools)


def recover(woken: Woken, earlier: Notes, loop: Any, greeting: Message) -> list[Message]:
    """Returns what could not be restored."""
    threads, orphans = work.take_threads(woken), children.disown()
    workers.fail_jobs(earlier.pools)
    left_behind = resumed.settle(woken, loop)
    if greeting["seed"] is not None:
        _reseed(greeting["seed"])
    if woken.purpose not in (REPLACE, BRANCH):
        return []
    losses = work.account(woken, threads, loop, greeting) + handles.mend(woken.losses)
    losses += left_behind
    if woken.purpose == BRANCH:
        losses += [{"kind": "subprocess_stays", "name": name} for name in orphans]
    return losses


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
