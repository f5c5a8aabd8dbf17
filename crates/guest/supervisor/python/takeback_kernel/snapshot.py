"""Calls the snapshot library."""

import ctypes
import errno
import gc
import os
import struct
from _thread import allocate_lock
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, compress, tee
from time import process_time, sleep
from typing import NamedTuple

# Mirrors `Wake` in the library.
REPLACE, BRANCH, COPY, LOOK = 1, 2, 3, 4
_CLOSE_ON_EXEC = 1
# Seconds of processor time. A shorter cell cannot have used and freed much memory.
_WORTH_TRIMMING = 0.02
_PAUSE_SECONDS = 1


class Loss(NamedTuple):
    kind: str
    descriptor: int
    subject: str


class Woken(NamedTuple):
    purpose: int
    losses: list[Loss]

    @property
    def is_explained(self) -> bool:
        """Whether the thread that brought the last process down was found, and stopped."""
        return any(loss.kind == "explained" for loss in self.losses)


class Halt(BaseException):
    """Raised in a thread that has caught `SystemExit`. Python makes it before any handler runs."""

    def __new__(cls, *arguments: object) -> "Halt":
        never = allocate_lock()
        while True:
            never.acquire()


class _Pause(SystemExit):
    """Holds a thread still in a throw-away copy. Then it ends, in case the call needs its locks."""

    def __new__(cls, *arguments: object) -> "_Pause":
        sleep(_PAUSE_SECONDS)
        return super().__new__(cls)


def load(image: bytes) -> None:
    """Where the library cannot be loaded, each `freeze` reports that to the supervisor."""
    global _library
    libc = ctypes.CDLL(None)
    # Python's own `memfd_create` is missing from builds made for an old glibc, as conda's are.
    with (
        suppress(AttributeError, OSError, ValueError),
        open(libc.memfd_create(b"takeback-snapshot", _CLOSE_ON_EXEC), "wb") as file,
    ):
        file.write(image)
        file.flush()
        # The loader knows a library by its path, and a later one could get this number again.
        _library = ctypes.PyDLL(f"/proc/self/fd/../fd/./{file.fileno()}")
        _put_objects_on_huge_pages(_library)
    with suppress(ValueError):
        _arguments.rseq_offset = ctypes.c_ssize_t.in_dll(libc, "__rseq_offset").value
        _arguments.rseq_size = ctypes.c_uint.in_dll(libc, "__rseq_size").value
    with suppress(ValueError):
        _arguments.known_break = ctypes.addressof(ctypes.c_void_p.in_dll(libc, "__curbrk"))


def freeze(
    channel: int, control: int, output: int, has_tasks: bool, steps: Iterable[Iterator[object]]
) -> Woken | None:
    """Returns None in this process, and returns again in each clone that is woken later.

    A clone advances each of the `steps` once, before any thread runs Python code.
    """
    _release_free_memory()
    _arguments.channel, _arguments.control, _arguments.output = channel, control, output
    _arguments.has_tasks = has_tasks
    result = _freeze(_library, steps) if _library else -errno.ENOSYS
    if result < 0:
        with suppress(OSError):
            os.write(channel, struct.pack("i", result))
    _close(channel)
    if result <= 0:
        return None
    fields = os.fsdecode(ctypes.string_at(_arguments.report, _arguments.report_length)).split("\0")
    entries = zip(fields[::3], map(int, fields[1::3]), fields[2::3], strict=False)
    return Woken(result, [Loss(*entry) for entry in entries])


def watch_crashes(control: int) -> None:
    if _library:
        _library.takeback_watch_crashes(control)
        ctypes.CDLL(None).on_exit(_library.takeback_name_culprit, None)


def name_culprit() -> None:
    if _library:
        _library.takeback_name_culprit()


def learn_hot_pages() -> None:
    if _library:
        _library.takeback_learn_hot_pages()


def make_thread_read_only() -> bool:
    return _library is not None and _library.takeback_make_thread_read_only() == 0


def _freeze(library: ctypes.PyDLL, steps: Iterable[Iterator[object]]) -> int:
    result, again = tee(map(library.takeback_freeze, [_reference]))
    in_a_clone = chain.from_iterable(compress([steps], map((0).__lt__, again)))
    # A collection would run finalizers, which are Python code.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        # One call of C code does it all. At any bytecode, another thread could get the GIL.
        list(map(next, in_a_clone))
    finally:
        if was_collecting:
            gc.enable()
    return int(next(result))


def _put_objects_on_huge_pages(library: ctypes.PyDLL) -> None:
    # A `PyObjectArenaAllocator`: a context, `alloc` and `free`.
    allocator = (ctypes.c_void_p * 3)()
    ctypes.pythonapi.PyObject_GetArenaAllocator(allocator)
    allocator[1] = ctypes.cast(library.takeback_allocate_object_arena, ctypes.c_void_p)
    ctypes.pythonapi.PyObject_SetArenaAllocator(allocator)


def _release_free_memory() -> None:
    """The snapshot would keep malloc's reserve, which must then be copied to be used again."""
    global _last_freeze
    if _trim and process_time() - _last_freeze > _WORTH_TRIMMING:
        _trim(0)
    _last_freeze = process_time()


class _Arguments(ctypes.Structure):
    _fields_ = (
        ("channel", ctypes.c_int),
        ("control", ctypes.c_int),
        ("output", ctypes.c_int),
        ("rseq_size", ctypes.c_uint),
        ("rseq_offset", ctypes.c_ssize_t),
        ("report", ctypes.c_void_p),
        ("report_length", ctypes.c_size_t),
        ("set_async_exception", ctypes.c_void_p),
        ("stop", ctypes.py_object),
        ("halt", ctypes.py_object),
        ("pause", ctypes.py_object),
        ("has_tasks", ctypes.c_bool),
        ("known_break", ctypes.c_void_p),
    )


_library: ctypes.PyDLL | None = None
_arguments = _Arguments(stop=SystemExit, halt=Halt, pause=_Pause)
_arguments.set_async_exception = ctypes.cast(
    ctypes.pythonapi.PyThreadState_SetAsyncExc, ctypes.c_void_p
)
_reference = ctypes.byref(_arguments)
_close = os.close
_trim = getattr(ctypes.PyDLL(None), "malloc_trim", None)
_last_freeze = 0.0
