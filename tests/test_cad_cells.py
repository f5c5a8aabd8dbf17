"""The CAD toolset's cells, snapshots and advice."""

import math
import re
import subprocess
import sys

import pytest
from pytest import approx

from bench.client import ROOT

TOOLS = """execute measure render_view export interference shape_compare list_objects save_snapshot
restore_snapshot diff_snapshot session_state last_error validate_code repair_hints workflow_hints
health_check search_library load_part reset version import_cad_file validate script execute_file
compare cross_sections find_holes""".split()  # noqa: SIM905


def volume(cad, name=""):
    return cad.ok("measure", query="volume", object_name=name).json["volume"]


def test_every_tool_is_offered_and_takes_a_timeout(cad):
    schemas = {tool.name: tool.input_schema["properties"] for tool in cad.tools()}
    assert [name for name in TOOLS if "timeout" not in schemas.get(name, {})] == []
    assert schemas["execute"]["timeout"]["default"] == 100


def test_a_cell_replies_with_its_output_and_the_shape(cad):
    assert cad.execute("1 + 1") == "OK"
    assert cad.execute("print('cut'); show(Box(40, 20, 10) - Cylinder(3, 10), 'plate')") == (
        "cut\nRegistered 'plate': volume=7717 mm³, faces=7\n--- current_shape ---\n"
        "volume: 7717 mm³  |  bbox: 40×20×10 mm  |  7f 15e 10v"
    )
    assert cad.execute("print('no change')").strip() == "no change"


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("show(Box(1, 1, 2), 'a'); result = Box(1, 1, 3)", 2),
        ("result = Box(1, 1, 3); other = Box(1, 1, 4)", 3),
        ("z = Box(1, 1, 2); a = Box(1, 1, 4); _private = Box(1, 1, 5)", 4),
        ("a = Box(1, 1, 2); b = Box(1, 1, 3); a = Box(1, 1, 6)", 6),
        ("with BuildPart() as part:\n    first = Box(1, 1, 2)\n    Box(1, 1, 7)", 7),
        ("result = 5; old = Box(1, 1, 8)", 8),
        ("b = Box(1, 1, 2)\nfor face in b.faces(): pass", 2),
        ("def make():\n    global made\n    made = Box(1, 1, 3)\nmake()", 3),
        ("old = old", 1),
        ("width = 3", 9),
    ],
)
def test_which_shape_becomes_current(cad, code, expected):
    cad.execute("old = Box(1, 1, 1); result = Box(1, 1, 9)")
    cad.execute(code)
    assert volume(cad) == approx(expected)


def test_both_kinds_of_cell_share_variables_and_shapes(cad):
    cad.run("import os; side = 3; cube = Box(side, side, side)")
    assert volume(cad) == approx(27)
    cad.execute("show(Box(side, 1, 1), 'bar')")
    assert cad.run("show(cube, 'cube')").strip() == "Registered 'cube': volume=27 mm³, faces=6"
    assert [entry["name"] for entry in cad.ok("list_objects").json] == ["bar", "cube"]


def test_a_boolean_that_changes_nothing_or_leaves_nothing_gets_a_note(cad):
    assert "Note" not in cad.execute("b = Box(4, 4, 4)")
    missed = cad.execute("b = b - Pos(50, 0, 0) * Sphere(1)")
    assert "Note: the cut on line 1 changed nothing: the volume stayed 64 mm³." in missed
    assert missed.endswith("6f 12e 8v")
    assert "left nothing: the shape is empty." in cad.execute("b = b - Box(9, 9, 9)")


@pytest.mark.parametrize(
    ("code", "note"),
    [
        ("a = Box(4, 4, 4) + Sphere(1)", "union on line 1 changed nothing"),
        ("a = Box(1, 1, 1) & Pos(5) * Box(1, 1, 1)", "intersection on line 1 left nothing"),
        ("a = Rectangle(3, 3) - Pos(9) * Circle(1)", "the area stayed 9 mm²"),
        ("with BuildPart():\n Box(4, 4, 4)\n with Locations((9, 0)): Hole(1)", "cut on line 3"),
        ("a = Box(4, 4, 4) - Pos(Z=3) * Box(9, 9, 4)", None),
        ("a = Part() + Box(1, 1, 1) + Pos(3) * Box(1, 1, 1)", None),
        ("a = Box(1, 1, 1).intersect(Pos(5) * Box(1, 1, 1))", None),
    ],
)
def test_notes_on_other_booleans(cad, code, note):
    reply = cad.execute(code)
    assert note in reply if note else "Note" not in reply


@pytest.mark.parametrize(
    ("failure", "first_line"),
    [
        ("1 / 0", "Error: ZeroDivisionError: division by zero"),
        ("assert False, 'too thin'", "Constraint failed: too thin"),
        ("assert False", "Constraint failed"),
        ("raise SystemExit(0)", "Error: SystemExit: 0"),
        ("while True: pass", "Error: ExecutionTimeout: Code exceeded the 2s execution time limit."),
        (
            "sum(range(10**13))",
            "Error: ExecutionTimeout: Code exceeded the 2s execution time limit.",
        ),
        ("crash(0)", "Error: SIGSEGV: Crashed: the cell was ended by SIGSEGV at line 3."),
    ],
)
def test_a_failure_is_taken_back_whole(cad, failure, first_line):
    cad.run("from ctypes import string_at as crash")
    cad.execute("sizes = {'holes': [[3]]}; body = Box(2, 2, 2); show(body, 'body')")
    cad.ok("save_snapshot", name="safe")
    changes = "sizes['holes'][0].append(4); body.move(Pos(9)); extra = 1\nshow(body, 'again')\n"
    slow = {"timeout": 2} if "Timeout" in first_line else {}
    reply = cad.execute_failing(changes + failure, **slow)
    assert reply.split("\n")[0] == first_line
    assert "Registered 'again'" in reply and "State restored to after cell 3." in reply
    assert "Hint: " in reply
    if not slow:
        assert f"  3→ {failure}" in reply
    assert cad.run("sizes, 'extra' in globals()") == "({'holes': [[3]]}, False)"
    assert list(cad.ok("session_state").json["objects"]) == ["body"]
    assert cad.ok("measure").json["center"]["x"] == 0
    assert cad.ok("restore_snapshot", name="safe").text.startswith("Snapshot 'safe' restored.")


def test_booleans_and_their_threads_work_again_after_each_crash(cad):
    drilled = "Box(10, 10, 10) - Cylinder(2, 20)"
    many = "Box(99, 99, 1) - GridLocations(9, 9, 6, 6) * Cylinder(2, 20)"
    for _ in range(3):
        for code, expected in ((drilled, 1000 - 40 * math.pi), (many, 9801 - 144 * math.pi)):
            cad.execute(f"result = {code}")
            assert volume(cad) == approx(expected)
        cad.crash()


@pytest.mark.parametrize(
    ("code", "first_line"),
    [
        ("import os.path", "Error: SecurityError: Import of 'os.path' is not allowed."),
        ("from pathlib import Path", "Error: SecurityError: Import of 'pathlib' is not allowed."),
        ("open('x')", "Error: SecurityError: Call to 'open' is not allowed."),
        (
            "().__class__",
            "Error: SecurityError: Access to dunder attribute '__class__' is not allowed.",
        ),
        ("!ls", "Error: SyntaxError: invalid syntax (<mcp>, line 2)"),
        ("return", "Error: SyntaxError: 'return' outside function (<mcp>, line 2)"),
    ],
)
def test_a_refused_cell_runs_not_at_all(cad, code, first_line):
    reply = cad.execute_failing(f"print('ran')\n{code}")
    assert reply.split("\n")[0] == first_line and "Output so far" not in reply
    verdict = cad.ok("validate_code", code=code).json
    assert not verdict["ok"] and (
        verdict["blocked"] or verdict["syntax"].startswith("SyntaxError at line 1: ")
    )


def test_everyday_python_passes_the_check(cad):
    code = (
        "import numpy, dataclasses\nfrom OCP.gp import gp_Pnt\n"
        "class Cube(BasePartObject):\n"
        "    def __init__(self): super().__init__(Box(2, 2, 2))\n"
        "result = Cube(); print(Cube.__name__, hasattr(result, 'volume'))"
    )
    assert cad.ok("validate_code", code=code).json["ok"]
    assert cad.execute(code).startswith("Cube True\n--- current_shape ---\nvolume: 8 mm³")


def test_last_error_quotes_the_cell_that_holds_the_line(cad):
    cad.execute("a = 1\nb = 2\ndef bad(size):\n    return size / 0\nc = 3\nd = 4\ne = 5")
    cad.execute_failing("bad(7)")
    error = cad.ok("last_error", evaluate="size + 1").json
    assert (error["type"], error["line"], error["evaluate"]) == (
        "ZeroDivisionError",
        4,
        {"value": "8"},
    )
    assert (
        error["excerpt"]
        == "  2  b = 2\n  3  def bad(size):\n  4→     return size / 0\n  5  c = 3\n  6  d = 4"
    )
    cad.execute("a")
    assert cad.ok("last_error").json == {"error": None}


def test_a_snapshot_restores_geometry_and_variables_or_geometry_alone(cad):
    assert (
        cad.ok("save_snapshot", name="bare").text
        == "Snapshot 'bare' saved. Geometry captured: none."
    )
    cad.execute(
        "size = 2; a, b = Box(1, 1, 1), Pos(5) * Box(1, 1, 1); a.label = 'left'\n"
        "show(Pos(Z=7) * Compound(children=[a, b]), 'pair'); show(Box(size, size, size), 'cube')"
    )
    assert cad.ok("save_snapshot", name="s").text.startswith(
        "Snapshot 's' saved. Geometry captured: current_shape, pair, cube."
    )
    for scope, size in (("GEOMETRY", "3"), ("all", "2")):
        cad.execute("size = 3; show(Box(size, size, size), 'cube'); show(Sphere(1), 'ball')")
        assert cad.ok("restore_snapshot", name="s", scope=scope).text.startswith(
            "Snapshot 's' restored. Active geometry: current_shape, pair, cube."
        )
        assert (volume(cad), cad.run("size")) == (approx(8), size)
        assert cad.ok("measure", object_name="pair").json["center"] == {"x": 2.5, "y": 0, "z": 7}
    assert cad.ok("reset").text == "Session reset."
    assert cad.error("measure").startswith("No shape in session.")
    cad.ok("undo")
    assert volume(cad, "cube") == approx(8)


DRILLED = 1000 - 40 * math.pi


@pytest.mark.parametrize(
    ("shown", "changed"),
    [
        ("b = Box(10, 10, 10); show(b, 'b')", "b -= Cylinder(2, 20)"),
        ("pass", "b = Box(10, 10, 10); show(b, 'b'); b -= Cylinder(2, 20)"),
        ("b = [Box(1, 1, 1)]; show(b, 'b')", "b[0] = Box(10, 10, 10) - Cylinder(2, 20)"),
        (
            "with BuildPart() as b: Box(10, 10, 10)\nshow(b.part, 'b')",
            "with b: Cylinder(2, 20, mode=Mode.SUBTRACT)",
        ),
    ],
)
def test_an_object_follows_the_variable_that_it_was_shown_from(cad, shown, changed):
    cad.execute(shown)
    assert "Updated 'b' from its variable: volume=874.3 mm³" in cad.execute(changed)
    for name in ("b", ""):
        measured = cad.ok("measure", query="volume", object_name=name)
        assert (measured.json["volume"], measured.notes) == (approx(DRILLED), "")
    cad.ok("export", filename="followed", object_name="b")
    assert cad.ok("import_cad_file", path="followed.step").json["volume"] == approx(DRILLED)
    assert cad.execute("pass") == "OK"


def test_following_goes_with_undo_restores_and_the_script(cad):
    cad.execute("b = Box(10, 10, 10); show(b, 'b')")
    cad.ok("save_snapshot", name="whole")
    assert "Updated" not in cad.execute_failing("b = Box(1, 1, 1); 1 / 0")
    assert "Updated 'b'" in cad.run("b -= Cylinder(2, 20)")
    assert "b -= Cylinder(2, 20)\nshow(b, 'b')" in cad.ok("script").json["script"]
    cad.ok("restore_snapshot", name="whole", scope="geometry")
    assert (cad.execute("pass"), volume(cad, "b")) == ("OK", approx(1000))
    cad.ok("undo", steps=3)
    assert volume(cad, "b") == approx(1000)
    assert (cad.execute("b = 3"), volume(cad, "b")) == ("OK", approx(1000))


def test_each_tool_that_uses_a_stale_object_names_it(cad):
    cad.execute("body = Box(9, 9, 9); show(body, 'old'); show(Pos(20) * body, 'moved')")
    cad.execute(
        "for n in (1, 2):\n    pin = Cylinder(n, 1); show(Pos(Z=n) * pin, f'pin{n}')\n"
        "nut = Box(1, 1, 1); show(nut, 'small'); nut = Box(2, 2, 2); show(nut, 'large')"
    )
    assert cad.ok("list_objects").notes == ""
    cad.execute("body -= Cylinder(2, 20)")
    assert re.findall(r"'(\w+)' is stale", cad.ok("list_objects").notes) == ["old", "moved"]
    stale, old = "Object 'old' is stale: the variable `body` has changed", {"object_name": "old"}
    for tool, arguments in [
        *((tool, old) for tool in ("measure", "validate", "cross_sections", "find_holes")),
        ("export", {**old, "filename": "stale"}),
        ("export", {"object_name": "*", "filename": "stale"}),
        ("render_view", {}),
        ("session_state", {}),
        ("interference", {"object_a": "small", "object_b": "old"}),
        ("compare", {"a": "old", "b": "small"}),
    ]:
        assert stale in cad.ok(tool, **arguments).notes, tool
    assert stale in cad.execute("print(get_object('old').volume)")
    assert cad.ok("measure", object_name="small").notes == ""
    cad.execute("show(body, 'old')")
    assert cad.ok("measure", **old).notes == ""


def test_looking_at_a_shape_changes_nothing(cad):
    cad.run(
        "looks = []\nclass Watched(Solid):\n"
        "    color = property(lambda self: looks.append(1), lambda self, color: None)\n"
        "show(Watched(Box(1, 1, 1).solid().wrapped), 'watched'); looks.clear()"
    )
    before = cad.ok("session_state").json
    for tool in ("render_view", "measure", "validate", "list_objects", "find_holes", "script"):
        cad.ok(tool)
    after = cad.ok("session_state").json
    assert (after["undo_steps"], after["state"]) == (before["undo_steps"], before["state"])
    assert cad.run("looks") == "[]"
    cad.run("Watched.color = property(lambda self: open('looked', 'w').close())")
    assert "Read-only" in cad.error("render_view")
    assert not (cad.workspace / "looked").exists()


def test_a_missing_snapshot_is_plain_text(cad):
    for reply in (
        cad.ok("restore_snapshot", name="nope"),
        cad.ok("restore_snapshot", name="nope", scope="geometry"),
        cad.ok("diff_snapshot", snapshot_a="nope"),
    ):
        assert reply.text.startswith("Error: ") and "'nope'" in reply.text


def test_a_diff_marks_each_object_and_sees_a_move_or_a_turn(cad):
    cad.execute(
        "notched = Box(4, 4, 4) - Pos(2) * Box(1, 1, 9)\n"
        "for name in 'same moved turned grown'.split(): show(notched, name)"
    )
    cad.ok("save_snapshot", name="old")
    cad.execute(
        "show(Pos(Y=3) * notched, 'moved'); show(Rot(Z=90) * notched, 'turned')\n"
        "show(Box(5, 5, 5), 'grown'); show(Box(1, 1, 1), 'new'); count = 1"
    )
    lines = cad.ok("diff_snapshot", snapshot_a="old").text.split("\n")
    assert lines[0] == "diff: old → current"
    assert lines[2:9] == [
        "objects:",
        "  ~ grown: volume 62.0 → 125.0 mm³  (Δ +63.0000), faces 10 → 6, bbox 4×4×4 → 5×5×5 mm",
        "  ~ moved: moved by (0, 3, 0) mm",
        "  + new (added): volume=1.0 mm³, 6f",
        "  = same: unchanged (volume=62.0 mm³)",
        "  ~ turned: turned or reshaped within the same bounds",
        "variables:",
    ]
    assert "  + count: 1" in lines
    cad.ok("save_snapshot", name="new")
    assert "  - new (removed)" in cad.ok("compare", a="new", b="old", kind="snapshot").text
    sides = cad.ok("diff_snapshot", snapshot_a="old", format="JSON").json
    cube = {"volume": 1, "faces": 6, "edges": 12, "vertices": 8, "bbox": [1, 1, 1]}
    assert (sides["a"]["label"], sides["b"]["current_shape"]) == ("old", cube)


def test_session_state_has_the_shapes_and_only_the_users_variables(cad):
    cad.execute("width = 2; cube = Box(width, 2, 2); show(cube, 'cube')")
    state = cad.ok("session_state").json
    facts = {"volume": 8, "faces": 6, "edges": 12, "vertices": 8, "bbox": [2, 2, 2]}
    assert (state["current_shape"], state["objects"]) == (facts, {"cube": facts})
    assert list(state["variables"]) == ["width", "cube"]
    assert state["variables"]["cube"] == {"type": "Box", "volume": 8}


def test_a_branch_has_its_own_geometry(cad):
    cad.execute("show(Box(1, 1, 1), 'part')")
    branch = cad.ok("fork_session").json["session"]
    cad.execute("show(Box(2, 2, 2), 'part')", session=branch)
    assert cad.ok("measure", query="volume", session=branch).json == {"volume": 8}
    assert volume(cad) == 1
    cad.ok("close_session", session=branch)


def test_the_script_rebuilds_the_state_without_what_was_taken_back(cad):
    (cad.library / "rod.py").write_text("from build123d import *\ndef make(): return Box(1, 1, 9)")
    cad.execute("side = 2; show(Box(side, side, side), 'cube')")
    cad.execute_failing("side = 100; 1 / 0")
    cad.execute("side = 200")
    cad.ok("undo")
    cad.fail("side += 1\n1 / 0\nside = 300")
    cad.ok("load_part", name="rod")
    cad.ok("export", filename="rod")
    cad.ok("import_cad_file", path="rod.step", name="copy")
    cad.ok("save_snapshot", name="scripted")
    cad.execute("show(Box(7, 7, 7), 'cube')")
    cad.ok("restore_snapshot", name="scripted", scope="geometry")
    cad.execute("last = Box(side, 1, 1); print(round(last.volume))")
    before = cad.ok("session_state").json
    assert "side = 100" not in cad.ok("script").json["script"]
    path = cad.ok("script", save_to="model.py").json["script_path"]

    cad.ok("reset")
    cad.ok("execute_file", path=path)
    after = cad.ok("session_state").json
    assert (after["objects"], after["current_shape"]) == (
        before["objects"],
        before["current_shape"],
    )
    alone = subprocess.run(
        [sys.executable, path], cwd=cad.workspace, capture_output=True, text=True
    )
    assert alone.stdout == "3\n", alone.stderr


def test_a_failure_comes_with_the_hint_that_fits(cad):
    for code, word in [
        ("with BuildPart() as p: Box(1, 1, 1)\np.volume", ".part"),
        ("cq.Workplane()", "CadQuery"),
        ("fillet(Box(1, 1, 1).edges(), 5)", "max_fillet"),
        ("Box(0, 1, 1)", "size of zero"),
        ("Box(1, 1, 1) - Circle(1)", "Extrude"),
    ]:
        reply = cad.execute_failing(code)
        assert word in reply.split("Hint: ")[1], reply
        assert word in cad.ok("repair_hints", error_text=reply.split("\n")[0]).json["hints"][0]
    assert len(cad.ok("repair_hints", error_text="?").json["hints"]) == 1
    assert "save_snapshot" in cad.ok("workflow_hints").text
    assert re.fullmatch(r"\d+\.\d+\.\d+", cad.ok("version").text)


def test_every_example_in_the_quick_reference_makes_a_valid_solid(cad):
    (resource,) = cad.portal.call(cad.client.list_resources).resources
    text = cad.portal.call(cad.client.read_resource, resource.uri).contents[0].text
    examples = re.findall(r"```python\n(.*?)```", text, re.S)
    assert len(examples) >= 8
    for example in examples:
        cad.ok("reset")
        reply = cad.execute(example)
        assert reply.startswith("Registered") and "Note" not in reply, reply
        for entry in cad.ok("list_objects").json:
            assert cad.ok("validate", object_name=entry["name"]).json["ok"], entry


def test_the_manuals_example_replies_as_the_manual_says(cad):
    manual = (ROOT / "docs/cad.md").read_text()
    steps = re.findall(r"```python\n([^`]*)```\n\n```text\n([^`]*)\n```", manual)
    assert len(steps) == 2
    for code, reply in steps:
        assert cad.execute(code) == reply


def test_the_flags_have_environment_variables(launch):
    environment = {
        "BUILD123D_PART_LIBRARY": str(ROOT / "examples/parts"),
        "BUILD123D_EXEC_TIMEOUT": "77",
        "BUILD123D_ALLOW_ALL_IMPORTS": "Yes",
    }
    agent = launch("--toolsets", "cad", environment=environment)
    assert agent.ok("execute", code="import os; eval('1')").text == "OK"
    schemas = {tool.name: tool.input_schema["properties"] for tool in agent.tools()}
    assert schemas["render_view"]["timeout"]["default"] == 77
    names = [part["name"] for part in agent.ok("search_library").json]
    assert names == ["brackets/angle", "fasteners/hex_nut", "spacers/tube"]
    for name in names:
        agent.ok("load_part", name=name)
        assert agent.ok("validate").json["ok"]


def test_without_a_system_library_the_error_names_its_package(launch, workspace, tmp_path):
    broken = tmp_path / "broken"
    broken.mkdir()
    (broken / "build123d.py").write_text(
        "raise ImportError('libGL.so.1: cannot open shared object file: No such file or directory')"
    )
    flags = [
        "--container-bind",
        f"{broken}:/broken:ro",
        "--container-env-var",
        "PYTHONPATH=/broken",
    ]
    agent = launch("--toolsets", "cad", *flags)
    assert "Install the system package libgl1" in agent.error("execute", code="1")
    health = agent.ok("health_check").json
    assert not health["ok"] and "libgl1" in health["render_png"]["error"]
    assert agent.ok("search_library").text.startswith("No part library configured.")
    assert agent.ok("load_part", name="x").text.startswith("No part library configured.")
    agent.run("kept = 1")
    agent.ok("save_snapshot", name="s")
    agent.ok("restore_snapshot", name="s")
    assert "kept" in agent.ok("session_state").json["variables"]
