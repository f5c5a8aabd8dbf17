"""Every way in meets the same policy, and what the policy keeps outlives its server."""

import os
import signal
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest
from conftest import eventually
from notebooks import add, add_failing
from operators import MODES, YES, Operator, Person, command, is_denied, when

CELL = "execute_ipython_cell"
ASK = {"action": "require_approval"}
THREE_CELLS = {"limits": [{"counter": "cells", "window": "day", "max": 3}]}


@pytest.fixture
def operator(tmp_path):
    return Operator(tmp_path)


@pytest.fixture
def data(tmp_path):
    """The environment of a user whose data folder is new."""
    return {"XDG_DATA_HOME": str(tmp_path / "data")}


def cells_admitted(agent):
    return sum(not is_denied(agent.call(CELL, code="1")) for _ in range(4))


def test_a_magic_is_refused_and_audited_as_its_tool(launch, operator, workspace):
    operator.write(hide=["restore_snapshot"], tools={"undo": {"action": "deny"}})
    agent = launch(*operator.flags)
    agent.run("%snapshot a")
    agent.run("x = 1; open('kept', 'w').close()")
    assert is_denied(agent.call(CELL, code="%undo --files"))
    assert is_denied(agent.call(CELL, code="# back\n  %restore a --files"))
    assert agent.run("x") == "1" and (workspace / "kept").exists()
    assert operator.log("tool", "decision", "outcome") == [
        ("save_snapshot", "allow", "ok"),
        (CELL, "allow", "ok"),
        ("undo", "deny", "not_run"),
        ("restore_snapshot", "deny", "not_run"),
        (CELL, "allow", "ok"),
    ]


def test_a_magic_that_python_itself_runs_takes_nothing_back(launch, operator, workspace):
    operator.write(tools={"undo": {"action": "deny"}})
    agent = launch(*operator.flags)
    agent.run("x = 1; open('kept', 'w').close()")
    for code in ["y = 2\n%undo 2 --files", "get_ipython().run_line_magic('undo', '2 --files')"]:
        agent.fail(code)
    assert agent.run("x") == "1" and (workspace / "kept").exists()


def test_a_magic_has_its_tools_arguments_and_counters(launch, operator):
    rules = {"deny_if": when("args.files", "eq", True), "rate_limit": {"max": 2, "window": "day"}}
    operator.write(tools={"undo": rules})
    agent = launch(*operator.flags)
    for number in range(4):
        agent.run(f"x = {number}")
    assert is_denied(agent.call(CELL, code="%undo --files"))
    agent.run("%undo")
    agent.ok("undo")
    assert "Try again in" in agent.fail("%undo")
    assert agent.run("x") == "1"


def test_a_magic_in_a_notebook_is_judged_too(launch, operator):
    operator.write(tools={"undo": {"action": "deny"}})
    agent = launch(*operator.flags, "--toolsets", "notebook")
    add(agent, "x = 1")
    assert "Policy denied" in add_failing(agent, "%undo")["message"]
    assert add(agent, "x")["output_text"] == "1"
    assert ("undo", "deny") in operator.log("tool", "decision")


@pytest.mark.parametrize("mode", MODES)
def test_only_approve_true_approves(launch, operator, mode):
    operator.write(tools={"reset": ASK})
    answers = [{}, {"approve": "true"}, {"approve": 1}, {"other": True}]
    agent = launch(*operator.flags, mode=mode, elicitation_callback=Person(*answers, YES))
    agent.run("x = 1")
    for _ in answers:
        assert "takeback approvals approve" in agent.error("reset")
    assert agent.run("x") == "1"
    assert agent.ok("reset").text == "Session reset."


def test_nobody_is_asked_about_a_call_that_would_fail(serve, operator, tmp_path):
    operator.write(all_tools=ASK)
    person, paths = Person(), {"relpath": "a", "local_path": str(tmp_path / "a")}
    with serve(*operator.flags).connect(elicitation_callback=person) as agent:
        for tool, arguments, cause in [
            ("download_file", paths, "--allowed-dir"),
            ("upload_file", paths, "--allowed-dir"),
            ("undo", {"steps": "many"}, "Wrong argument `steps`"),
            ("reset", {"session": "nope"}, "Unknown session"),
        ]:
            assert cause in agent.error(tool, **arguments)
    assert person.questions == []
    assert operator.approvals("list").stdout == "No call is waiting.\n"


def test_deleting_a_file_is_judged_as_an_upload_too(serve, operator, workspace):
    operator.write(tools={"upload_file": {"deny_if": when("args.relpath", "eq", "x")}})
    server = serve(*operator.flags, "--workspace", workspace)
    for name in "xy":
        (workspace / name).touch()
    assert [server.request("DELETE", f"/files/{name}").status_code for name in "xy"] == [403, 204]
    assert (workspace / "x").exists() and not (workspace / "y").exists()
    assert operator.log("tool", "decision") == [("delete_file", "deny"), ("delete_file", "allow")]


def test_each_policy_file_counts_apart_unless_a_state_folder_is_named(launch, tmp_path, data):
    (tmp_path / "other").mkdir()
    one, other = Operator(tmp_path), Operator(tmp_path / "other")
    for operator in (one, other):
        operator.write(tools={CELL: THREE_CELLS})
    (tmp_path / "link").symlink_to(one.policy)

    def admitted(*flags):
        return cells_admitted(launch("--policy", *flags, environment=data))

    assert [admitted(path) for path in (one.policy, other.policy, tmp_path / "link")] == [3, 3, 0]
    assert [admitted(each.policy, "--state-dir", one.state) for each in (one, other)] == [3, 0]


def test_a_policy_that_is_deployed_anew_behind_a_symlink_keeps_its_counts(launch, operator, data):
    operator.write(tools={CELL: THREE_CELLS})
    current, copy = operator.policy.with_name("current"), operator.policy.with_name("copy")
    copy.write_bytes(operator.policy.read_bytes())
    for target, expected in [(operator.policy, 3), (copy, 0)]:
        current.unlink(missing_ok=True)
        current.symlink_to(target)
        assert cells_admitted(launch("--policy", current, environment=data)) == expected


def write_first_state(folder):
    """A state of version 1, as if it had just been written: two cells, and an approved `reset`."""
    folder.mkdir(parents=True)
    with closing(sqlite3.connect(folder / "policy.sqlite")) as state, state:
        state.executescript(Path(__file__).with_name("policy_state_1.sql").read_text())
        (latest,) = state.execute("SELECT max(time) FROM charges").fetchone()
        age = [time.time_ns() // 1000 - latest]
        state.execute("UPDATE charges SET time = time + ?, expires = expires + ?", age * 2)
        state.execute("UPDATE approvals SET expires = expires + ?", age)


def test_an_upgrade_refunds_no_charge_and_keeps_approvals(launch, operator, tmp_path, data):
    write_first_state(tmp_path / "data/takeback/policy")
    operator.write(tools={CELL: THREE_CELLS, "reset": ASK})
    (tmp_path / "second.json").write_bytes(operator.policy.read_bytes())
    first, second = (
        launch("--policy", path, environment=data)
        for path in (operator.policy, tmp_path / "second.json")
    )
    assert [cells_admitted(first), cells_admitted(second)] == [1, 1]
    assert first.ok("reset").text == "Session reset."
    assert is_denied(second.call("reset"))


def test_a_named_state_folder_of_version_1_goes_on(launch, operator):
    write_first_state(operator.state)
    operator.write(tools={CELL: THREE_CELLS})
    assert "approved for one use" in operator.approvals("list").stdout
    assert cells_admitted(launch(*operator.flags)) == 1


def test_a_state_from_a_later_release_is_refused(operator):
    operator.state.mkdir()
    with closing(sqlite3.connect(operator.state / "policy.sqlite")) as state:
        state.execute("PRAGMA user_version = 99")
    assert "written by a newer takeback" in command("mcp", *operator.flags).stderr


def test_a_call_that_a_kill_interrupted_gets_one_line_at_the_next_start(
    launch, operator, workspace
):
    flags = ["--audit-log", operator.audit]
    agent = launch(*flags)
    agent.run("1")
    call = agent.start(CELL, code="open('began', 'w').close(); __import__('time').sleep(600)")
    eventually((workspace / "began").exists)
    assert command("mcp", *flags).returncode == 0
    assert operator.log("outcome") == [("ok",)], "a call that still runs is left to its server"

    os.kill(agent.pid, signal.SIGKILL)
    assert call.exception()
    eventually(lambda: command("mcp", *flags).returncode == 0 and len(operator.log()) > 1)
    launch(*flags).ok("reset")
    assert operator.log("version", "tool", "decision", "outcome") == [
        (1, CELL, "allow", "ok"),
        (1, CELL, "allow", "interrupted"),
        (1, "reset", "allow", "ok"),
    ]
