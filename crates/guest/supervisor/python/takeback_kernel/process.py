"""The kernel's process: its settings, made once at start, and forks of it."""

import asyncio
import builtins
import ctypes
import faulthandler
import functools
import getpass
import io
import os
import pickle
import resource
import signal
import sys
from _thread import get_ident
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from . import snapshot

# The supervisor sends this to a cell that will not stop, to learn where it is.
WHERE_SIGNAL = 16  # SIGSTKFLT, which nothing else uses, and which Python 3.10 has no name for.
# Not `open`, which a cell may patch.
_open = io.FileIO


def prepare(last_words: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # First, since faulthandler hands a signal on to the handler that it found.
    snapshot.watch_crashes(last_words)
    faulthandler.enable(last_words, all_threads=True)
    faulthandler.register(WHERE_SIGNAL, last_words, all_threads=True)
    _watch_exits(last_words)
    builtins.input = getpass.getpass = _refuse_input
    sys.argv = [""]
    # The supervisor sets this for the sake of snapshots, and subprocesses have none.
    if os.environ.get("GLIBC_TUNABLES") == "glibc.malloc.hugetlb=1":
        del os.environ["GLIBC_TUNABLES"]
    with suppress(OSError, ValueError):
        _set_title(b"takeback-kernel")


def call_in_fork(function: Callable[[], Any], keep: int) -> Any:
    """Stands in for a throw-away copy where there is none. Of the open files, only `keep` goes."""
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            nothing = os.open(os.devnull, os.O_RDONLY)
            for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {1, 2, keep, writer}:
                if descriptor != nothing:
                    os.dup2(nothing, descriptor)
            snapshot.make_thread_read_only()
            with open(writer, "wb") as pipe:
                pickle.dump(function(), pipe)
        finally:
            os._exit(0)
    os.close(writer)
    try:
        with open(reader, "rb") as pipe:
            answer = pipe.read()
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    if not answer:
        raise ChildProcessError("the copy of Python that ran this has crashed")
    return pickle.loads(answer)


def count_writes() -> int:
    with suppress(OSError, ValueError), _open("/proc/self/io") as counters:
        return int(counters.read().partition(b"syscw:")[2].partition(b"\n")[0])
    return 0


def _watch_exits(last_words: int) -> None:
    """Has a thread or a task that exits say who it is, as one that crashes does."""
    original, main_thread, is_fork = os._exit, get_ident(), []
    os.register_at_fork(after_in_child=lambda: is_fork.append(True))

    @functools.wraps(original)
    def exit_now(status: int) -> NoReturn:
        loop = asyncio._get_running_loop()
        is_background = get_ident() != main_thread or (loop and loop.is_running())
        if is_background and not is_fork and isinstance(status, int):
            snapshot.name_culprit()
            faulthandler.dump_traceback(last_words, all_threads=False)
        original(status)

    # So that it can still be pickled, by this name.
    exit_now.__module__ = "os"
    os._exit = exit_now


def _refuse_input(prompt: object = "", stream: object = None, **options: object) -> NoReturn:
    raise EOFError("nobody can type here, so input is not available. Put the value in the code.")


def _set_title(title: bytes) -> None:
    """A cell that runs ``pkill -f python`` then ends its scripts, and not the snapshots."""
    with open("/proc/self/stat", "rb") as stat:
        start, end = map(int, stat.read().rpartition(b")")[2].split()[45:47])
    if start and end - start > len(title):
        ctypes.memmove(start, title.ljust(end - start, b"\0"), end - start)
    with open("/proc/self/comm", "wb") as name:
        name.write(title)
