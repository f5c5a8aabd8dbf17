"""The walls of a machine that has no user namespaces."""

import os
import subprocess
import uuid
from contextlib import ExitStack
from pathlib import Path

import backends
import psutil
import pytest
from conftest import BINARY

# `outcome(action)` names the operating system's error, if there is one.
OUTCOME = """
import ctypes, errno, fcntl, os, psutil, resource, signal, socket, subprocess
libc = ctypes.CDLL(None, use_errno=True)
def checked(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), "failed")
def outcome(action):
    try:
        action()
    except OSError as error:
        return errno.errorcode[error.errno]
    return "done"
"""
ON_A_PROCESS = [
    "os.setpriority(os.PRIO_PROCESS, pid, 19)",
    "os.setpriority(os.PRIO_PGRP, pid, 19)",
    "os.sched_setaffinity(pid, {min(os.sched_getaffinity(0))})",
    "os.sched_setscheduler(pid, os.SCHED_BATCH, os.sched_param(0))",
    "resource.prlimit(pid, resource.RLIMIT_NOFILE, (9, 9))",
    "fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, pid)",
    "checked(libc.tgkill(pid, pid, signal.SIGTERM))",
    "checked(libc.sigqueue(pid, signal.SIGTERM, None))",
    "os.killpg(pid, signal.SIGTERM)",
    "os.kill(pid, signal.SIGTERM)",
]
ON_A_FILE = [
    "os.chmod(path, 0o600)",
    "os.fchmod(os.open(path, os.O_RDONLY), 0o600)",
    "os.chmod(f'/proc/self/fd/{os.open(path, os.O_PATH)}', 0o600)",
    "os.chmod(os.path.basename(path), 0o600, dir_fd=os.open(os.path.dirname(path) or '.', os.O_PATH))",
    "os.chown(path, os.getuid(), os.getgid())",
    "os.utime(path)",
    "os.utime(os.open(path, os.O_RDONLY), (3, 4))",
    "os.utime(path, ns=(5, 6))",
]


@pytest.fixture(scope="module")
def ubuntu(tmp_path_factory):
    with backends.set_up("landlock", tmp_path_factory) as backend:
        yield backend


@pytest.fixture(params=["Linux 6.8", "this kernel, by name"])
def start(request, ubuntu, workspace, launch):
    with ExitStack() as stack:

        def start(*flags):
            if request.param == "Linux 6.8":
                agent = stack.enter_context(ubuntu.connect("--workspace", workspace, *flags))
            else:
                agent = launch("--sandbox", "landlock", *flags)
            agent.run(OUTCOME)
            return agent

        yield start


@pytest.fixture
def neighbour():
    """A process of the same user on the host, with a secret in its command line."""
    secret = f"600.{uuid.uuid4().int % 10**9}"
    with subprocess.Popen(["sleep", secret], start_new_session=True) as process:
        yield process
        process.kill()


def outcomes(agent, actions):
    return {action: agent.run(f"print(outcome(lambda: {action}))") for action in actions}


def test_cells_see_their_own_processes_and_not_the_hosts(start, neighbour):
    agent, pid = start(), neighbour.pid
    agent.run(
        f"os.symlink('/proc/{pid}/cmdline', 'link'); folder = os.open('/proc/{pid}', os.O_PATH)"
    )
    actions = {
        f"open('/proc/{pid}/cmdline')": "ENOENT",
        f"open('/proc/{pid}/task/{pid}/status')": "ENOENT",
        "os.open('cmdline', os.O_RDONLY, dir_fd=folder)": "ENOENT",
        f"open('/proc/self/../{pid}/cmdline')": "EACCES",
        f"open('/proc/sys/../{pid}/cmdline')": "EACCES",
        "open('link')": "EACCES",
        "open('/proc/self/net/tcp')": "EACCES",
    }
    assert outcomes(agent, actions) == actions
    assert neighbour.args[1] not in agent.call("read_file", relpath="link").text

    agent.run("child = subprocess.Popen(['sleep', '600'])")
    assert (
        agent.run("[each.cmdline() for each in psutil.Process().children()]")
        == "[['sleep', '600']]"
    )
    assert agent.run("psutil.virtual_memory().total") == str(psutil.virtual_memory().total)
    assert (
        agent.run("!cd /proc/self && head -c 5 status; head -c 5 /proc/thread-self/status")
        == "Name:Name:"
    )


def test_cells_signal_and_slow_down_only_their_own_processes(start, neighbour):
    agent, process = start(), psutil.Process(neighbour.pid)
    before = process.nice(), process.cpu_affinity()
    agent.run(f"pid = {neighbour.pid}")
    assert outcomes(agent, ON_A_PROCESS) == dict.fromkeys(ON_A_PROCESS, "ESRCH")
    by_descriptor = "signal.pidfd_send_signal(os.pidfd_open(pid), signal.SIGTERM)"
    assert outcomes(agent, [by_descriptor]) == {by_descriptor: "ENOSYS"}
    assert neighbour.poll() is None and (process.nice(), process.cpu_affinity()) == before

    agent.run("child = subprocess.Popen(['sleep', '600'], start_new_session=True); pid = child.pid")
    assert outcomes(agent, ON_A_PROCESS) == dict.fromkeys(ON_A_PROCESS, "done")
    assert agent.run("child.wait()") == "-15"


def test_cells_change_the_attributes_only_of_files_that_they_may_write(start, workspace, tmp_path):
    for name in ("given", "private"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").touch(0o644)
    before = [path.stat() for path in tmp_path.glob("*/file")]
    agent = start("--container-bind", f"{tmp_path}/given:given:ro")
    agent.run("path = 'given/file'")
    assert outcomes(agent, ON_A_FILE) == dict.fromkeys(ON_A_FILE, "EPERM")
    agent.run(f"path = '{tmp_path}/private/file'")
    assert "done" not in outcomes(agent, ON_A_FILE).values()
    others = {
        "os.setxattr(path, 'user.mark', b'x')": "ENOTSUP",
        "os.chmod(os.path.dirname(path), 0o777)": "EPERM",
        "checked(libc.inotify_add_watch(libc.inotify_init(), os.path.dirname(path).encode(), 1))": "EPERM",
        "checked(libc.inotify_add_watch(libc.inotify_init(), b'.', 1))": "done",
        "os.chmod('missing', 0o600)": "ENOENT",
    }
    assert outcomes(agent, others) == others
    after = [path.stat() for path in tmp_path.glob("*/file")]
    assert [each.st_ctime_ns for each in after] == [each.st_ctime_ns for each in before]

    agent.run("path = 'own'; open(path, 'w').close()")
    assert outcomes(agent, ON_A_FILE) == dict.fromkeys(ON_A_FILE, "done")
    assert agent.run("!ln -s nowhere link && touch -h -d @7 link && cp -a own copy") == ""
    agent.run("import shutil; shutil.copy2('copy', 'second')")
    copy = (workspace / "second").stat()
    assert (copy.st_mode & 0o777, copy.st_mtime_ns) == (0o600, 6)
    assert (workspace / "link").lstat().st_mtime == 7


def test_shared_memory_is_the_sandboxs_own(start):
    agent, theirs = start(), Path("/dev/shm", f"takeback-test-{uuid.uuid4().hex}")
    theirs.write_text("the host's")
    try:
        actions = [f"open('{theirs}')", f"os.remove('{theirs}')"]
        assert outcomes(agent, actions) == dict.fromkeys(actions, "ENOENT")
        agent.run(f"""
import multiprocessing.shared_memory
block = multiprocessing.shared_memory.SharedMemory('{theirs.name}', create=True, size=4)
block.buf[:] = b'ours'
lock = multiprocessing.get_context('spawn').Lock()
""")
        assert agent.run(f"!cat {theirs}") == "ours"
        agent.crash()
        assert agent.run("lock.acquire(), bytes(block.buf)") == "(True, b'ours')"
        assert theirs.read_text() == "the host's"
    finally:
        theirs.unlink()


def test_a_second_python_gets_the_same_walls(start, neighbour):
    agent = start("--no-snapshots")
    agent.fail("os._exit(1)")
    agent.run(OUTCOME + f"pid = {neighbour.pid}")
    actions = {"os.kill(pid, 0)": "ESRCH", "open(f'/proc/{pid}/cmdline')": "ENOENT"}
    assert outcomes(agent, actions) == actions


def test_a_kernel_that_cannot_hold_the_walls_is_refused_unless_they_are_named(ubuntu, launch):
    old = {"TAKEBACK_LANDLOCK_ABI": "3"}
    done = run(ubuntu.command("mcp", environment=old))
    assert done.returncode == 1
    assert "For the full sandbox" in done.stderr
    assert "accept with --sandbox landlock that cells can read the command lines" in done.stderr

    with ubuntu.connect("--sandbox", "landlock", environment=old) as agent:
        agent.run("import multiprocessing; lock = multiprocessing.Lock()")
        agent.crash("lock = None")
        assert agent.run("lock.acquire()") == "True"
    assert launch(environment=old).run("!pwd") == "/app"


def test_a_kernel_without_landlock_is_refused_even_by_name(ubuntu):
    environment = {"TAKEBACK_LANDLOCK_ABI": "0"}
    assert "--sandbox none" in run(ubuntu.command("mcp", environment=environment)).stderr
    done = run([BINARY, "mcp", "--sandbox", "landlock"], env=os.environ | environment)
    assert done.returncode == 1 and "needs Linux 6.2" in done.stderr


def run(command, **options):
    return subprocess.run(command, input="", capture_output=True, text=True, **options)
