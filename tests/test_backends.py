"""What holds on every back end."""

import os
import select
import socket
import subprocess
import uuid
from contextlib import ExitStack, suppress

import backends
import psutil
import pytest
from conftest import eventually
from long_cells import run_on
from package_index import serve_index

# `refused(action)` says whether it fails with an error from the operating system.
REFUSED = """
import os, socket
def refused(action):
    try:
        action()
    except OSError:
        return True
    return False
"""


@pytest.fixture(scope="module", params=backends.MAKERS)
def backend(request, tmp_path_factory):
    with backends.set_up(request.param, tmp_path_factory) as backend:
        yield backend


@pytest.fixture
def folder(backend):
    return backend.new_folder()


@pytest.fixture
def start(backend):
    with ExitStack() as stack:
        yield lambda *flags, **more: stack.enter_context(backend.connect(*flags, **more))


def test_state_and_threads_come_back_after_a_crash_or_a_hang(start):
    agent = start()
    agent.run("from concurrent.futures import ThreadPoolExecutor as T\npool, n = T(1), 41")
    agent.run("pool.submit(int).result()")
    agent.crash("n = 0")
    assert "State restored" in agent.fail("n = 0; sum(range(10**13))", timeout=2)
    assert agent.run("pool.submit(lambda: n + 1).result()") == "42"


def test_a_cell_runs_on_and_is_looked_into_and_interrupted(start):
    agent = start()
    run_on(agent, "x = 41; print('began'); at('never')")
    assert "\n42" in agent.ok("wait_for_cell", wait=0, evaluate="x + 1").notes
    assert "interrupted by interrupt_cell" in agent.error("interrupt_cell")
    assert agent.run("x") == "41"


def test_snapshots_undo_branches_and_reset(start):
    agent = start()
    agent.run("sizes = [4]")
    agent.ok("save_snapshot", name="s")
    agent.run("sizes.append(9)")
    branch = agent.ok("fork_session").json["session"]
    agent.ok("restore_snapshot", name="s")
    assert (agent.run("sizes"), agent.run("sizes", session=branch)) == ("[4]", "[4, 9]")
    agent.ok("reset")
    agent.ok("undo")
    assert agent.run("sizes") == "[4]"


def test_files_go_in_and_come_out(start, folder):
    agent = start("--allowed-dir", folder)
    content = os.urandom(3 << 20)
    (folder / "in.bin").write_bytes(content)
    agent.ok("upload_file", relpath="data/in.bin", local_path=str(folder / "in.bin"))
    agent.run("open('out.bin', 'wb').write(open('data/in.bin', 'rb').read()[::-1])")
    agent.ok("download_file", relpath="out.bin", local_path=str(folder / "out.bin"))
    assert (folder / "out.bin").read_bytes() == content[::-1]


def test_cells_can_read_what_was_set_aside_and_cannot_change_it(start):
    agent = start()
    agent.run(REFUSED + "import shutil")
    agent.run("open('out.txt', 'w').write('results')")
    folder = agent.ok("undo", files=True).text.rpartition("set aside in ")[2].split()[0]
    agent.run(f"folder = {folder!r}; copy = folder + 'out.txt'\n!rm -rf * .takeback")
    for action in [
        "open(copy, 'a')",
        "os.truncate(copy, 0)",
        "os.remove(copy)",
        "os.link(copy, 'link')",
        "os.rename(copy, folder + 'other')",
        "shutil.rmtree(folder)",
    ]:
        assert agent.run(f"refused(lambda: {action})") == "True", action
    assert agent.run("open(copy).read()") == "'results'"
    assert agent.ok("read_file", relpath=folder + "out.txt").text == "results"


def test_ordinary_programs_find_what_they_expect(start):
    agent = start()
    text = agent.run("""
import getpass, multiprocessing, os, pathlib, ssl, tempfile
(pathlib.Path.home() / "note").write_text("x")
with tempfile.TemporaryFile(), multiprocessing.get_context("spawn").Pool(1) as pool:
    print(pool.map(abs, [-1]), os.cpu_count(), bool(getpass.getuser()))
!cat <(echo piped) > /dev/null && echo done
""")
    assert text == f"[1] {os.cpu_count()} True\ndone"


def test_pip_installs_from_the_hosts_index_and_outlives_reset(start, folder):
    with serve_index(folder, [("tinker", "1.0")]) as index:
        agent = start(environment={"PIP_INDEX_URL": index})
        assert agent.run("!pip install -q tinker\nimport tinker; tinker.VERSION") == "'1.0'"
    agent.ok("reset")
    assert agent.run("!tinker\nimport tinker") == "1.0"
    other = agent.ok("new_session").json["session"]
    assert "ModuleNotFoundError" in agent.fail("import tinker", session=other)


def test_variables_and_binds_reach_cells(start, folder):
    (folder / "cells.env").write_text("FROM_FILE='two words'\nBOTH=file\n")
    for name in ("given", "results"):
        (folder / name).mkdir()
        backends.open_to_all(folder / name)
    (folder / "given/table.csv").write_text("a,b")
    agent = start(
        *("--container-env-file", folder / "cells.env", "--container-env-var", "BOTH=flag=1"),
        *("--container-bind", f"{folder}/given:given:ro"),
        *("--container-bind", f"{folder}/results:results"),
    )
    agent.run(REFUSED)
    assert agent.run("os.getenv('FROM_FILE'), os.getenv('BOTH')") == "('two words', 'flag=1')"
    assert agent.run("refused(lambda: open('given/new', 'w'))") == "True"
    agent.run("!cp given/table.csv results/")
    assert (folder / "results/table.csv").read_text() == "a,b"


def test_the_hosts_files_variables_processes_and_servers_are_out_of_reach(backend, start, folder):
    secret = uuid.uuid4().hex
    for place in (backend.home, folder):
        (place / "secret").write_text(secret)
    with (
        socket.create_server(("127.0.0.1", 0)) as first,
        socket.create_server(("127.0.0.1", 0)) as second,
        socket.create_server(str(folder / "socket"), family=socket.AF_UNIX) as named,
        socket.create_server(f"\0{secret}", family=socket.AF_UNIX) as abstract,
    ):
        backends.open_to_all(folder / "socket")
        agent = start(environment={"HOST_SECRET": secret})
        agent.run(REFUSED)
        # The sandbox has its own loopback, where its proxy may have drawn the same number.
        proxy = agent.run("print(os.environ['TAKEBACK_PROXY_PORT'])")
        port = second if first.getsockname()[1] == int(proxy) else first
        # Under Landlock, the server is the one process that shares the cells' view of ids.
        with open(f"/proc/{backend.server().pid}/status") as status:
            server = next(line.split()[-1] for line in status if line.startswith("NSpid"))
        for action in [
            f"open('{backend.home}/secret')",
            f"open('{folder}/secret')",
            f"open('{folder}/new', 'w')",
            f"os.listdir('{backend.home}')",
            f"open('/proc/{server}/environ').read()",
            f"os.listdir('/proc/{server}/root{folder}')",
            f"socket.create_connection({port.getsockname()})",
            f"socket.socket(socket.AF_UNIX).connect('{folder}/socket')",
            f"socket.socket(socket.AF_UNIX).connect('\\0{secret}')",
        ]:
            assert agent.run(f"refused(lambda: {action})") == "True", action
        assert select.select([port, named, abstract], [], [], 0)[0] == []
    assert secret not in agent.run("!env; cat /proc/*/environ")
    assert " mcp " not in agent.run("!cat /proc/*/cmdline | tr '\\0' ' '")


def test_a_cell_has_no_privileges_and_cannot_change_its_programs(start):
    agent = start()
    agent.run(REFUSED + "import ctypes, sys, IPython")
    status = agent.run("!grep -E '^(CapEff|NoNewPrivs|Seccomp):' /proc/self/status").split()
    assert status[1::2] == ["0" * 16, "1", "2"]
    for action in [
        "open(IPython.__file__, 'a')",
        "open(os.__file__, 'a')",
        "open('/etc/shadow')",
        "os.kill(-1, 0)",
        "socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 9)",
    ]:
        assert agent.run(f"refused(lambda: {action})") == "True", action
    assert "not permitted" in agent.run("!unshare --user true")


def test_the_memory_and_process_limits_cost_one_cell(start):
    agent = start("--memory", "256M", "--max-processes", "64")
    agent.run("import subprocess, time; kept = 7")
    assert "Out of memory" in agent.fail("hog = [b'x' * 2**24 for _ in range(64)]; time.sleep(60)")
    text = agent.fail("for _ in range(100): subprocess.Popen(['sleep', '60'])\ntime.sleep(60)")
    assert "processes" in text and "State restored" in text
    assert agent.run("kept") == "7"


@pytest.mark.parametrize("ending", ["the client leaves", "the server is killed"])
def test_nothing_outlives_the_server(backend, ending):
    mark = f"600.{uuid.uuid4().int % 10**9}"
    with backend.connect() as agent:
        agent.run(f"!setsid sleep {mark} >/dev/null 2>&1 &")
        sleeper = eventually(lambda: _find(["sleep", mark]))
        supervisor = next(p for p in sleeper.parents() if p.cmdline()[1:] == ["supervisor"])
        server = backend.server()
        ours = [supervisor, *supervisor.children(recursive=True), *server.children(recursive=True)]
        if ending == "the server is killed":
            agent.start("execute_ipython_cell", code="sum(range(10**13))")
            server.kill()
    eventually(lambda: not any(map(_is_alive, ours)))
    if backend.name != "docker":
        eventually(lambda: not os.listdir(backend.scratch))


def test_a_killed_sandbox_loses_its_state_and_keeps_its_files(start):
    agent = start()
    mark = f"600.{uuid.uuid4().int % 10**9}"
    agent.run("lost = 1\n!echo kept > note")
    running = agent.start("execute_ipython_cell", code=f"!sleep {mark}")
    sleeper = eventually(lambda: _find(["sleep", mark]))
    next(p for p in sleeper.parents() if p.cmdline()[1:] == ["supervisor"]).kill()
    assert running.result().is_error and "state is lost" in running.result().text
    assert agent.run("!cat note\n'lost' in globals()") == "kept\nFalse"


def test_the_doctor_finds_snapshots_working(backend):
    command = backend.command("doctor", "--network", "none")
    report = subprocess.check_output(command, text=True)
    assert "ok   snapshots  variables and threads came back" in report
    is_weaker = "refuses user namespaces" in report and "For the full sandbox" in report
    assert is_weaker == (backend.name == "landlock")


def _find(command):
    found = psutil.process_iter(["cmdline"])
    return next((process for process in found if process.info["cmdline"] == command), None)


def _is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
