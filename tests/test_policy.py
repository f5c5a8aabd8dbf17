"""`takeback mcp --policy`."""

import os
import re
import signal

import anyio
import pytest
from conftest import eventually
from operators import MODES, NO, YES, Operator, Person, command, is_denied, when

CELL = "execute_ipython_cell"


@pytest.fixture
def operator(tmp_path):
    return Operator(tmp_path)


def test_a_hundred_callers_get_ten_calls_and_a_kill_refunds_none(launch, operator, workspace):
    operator.use_example("ten-a-minute.json")
    operator.policy.write_text(operator.policy.read_text().replace("insert_and_execute_cell", CELL))
    agents = [launch(*operator.flags, mode=mode) for mode in MODES]
    code = "open('ran', 'a').write('x')"
    calls = [agent.start(CELL, code=code) for agent in agents * 50]
    assert sum(is_denied(call.result()) for call in calls) == 90
    assert is_denied(agents[0].call("undo"))
    for agent in agents:
        os.kill(agent.pid, signal.SIGKILL)
    assert "Try again in" in launch(*operator.flags).error(CELL, code=code)
    assert (workspace / "ran").read_text() == "x" * 10


def test_calls_keep_their_order_through_the_gate(launch, operator):
    operator.write(all_tools={"rate_limit": {"max": 1000, "window": "day"}})
    agent = launch(*operator.flags)
    agent.run("seen = []")
    for call in [agent.start(CELL, code=f"seen.append({number})") for number in range(30)]:
        call.result()
    assert agent.run("seen == list(range(30))") == "True"


def test_an_omitted_argument_is_judged_at_its_default(launch, operator):
    operator.write(tools={CELL: {"deny_if": when("args.timeout", "gt", 60)}})
    agent = launch(*operator.flags)
    assert is_denied(agent.call(CELL, code="1"))
    assert is_denied(agent.call(CELL, code="1", timeout=None))
    assert "must be a number" in agent.error(CELL, code="1", timeout="five")
    assert agent.run("1", timeout=60) == "1"


def test_a_branch_shares_its_parents_counters_and_undo_refunds_nothing(launch, operator):
    operator.write(tools={CELL: {"rate_limit": {"max": 2, "window": 3600}}})
    agent = launch(*operator.flags)
    assert "ZeroDivisionError" in agent.fail("1 / 0")
    branch = agent.ok("fork_session").json["session"]
    agent.run("1", session=branch)
    agent.ok("undo")
    for session in ["", "default", branch]:
        assert is_denied(agent.call(CELL, code="1", session=session))
    assert agent.run("1", session=agent.ok("new_session").json["session"]) == "1"


def test_a_rule_on_a_path_holds_however_it_is_spelt(launch, operator):
    operator.write(
        default="allow",
        tools={"read_file": {"deny_if": when("args.relpath", "regex", "^private/")}},
    )
    agent = launch(*operator.flags)
    for path in [
        "private/a",
        "./private//a",
        "/app/private/a",
        "x/../private/a",
        "../app/private/a",
    ]:
        assert agent.error("read_file", relpath=path).startswith("Policy denied"), path
    assert "File not found" in agent.error("read_file", relpath="public/private/a")


def test_a_refusal_gives_the_bound_and_a_reload_warns_of_a_misspelling(launch, operator, capfd):
    operator.write(tools={CELL: {"require": when("args.timeout", "lte", 300)}})
    agent = launch(*operator.flags)
    assert agent.fail("1", timeout=900).endswith("It must be at most 300.")
    operator.write(tools={CELL: {}, "uplod_file": {}})
    assert [agent.run("1"), agent.run("2")] == ["1", "2"]
    assert capfd.readouterr().err.count("has no tool uplod_file") == 1


def test_an_edit_hides_a_tool_and_a_bad_edit_is_logged(launch, operator, capfd):
    operator.write(tools={"undoo": {}, CELL: {"deny_if": when("args.cod", "eq", 1)}})
    agent = launch(*operator.flags, mode="legacy")
    assert "reset" in {tool.name for tool in agent.tools()}
    operator.write(hide=["reset"])
    assert "reset" not in {tool.name for tool in agent.tools()}
    operator.write(hid=[])
    assert agent.error("reset") == "Policy denied: the tool reset is hidden."
    log = capfd.readouterr().err
    for line in ["has no tool undoo", "has no argument cod", 'line 1: unknown key "hid"']:
        assert line in log


@pytest.mark.parametrize("mode", MODES)
def test_a_person_is_asked_through_the_client(launch, operator, mode):
    operator.write(tools={CELL: {"approve_if": when("args.code", "contains", "+=")}})
    person = Person(YES, NO, "cancel")
    agent = launch(*operator.flags, mode=mode, elicitation_callback=person)
    agent.run("n = 0")
    agent.run("n += 1")
    assert agent.fail("n += 1") == "Policy denied: a person declined this call."
    dismissed = agent.fail("n += 1")
    assert person.questions[0].endswith('  code: "n += 1"\n  on_error: "keep"\n  timeout: 120')
    assert agent.run("n") == "1"

    assert command(*re.search(r"`takeback (.*)`", dismissed)[1].split()).returncode == 0
    agent.run("n += 1")
    assert agent.run("n") == "2"


def test_cancelling_a_call_withdraws_its_question(launch, operator):
    operator.write(tools={"reset": {"action": "require_approval"}})
    events = []

    async def ponder(context, params):
        events.append("asked")
        try:
            await anyio.sleep_forever()
        finally:
            events.append("withdrawn")

    agent = launch(*operator.flags, mode="legacy", elicitation_callback=ponder)
    call = agent.start("reset")
    eventually(lambda: events)
    call.cancel()
    eventually(lambda: events == ["asked", "withdrawn"])
    assert operator.log("decision") == [("ask",)]


def test_approvals_use_the_default_state_folder(launch, operator):
    operator.write(tools={"reset": {"action": "require_approval"}})
    agent = launch("--policy", operator.policy)
    words = re.search(r"`takeback (approvals approve \w+)`", agent.error("reset"))[1].split()
    assert "approved for one use" in command(*words).stdout
    assert agent.ok("reset").text == "Session reset."


def test_the_audit_log_has_each_call_and_needs_no_policy(launch, operator, workspace):
    agent = launch("--audit-log", operator.audit, "--audit-arguments")
    agent.fail("1 / 0")
    branch = agent.ok("fork_session").json["session"]
    call = agent.start(CELL, code="open('started', 'w')\nwhile True: pass", session=branch)
    eventually((workspace / "started").exists)
    call.cancel()
    eventually(lambda: len(operator.log()) == 3)
    assert operator.log("grant", "session", "tool", "decision", "outcome") == [
        ("local", "default", CELL, "allow", "error"),
        ("local", "default", "fork_session", "allow", "ok"),
        ("local", branch, CELL, "allow", "cancelled"),
    ]
    assert operator.log("arguments")[0][0]["code"] == "1 / 0"


def test_no_call_runs_while_the_audit_log_cannot_be_written(launch):
    assert "the audit log cannot be written" in launch("--audit-log", "/dev/full").fail("1")


def test_our_files_are_safe_from_transfers_and_the_state_even_in_the_workspace(
    launch, operator, workspace
):
    state = workspace / "ours/state"
    operator.write(hide=["reset"], all_tools={"rate_limit": {"max": 100, "window": "day"}})
    agent = launch("--policy", operator.policy, "--audit-log", operator.audit, "--state-dir", state)
    path = "ours/state/policy.sqlite"
    agent.run(f"!touch empty; echo spoilt > {path}; rm -f {path}; mv ours theirs")
    agent.call("upload_file", relpath=path, local_path=str(workspace / "empty"))
    for file in [operator.policy, operator.audit, workspace / path]:
        agent.error("download_file", relpath="empty", local_path=str(file))
        assert file.read_bytes() and b"spoilt" not in file.read_bytes()
    agent.error("upload_file", relpath="copy", local_path=str(operator.audit))
    assert len(operator.log()) == 6


def test_a_policy_behind_a_symlink_in_the_workspace_stops_start_up(operator, workspace):
    (workspace / "link").symlink_to(operator.policy)
    done = command("mcp", "--workspace", workspace, "--policy", workspace / "link")
    assert done.returncode == 1
    assert "a cell could replace the symlink" in done.stderr
