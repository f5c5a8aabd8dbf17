"""`wait`, `wait_for_cell` and `interrupt_cell`, and the rules while a cell runs on."""

import os
import re
import signal
import subprocess
from contextlib import suppress

import psutil
import pytest
from conftest import BINARY, eventually
from long_cells import AT, CELL, read_until, run_on, status, until_ended
from operators import NO, YES, Operator, Person, is_denied, when

HELD = "print('began'); at('go')"
DEFAULT_IS_DENY = {"default": "deny", "tools": {CELL: {}}}


def test_a_cell_runs_on_and_each_line_comes_once(agent, workspace):
    agent.run("runs = 0")
    run_on(agent, "runs += 1; print('began'); at('a'); print('two'); at('b'); print('three'); 42")
    quiet = agent.ok("wait_for_cell", wait=0)
    assert (quiet.text, quiet.result.structured_content["cell"]) == ("", 2)
    assert re.match(r"Note: Cell 2 is still running after .* s, with \d+ s left", quiet.notes)
    assert "wait_for_cell" in quiet.notes

    (workspace / "a").touch()
    assert read_until(agent, "two") == ["two"]
    (workspace / "b").touch()
    last = agent.ok("wait_for_cell")
    assert (last.text, last.notes) == ("three\n42", "")
    content = last.result.structured_content
    assert content.pop("seconds") > 0
    assert content == {"result": "three\n42", "status": "ok", "cell": 2}
    assert agent.run("runs") == "1"


def test_with_nothing_running_the_last_outcome_is_given_again(agent):
    for tool in ["wait_for_cell", "interrupt_cell"]:
        assert "none has run" in agent.ok(tool).text
    first = agent.call(CELL, code="x = 1\n{}['key']")
    error = {"type": "KeyError", "message": "'key'", "line": 2}
    assert (status(first), first.result.structured_content["error"]) == ("error", error)
    again = agent.call("wait_for_cell", evaluate="x", timeout=5)
    assert (again.is_error, again.text) == (True, first.text)
    assert "Not evaluated" in again.notes and "Cell 1 had ended" in again.notes
    assert "none was interrupted" in agent.call("interrupt_cell").notes

    for wait in [-1, "soon", True, 1e12]:
        assert "Wrong argument `wait`" in agent.fail("x = 2", wait=wait)
        assert "Wrong argument `wait`" in agent.error("wait_for_cell", wait=wait)
    assert "Wrong argument `timeout`" in agent.error("wait_for_cell", timeout=0)
    assert "Unknown argument `wait`" in agent.error("undo", wait=1)
    assert agent.run("x") == "1"
    refused = subprocess.run([BINARY, "mcp", "--wait", "soon"], capture_output=True, text=True)
    assert refused.returncode != 0 and "expected a number of seconds" in refused.stderr


def test_an_interrupt_does_what_a_timeout_does_and_names_no_limit(agent):
    run_on(agent, f"x = 1; {HELD}")
    stopped = agent.call("interrupt_cell")
    assert status(stopped) == "error" and "interrupted by interrupt_cell" in stopped.text
    assert stopped.result.structured_content["error"]["type"] == "KeyboardInterrupt"
    assert "Timed out" not in stopped.text

    # Caught, the interrupt is still a failure, so `on_error` applies.
    caught = f"x = 2\ntry: {HELD}\nexcept KeyboardInterrupt: print('caught')"
    run_on(agent, caught, on_error="rollback")
    assert re.match("caught\nStopped: .*\nState restored", agent.error("interrupt_cell"))
    assert agent.run("x") == "1"


def test_a_cell_that_ran_on_has_seconds_to_stop_and_is_then_taken_back(agent):
    agent.run("x = 1")
    run_on(agent, f"x = 2\ntry: {HELD}\nfinally: at('never')")
    ended = agent.call("interrupt_cell")
    assert re.search("Interrupted: the cell would not stop.*\nState restored", ended.text)
    # A slow machine can only make this longer.
    assert ended.result.structured_content["seconds"] >= 5
    assert agent.run("x") == "1"


def test_a_new_timeout_counts_from_now_and_evaluate_changes_nothing(agent):
    run_on(agent, f"def train(steps):\n    {HELD}\nseen = []; train(7)")
    looked = agent.ok("wait_for_cell", wait=0, timeout=7200, evaluate="seen.append(1) or seen")
    assert looked.result.content[1].text.endswith("\n[1]")
    assert re.search("with 1[12][09] min left", looked.notes)
    assert agent.ok("session_state").json["running"]["seconds_left"] > 3600
    assert "Timed out" in agent.error("wait_for_cell", timeout=0.01)
    assert agent.run("seen") == "[]"


def test_other_calls_go_at_once_on_the_state_before_or_are_refused(agent, workspace, tmp_path):
    agent.run("x = 'before'")
    agent.ok("save_snapshot", name="old")
    run_on(agent, f"x = 'after'; open('log', 'w').write('half'); {HELD}")
    # Neither of these, which stay open, holds up the rest.
    waiting, queued = agent.start("wait_for_cell", wait=300), agent.start(CELL, code="x")

    read = agent.ok("read_file", relpath="log")
    assert "half" in read.text and "state before" not in read.notes
    agent.ok("download_file", relpath="log", local_path=str(tmp_path / "copy"))
    looks = {
        "session_state": {},
        "diff_snapshot": {"snapshot_a": "old"},
        "last_error": {},
        "save_snapshot": {"name": "meanwhile"},
        "fork_session": {},
    }
    replies = {tool: agent.ok(tool, **arguments) for tool, arguments in looks.items()}
    for reply in replies.values():
        assert "Cell 2 is still running, so this call used the state before it" in reply.notes
    assert replies["session_state"].json["running"]["cell"] == 2
    assert "before" in str(replies["session_state"].json["variables"]["x"])
    assert agent.run("x", session=replies["fork_session"].json["session"]) == "'before'"
    for tool, arguments in [
        ("undo", {}),
        ("reset", {}),
        ("restore_snapshot", {"name": "old"}),
        (CELL, {"code": "%undo"}),
    ]:
        assert "interrupt_cell" in agent.error(tool, **arguments)

    (workspace / "go").touch()
    assert not waiting.result().is_error and queued.result().text == "'after'"
    assert agent.ok("session_state").json["running"] is None
    agent.ok("restore_snapshot", name="meanwhile")
    assert agent.run("x") == "'before'"


def test_a_cell_whose_turn_does_not_come_never_runs_and_the_rest_keep_their_order(agent, workspace):
    run_on(agent, f"ran = []; {HELD}; print('unread'); 1/0")
    assert agent.fail("ran.append('refused')", wait=0.05).startswith("Not run")
    queued = [agent.start(CELL, code=f"ran.append({number})") for number in range(5)]
    agent.ok("session_state")
    (workspace / "go").touch()
    first, *others = (call.result() for call in queued)
    assert not first.is_error and "Cell 1 had ended, with an error" in first.notes
    assert "unread" in first.notes and "ZeroDivisionError" in first.notes
    assert "unread" in first.result.structured_content["notes"][0]
    assert [reply.notes for reply in others] == [""] * 4
    assert agent.run("ran") == "[0, 1, 2, 3, 4]"


def test_the_next_reply_of_any_tool_says_once_that_a_cell_has_ended(agent, workspace):
    run_on(agent, f"{HELD}; 'done'")
    (workspace / "go").touch()
    news = "Cell 1 has ended. wait_for_cell gives"
    eventually(lambda: news in agent.ok("read_file", relpath="go").notes)
    assert news not in agent.ok("read_file", relpath="go").notes
    last = agent.ok("wait_for_cell")
    assert (last.text, last.notes) == ("'done'", "")


def test_cancelling_a_wait_leaves_the_cell_alone_and_a_wait_gets_progress(agent, workspace):
    run_on(agent, f"{HELD}; print('epoch 1'); at('end'); 'done'")
    (workspace / "go").touch()
    heard = []

    async def progress(done, total, message):
        heard.append(message)

    waiting = agent.start("wait_for_cell", wait=300, progress=progress)
    eventually(lambda: "epoch 1" in heard)
    waiting.cancel()
    assert agent.ok("session_state").json["running"]["cell"] == 1
    (workspace / "end").touch()
    assert agent.ok("wait_for_cell").text == "epoch 1\n'done'"


def test_the_flag_sets_the_wait_which_covers_the_start_of_python(launch, workspace):
    (workspace / "slow.py").write_text(f"{AT}at('/app/started')")
    agent = launch("--wait", 0, "--preload", "slow", "--container-env-var", "PYTHONPATH=/app")
    early = agent.ok(CELL, code="x = 'interrupted'")
    assert (status(early), early.result.structured_content["cell"]) == ("running", None)
    assert "before it began" in agent.error("interrupt_cell")
    assert status(agent.ok(CELL, code="'x' in dir()")) == "running"
    assert "interrupt_cell" in agent.error("undo")
    (workspace / "started").touch()
    assert agent.ok("wait_for_cell", wait=120).text == "False"


def test_without_snapshots_a_look_still_does_not_wait(launch):
    agent = launch("--no-snapshots")
    run_on(agent, f"x = 1; {HELD}")
    state = agent.ok("session_state").json
    assert state["running"]["cell"] == 1 and "still running" in state["variables_error"]
    agent.error("interrupt_cell")
    assert agent.run("x") == "1"


def test_branches_run_on_apart_and_closing_one_ends_its_cell(agent):
    branch = agent.ok("fork_session").json["session"]
    run_on(agent, HELD, session=branch)
    assert f'session="{branch}"' in agent.ok("wait_for_cell", wait=0, session=branch).notes
    assert agent.run("1") == "1"
    waiting = agent.start("wait_for_cell", wait=300, session=branch)
    agent.ok("close_session", session=branch)
    assert waiting.result().is_error


def test_a_sandbox_that_is_lost_while_nobody_waits_is_reported_by_the_next_call(agent):
    run_on(agent, HELD)
    for process in agent.processes()[1:]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    assert "state is lost" in agent.fail("'never'")
    assert agent.run("1") == "1"


def test_over_http_another_connection_collects_a_cell_that_kept_its_session_alive(serve):
    server = serve("--idle-timeout", "1s")
    with server.connect() as agent:
        idle = agent.ok("new_session").json["session"]
        run_on(agent, f"{HELD}; 'done'")
        # Used later than the default session, so that it would not expire sooner.
        agent.call(CELL, code="1", session=idle)
    eventually(lambda: server.metrics()["sandboxes"] == 1)
    with server.connect() as agent:
        assert agent.ok("session_state").json["running"]["cell"] == 1
        assert server.request("PUT", "/files/go", content=b"").is_success
        # Its reply waits on the server, even once the session has been idle for too long.
        eventually(lambda: server.metrics()["sandboxes"] == 0)
        assert agent.ok("wait_for_cell").text == "'done'"


@pytest.fixture
def operator(tmp_path):
    return Operator(tmp_path)


def test_waiting_and_interrupting_are_allowed_wherever_the_cell_was(launch, operator):
    operator.write(**DEFAULT_IS_DENY, all_tools={"rate_limit": {"max": 1, "window": "day"}})
    agent = launch(*operator.flags)
    run_on(agent, HELD)
    assert status(agent.ok("wait_for_cell", wait=0)) == "running"
    assert is_denied(agent.call("wait_for_cell", wait=0, evaluate="1"))
    assert "interrupted" in agent.error("interrupt_cell")


def test_a_new_timeout_and_evaluate_face_the_rules_of_the_cells_tool(launch, operator):
    rules = when("args.timeout", "gt", 600) + when("args.code", "regex", "secret")
    operator.write(default="deny", tools={CELL: {"deny_if": rules}, "session_state": {}})
    agent = launch(*operator.flags, "--audit-arguments")
    run_on(agent, f"x = 41; {HELD}")
    assert is_denied(agent.call("wait_for_cell", wait=0, timeout=601))
    assert is_denied(agent.call("wait_for_cell", wait=0, timeout=600, evaluate="secret"))
    assert agent.ok("session_state").json["running"]["seconds_left"] <= 120
    assert "\n42" in agent.ok("wait_for_cell", wait=0, timeout=600, evaluate="x + 1").notes
    lines = operator.log("tool", "decision", "arguments")
    assert [
        (decision, arguments["code"][-6:], arguments["timeout"])
        for tool, decision, arguments in lines
        if tool == CELL
    ] == [("deny", HELD[-6:], 601), ("deny", "secret", 600), ("allow", "x + 1", 600)]


def test_a_person_is_asked_about_evaluate_as_about_a_cell(launch, operator):
    operator.write(tools={CELL: {"approve_if": when("args.code", "regex", "risky")}})
    person = Person(NO, YES)
    agent = launch(*operator.flags, elicitation_callback=person)
    run_on(agent, HELD)
    assert is_denied(agent.call("wait_for_cell", wait=0, evaluate="'risky'"))
    assert "\n'risky'" in agent.ok("wait_for_cell", wait=0, evaluate="'risky'").notes
    assert len(person.questions) == 2


def test_the_audit_line_of_a_cell_that_runs_on_has_its_end(launch, operator, workspace):
    def cells():
        return [outcome for tool, outcome in operator.log("tool", "outcome") if tool == CELL]

    agent = launch(*operator.flags)
    run_on(agent, f"{HELD}; 1/0")
    assert cells() == []
    (workspace / "go").touch()
    until_ended(agent)
    assert cells() == ["error"]

    run_on(agent, "print('began'); at('never')")
    server = psutil.Process(agent.pid)
    os.kill(agent.pid, signal.SIGKILL)
    eventually(lambda: not server.is_running())
    launch(*operator.flags)
    assert cells() == ["error", "interrupted"]
