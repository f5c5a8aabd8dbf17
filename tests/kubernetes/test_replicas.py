"""Sessions across restarts and replicas of `takeback serve`."""

import time
from contextlib import ExitStack, suppress

import pytest
from conftest import BINARY, eventually
from long_cells import read_until, run_on, until_ended

from bench.server import serving

from .cells import ATTACHED, ENDLESS, FIND_ATTACHED

TOKENS = {"ann": "ann-" * 8, "bob": "bob-" * 8}


@pytest.fixture
def replica(image, pods, tmp_path):
    """Starts a server. Its `agent` connects as a grant."""
    tokens = tmp_path / "tokens"
    tokens.write_text("".join(f"{name}:{token}\n" for name, token in TOKENS.items()))
    with ExitStack() as stack:

        def start(*flags):
            command = [BINARY, "serve", "--sandbox=kubernetes", f"--container-tag={image}"]
            server = stack.enter_context(serving([*command, "--token-file", tokens, *flags]))
            server.agent = lambda name="ann": stack.enter_context(server.connect(TOKENS[name]))
            return server

        yield start


def new_session(agent):
    return agent.ok("new_session").json["session"]


@pytest.mark.parametrize("stop", ["terminate", "kill"])
def test_a_session_outlives_its_server(replica, stop):
    first = replica()
    with first.connect(TOKENS["ann"]) as agent:
        agent.run("x = 'default'")
        session = new_session(agent)
        agent.run("x = 1; open('note', 'w').write('kept')", session=session)
        agent.run("x = 2", session=session)
        branch = agent.ok("fork_session", session=session).json["session"]
        agent.run("x = 3", session=branch)
    getattr(first.process, stop)()
    first.process.wait()

    second = replica()
    agent = second.agent()
    assert agent.run("x", session=branch) == "3"
    assert agent.run("x") == "'default'"
    agent.ok("undo", session=session)
    assert agent.run("x", session=session) == "1"
    assert second.request("GET", f"/files/note?session={session}", TOKENS["ann"]).text == "kept"


def test_replicas_that_race_share_one_pod(replica, pods):
    agents = [replica().agent(), replica().agent()]
    count = "n = globals().get('n', 0) + 1; n"
    calls = [agent.start("execute_ipython_cell", code=count) for agent in agents * 10]
    assert sorted(int(call.result().text) for call in calls) == list(range(1, 21))
    assert len(pods.all()) == 1


def test_replicas_list_close_and_count_each_others_sessions(replica, pods):
    here, there = (replica("--max-sessions", "2").agent() for _ in range(2))
    session = new_session(here)
    branch = here.ok("fork_session").json["session"]
    assert set(there.ok("session_state").json["sessions"]) == {"default", branch, session}
    assert "--max-sessions" in there.error("new_session")
    there.ok("close_session", session=session)
    assert len(pods.all()) == 1
    assert "state is lost" in here.fail("1", session=session)
    assert new_session(here) != session


def test_a_grant_cannot_reach_anothers_session(replica):
    ann, bob = replica().agent("ann"), replica().agent("bob")
    session = new_session(ann)
    ann.run("secret = 1")
    refusal = bob.fail("1", session=session)
    assert "Unknown session" in refusal and refusal.endswith("Known sessions: default.")
    assert "Unknown session" in bob.error("close_session", session=session)
    assert "NameError" in bob.fail("secret")
    assert ann.run("1", session=session) == "1"


def test_a_cell_is_taken_back_when_its_server_dies(replica, pods):
    doomed, other = replica(), replica().agent()
    other.run("x = 'before'")
    client = ExitStack()
    client.enter_context(doomed.connect(TOKENS["ann"])).start("execute_ipython_cell", code=ENDLESS)
    eventually(lambda: "began" in pods.run("ls", "/tmp"))
    doomed.process.kill()
    # Whether the client raises depends on how much of the answer it had.
    with suppress(Exception):
        client.close()
    assert other.run("x") == "'before'"
    eventually(lambda: other.run(f"{FIND_ATTACHED}len(attached)") == "1")


def test_one_replica_starts_a_long_cell_and_another_collects_it(replica, pods):
    doomed, there = replica(), replica().agent()
    assert "none has run" in there.ok("wait_for_cell").text and not pods.all()
    with doomed.connect(TOKENS["ann"]) as here:
        run_on(here, "x = 1; print('began'); at('a'); print('two'); at('b'); print('three'); 42")
        assert "interrupt_cell" in there.error("undo")
        assert there.fail("x = 2", wait=0).startswith("Not run")
        assert there.ok("session_state").json["running"]["cell"] == 1
        pods.run("touch", "/app/a")
        assert read_until(there, "two") == ["two"]
        assert here.ok("wait_for_cell", wait=0).text == ""
    doomed.process.kill()
    doomed.process.wait()
    eventually(lambda: "\n1" in there.ok("wait_for_cell", wait=0, evaluate=ATTACHED).notes)
    pods.run("touch", "/app/b")
    last = there.ok("wait_for_cell")
    assert (last.text, last.notes) == ("three\n42", "")
    assert there.run("x") == "1"


def test_a_long_cells_outcome_is_given_once_among_replicas(replica, pods):
    here, there = replica().agent(), replica().agent()
    run_on(here, "print('began'); at('never')")
    assert "interrupted by interrupt_cell" in there.error("interrupt_cell")
    assert here.ok("execute_ipython_cell", code="'quick'").notes == ""
    assert there.ok("wait_for_cell").text == "'quick'"

    run_on(here, "print('began'); at('go'); 'unread'")
    pods.run("touch", "/app/go")
    until_ended(here)
    assert "unread" in there.ok("execute_ipython_cell", code="1").notes
    assert here.ok("execute_ipython_cell", code="2").notes == ""


def test_a_long_cell_outlives_a_stopped_server_and_a_cut_connection(replica, pods):
    first = replica()
    with first.connect(TOKENS["ann"]) as agent:
        cut = f"at('cut')\n{FIND_ATTACHED}for each in attached: os.kill(each, 9)"
        run_on(agent, f"print('began'); {cut}\nat('go'); 'done'")
    first.process.terminate()
    first.process.wait()
    agent = replica().agent()
    assert agent.ok("session_state").json["running"]["cell"] == 1
    waiting = agent.start("wait_for_cell", wait=300)
    agent.ok("session_state")
    pods.run("touch", "/app/cut")
    assert "wait_for_cell connects again" in waiting.result().text
    pods.run("touch", "/app/go")
    assert eventually(lambda: agent.ok("wait_for_cell").text) == "'done'"


def test_a_cut_connection_loses_nothing(replica):
    agent = replica().agent()
    agent.run("x = 'before'")
    cut = f"{FIND_ATTACHED}os.kill(attached[0], 9)\n{ENDLESS}"
    assert "connects again" in agent.fail(cut)
    assert agent.run("x") == "'before'"


@pytest.mark.parametrize("during_a_call", [True, False])
def test_a_deleted_pod_is_reported_once(replica, pods, during_a_call):
    agent = replica().agent()
    agent.run("x = 1")
    branch = agent.ok("fork_session").json["session"]
    if during_a_call:
        call = agent.start("execute_ipython_cell", code=ENDLESS)
        eventually(lambda: "began" in pods.run("ls", "/tmp"))
    pods.kubectl("delete", "pods", "--all")
    if not during_a_call:
        call = agent.start("execute_ipython_cell", code="x")
    assert "state is lost" in call.result(timeout=60).text
    assert "NameError" in agent.fail("x")
    assert "state is lost" in agent.fail("x", session=branch)


def test_a_pod_lives_while_any_replica_uses_it_and_then_ends_itself(replica, pods):
    servers = [replica("--idle-timeout", "8s") for _ in range(2)]
    idle, busy = (server.agent() for server in servers)
    idle.run("x = 1")
    busy.run("import time; time.sleep(10)")
    assert idle.run("x") == "1"
    servers[1].process.kill()
    began = time.monotonic()
    eventually(lambda: not pods.running(), seconds=90)
    assert time.monotonic() - began > 5
    assert "state is lost" in idle.fail("x")
    assert "NameError" in idle.fail("x")


def test_a_client_with_a_protocol_session_may_change_replica(replica):
    first, second = replica(), replica()
    headers = {"Accept": "application/json, text/event-stream"}

    def post(server, **message):
        body = {"jsonrpc": "2.0", **message}
        return server.request("POST", "/mcp", TOKENS["ann"], headers, json=body).raise_for_status()

    client = {"name": "old", "version": "1"}
    opening = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client}
    opened = post(first, id=1, method="initialize", params=opening)
    headers["Mcp-Session-Id"] = opened.headers["Mcp-Session-Id"]
    headers["Mcp-Protocol-Version"] = "2025-06-18"
    post(first, method="notifications/initialized")
    call = {"name": "execute_ipython_cell", "arguments": {"code": "123 * 456"}}
    assert "56088" in post(second, id=2, method="tools/call", params=call).text
