"""Saved sessions from the host's side: the tools, the flags, automatic saves and their store."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from conftest import ADA, BINARY, BO, eventually
from jupyter_client import KernelManager
from long_cells import CELL, run_on, until_ended
from notebooks import install_kernel
from package_index import write_wheel

from bench.client import connect, stdio

pytestmark = pytest.mark.usefixtures("automatic_saves")


class Store:
    def __init__(self, folder):
        self.folder, self.flags = folder, ["--session-store", folder]

    def command(self, *words):
        command = [BINARY, "sessions", *words, *self.flags]
        return subprocess.run(command, capture_output=True, text=True)

    def saves(self, *flags):
        return json.loads(self.command("list", "--json", *flags).stdout)

    def names(self, *flags):
        return [save["name"] for save in self.saves(*flags)]

    def files(self, extension):
        return sorted(self.folder.rglob(f"*.{extension}"))


@pytest.fixture
def store(tmp_path):
    (tmp_path / "store").mkdir()
    return Store(tmp_path / "store")


@pytest.fixture
def start(launch, store):
    return lambda *flags, **options: launch(*store.flags, *flags, **options)


def have_ended(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                return False
    return True


def stop(agent):
    processes = agent.processes()
    processes[0].terminate()
    eventually(lambda: have_ended(processes), seconds=120)


@contextmanager
def held_up(agent):
    """Keeps the server from doing anything about what happens to the process in front of it."""
    server = agent.server()
    server.suspend()
    try:
        eventually(lambda: server.status() == psutil.STATUS_STOPPED)
        yield
    finally:
        server.resume()


def resume_call(text):
    return json.loads(re.search(r'resume_session\(name=(".*?")\)', text)[1])


def test_a_save_is_resumed_by_several_servers_and_stays(start, store):
    first = start()
    first.run("n = 1; numbers = (i for i in range(9)); next(numbers)")
    first.ok("save_snapshot", name="early")
    first.run("n = 2", session=first.ok("fork_session").json["session"])
    assert first.ok("save_session", name="work").text.startswith("Session saved as 'work': 1 cell,")

    for agent in (start(), start()):
        reply = agent.ok("resume_session", name="work").text
        assert "Variables: n, numbers." in reply and "Branches: default.1." in reply
        assert "nothing to undo" in agent.error("undo")
        assert agent.run("n, next(numbers)") == "(1, 1)"
        assert agent.run("n", session="default.1") == "2"
        agent.ok("restore_snapshot", name="early")
    (listed,) = [it for it in agent.ok("session_state").json["saved"] if it["name"] == "work"]
    assert list(listed) == ["name", "saved_at", "cells", "bytes", "variables"]
    assert (listed["cells"], listed["variables"]) == (1, ["n", "numbers"])
    assert "is a branch" in agent.error("resume_session", name="work", session="default.1")
    assert store.command("show", "work").stdout.endswith(
        "# %%\nn = 1; numbers = (i for i in range(9)); next(numbers)\n"
    )


def test_what_a_resume_replaces_is_saved_first_and_the_handle_stays(start):
    agent = start()
    agent.run("n = 'saved'")
    agent.ok("save_session", name="work")
    other = agent.ok("new_session").json["session"]
    agent.run("n = 'replaced'", session=other)
    branch = agent.ok("fork_session", session=other).json["session"]

    reply = agent.ok("resume_session", name="work", session=other).text
    assert agent.run("n", session=other) == "'saved'"
    assert "went when its session resumed" in agent.fail("n", session=branch)
    before = re.search(r"held before is saved as '(.*)'", reply)[1]
    agent.ok("resume_session", name=before, session=other)
    assert agent.run("n", session=other) == agent.run("n", session=branch) == "'replaced'"


def test_a_running_cell_is_not_in_a_save_and_no_resume_ends_one(start, workspace):
    agent = start()
    agent.run("n = 1")
    branch = agent.ok("fork_session").json["session"]
    run_on(agent, "n = 2; print('began'); at('go')", session=branch)
    assert "was running is not in it" in agent.ok("save_session", name="work").text
    assert "a cell is running" in agent.error("resume_session", name="work")
    (workspace / "go").touch()
    agent.ok("wait_for_cell", session=branch, wait=120)
    assert agent.run("n", session=branch) == "2"
    agent.ok("resume_session", name="work")
    assert agent.run("n", session=branch) == "1"


def test_the_reply_of_a_cell_that_ended_unread_is_in_the_save(start, store, workspace):
    first = start("--session", "work")
    first.fail("1 / 0")
    run_on(first, "print('began'); at('go'); print('the result')")
    (workspace / "go").touch()
    until_ended(first)
    stop(first)

    second = start("--session", "work")
    text = second.ok("wait_for_cell").text
    assert "Cell 2 had ended" in text and text.endswith("the result")
    assert second.run("3") == second.ok("wait_for_cell").text == "3"
    assert "not saved to that name" in second.ok("close_session", session="default").text
    assert "# %% failed or interrupted\n1 / 0\n\n# %%\n" in store.command("show", "work").stdout


def test_another_sessions_save_is_not_lost_to_a_mistaken_name(start, store):
    first, second = start("--saved-sessions", 0), start("--saved-sessions", 0)
    first.run("n = 'work'")
    first.ok("save_session", name="work")
    assert "kept as" not in first.ok("save_session", name="work").text
    assert resume_call(second.error("save_session", name="work")) == "work"

    second.run("pass")
    kept = re.search(r"is kept as '(.*?)'", second.ok("save_session", name="work").text)[1]
    assert sorted(store.names()) == [kept, "work"]
    empty = re.search(r"is kept as '(.*?)'", first.ok("save_session", name="work").text)[1]
    assert empty in store.names()
    assert {save["name"] for save in first.ok("session_state").json["saved"]} == {kept, "work"}
    second.ok("resume_session", name=kept)
    assert second.run("n") == "'work'"


def test_a_bad_save_is_named_and_changes_nothing(start, store):
    agent = start("--saved-sessions", 0)
    agent.run("n = 1")
    agent.ok("save_session", name="../../work")
    agent.run("n = 2")
    for name, fault in [("", "1 to 80 bytes"), ("a\nb", "one line"), ("auto-1", "automatic")]:
        assert fault in agent.error("save_session", name=name)
    assert "Known: '../../work'" in agent.error("resume_session", name="work")

    (manifest,), (pack,) = store.files("save"), store.files("pack")
    most = pack.stat().st_size * 9 // 10
    for path, damage, fault in [
        (manifest, lambda data: data[:-9], "is cut off"),
        (manifest, lambda data: data.replace(b'["n"]', b'["m"]'), "does not match its hash"),
        (manifest, lambda data: data.replace(b"session 1", b"session 2"), "a later release"),
        (manifest, lambda data: b"\x80\x04pickle", "does not begin as takeback's do"),
        (pack, lambda data: data[:most], "is cut off"),
        (pack, lambda data: data[:99] + bytes(most - 99) + data[most:], "match its hash"),
    ]:
        whole = path.read_bytes()
        path.write_bytes(damage(whole))
        text = agent.error("resume_session", name="../../work")
        assert fault in text and "nothing was changed" in text
        assert agent.run("n") == "2" and path.read_bytes() == damage(whole)
        path.write_bytes(whole)
    assert "automatic saves are off" in agent.ok("resume_session", name="../../work").text
    assert agent.run("n") == "1"

    stop(agent)
    assert store.names() == ["../../work"]
    assert store.command("delete", "../../work").stdout == "Deleted '../../work'.\n"
    assert store.names() == store.files("pack") == []
    assert "no saved session named 'work'" in store.command("show", "work").stderr


def test_a_full_disk_keeps_the_earlier_save_and_automatic_saves_leave_it_alone(store, workspace):
    mount = 'mount -t tmpfs -o size=200m small "$0" && exec "$@"'
    small_disk = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", mount]
    flags = ["--python", sys.executable, "--workspace", workspace, "--sandbox", "none"]
    with connect(stdio([*small_disk, store.folder, BINARY, "mcp", *flags, *store.flags])) as agent:
        agent.run("n = 1")
        agent.ok("save_session", name="work")
        filler = Path(f"/proc/{agent.pid}/root{store.folder}/filler")
        with open(filler, "wb", buffering=0) as file, pytest.raises(OSError, match="No space"):
            while True:
                file.write(bytes(1 << 20))
        agent.run("n = 2")
        assert "is full" in agent.error("save_session", name="work")
        filler.unlink()

        refusal = agent.error("resume_session", name="work")
        assert "could not be saved first" in refusal and "under 2 GB" in refusal
        assert agent.run("n") == "2"
        other = agent.ok("new_session").json["session"]
        agent.ok("resume_session", name="work", session=other)
        assert agent.run("n", session=other) == "1"


def test_no_cell_or_transfer_reaches_the_store(launch, workspace, tmp_path):
    store = Store(workspace / "store")
    agent = launch(*store.flags, "--allowed-dir", tmp_path)
    agent.run("secret = 1")
    agent.ok("save_session", name="work")
    manifest = store.folder / "v1/local/saves/work.save"
    assert not any(path.stat().st_mode & 0o077 for path in [store.folder / "v1", manifest])
    inside = str(manifest.relative_to(workspace))
    agent.fail(f"open({inside!r})")
    agent.error("read_file", relpath=inside)
    agent.error("upload_file", relpath="copy", local_path=str(manifest))
    agent.run("!touch empty")
    agent.error("download_file", relpath="empty", local_path=str(manifest))
    assert "work" in store.names()

    command = [BINARY, "mcp", *store.flags, "--workspace", store.folder / "v1"]
    done = subprocess.run(command, input="", capture_output=True, text=True)
    assert done.returncode == 1 and "lies in the store" in done.stderr


def test_a_quiet_session_is_saved_and_survives_the_kill_of_the_server_itself(start, store):
    agent = start()
    agent.run("n = 41")
    eventually(store.names, seconds=120)
    processes = agent.processes()
    agent.server().kill()
    eventually(lambda: have_ended(processes))

    agent = start()
    agent.ok("resume_session", name=resume_call(agent.call(CELL, code="n").notes))
    assert agent.run("n + 1") == "42"


def as_claude_code(front):
    os.kill(front, signal.SIGINT)
    os.kill(front, signal.SIGKILL)


def as_codex(front):
    os.killpg(front, signal.SIGTERM)
    os.killpg(front, signal.SIGKILL)


@pytest.mark.parametrize("end", [as_claude_code, as_codex])
def test_a_save_outlasts_the_clients_kill_and_the_next_server_waits_for_it(start, end):
    first = start("--session", "work")
    first.run("n = 1")
    run_on(first, "n = 2; print('began'); at('never')")
    processes, lines = first.processes(), []

    async def hear(_progress, _total, line):
        lines.append(line)

    with held_up(first):
        end(first.pid)
        eventually(lambda: have_ended(processes[:1]))
        call = start("--session", "work").start(CELL, progress=hear, code="n")
        eventually(lambda: "Waiting for another server to finish its save" in lines)
    assert call.result().text == "1" and "Resumed 'work'" in call.result().notes
    eventually(lambda: have_ended(processes))


def test_a_new_server_starts_clean_and_points_to_what_was_left(start, store, tmp_path):
    first = start()
    first.run("from fractions import Fraction; import json; n = 1")
    first.ok("save_snapshot", name="early")
    branch = first.ok("fork_session").json["session"]
    other, closed, _unused = (first.ok("new_session").json["session"] for _ in range(3))
    for session in (other, closed):
        first.run("m = 2", session=session)
    first.ok("close_session", session=closed)
    stop(first)
    names = {save["session"]: save["name"] for save in store.saves()}
    assert sorted(names) == ["default", other]

    agent = start()
    missed = agent.call(CELL, code="n")
    assert resume_call(missed.notes) == names["default"]
    assert missed.notes.endswith(*missed.result.structured_content["notes"])
    for code in ("json", "Fraction", "never_there"):
        assert agent.call(CELL, code=code).notes == ""
    assert resume_call(agent.error("restore_snapshot", name="early")) == names["default"]
    assert resume_call(agent.fail("1", session=branch)) == names["default"]
    assert resume_call(agent.fail("1", session=other)) == names[other]
    assert start(workspace=tmp_path / "elsewhere").call(CELL, code="n").notes == ""


def test_a_named_session_has_one_server_until_that_resumes_another(start, store):
    first = start("--session", "work")
    first.run("n = 'other'")
    first.ok("save_session", name="other")
    first.run("n = 'work'")
    second, holder = start("--session", "work"), f"process id {first.server().pid} "
    assert holder in second.fail("n")
    assert holder in store.command("delete", "work").stderr

    assert "not saved to 'work'" in first.ok("resume_session", name="other").text
    first.run("n = 'later'")
    eventually(lambda: second.call(CELL, code="n").text == "'work'")
    assert "is the --session of" in first.error("save_session", name="work")
    stop(first)
    second.ok("save_session", name="work")
    assert "saved as 'auto-" in second.ok("resume_session", name="work").text
    second.run("n = 'after its own resume'")
    stop(second)
    assert start("--session", "work").run("n") == "'after its own resume'"


def test_the_oldest_automatic_saves_give_way_to_the_budget(start, store):
    noise = "import os; noise = os.urandom(64 << 20)"
    first = start("--session", "named")
    first.run(noise)
    stop(first)
    budget = store.saves()[0]["bytes"] + (8 << 20)
    for name in ("older", "newer"):
        agent = start("--saved-sessions", budget)
        agent.run(f"{noise}; {name} = 1")
        stop(agent)
    assert [save["variables"] for save in store.saves()] == [["noise", "newer"], ["noise"]]
    assert sum(pack.stat().st_size for pack in store.files("pack")) < 2 * budget


def test_a_save_keeps_its_python_environment_and_resumes_on_it(start, store, tmp_path):
    environment = {"XDG_DATA_HOME": str(tmp_path / "data")}
    wheel = write_wheel(tmp_path, "tinker", "1.0")
    agent = start("--session", "work", "--with", wheel, environment=environment)
    agent.run("n = 1")
    stop(agent)
    environments = tmp_path / "data/takeback/environments"

    def after_a_year():
        for lock in environments.glob("*.lock"):
            lock.write_text("unused\n")
            os.utime(lock, (time.time() - 365 * 86400,) * 2)
        alone = {**environment, "PATH": str(tmp_path / "no-docker")}
        subprocess.run([BINARY, "cleanup"], env=alone, check=True, capture_output=True)
        return list(environments.glob("*/ready"))

    assert after_a_year()
    agent = start("--session", "work", environment=environment)
    assert agent.run("import tinker; n, tinker.VERSION") == "(1, '1.0')"
    stop(agent)
    store.command("delete", "work")
    assert not after_a_year()


def test_an_idle_session_comes_back_by_itself_on_any_server_for_its_own_grant(
    serve, store, token_file
):
    flags = [*store.flags, "--token-file", token_file]
    first, second = serve(*flags, "--idle-timeout", "2s"), serve(*flags)
    with first.connect(ADA) as ada:
        # A sandbox that goes idle before its first cell has nothing to save, and expires.
        session = ada.ok("new_session").json["session"]
        eventually(
            lambda: not ada.call(CELL, code="n = 1\n!echo kept >a", session=session).is_error
        )
        branch = ada.ok("fork_session", session=session).json["session"]
        eventually(lambda: first.metrics(ADA)["sandboxes"] == 0, seconds=120)
        reply = ada.ok(CELL, code="n += 1; n", session=branch)
        assert reply.text == "2" and "Resumed" in reply.notes
        eventually(lambda: first.metrics(ADA)["sandboxes"] == 0, seconds=120)

        with second.connect(BO) as bo:
            assert "resume_session" not in bo.fail("n", session=session)
            assert bo.ok("session_state").json["saved"] == store.names() == []
            (name,) = store.names("--grant", "ada")
            assert "No saved session" in bo.error("resume_session", name=name)
        with second.connect(ADA) as elsewhere:
            assert elsewhere.run("n += 1; n", session=branch) == "3"
            assert elsewhere.run("!cat a", session=session) == "kept"
        assert f"process id {second.process.pid} " in ada.fail("n", session=branch)

        second.process.terminate()
        assert second.process.wait(120) == 0
        assert ada.run("n", session=branch) == "3"
        ada.ok("close_session", session=session)
        assert "Unknown session" in ada.fail("n", session=session)


def test_a_jupyter_kernel_is_saved_as_it_shuts_down(start, store, workspace, tmp_path, monkeypatch):
    install_kernel(tmp_path / "jupyter", "--python", sys.executable, *store.flags, check=True)
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "jupyter"))
    manager = KernelManager(kernel_name="takeback", transport="ipc", ip=str(tmp_path / "k"))
    manager.start_kernel(cwd=workspace)
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(120)
        client.execute_interactive("n = 7", timeout=120)
        client.shutdown()
        assert manager.provisioner.process.wait(120) == 0
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)

    agent = start()
    agent.ok("resume_session", name=resume_call(agent.call(CELL, code="n").notes))
    assert agent.run("n") == "7"
