"""End-to-end tests: the built binary, driven by the official MCP client."""

import os
import sys
import time
from contextlib import ExitStack

import pytest
from servers import threaded_server

from bench.client import binary, connect, stdio
from bench.server import serving

BINARY = binary("debug")
ADA, BO = "the-token-of-the-first", "the-token-of-the-second"


@pytest.fixture(scope="session", autouse=True)
def data_folder(tmp_path_factory):
    """Keeps environments and default workspaces out of the developer's own data folder."""
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("data"))
    # Or every server would write a save as it stops, and other tests' replies would mention it.
    os.environ["TAKEBACK_SAVED_SESSIONS"] = "0"


@pytest.fixture
def automatic_saves(monkeypatch):
    """Leaves automatic saves on, as they are by default, in the servers that this test starts."""
    monkeypatch.delenv("TAKEBACK_SAVED_SESSIONS")


@pytest.fixture
def workspace(tmp_path):
    folder = tmp_path / "workspace"
    folder.mkdir()
    return folder


@pytest.fixture
def launch(workspace):
    """Starts `takeback mcp` with more flags, on the tests' own Python, and connects to it."""
    with ExitStack() as stack:

        def start(*flags, python=sys.executable, workspace=workspace, environment=None, **client):
            command = [BINARY, "mcp", *flags]
            command += ["--python", python] if python else []
            command += ["--workspace", workspace] if workspace else []
            return stack.enter_context(connect(stdio(command, environment or {}), **client))

        yield start


@pytest.fixture
def agent(launch):
    return launch()


@pytest.fixture
def serve():
    """Starts `takeback serve` with more flags, on the tests' own Python and with no pool."""
    with ExitStack() as stack:

        def start(*flags, pool=0):
            command = [BINARY, "serve", "--python", sys.executable, "--pool", pool, *flags]
            return stack.enter_context(serving(command))

        yield start


@pytest.fixture
def listen():
    """Starts a `threaded_server`, which lasts as long as the test."""
    with ExitStack() as stack:
        yield lambda *given, **named: stack.enter_context(threaded_server(*given, **named))


@pytest.fixture
def token_file(tmp_path):
    """Two grants, whose tokens are ADA and BO."""
    path = tmp_path / "tokens"
    path.write_text(f"ada:{ADA}\nbo:{BO}\n")
    return path


@pytest.fixture(scope="session")
def cad_server(tmp_path_factory):
    """One server for all the CAD tests, since importing build123d takes seconds."""
    workspace, library = (tmp_path_factory.mktemp(name) for name in ("models", "parts"))
    flags = ["--python", sys.executable, "--workspace", workspace, "--library", library]
    flags += ["--allowed-dir", tmp_path_factory.getbasetemp(), "--exec-timeout", 100]
    with connect(stdio([BINARY, "mcp", "--toolsets", "cad", *flags])) as agent:
        agent.workspace, agent.library = workspace, library
        agent.execute = lambda code, **more: agent.ok("execute", code=code, **more).text
        agent.execute_failing = lambda code, **more: agent.error("execute", code=code, **more)
        yield agent


@pytest.fixture
def cad(cad_server):
    """A clean CAD session that has imported build123d."""
    cad_server.ok("reset")
    assert cad_server.execute("from build123d import *") == "OK"
    return cad_server


def eventually(check, seconds=30):
    """Waits until `check` returns something true, and returns that."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


def bring_down(agent, workspace):
    """Lets go the background work that waits for the file `go`, and waits until Python has ended."""
    (kernel,) = eventually(lambda: len(found := agent.kernels()) == 1 and found)
    (workspace / "go").touch()
    eventually(lambda: not kernel.is_running())
