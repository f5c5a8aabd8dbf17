"""Undo, named snapshots and branches."""

import json

import pytest
from conftest import eventually


def test_undo_reaches_twenty_steps_and_says_so(agent):
    for n in range(25):
        agent.run(f"n = {n}")
    assert agent.error("undo", steps=21) == (
        "Cannot undo 21 steps: undo reaches 20 steps back, to after cell 5."
    )
    assert agent.ok("undo").text == "Took back 1 step. State restored to after cell 24."
    agent.ok("undo", steps=19)
    assert agent.ok("session_state").json["variables"]["n"]["value"] == "4"
    assert "nothing to undo" in agent.error("undo")


def test_undo_covers_everything_in_the_process(agent):
    agent.run(
        "import ctypes, json, os, random, sqlite3\nimport numpy as np\n"
        "counter = (n for n in range(9)); next(counter)\n"
        "array = np.zeros(3); view = array[1:]; native = ctypes.c_int(1)\n"
        "db = sqlite3.connect(':memory:'); db.execute('create table t (n)')"
    )
    look = (
        "next(counter), view.tolist(), native.value, db.execute('select * from t').fetchall(), "
        "json.dumps(1), os.environ.get('X'), os.getcwd(), random.random(), np.random.rand()"
    )
    agent.run("np.random.rand()")
    before = agent.run(look)
    agent.run(
        "array += 1; native.value = 2; db.execute('drop table t'); json.dumps = None\n"
        "os.environ['X'] = '1'; os.chdir('/tmp'); random.seed(1)"
    )
    agent.ok("undo", steps=2)
    assert agent.run(look) == before


def test_a_named_snapshot_is_restored_any_number_of_times(agent):
    agent.run("dims = [4]")
    assert agent.ok("save_snapshot", name="s").text.startswith("Snapshot 's' saved.")
    for _ in range(2):
        agent.run("dims.append(9); extra = 1")
        assert agent.ok("restore_snapshot", name="s").text.startswith(
            "Snapshot 's' restored. State restored to after cell 1. Variables removed: extra."
        )
        assert agent.run('dims, "extra" in globals()') == "([4], False)"


def test_a_restore_and_a_reset_can_be_undone(agent):
    agent.run("x = 1")
    agent.ok("save_snapshot", name="one")
    agent.run("x = 2")
    agent.ok("restore_snapshot", name="one")
    agent.ok("reset")
    for expected in "121":
        agent.ok("undo")
        assert agent.ok("session_state").json["variables"]["x"]["value"] == expected


def test_reset_and_a_new_session_reseed_but_a_branch_does_not(launch):
    agent = launch("--preload", "numpy.random")
    draw = "import random, numpy; print(random.random(), numpy.random.rand())"
    agent.ok("reset")
    branch = agent.ok("fork_session").json["session"]
    first = agent.run(draw)
    assert agent.run(draw, session=branch) == first
    agent.ok("undo")
    assert agent.run(draw) == first
    agent.ok("reset")
    others = agent.run(draw), agent.run(draw, session=agent.ok("new_session").json["session"])
    assert len({*first.split(), *" ".join(others).split()}) == 6


def test_a_wrong_name_or_handle_lists_the_known_ones_and_changes_nothing(agent):
    agent.run("x = 1")
    agent.ok("save_snapshot", name="a")
    before = agent.ok("session_state").json
    for tool, argument in [
        ("restore_snapshot", "name"),
        ("delete_snapshot", "name"),
        ("diff_snapshot", "snapshot_a"),
        ("fork_session", "snapshot"),
    ]:
        assert (
            agent.error(tool, **{argument: "b"}) == "No snapshot named 'b'. Known snapshots: 'a'."
        )
    for handle in ("nope", "default.9", "default.x"):
        expected = f"Unknown session '{handle}'. Known sessions: default."
        assert agent.error("close_session", session=handle) == expected
    assert "1 to 100 characters" in agent.error("save_snapshot", name=" ")
    assert "`steps`" in agent.error("undo", steps=0) and "`steps`" in agent.error("undo", steps=-1)
    after = agent.ok("session_state").json
    assert {**after, "memory": 0} == {**before, "memory": 0}


def test_limits_on_snapshots_branches_and_sandboxes_refuse(launch):
    agent = launch("--max-sessions", "1")
    for n in range(64):
        agent.ok("save_snapshot", name=str(n))
    assert "delete_snapshot" in agent.error("save_snapshot", name="more")
    agent.ok("delete_snapshot", name="0")
    agent.ok("save_snapshot", name="more")
    branches = [agent.ok("fork_session").json["session"] for _ in range(127)]
    assert "128 sessions" in agent.error("fork_session")
    agent.ok("close_session", session=branches[0])
    agent.ok("fork_session")
    assert "--max-sessions" in agent.error("new_session")


def test_automatic_snapshots_give_way_oldest_first_and_named_ones_never(launch):
    agent = launch("--memory", "600M")
    agent.run("import time; data = bytearray(100 << 20); data[:] = b'a' * len(data)")
    agent.ok("save_snapshot", name="first")
    for letter in "bcdefgh":
        agent.run(f"for at in range(0, len(data), 4096): data[at] = ord('{letter}')")
    state = eventually(
        lambda: (s := agent.ok("session_state").json)["memory"]["used_bytes"] <= 600 << 20 and s
    )
    assert 1 <= state["undo_steps"] < 8
    agent.ok("undo")
    assert agent.run("chr(data[0])") == "'g'"

    for number in range(5):
        agent.run(f"for at in range(0, len(data), 4096): data[at] = {number}")
        if (reply := agent.call("save_snapshot", name=f"more {number}")).is_error:
            break
    assert "no room" in reply.text and "delete_snapshot: '" in reply.text
    agent.ok("restore_snapshot", name="first")
    assert agent.run("chr(data[0])") == "'a'"


def test_branches_run_at_the_same_time_and_share_only_files(agent):
    agent.run("import os, time; data = [0]")
    branches = [agent.ok("fork_session").json["session"] for _ in range(8)]
    meet = (
        "data[0] = {0}; open('at{0}', 'w').close()\nwhile len(os.listdir()) < 8: time.sleep(0.01)"
    )
    calls = [
        agent.start("execute_ipython_cell", code=meet.format(n + 1), session=branch)
        for n, branch in enumerate(branches)
    ]
    assert not any(call.result().is_error for call in calls)
    agent.crash(session=branches[0])
    assert [agent.run("data[0]", session=each) for each in ["", *branches]] == list("012345678")


def test_a_crash_does_not_end_a_branch_that_is_waking_from_its_snapshot(agent):
    for number in range(20):
        agent.run(f"import os; x = {number}")
        branches = [agent.ok("fork_session").json["session"] for _ in range(3)]
        calls = [
            agent.start("execute_ipython_cell", code="os._exit(1)", session=session)
            for session in (*branches, "default")
        ]
        for call in calls:
            assert call.result().text.endswith(f"State restored to after cell {number + 1}.")
        for branch in branches:
            agent.ok("close_session", session=branch)


def test_a_branch_starts_from_a_snapshot_and_can_be_closed_mid_cell(agent, workspace):
    agent.run("x = 1")
    agent.ok("save_snapshot", name="s")
    agent.run("x = 2")
    branch = agent.ok("fork_session", snapshot="s").json["session"]
    assert agent.run("x", session=branch) == "1"
    busy = agent.start(
        "execute_ipython_cell", code="open('on', 'w').close()\nwhile 1: pass", session=branch
    )
    eventually((workspace / "on").exists)
    agent.ok("close_session", session=branch)
    assert "closed" in busy.result().text
    eventually(lambda: len(agent.kernels()) == 1)
    assert agent.run("x") == "2"


def test_a_branch_cannot_overwrite_its_parents_files(agent, workspace):
    agent.run(
        "import duckdb; db = duckdb.connect('x.duckdb'); f = open('f', 'w'); log = open('log', 'a')"
    )
    assert "x.duckdb is locked for writing" in agent.error("fork_session")
    agent.run("db.close(); log.write('once ')")
    answer = agent.ok("fork_session").json
    assert answer["not_copied"] == ["f stays open in the parent session only"]
    agent.run("log.close()")
    agent.run("log.write('branch'); log.close()", session=answer["session"])
    assert (workspace / "log").read_text() == "once branch"


def test_a_new_session_is_a_separate_sandbox(launch):
    agent = launch(workspace=None)
    agent.run("x = 1; open('mine', 'w').close()")
    other = agent.ok("new_session").json["session"]
    assert agent.run("import os; 'x' in globals(), os.listdir()", session=other) == "(False, [])"
    branch = agent.ok("fork_session", session=other).json["session"]
    assert agent.ok("session_state").json["sessions"] == ["default", other, branch]
    assert agent.ok("close_session", session=other).text == f"Closed: {other}, {branch}."
    assert "Unknown session" in agent.fail("1", session=branch)


def test_the_magics_are_cells(agent):
    agent.run("x = 1")
    assert agent.run("%snapshot one").startswith("Snapshot 'one' saved.")
    agent.run("x = 2")
    assert agent.run("%restore one").startswith("Snapshot 'one' restored.")
    assert agent.run("%undo") == "State restored to after cell 2."
    assert agent.run("x") == "2"
    assert "Known snapshots: 'one'" in agent.fail("%restore two")
    assert "alone in a cell" in agent.fail("x = 3\n%undo")


DIFFERENCES = [
    ("v = np.zeros((3000, 1000))", "v[1234, 56] = 7", "[1234, 56] 0.0 → 7.0"),
    ("v = np.zeros(3)", "v = np.zeros(4)", "ndarray (3,) float64 → ndarray (4,) float64"),
    (
        "v = pd.DataFrame({'a': range(10**6), 'b': 'x'})",
        "v.loc[777, 'b'] = 'y'",
        "['b'][777] 'x' → 'y'",
    ),
    ("v = pd.DataFrame({'a': [1, 2]})", "v['c'] = 0", "['c'] added: Series (2,) int64"),
    ("v = pl.DataFrame({'a': range(10**5)})", "v[5, 'a'] = -1", "['a'][5] 5 → -1"),
    ("v = {'k': [1, {'deep': 2}]}", "v['k'][1]['deep'] = 3", "['k'][1]['deep'] 2 → 3"),
    ("v = [4]", "v.append(9)", "length 1 → length 2; [1] added: 9"),
    ("v = dict.fromkeys(range(10**5), 0)", "v[4242] = 1", "[4242] 0 → 1"),
    ("v = {1, 2}", "v.remove(2)", "{2} removed"),
    ("class C: pass\nv = C(); v.n = 1; v.me = v", "v.n = 2", ".n 1 → 2"),
    ("v = (n for n in range(9))", "next(v)", "changed inside"),
    ("import json as v", "v.dumps = None", ".dumps <function dumps"),
    ("v = list(range(100))", "v[:9] = [0] * 9", "[1] 1 → 0; [2] 2 → 0; [3] 3 → 0; and more"),
]


def test_a_diff_says_in_a_line_what_changed(agent):
    agent.run("import numpy as np, pandas as pd, polars as pl, threading; lock = threading.Lock()")
    for before, change, expected in DIFFERENCES:
        agent.run(before)
        agent.ok("save_snapshot", name="a")
        assert agent.ok("diff_snapshot", snapshot_a="a").text.splitlines()[1].endswith("unchanged")
        agent.run(change)
        header, line, _ = agent.ok("diff_snapshot", snapshot_a="a").text.splitlines()
        assert header == "diff: a → current" and line.startswith(f"~ v: {expected}"), change


def test_a_diff_sees_reordered_columns_and_rows(agent):
    agent.run("import pandas as pd; a = pd.DataFrame({'x': range(2000), 'y': 1.5}); b = a.copy()")
    agent.run("# Keep this.\n%snapshot s  # before the changes")
    agent.run("a = a[['y', 'x']]; b = b.iloc[::-1]")
    text = agent.ok("diff_snapshot", snapshot_a="s").text
    assert "~ a: columns reordered" in text
    assert "~ b: .index[0] 0 → 1999" in text and "added" not in text


def test_a_diff_of_two_snapshots_as_json(agent):
    agent.run("gone = 1; same = [1]")
    agent.ok("save_snapshot", name="a")
    agent.run("del gone; new = 'n'; same = [1]")
    agent.ok("save_snapshot", name="b")
    answer = agent.ok("diff_snapshot", snapshot_a="a", snapshot_b="b", format="json").json
    assert answer["variables"] == {
        "added": {"new": "'n'"},
        "removed": {"gone": "1"},
        "changed": {},
        "unchanged": 1,
    }


def test_session_state_describes_variables(agent):
    agent.run("import numpy as np; n = 3; text = 'x' * 999; grid = np.zeros((2, 3))")
    variables = agent.ok("session_state").json["variables"]
    assert variables["np"] == {"type": "module", "value": "numpy"}
    assert variables["n"] == {"type": "int", "value": "3"}
    assert variables["text"]["length"] == 999 and len(variables["text"]["value"]) <= 80
    assert variables["grid"] == {"type": "ndarray", "shape": [2, 3], "dtype": "float64"}


@pytest.mark.parametrize(
    "harm", ["log.append(1)", "os.remove('file')", "os.abort()", "sum(range(10**13))"]
)
def test_looking_changes_nothing(agent, workspace, harm):
    (workspace / "file").touch()
    agent.run(
        f"import os; log = []\nclass Bad:\n    def __repr__(self): {harm}; return ''\nbad = Bad()"
    )
    assert agent.ok("session_state", timeout=1).json["undo_steps"] == 1
    assert agent.run("log") == "[]" and (workspace / "file").exists()


@pytest.mark.parametrize("on_error", ["keep", "rollback"])
def test_last_error_shows_the_failing_frame(agent, on_error):
    assert agent.ok("last_error").json == {"error": None}
    agent.run("import json\ndef parse(rows):\n    for row in rows:\n        json.loads(row)")
    agent.fail("rows = ['1', '{']\nparse(rows)", on_error=on_error)
    answer = agent.ok("last_error", evaluate="rows.pop() + row").json
    assert (answer["type"], answer["line"]) == ("JSONDecodeError", 4)
    assert answer["excerpt"].splitlines()[-1] == "  4→         json.loads(row)"
    assert answer["locals"]["row"]["value"] == "'{'"
    assert answer["evaluate"] == {"value": "'{{'"}
    assert agent.ok("last_error", evaluate="len(rows)").json["evaluate"] == {"value": "2"}
    assert "NameError" in agent.ok("last_error", evaluate="nope").json["evaluate"]["error"]
    agent.run("pass")
    assert agent.ok("last_error").json == {"error": None}


def test_last_error_after_a_crash_has_the_line(agent):
    agent.crash("a = 1")
    answer = agent.ok("last_error").json
    assert (answer["type"], answer["line"], answer["locals"]) == ("SIGSEGV", 2, None)
    assert "2→ __import__" in answer["excerpt"]


def test_the_tool_list_is_small_and_annotated(agent):
    tools = agent.tools()
    listed = [tool.model_dump(by_alias=True, exclude_none=True) for tool in tools]
    assert len(json.dumps(listed, separators=(",", ":"))) < 8000
    for tool in listed:
        assert "readOnlyHint" in tool["annotations"]
        assert ("session" in tool["inputSchema"]["properties"]) == (tool["name"] != "new_session")
        assert ("outputSchema" in tool) == (tool["name"] == "execute_ipython_cell")
