"""The kernel's two connections to the supervisor.

Commands arrive on a socket. Everything that goes back shares one pipe with the output of C code
and subprocesses, which is what keeps it all in order. Our own messages travel in marked pieces,
each small enough to be written atomically. ``kernel/pieces.rs`` reads them.
"""

import ctypes
import errno
import fcntl
import json
import os
import socket
import struct
import threading
from collections.abc import Callable
from typing import Any

from . import streams

Message = dict[str, Any]

_MARK = b"\xff\xfetkb\xfd"
_PIECE = 4080
_MAX_TEXT = 100 << 20
_MAX_DATA = 256 << 20
_LENGTHS = struct.Struct("<II")
_DESCRIPTOR = struct.Struct("i")
_ROOM_FOR_DESCRIPTOR = socket.CMSG_SPACE(_DESCRIPTOR.size)
_RECEIVING = int(socket.MSG_WAITALL | socket.MSG_CMSG_CLOEXEC)
_NOT_WAITING = int(socket.MSG_DONTWAIT | socket.MSG_CMSG_CLOEXEC)

# Bound now, because a cell may patch these.
_libc = ctypes.PyDLL(None, use_errno=True)
_encode = json.JSONEncoder(default=str).encode
_encode_unescaped = json.JSONEncoder(default=str, ensure_ascii=False).encode
_encode_strictly = json.JSONEncoder(default=str, allow_nan=False).encode
_decode = json.JSONDecoder().raw_decode


class Link:
    def __init__(self, control: int) -> None:
        self.control = socket.socket(fileno=_move_out_of_the_way(control))
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), control)
        self.output = _move_out_of_the_way(1)
        self._sending = threading.RLock()

    def receive(self) -> tuple[Message, int | None]:
        """Waits for a command, and returns it with the descriptor that came with it."""
        header, rights, _, _ = self.control.recvmsg(_LENGTHS.size, _ROOM_FOR_DESCRIPTOR, _RECEIVING)
        command = _read_message(self._read, header)
        return command, _DESCRIPTOR.unpack(rights[0][2])[0] if rights else None

    def take_descriptor(self) -> int | None:
        """That of a `freeze` command, if one waits. No other command comes while a cell runs.

        It is one read, which ends with its message, so an interrupt cannot leave half of one.
        """
        try:
            _, rights, _, _ = self.control.recvmsg(_PIECE, _ROOM_FOR_DESCRIPTOR, _NOT_WAITING)
        except OSError:
            return None
        return _DESCRIPTOR.unpack(rights[0][2])[0] if rights else None

    def receive_greeting(self) -> Message:
        """A clone's first message. This keeps the GIL, which a busy thread is slow to give back."""

        def read(length: int) -> bytes:
            buffer = ctypes.create_string_buffer(length)
            while (got := _libc.recv(self.control.fileno(), buffer, length, _RECEIVING)) != length:
                if got >= 0 or ctypes.get_errno() != errno.EINTR:
                    os._exit(0)
            return buffer.raw

        return _read_message(read)

    def send(self, message: Message, blob: bytes = b"") -> None:
        text = _encode(message)
        if "\\ud" in text:
            # JSON readers refuse half of a surrogate pair.
            text = _encode_unescaped(message)
        data = text.encode(errors="replace")
        if len(data) > _MAX_TEXT or len(blob) > _MAX_DATA:
            raise ValueError(f"this is too large to send: the limit is {_MAX_TEXT >> 20} MB")
        data = _LENGTHS.pack(len(data), len(blob)) + data
        with self._sending:
            self.send_pieces(b"F", data[:_PIECE])
            self.send_pieces(b"N", data[_PIECE:])
            self.send_pieces(b"N", blob)

    def send_pieces(self, kind: bytes, data: bytes) -> None:
        for start in range(0, len(data), _PIECE):
            piece = data[start : start + _PIECE]
            streams.write_all(self.output, _MARK + kind + len(piece).to_bytes(2, "little") + piece)

    def take_over_standard_streams(self) -> None:
        streams.install(lambda data: self.send_pieces(b"E", data))

    def _read(self, length: int) -> bytes:
        data = b""
        while len(data) < length:
            data += self.control.recv(length - len(data), socket.MSG_WAITALL) or os._exit(0)
        return data


def require_json(value: object) -> None:
    """The supervisor could not read NaN, and would wait for an answer in vain."""
    _encode_strictly(value)


def _read_message(read: Callable[[int], bytes], header: bytes = b"") -> Message:
    header += read(_LENGTHS.size - len(header))
    message: Message = _decode(read(_LENGTHS.unpack(header)[0]).decode())[0]
    return message


def _move_out_of_the_way(descriptor: int) -> int:
    """Programs and shell snippets like to claim the low numbers."""
    return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 40)
