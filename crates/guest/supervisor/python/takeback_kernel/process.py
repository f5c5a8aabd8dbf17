"""Settings of the kernel's process, made once at start."""

import builtins
import ctypes
import faulthandler
import getpass
import os
import resource
import sys
from contextlib import suppress
from typing import NoReturn

# The supervisor sends this to a cell that will not stop, to learn where it is.
WHERE_SIGNAL = 16  # SIGSTKFLT, which nothing else uses, and which Python 3.10 has no name for.


def prepare(last_words: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable(last_words, all_threads=True)
    faulthandler.register(WHERE_SIGNAL, last_words, all_threads=True)
    builtins.input = getpass.getpass = _refuse_input
    sys.argv = [""]
    # The supervisor sets this for the sake of snapshots, and subprocesses have none.
    if os.environ.get("GLIBC_TUNABLES") == "glibc.malloc.hugetlb=1":
        del os.environ["GLIBC_TUNABLES"]
    with suppress(OSError, ValueError):
        _set_title(b"takeback-kernel")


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
