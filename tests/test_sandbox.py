"""What is particular to `--sandbox local`, `docker` or `none`."""

import os
import platform
import re
import subprocess
import sys
from contextlib import contextmanager, suppress
from functools import partial

import backends
import psutil
import pytest
from backends import docker
from conftest import BINARY, eventually
from package_index import write_wheel

KERNEL = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))


@pytest.fixture
def image(tmp_path_factory):
    return backends.image(tmp_path_factory)


@pytest.fixture(params=["local", "docker"])
def walled(request, launch):
    """`launch`, on each back end that has a file tree of its own."""
    if request.param == "local":
        return launch
    flags = ["--container-tag", request.getfixturevalue("image")]
    return lambda *more, **options: launch(*flags, *more, python=None, **options)


def test_the_supervisor_is_the_first_process_of_a_small_world(walled, workspace):
    agent = walled("--memory", "512M")
    assert (
        agent.run("""
import os, pty, shutil, socket
server = socket.create_server(("127.0.0.1", 0))
socket.create_connection(server.getsockname()), pty.openpty(), open("made", "w").close()
print(os.getcwd(), os.getuid() != 0, open("/proc/1/cmdline").read().split("\\0")[1])
print(shutil.disk_usage("/dev/shm").total >> 20, os.access("/proc/sys/kernel/hostname", os.W_OK))
""")
        == "/app True supervisor\n256 False"
    )
    assert (workspace / "made").exists()


def test_the_kernel_stops_a_flood_of_threads_and_the_supervisor_then_ends_it(
    walled, workspace, request
):
    in_docker = request.node.callspec.id == "docker"
    agent = walled("--max-processes", "64")
    flood = agent.start(
        "execute_ipython_cell",
        code="""
import contextlib, os, threading, time
open("ready", "w").close()
while not os.path.exists("go"): time.sleep(0.01)
with contextlib.suppress(RuntimeError):
    for _ in range(400): threading.Thread(target=threading.Event().wait).start()
os.mkdir(f"count-{threading.active_count()}")
threading.Event().wait()
""",
    )
    eventually((workspace / "ready").exists, seconds=120)
    with _paused_supervisor(agent, in_docker):
        (workspace / "go").touch()
        [count] = eventually(lambda: list(workspace.glob("count-*")))
    started = int(count.name.removeprefix("count-"))
    if in_docker or ((6, 14) if os.getuid() == 0 else (5, 14)) <= KERNEL:
        assert 64 < started < 128
    else:
        assert started == 401
    text = flood.result().text
    assert "Too many processes" in text and "State restored" in text


def test_the_data_folder_is_hidden_when_it_lies_in_the_workspace(walled, workspace, request):
    (workspace / "share").mkdir()
    agent = walled(environment={"XDG_DATA_HOME": str(workspace / "share")})
    listing, refusal = "", "Read-only"
    if request.node.callspec.id == "docker":
        refusal = "Permission denied"
        listing = f"ls: cannot open directory 'share/takeback': {refusal}"
    assert agent.run("!ls -A share/takeback") == listing
    assert list((workspace / "share/takeback").iterdir())
    assert refusal in agent.run("!touch share/takeback/new")
    assert "busy" in agent.run("!mv share moved")


def test_a_python_in_the_workspace_is_read_only_even_after_the_host_replaces_it(launch, workspace):
    python = workspace / ".venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", python], check=True)
    [packages] = python.glob("lib/*/site-packages")
    (packages / "tests.pth").write_text(os.path.dirname(os.path.dirname(pytest.__file__)))
    agent = launch(python=python)
    assert "Read-only" in agent.run("!touch .venv/lib/planted")

    (python / "new.cfg").write_text((python / "pyvenv.cfg").read_text())
    (python / "new.cfg").replace(python / "pyvenv.cfg")
    assert "Read-only" in agent.run("!touch .venv/pyvenv.cfg")


def test_a_link_in_the_workspace_cannot_redirect_a_bind(launch, workspace, tmp_path):
    for name in ("outside", "given"):
        (tmp_path / name).mkdir()
    (workspace / "data").symlink_to(tmp_path / "outside")
    agent = launch("--container-bind", f"{tmp_path}/given:data/given")
    assert "'data' is a symbolic link" in agent.fail("1")
    assert os.listdir(tmp_path / "outside") == []


def test_no_sandbox_sees_the_host_and_still_ends_with_the_server(launch, tmp_path):
    (tmp_path / "note").write_text("seen")
    agent = launch("--sandbox", "none")
    assert agent.run(f"!cat {tmp_path}/note; setsid sleep 600 >/dev/null 2>&1 &") == "seen"
    server, *others = agent.processes()
    server.kill()
    eventually(lambda: not any(process.is_running() for process in others[1:]))


@pytest.mark.parametrize(
    ("flags", "fault"),
    [
        (["--container-env-var", "TOKEN"], "expected KEY=VALUE"),
        (["--container-env-file", "/no/such.env"], "/no/such.env"),
        (["--container-bind", "/no/such/folder:data"], "/no/such/folder"),
        (["--container-bind", "/usr"], "HOST:GUEST"),
        (["--sandbox", "local", "--container-tag", "takeback"], "--container-tag"),
        (["--sandbox", "docker", "--python", "python3"], "--python"),
        (["--sandbox", "none", "--container-bind", "/usr:data:ro"], "needs a sandbox"),
    ],
)
def test_a_wrong_flag_is_named(flags, fault):
    done = subprocess.run([BINARY, "mcp", *flags], input="", capture_output=True, text=True)
    assert done.returncode != 0 and fault in done.stderr


def test_a_container_is_unprivileged_and_goes_with_its_server(launch, image):
    agent = launch("--container-tag", image, "--container-env-var", "TOKEN=hunter2", python=None)
    container = _container(agent)
    assert agent.run("import six, os; os.getenv('TOKEN')") == "'hunter2'"
    assert "hunter2" not in docker("inspect", container)
    fields = "{{with .HostConfig}}{{.Privileged}} {{.NetworkMode}} {{.SecurityOpt}}{{end}}"
    assert docker("inspect", "--format", fields, container) == "false none [no-new-privileges]"

    subprocess.run([BINARY, "cleanup"], check=True)
    assert agent.run("1") == "1"
    for process in agent.processes():
        with suppress(psutil.NoSuchProcess):
            process.kill()
    eventually(lambda: not docker("ps", "--all", "--quiet", f"--filter=name={container}"))


def test_cleanup_removes_a_container_whose_server_has_gone(launch, image):
    agent = launch("--container-tag", image, python=None)
    left = _container(agent) + "0"
    docker("create", "--name", left, image)
    assert f"Removed {left}" in subprocess.check_output([BINARY, "cleanup"], text=True)
    assert not docker("ps", "--all", "--quiet", f"--filter=name={left}")


def test_with_adds_to_an_image(launch, image, tmp_path):
    wheel = write_wheel(tmp_path, "tinker", "1.0")
    agent = launch("--container-tag", image, "--with", wheel, python=None)
    assert agent.run("import six, tinker\n!tinker") == "1.0"


def test_a_missing_image_says_how_to_make_one(launch, image):
    agent = launch("--container-tag", "takeback:never-built", python=None)
    assert "run `takeback build`" in agent.fail("1")


def test_the_doctor_names_the_packages_that_cad_lacks(image):
    command = [BINARY, "doctor", "--container-tag", image, "--network", "none"]
    assert "apt-get install libgl1 libx11-6" in subprocess.check_output(command, text=True)


def test_the_doctor_fails_when_a_part_does():
    done = subprocess.run(
        [BINARY, "doctor", "--python", "/no/python"], capture_output=True, text=True
    )
    assert done.returncode == 1
    assert done.stdout.startswith("FAIL start") and "/no/python" in done.stdout


@contextmanager
def _paused_supervisor(agent, in_docker):
    if in_docker:
        name = _container_name(agent)
        process = psutil.Process(int(docker("inspect", "--format", "{{.State.Pid}}", name)))
        pause, resume = (partial(docker, "kill", f"--signal={it}", name) for it in ("STOP", "CONT"))
    else:
        [process] = agent.find(_is_supervisor)
        pause, resume = process.suspend, process.resume
    pause()
    try:
        eventually(lambda: process.status() == psutil.STATUS_STOPPED)
        yield
    finally:
        resume()


def _is_supervisor(process):
    return process.cmdline()[1:] == ["supervisor"]


def _container(agent):
    agent.run("pass")
    return _container_name(agent)


def _container_name(agent):
    for client in psutil.Process(agent.pid).children():
        with suppress(psutil.NoSuchProcess, ValueError):
            command = client.cmdline()
            return command[command.index("--name") + 1]
