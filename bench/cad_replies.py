"""Sends one script of calls to takeback and to build123d-mcp 0.3.11, and compares the replies.

It fails if they differ in a way that docs/switching.md does not list.
"""

import base64
import io
import json
import math
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from PIL import Image

from .cad_peers import build123d_mcp
from .client import ROOT, Reply
from .measure import table, takeback


class Difference(NamedTuple):
    """`title` is its row in the manual. `holds` says what must still be true of the replies."""

    title: str
    holds: Callable[[Reply, Reply], bool]


def main() -> None:
    flags = ("--library", ROOT / "examples/parts", "--exec-timeout", 20)
    tally: Counter[str] = Counter()
    with (
        tempfile.TemporaryDirectory() as folder,
        build123d_mcp("0.3.11", *flags) as peer,
        takeback("--toolsets", "cad", *flags) as ours,
    ):
        calls = script(folder)
        uncalled = {tool.name for tool in peer.tools()} - {tool for tool, _, _ in calls}
        assert not uncalled, f"the script never calls {uncalled}"
        for tool, arguments, difference in calls:
            theirs, mine = peer.call(tool, **arguments), ours.call(tool, **arguments)
            # build123d-mcp answers a failed cell without `isError`.
            theirs.is_error |= tool == "execute" and mine.is_error
            if theirs.is_error == mine.is_error and not theirs.images and same(theirs, mine):
                tally["The same"] += 1
            elif difference and theirs.is_error == mine.is_error and difference.holds(theirs, mine):
                tally[difference.title] += 1
            else:
                tally["Unexplained"] += 1
                print(f"{tool}({arguments})\n  0.3.11:   {theirs}\n  takeback: {mine}")
    table("Replies beside build123d-mcp 0.3.11", ["Reply", "Calls"], tally.most_common())
    manual = (ROOT / "docs/switching.md").read_text()
    if unlisted := [
        title for title in tally if title != "The same" and f"| {title} |" not in manual
    ]:
        sys.exit(f"docs/switching.md does not list: {', '.join(unlisted)}")


def script(folder: str) -> list[tuple[str, dict[str, Any], Difference | None]]:
    def cell(code: str, difference: Difference | None = None) -> Any:
        return "execute", {"code": code}, difference

    queries = ("bounding_box", "volume", "AREA", "topology", "summary", "min_wall_thickness")
    pair = {"object_a": "plate", "object_b": "pin"}
    return [
        ("list_objects", {}, None),
        ("last_error", {}, None),
        ("measure", {}, ERRORS),
        ("save_snapshot", {"name": "empty"}, None),
        cell("from build123d import *"),
        cell("print('hello', 1 + 1)"),
        cell("result = Box(40, 20, 10) - Cylinder(3, 10)"),
        *(("measure", {"query": query}, None) for query in queries),
        cell("show(result, 'plate')"),
        cell("del result\nwith BuildPart() as made:\n    Cylinder(3.2, 14)"),
        cell("show(made.part, 'pin'); show(Pos(0, 30, 0) * Sphere(5))"),
        ("list_objects", {}, None),
        ("interference", pair, None),
        ("interference", {**pair, "object_b": "shape"}, None),
        ("shape_compare", pair, None),
        ("measure", {"query": "clearance", "object_name": "plate", "object_name2": "shape"}, None),
        ("measure", {"object_name": "nope"}, ERRORS),
        ("measure", {"query": "mass"}, ERRORS),
        ("render_view", {"quality": "best"}, ERRORS),
        ("render_view", {"direction": "top", "objects": "plate:red,pin"}, PICTURES),
        ("render_view", {"format": "both", "clip_plane": "y", "azimuth": 30}, PICTURES),
        ("export", {"filename": f"{folder}/plate", "object_name": "plate"}, None),
        ("export", {"filename": f"{folder}/pin", "format": "step,STL", "object_name": "pin"}, None),
        ("save_snapshot", {"name": "s"}, None),
        cell("size = 3; show(Cylinder(size, 14), 'pin'); show(Box(1, 2, 3), 'chip')"),
        ("diff_snapshot", {"snapshot_a": "s", "format": "json"}, None),
        ("diff_snapshot", {"snapshot_a": "s"}, DIFF),
        ("session_state", {}, VARIABLES),
        ("restore_snapshot", {"name": "s"}, LONGER),
        ("list_objects", {}, None),
        cell("print(size)", RESTORE),
        ("restore_snapshot", {"name": "nope"}, WORDING),
        cell("a = 1\nb = 2\nc = a / 0\nd = 4", LONGER),
        ("last_error", {}, None),
        cell("assert 1 > 2, 'too thin'", LONGER),
        cell("assert 1 > 2", LONGER),
        cell("def broken(:", LONGER),
        cell("import os", LONGER),
        cell("eval('1')", LONGER),
        cell("while True: pass", LONGER),
        cell("missed = Box(4, 4, 4) - Pos(50, 0, 0) * Sphere(1)", NOTES),
        cell("missed = Box(5, 5, 5)", CURRENT),
        cell("class A:\n    def __init__(self): super().__init__()", CHECK),
        ("validate_code", {"code": "from build123d import *\nresult = Box(1, 1, 1)"}, None),
        ("validate_code", {"code": "x = (1"}, None),
        ("validate_code", {"code": "import os"}, WORDING),
        ("search_library", {"query": "HEX nut"}, None),
        ("search_library", {"query": "gearbox"}, None),
        ("load_part", {"name": "spacers/tube", "params": '{"length": 3}'}, None),
        ("load_part", {"name": "spacers/tube", "params": '{"width": 3}'}, ERRORS),
        ("load_part", {"name": "nope"}, ERRORS),
        ("repair_hints", {"error_text": "NameError: name 'Box' is not defined"}, WORDING),
        ("workflow_hints", {}, WORDING),
        ("version", {}, WORDING),
        ("health_check", {}, WORDING),
        ("reset", {}, None),
        ("list_objects", {}, None),
        ("restore_snapshot", {"name": "s"}, RESET),
    ]


def same(theirs: Reply, mine: Reply) -> bool:
    try:
        return holds_within(theirs.json, mine.json)
    except json.JSONDecodeError:
        return theirs.text.rstrip("\n") == mine.text.rstrip("\n")


def holds_within(theirs: Any, mine: Any) -> bool:
    """Numbers may differ by rounding, and our objects may have more keys."""
    if isinstance(theirs, dict) and isinstance(mine, dict):
        return all(key in mine and holds_within(value, mine[key]) for key, value in theirs.items())
    if isinstance(theirs, list) and isinstance(mine, list):
        return len(theirs) == len(mine) and all(map(holds_within, theirs, mine))
    if isinstance(theirs, float) and isinstance(mine, float | int):
        return math.isclose(theirs, mine, abs_tol=1e-6)
    return bool(theirs == mine)


def same_form(theirs: Reply, mine: Reply) -> bool:
    if not theirs.text.startswith("{"):
        return theirs.text.startswith("Error: ") == mine.text.startswith("Error: ")
    return (set(theirs.json), theirs.json.get("ok")) == (set(mine.json), mine.json.get("ok"))


def same_pictures(theirs: Reply, mine: Reply) -> bool:
    def outline(reply: Reply) -> object:
        size = Image.open(io.BytesIO(base64.b64decode(reply.images[0].data))).size
        return size, [image.mime_type for image in reply.images]

    return outline(theirs) == outline(mine)


def same_marks(theirs: Reply, mine: Reply) -> bool:
    def marks(reply: Reply) -> list[str]:
        return re.findall(r"^(?:diff: .*|  [-+~=] \w+)", reply.text.split("variables:")[0], re.M)

    return marks(theirs) == marks(mine)


def same_but_values(theirs: Reply, mine: Reply) -> bool:
    state = theirs.json
    state["variables"] = {name: {"type": each["type"]} for name, each in state["variables"].items()}
    state["snapshots"].sort()
    return holds_within(state, mine.json)


def first_sentence(text: str) -> str:
    return re.split(r"(?<=\.) |\n", text)[0]


LONGER = Difference(
    "Longer replies",
    lambda a, b: (
        first_sentence(a.text) == first_sentence(b.text)
        and a.text.split(" This blocks")[0] in b.text
    ),
)
ERRORS = Difference("Tool errors", lambda a, b: first_sentence(b.text) in a.text)
WORDING = Difference("Wording", same_form)
PICTURES = Difference("Pictures", same_pictures)
DIFF = Difference("Text of a diff", same_marks)
VARIABLES = Difference("Listed variables", same_but_values)
NOTES = Difference("Notes on booleans", lambda a, b: a.text == re.sub("Note: .*\n", "", b.text))
CURRENT = Difference("The current shape", lambda a, b: a.text == "OK" and "volume: 125" in b.text)
CHECK = Difference("The check", lambda a, b: "SecurityError" in a.text and b.text == "OK")
RESTORE = Difference("Restoring", lambda a, b: a.text == "3\n" and "NameError" in b.text)
RESET = Difference("Resetting", lambda a, b: a.text.startswith("Error") and "restored" in b.text)
