"""Threads and tasks for the walk in `background.py`, which copies this into the workspace.

Each waits for a file named after it, removes that file, and then does one deed.
"""

import asyncio
import ctypes
import fcntl
import os
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import methodcaller
from typing import NoReturn

_libc = ctypes.PyDLL(None)
_ENDLESS = re.compile(r"(a+)+$")
_writers: set[str] = set()
_tasks: dict[str, "asyncio.Task[None]"] = {}


def start(name: str, kind: str, deed: str) -> None:
    if deed == "write":
        _writers.add(name)
    if kind == "task":
        work = _writing_task(name) if deed == "write" else _failing_task(name, deed)
        work.__name__ = name  # type: ignore[attr-defined]
        _tasks[name] = asyncio.create_task(work)
        return
    begun = threading.Event()
    run = partial(_thread, name, deed, begun)
    if kind == "executor":
        pool = ThreadPoolExecutor(1, name)
        pool.submit(run)
        pool.shutdown(wait=False)
    else:
        thread = threading.Timer(0.001, run) if kind == "timer" else threading.Thread(target=run)
        thread.name = name
        thread.start()
    begun.wait()


def writers() -> list[str]:
    """Those that have yet to write."""
    return sorted(name for name in list(_writers) if not (name in _tasks and _tasks[name].done()))


async def let_write(name: str) -> None:
    size = os.path.getsize("effects")
    open(f"{name}.go", "x").close()
    while os.path.getsize("effects") == size:
        await asyncio.sleep(0.005)


def _thread(name: str, deed: str, begun: threading.Event) -> None:
    try:
        begun.set()
        while not os.path.exists(f"{name}.go"):
            time.sleep(0.02)
        _write(name) if deed == "write" else _fail(name, deed)
    finally:
        _writers.discard(name)


# Two functions, since tasks are told apart by the function that they run.
async def _writing_task(name: str) -> None:
    await _released(name)
    _write(name)


async def _failing_task(name: str, deed: str) -> None:
    await _released(name)
    _fail(name, deed)


async def _released(name: str) -> None:
    while not os.path.exists(f"{name}.go"):
        await asyncio.sleep(0.02)


def _write(name: str) -> None:
    os.remove(f"{name}.go")
    _writers.discard(name)
    with open("effects", "a") as effects:
        effects.write(f"{name}\n")


def _fail(name: str, deed: str) -> NoReturn:
    remove = partial(_libc.unlink, f"{name}.go".encode())
    if deed == "spin":
        # No Python code runs between the two, so the GIL is kept from the first on.
        list(map(methodcaller("__call__"), [remove, partial(_ENDLESS.match, "a" * 64 + "b")]))
    # The walk waits for this lock, which goes with the process.
    fcntl.flock(os.open("alive", os.O_RDONLY), fcntl.LOCK_EX)
    remove()
    if deed == "crash":
        ctypes.string_at(0)
    if deed == "exit":
        os._exit(3)
    held = []
    while True:
        held.append(b"x" * 2**20)
        time.sleep(0.0005)
