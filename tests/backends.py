"""The places that a server can run its cells in, for tests that must pass in each."""

import fcntl
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import zlib
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import pytest
from conftest import BINARY

from bench.client import ROOT, connect, stdio

NOBODY = 65534
SYSTEM_PATH = "/usr/bin:/bin"
SUITE = platform.freedesktop_os_release().get("VERSION_CODENAME")
BASE = f"takeback-test-base:{SUITE}"
# One image for each checkout, which the next run replaces.
IMAGE = f"takeback-test:{zlib.crc32(bytes(ROOT)):08x}"


@dataclass
class Backend:
    name: str
    # A folder that the server, and the user it runs as, can reach under this same path.
    folder: Path
    flags: list
    # What runs before `env`, which sets the variables and starts takeback.
    wrapper: list = field(default_factory=list)
    program: Path = BINARY
    environment: dict = field(default_factory=dict)

    def command(self, *arguments, environment=None):
        variables = {"HOME": self.home, "XDG_DATA_HOME": self.folder / "data"}
        variables |= self.environment | (environment or {})
        settings = [f"{name}={value}" for name, value in variables.items()]
        return [*self.wrapper, "env", *settings, self.program, *arguments, *self.flags]

    def connect(self, *flags, environment=None):
        return connect(stdio(self.command("mcp", *flags, environment=environment)))

    def server(self):
        """The one server that is running, which may be no child of ours."""
        data = str(self.folder / "data")
        [server] = [
            process
            for process in psutil.process_iter(["cmdline", "environ"])
            if (process.info["cmdline"] or [])[:2] == [str(self.program), "mcp"]
            and (process.info["environ"] or {}).get("XDG_DATA_HOME") == data
        ]
        return server

    def new_folder(self):
        return open_to_all(Path(tempfile.mkdtemp(dir=self.folder)))

    @property
    def home(self):
        return self.folder / "home"

    @property
    def scratch(self):
        return self.folder / "data/takeback/scratch"


@contextmanager
def set_up(name, tmp_path_factory):
    # pytest's own temporary folders are closed to other users.
    with tempfile.TemporaryDirectory(prefix="takeback-test-") as folder:
        folder = open_to_all(Path(folder))
        (folder / "home").mkdir()
        with MAKERS[name](name, folder, tmp_path_factory) as backend:
            yield backend


@contextmanager
def local(name, folder, tmp_path_factory):
    yield Backend(name, folder, ["--python", sys.executable])


@contextmanager
def ordinary_user(name, folder, tmp_path_factory):
    """Not root, and a first use: the system's own Python, with no uv on the PATH."""
    program = Path(shutil.copy(BINARY, folder))
    become = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
    wrapper = become if os.getuid() == 0 else []
    backend = Backend(name, folder, [], wrapper, program, {"PATH": SYSTEM_PATH})
    with backend.connect() as agent:
        agent.run("pass")
    yield backend


@contextmanager
def docker_containers(name, folder, tmp_path_factory):
    yield Backend(name, folder, ["--container-tag", image(tmp_path_factory)])


@contextmanager
def landlock(name, folder, tmp_path_factory):
    """Stock Ubuntu 24.04: no user namespaces, and the Landlock of Linux 6.8."""
    wrapper = [sys.executable, Path(__file__).with_name("without_namespaces.py")]
    environment = {"TAKEBACK_LANDLOCK_ABI": "4"}
    yield Backend(name, folder, ["--python", sys.executable], wrapper, environment=environment)


MAKERS = {
    "local": local,
    "ordinary-user": ordinary_user,
    "docker": docker_containers,
    "landlock": landlock,
}


def image(tmp_path_factory):
    """What `takeback build` makes of a small Debian, built once in a run."""
    if (
        not shutil.which("docker")
        or subprocess.run(["docker", "ps"], capture_output=True).returncode
    ):
        pytest.skip("there is no Docker daemon")
    shared = tmp_path_factory.getbasetemp()
    shared = shared.parent if "PYTEST_XDIST_WORKER" in os.environ else shared
    with open(shared / "image.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        dependencies, built = shared / "dependencies.txt", shared / "image.built"
        if not built.exists():
            subprocess.run([ROOT / "scripts/base-image", BASE], check=True)
            subprocess.run(["docker", "rmi", IMAGE], capture_output=True)
            dependencies.write_text('"six>=1.16,<2",\n')
            options = ["--tag", IMAGE, "--base", BASE, "--dependencies", dependencies]
            subprocess.run([BINARY, "build", *options], check=True)
            built.touch()
    return IMAGE


def docker(*arguments):
    return subprocess.check_output(["docker", *map(str, arguments)], text=True).strip()


def open_to_all(path):
    path.chmod(0o777)
    return path
