"""`takeback serve`: MCP over HTTP, grants, and the life of a sandbox."""

import json
import os
import signal
import subprocess
from contextlib import suppress

import psutil
import pytest
from conftest import ADA, BINARY, BO, eventually
from mcp import types

CELL = "execute_ipython_cell"
ERAS = ["legacy", "2026-07-28"]
WAIT = (
    "open('began', 'w').close()\nimport os, time\nwhile not os.path.exists('go'): time.sleep(.02)"
)


def begin_waiting(server, agent, before="", after="", token="", **arguments):
    """Starts a cell that runs until the file `go` is uploaded, and returns once it is running."""
    call = agent.start(CELL, code=f"{before}\n{WAIT}\n{after}", **arguments)
    eventually(lambda: server.request("GET", "/files/began", token).is_success)
    return call


def kill_sandboxes(server):
    """Kills the supervisor of each sandbox that this server started."""
    supervisors = []
    for each in server.processes():
        with suppress(psutil.NoSuchProcess):
            supervisors += [each] if each.cmdline()[1:] == ["supervisor"] else []
    assert supervisors
    for supervisor in supervisors:
        supervisor.kill()
    eventually(lambda: not any(map(is_alive, supervisors)))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("era", ERAS)
def test_state_snapshots_and_branches_work_and_outlast_the_connection(serve, era):
    server = serve()
    with server.connect(mode=era) as agent:
        assert CELL in [tool.name for tool in agent.tools()]
        agent.run("x = 1")
        agent.crash("x = 2")
        branch = agent.ok("fork_session").json["session"]
        agent.run("x += 10", session=branch)
    with server.connect(mode=era) as agent:
        assert (agent.run("x"), agent.run("x", session=branch)) == ("1", "11")


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.parametrize("wants_progress", [False, True])
def test_a_cancelled_cell_is_taken_back(serve, era, wants_progress):
    server, lines = serve(), []

    async def note(progress, total, message):
        lines.append(message)

    with server.connect(mode=era) as agent:
        agent.run("x = 1")
        before = "x = 2; print('working', flush=True)"
        call = begin_waiting(server, agent, before, progress=note if wants_progress else None)
        if wants_progress:
            eventually(lambda: "working" in lines)
        call.cancel()
        assert agent.run("x") == "1"
    assert server.metrics()[f'tool_calls_total{{tool="{CELL}",outcome="cancelled"}}'] == 1


@pytest.mark.parametrize("era", ERAS)
def test_a_person_approves_a_call_through_the_client(serve, tmp_path, era):
    policy, asked = tmp_path / "policy.json", []
    rules = {CELL: {"action": "require_approval"}}
    policy.write_text(json.dumps({"version": "1", "default": "deny", "tools": rules}))

    async def approve(context, question):
        asked.append(question.message)
        return types.ElicitResult(action="accept", content={"approve": True})

    server = serve("--policy", policy, "--state-dir", tmp_path / "state")
    with server.connect(mode=era, elicitation_callback=approve) as agent:
        assert agent.run("6 * 7") == "42"
    assert len(asked) == 1 and "6 * 7" in asked[0]


@pytest.mark.parametrize("names_workspace", [False, True])
def test_grants_share_nothing(serve, token_file, workspace, names_workspace):
    flags = ["--workspace", workspace] if names_workspace else []
    server = serve("--token-file", token_file, *flags, pool=1)
    with server.connect(ADA) as ada, server.connect(BO) as bo:
        ada.run("x = 1; open('hers.txt', 'w').close()")
        handles = [ada.ok(tool).json["session"] for tool in ("new_session", "fork_session")]

        assert "NameError" in bo.fail("x")
        assert "File not found" in bo.error("read_file", relpath="hers.txt")
        assert server.request("GET", "/files/hers.txt", BO).status_code == 404
        for handle in handles:
            unknown = f"Unknown session '{handle}'. Known sessions: default."
            assert bo.fail("1", session=handle) == unknown
            assert bo.error("close_session", session=handle) == unknown
            assert unknown in server.request("GET", f"/files/a?session={handle}", BO).text
            assert ada.run("1", session=handle) == "1"
    assert (workspace / "ada/hers.txt").exists() == names_workspace


def test_a_protocol_session_is_no_use_to_another_grant(serve, token_file):
    server = serve("--token-file", token_file)

    def send(token, method, headers, **params):
        message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        headers = {"Accept": "application/json, text/event-stream", **headers}
        return server.request("POST", "/mcp", token, headers, json=message)

    client = {"name": "test", "version": "1"}
    hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client}
    hers = {"Mcp-Session-Id": send(ADA, "initialize", {}, **hello).headers["Mcp-Session-Id"]}
    assert send(BO, "ping", hers).status_code == 404
    server.request("DELETE", "/mcp", BO, hers)
    assert send(ADA, "ping", hers).status_code == 200
    server.request("DELETE", "/mcp", ADA, hers)
    assert send(ADA, "ping", hers).status_code == 404


def test_no_transfer_reaches_a_token_file_in_an_allowed_folder(serve, token_file, tmp_path):
    (tmp_path / "other").write_text("visible")
    with serve("--token-file", token_file, "--allowed-dir", tmp_path).connect(ADA) as agent:
        agent.ok("upload_file", relpath="a", local_path=str(tmp_path / "other"))
        for tool in ("upload_file", "download_file"):
            refusal = agent.error(tool, relpath="a", local_path=str(token_file))
            assert "not within allowed" in refusal


def test_each_grant_has_its_own_notebook(serve, token_file, workspace):
    server = serve("--token-file", token_file, "--workspace", workspace, "--toolsets", "notebook")
    for token, name in [(ADA, "ada"), (BO, "bo")]:
        with server.connect(token) as agent:
            agent.ok("insert_and_execute_cell", content=f"{name} = 1")
    for name in ("ada", "bo"):
        cells = json.loads((workspace / name / "notebook.ipynb").read_text())["cells"]
        assert [cell["source"] for cell in cells] == [[f"{name} = 1"]]


def test_transfers_have_no_host_folder_by_default(serve, tmp_path):
    (tmp_path / "a").write_text("1")
    with serve().connect() as agent:
        refusal = agent.error("upload_file", relpath="a", local_path=str(tmp_path / "a"))
    assert "not within allowed directories" in refusal


def test_tokens_are_changed_without_a_restart(serve, token_file):
    server = serve("--token-file", token_file)
    server.request("POST", "/files/a", ADA, content=b"hers")

    def replace(text):
        """In one step, since the server takes an empty file for one with no tokens."""
        token_file.with_name("new").write_text(text)
        token_file.with_name("new").replace(token_file)

    replace("ada:her-second-long-token\n")
    eventually(lambda: server.request("GET", "/metrics", ADA).status_code == 401)
    assert server.request("GET", "/metrics", BO).status_code == 401
    replace("a mistake\n")
    eventually(lambda: "line 1" in server.log)
    assert server.request("GET", "/files/a", "her-second-long-token").text == "hers"
    replace("# nobody\n")
    eventually(
        lambda: server.request("GET", "/metrics", "her-second-long-token").status_code == 401
    )


def test_a_new_session_comes_from_the_pool_which_fills_again(serve):
    server = serve(pool=1)
    with server.connect() as agent:
        numbers = set()
        for _ in range(2):
            eventually(lambda: server.metrics()["sandboxes_warm"] == 1)
            session = agent.ok("new_session").json["session"]
            assert "NameError" in agent.fail("random", session=session)
            numbers.add(agent.run("import random; random.random()", session=session))
            agent.ok("close_session", session=session)
    metrics = server.metrics()
    assert (len(numbers), metrics["sandboxes"]) == (2, 0)
    assert metrics['sandbox_starts_total{start="warm"}'] == 2


def test_a_sandbox_that_died_in_the_pool_is_not_handed_out(serve):
    server = serve(pool=1)
    eventually(lambda: server.metrics()["sandboxes_warm"] == 1)
    kill_sandboxes(server)
    eventually(lambda: server.metrics()["sandboxes_warm"] == 0)
    with server.connect() as agent:
        assert agent.run("1") == "1"


def test_an_idle_session_expires_and_its_next_call_says_so(serve):
    server = serve("--idle-timeout", "3s")
    with server.connect() as agent:
        agent.run("x = 1; open('kept.txt', 'w').write('kept')")
        branch = agent.ok("fork_session").json["session"]
        eventually(lambda: server.metrics()["sandboxes_expired_total"] == 1)
        eventually(lambda: not any(map(is_alive, server.processes()[1:])))

        # A transfer that the agent does not see must not use up the news.
        assert server.request("GET", "/files/kept.txt").text == "kept"
        assert "state is lost" in agent.fail("x", session=branch)
        assert agent.fail("x").startswith("The session expired after 3 s without a call")
        assert agent.run("'x' in dir(), open('kept.txt').read()") == "(False, 'kept')"


def test_a_running_cell_is_not_idle(serve):
    with serve("--idle-timeout", "1s").connect() as agent:
        assert agent.run("import time; time.sleep(2.5); 'done'") == "'done'"


def test_an_expired_session_frees_its_place(serve):
    server = serve("--idle-timeout", "1s", "--max-sessions", 2, "--max-total-sessions", 1)
    with server.connect() as agent:
        first = agent.ok("new_session").json["session"]
        eventually(lambda: server.metrics()["sandboxes"] == 0)
        assert agent.ok("new_session").json["session"] != first
        assert "expired" in agent.fail("1", session=first)


def test_sandboxes_are_limited_for_each_grant_and_in_all(serve, token_file):
    server = serve("--token-file", token_file, "--max-sessions", 2, "--max-total-sessions", 2)
    with server.connect(ADA) as ada, server.connect(BO) as bo:
        ada.run("x = 1")
        session = ada.ok("new_session").json["session"]
        assert "(--max-sessions)" in ada.error("new_session")
        assert "The server is full" in bo.error("new_session")
        assert "The server is full" in bo.fail("1")
        assert server.request("GET", "/files/a", BO).status_code == 503

        ada.ok("close_session", session=session)
        assert (bo.run("2"), ada.run("x")) == ("2", "1")


def test_a_killed_sandbox_is_reported_once_and_the_next_call_works(serve):
    server = serve()
    with server.connect() as agent:
        call = begin_waiting(server, agent, "x = 1")
        kill_sandboxes(server)
        assert call.result().is_error and "state is lost" in call.result().text
        assert agent.run("import os; 'x' in dir(), os.path.exists('began')") == "(False, True)"

        kill_sandboxes(server)
        assert server.request("GET", "/files/began").status_code == 410
        assert "state is lost" in agent.fail("1")
        assert agent.run("1") == "1"
    assert server.metrics()["sandboxes_lost_total"] == 2


@pytest.mark.parametrize("era", ERAS)
def test_a_stop_lets_a_running_call_finish_and_leaves_nothing(serve, workspace, era):
    server = serve("--workspace", workspace, "--stop-timeout", "5m", pool=1)
    with server.connect(mode=era) as agent:
        agent.tools()
        call = begin_waiting(server, agent, after="'finished'")
        processes = server.processes()
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: server.request("GET", "/healthz").status_code == 503)
        assert "stopping" in server.request("GET", "/files/began").text

        (workspace / "go").touch()
        assert call.result().text == "'finished'"
        assert server.process.wait(60) == 0
    eventually(lambda: not any(map(is_alive, processes)))


def test_a_stop_ends_a_call_that_runs_too_long(serve):
    server = serve("--stop-timeout", "0.2")
    with server.connect() as agent:
        call = begin_waiting(server, agent)
        server.process.terminate()
        assert call.result().is_error and "closed while this call ran" in call.result().text
        assert server.process.wait(60) == 0


def test_sandboxes_do_not_outlive_a_killed_server(serve):
    server = serve(pool=1)
    eventually(lambda: server.metrics()["sandboxes_warm"] == 1)
    processes = server.processes()
    server.process.kill()
    eventually(lambda: not any(map(is_alive, processes)))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--listen", "0.0.0.0:0"], "needs --token-file"),
        (["--listen", "127.0.0.1"], "expected an address such as"),
        (["--token-file", "missing"], "cannot use 'missing' as --token-file"),
        (["--token-file", os.devnull], "holds no token"),
        (["--token-file", "comments"], "holds no token"),
        (["--token-file", "tokens", "--workspace", "all", "--allowed-dir", "."], "overlaps"),
        (["--token-file", "tokens", "--notebook", "a.ipynb"], "share one notebook"),
        (["--idle-timeout", "soon"], "expected a time such as"),
        (["--allowed-origin", "example.com"], "expected a scheme and a host"),
    ],
)
def test_bad_flags_are_refused_at_start(token_file, flags, expected):
    token_file.with_name("comments").write_text("# nobody yet\n")
    command = [BINARY, "serve", *flags]
    ended = subprocess.run(
        command, cwd=token_file.parent, capture_output=True, text=True, timeout=60
    )
    assert ended.returncode != 0 and expected in ended.stderr
