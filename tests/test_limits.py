"""A limit ends the cell that passed it, names its flag, and costs nothing else.

Each cell passes its limit by a wide margin, and stays past it until it or its work is ended.
"""

import subprocess
import sys

import pytest
from conftest import BINARY, eventually

from bench.client import connect, stdio

PRELUDE = """
import ctypes, mmap, os, shutil, subprocess, threading, time
libc = ctypes.CDLL(None)
libc.shmat.restype = ctypes.c_void_p
MB = 1 << 20
def stay(): threading.Event().wait()
def fill(megabytes): return [b"x" * MB for _ in range(megabytes)]
def segment(megabytes):
    address = libc.shmat(libc.shmget(0, megabytes * MB, 0o600), None, 0)
    ctypes.memset(address, 1, megabytes * MB)
    return ctypes.c_void_p(address)
def memory_file(megabytes):
    file = os.memfd_create("x")
    for _ in range(megabytes): os.write(file, bytes(MB))
    return file
"""


def start(launch, *flags):
    agent = launch(*flags)
    agent.run(PRELUDE)
    agent.run("kept = 1")
    return agent


def used_megabytes(agent):
    return agent.ok("session_state").json["memory"]["used_bytes"] >> 20


def assert_only_that_cell_was_lost(agent, text, *words):
    assert all(word in text for word in words), text
    assert "State restored to after cell 2." in text
    reply = agent.ok("execute_ipython_cell", code="kept")
    assert (reply.text, reply.notes) == ("1", "")
    assert agent.ok("session_state").json["undo_steps"] == 3


@pytest.mark.parametrize(
    "flood",
    [
        "for _ in range(400): os.fork() or stay()",
        "for _ in range(400): os.fork() or os._exit(0)",
        "for _ in range(400): threading.Thread(target=stay).start()",
        "for _ in range(100): threading.Thread(target=stay).start(); time.sleep(0.0001)",
        "for _ in range(100): subprocess.Popen(['sleep', '600'])",
        "for _ in range(8): os.fork()\nstay()",
    ],
    ids=["forks", "zombies", "threads", "under the kernel's limit", "subprocesses", "a tree"],
)
def test_too_many_processes_or_threads_cost_one_cell(launch, flood):
    agent = start(launch, "--max-processes", "64")
    # The forks that the kernel refuses must not end the cell before the supervisor sees it.
    guarded = f"try: exec({flood!r})\nexcept (OSError, RuntimeError): stay()"
    text = agent.fail(f"kept = 2\n{guarded}")
    assert_only_that_cell_was_lost(agent, text, "Too many processes", "--max-processes")


def test_branches_that_are_together_past_the_process_limit_live_until_one_grows(launch):
    agent = start(launch, "--max-processes", "64")
    agent.run("for _ in range(40): threading.Thread(target=stay).start()")
    branch = agent.ok("fork_session").json["session"]
    grow = "for _ in range(20): threading.Thread(target=stay).start()\nstay()"
    assert "Too many processes" in agent.fail(grow, session=branch)
    for session in ("default", branch):
        reply = agent.ok("execute_ipython_cell", code="threading.active_count()", session=session)
        assert (reply.text, reply.notes) == ("41", "")


@pytest.mark.parametrize(
    "hog",
    [
        "hog = fill(768)",
        "hog = memory_file(768); stay()",
        "for _ in range(24): libc.shmdt(segment(32))\nstay()",
        "hog = [segment(32) for _ in range(24)]; stay()",
    ],
    ids=["heap", "memfd", "detached segments", "attached segments"],
)
def test_every_kind_of_memory_counts_and_is_freed(launch, hog):
    agent = start(launch, "--memory", "256M")
    text = agent.fail(f"kept = 2\n{hog}")
    assert_only_that_cell_was_lost(agent, text, "Out of memory", "256M", "--memory")
    assert used_megabytes(agent) < 128


def test_shared_memory_counts_once_and_an_earlier_cells_stays(launch):
    agent = start(launch, "--memory", "512M")
    agent.run("view = mmap.mmap(memory_file(150), 0); view[::4096]; attached = segment(150)")
    agent.run("libc.shmdt(segment(10))")
    eventually(lambda: 310 <= used_megabytes(agent) < 440)
    assert "Out of memory" in agent.fail("for _ in range(24): libc.shmdt(segment(32))\nstay()")
    assert agent.run("len(open('/proc/sysvipc/shm').readlines()) - 1") == "2"


def test_memory_that_a_restore_cannot_free_ends_no_later_cell(launch):
    agent = start(launch, "--memory", "256M")
    agent.run("file = os.memfd_create('earlier')")
    assert "Out of memory" in agent.fail("for _ in range(512): os.write(file, bytes(MB))\nstay()")
    assert agent.run("time.sleep(0.1); kept") == "1"
    agent.run("os.close(file)")
    agent.run("x = fill(100)")


def test_of_two_branches_only_the_one_that_grows_is_ended(launch, workspace):
    agent = start(launch, "--memory", "512M")
    branch = agent.ok("fork_session").json["session"]
    holding = agent.start(
        "execute_ipython_cell",
        code="held = fill(280); open('held', 'w').close()\n"
        "while not os.path.exists('done'): time.sleep(0.02)\nlen(held)",
    )
    eventually((workspace / "held").exists)
    # Asking also makes the supervisor see that much, before the other branch begins.
    eventually(
        lambda: agent.ok("session_state", session=branch).json["memory"]["used_bytes"] > 280 << 20
    )
    assert "Out of memory" in agent.fail("hog = fill(1024); stay()", session=branch)
    (workspace / "done").touch()
    assert holding.result().text == "280"


def test_a_reply_says_when_undo_steps_were_dropped(launch):
    agent = start(launch, "--memory", "400M")
    replies = [agent.ok("execute_ipython_cell", code="a = None; a = fill(100)") for _ in range(8)]
    notes = "".join(reply.notes for reply in replies)
    assert "undo steps were dropped" in notes and "--memory" in notes


def test_a_state_that_fills_the_limit_can_still_free_memory(launch):
    agent = start(launch, "--memory", "256M", "--undo-steps", "1")
    agent.run("x = []")
    for size in (32, 12):
        while not agent.call("execute_ipython_cell", code=f"x += fill({size})").is_error:
            assert int(agent.run("len(x)")) < 300
    assert int(agent.run("len(x)")) > 100
    agent.run("del x")
    agent.run("y = fill(100)")


@pytest.fixture
def small_disk(workspace):
    """Starts a server whose workspace is a file system of 256 MB."""
    mount = 'mount -t tmpfs -o size=256m small "$0" && exec "$@"'
    wrapper = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", mount, workspace]
    subprocess.run([*wrapper, "true"], check=True)
    command = [*wrapper, BINARY, "mcp", "--python", sys.executable, "--workspace", workspace]
    return lambda *flags: connect(stdio([*command, "--file-history", "0", *flags]))


# It leaves 16 MB, so that only the supervisor can stop it.
WRITE = """
with open("big", "ab", buffering=0) as file:
    while True:
        file.write(bytes(MB if shutil.disk_usage(".").free > 16 * MB else 0) or time.sleep(0.01) or b"")
"""


@pytest.mark.parametrize("in_subprocess", [False, True])
def test_a_cell_that_writes_without_end_is_ended_while_there_is_room(small_disk, in_subprocess):
    code = f"import shutil, time; MB = 1 << 20\n{WRITE}"
    with small_disk() as agent:
        agent.run(PRELUDE)
        agent.run("kept = 1")
        text = agent.fail(f"subprocess.run(['python', '-c', {code!r}])" if in_subprocess else code)
        assert_only_that_cell_was_lost(agent, text, "Disk nearly full", "--disk-reserve")
        agent.run("open('small', 'w').write('x' * MB); os.remove('big')")
        agent.run("open('large', 'w').write('x' * 100 * MB)")


def test_under_the_reserve_a_cell_may_rewrite_and_free_files(small_disk):
    with small_disk("--disk-reserve", "1G") as agent:
        agent.run(PRELUDE)
        assert "--disk-reserve" in agent.fail(WRITE)
        agent.run(
            "with open('big', 'r+b', buffering=0) as file:\n"
            "    for _ in range(100): os.pwrite(file.fileno(), bytes(MB), 0); time.sleep(0.002)\n"
            "os.remove('big')"
        )


def test_with_no_reserve_a_cell_may_fill_the_disk(small_disk):
    with small_disk("--disk-reserve", "0") as agent:
        text = agent.fail(
            "with open('big', 'wb') as file:\n    for _ in range(300): file.write(bytes(1 << 20))"
        )
        assert "No space left" in text and "restored" not in text
