"""Runs its arguments as a command to which `unshare` is refused, as on Ubuntu 24.04."""

import ctypes
import errno
import os
import platform
import struct
import sys

UNSHARE = {"x86_64": 272, "aarch64": 97}[platform.machine()]
LOAD, IF_EQUAL, RETURN = 0x20, 0x15, 0x06
FAIL, ALLOW = 0x0005_0000, 0x7FFF_0000
SET_NO_NEW_PRIVS, SET_SECCOMP, FILTER = 38, 22, 2

instructions = [
    (LOAD, 0, 0, 0),
    (IF_EQUAL, 0, 1, UNSHARE),
    (RETURN, 0, 0, FAIL | errno.EPERM),
    (RETURN, 0, 0, ALLOW),
]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in instructions))
program = struct.pack("HP", len(instructions), ctypes.addressof(code))
prctl = ctypes.CDLL(None).prctl
assert prctl(SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
assert prctl(SET_SECCOMP, ctypes.c_ulong(FILTER), program) == 0
os.execvp(sys.argv[1], sys.argv[1:])
