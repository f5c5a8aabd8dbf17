"""Standard output and error, which lose nothing whatever a cell or its subprocesses do to them."""

import io
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

# Bound now, because a cell may patch these.
_write, _set_blocking = os.write, os.set_blocking


def install(write_error: Callable[[bytes], None]) -> None:
    """Nothing is buffered, so a crash loses nothing that was printed."""
    stdout = _Output("<stdout>", 1, partial(write_all, 1))
    for name, raw in (("stdout", stdout), ("stderr", _Raw("<stderr>", 2, write_error))):
        stream = _Text(raw, encoding="utf-8", errors="replace", write_through=True)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def flush() -> None:
    """A cell may have put a stream with a buffer in the place of ours."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except Exception:
            # It may be closed, or be no stream at all.
            continue


def write_all(descriptor: int, data: bytes) -> None:
    written = 0
    while written < len(data):
        try:
            written += _write(descriptor, memoryview(data)[written:] if written else data)
        except BlockingIOError:
            # Subprocesses share the pipe's flags, and some leave `O_NONBLOCK` set.
            _set_blocking(descriptor, True)


class _Raw(io.RawIOBase):
    mode = "wb"
    # Each write asks, and the inherited property is slow to answer.
    closed = False

    def __init__(self, name: str, descriptor: int, write: Callable[[bytes], None]) -> None:
        self.name, self._descriptor, self._write = name, descriptor, write

    def write(self, data: Any) -> int:
        data = data if type(data) is bytes else memoryview(data).tobytes()
        self._write(data)
        return len(data)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def close(self) -> None:
        """A wrapper closes what it wraps when it is collected, but later cells need this."""


class _Output(_Raw):
    def write(self, data: Any) -> int:
        """Each `print` comes here twice, so the usual case calls no more Python."""
        if type(data) is not bytes:
            return super().write(data)
        try:
            written = _write(1, data)
        except BlockingIOError:
            written = 0
        if written < len(data):
            self._write(data[written:])
        return len(data)


class _Text(io.TextIOWrapper):
    closed = False

    def detach(self) -> Any:
        return self.buffer
