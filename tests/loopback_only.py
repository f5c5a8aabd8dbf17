"""Runs a command in a new network namespace, and hands its parent a socket that listens in there.

Usage: unshare --net python loopback_only.py DESCRIPTOR PORT COMMAND...
"""

import fcntl
import os
import socket
import struct
import sys

SIOCSIFFLAGS, IFF_UP = 0x8914, 1

descriptor, port, *command = sys.argv[1:]
with socket.socket() as control:
    fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
with (
    socket.create_server(("127.0.0.1", int(port))) as listener,
    socket.socket(fileno=int(descriptor)) as parent,
):
    socket.send_fds(parent, [b"."], [listener.fileno()])
os.execv(command[0], command)
