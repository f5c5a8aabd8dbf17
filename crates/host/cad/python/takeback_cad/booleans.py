"""Notices a boolean that changed nothing or left nothing, which build123d does in silence."""

import functools
import math
import sys
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any

from build123d import Compound, Shape
from OCP.BRepAlgoAPI import BRepAlgoAPI_Cut, BRepAlgoAPI_Fuse
from OCP.TopAbs import TopAbs_EDGE, TopAbs_SOLID

from . import geometry

# An ordered set, since a boolean in a loop would say the same thing each time round.
NOTES: dict[str, None] = {}

_MAX_NOTES = 5
_OPERATORS = ("cut", "fuse", "intersect", "__sub__", "__add__", "__and__")


def watch() -> None:
    combine, intersect = Shape._bool_op, Shape.intersect

    @functools.wraps(combine)
    def watched_combine(
        self: Shape, args: Iterable[Shape], tools: Iterable[Shape], operation: Any
    ) -> Any:
        args = list(args)
        result = combine(self, args, tools, operation)
        if len(args) == 1 and isinstance(operation, BRepAlgoAPI_Cut | BRepAlgoAPI_Fuse):
            _judge("cut" if isinstance(operation, BRepAlgoAPI_Cut) else "union", args[0], result)
        return result

    @functools.wraps(intersect)
    def watched_intersect(self: Shape, *others: Any, **options: Any) -> Any:
        result = intersect(self, *others, **options)
        # Called by name, `intersect` is a question, to which "nothing" is a fair answer.
        if sys._getframe(1).f_code.co_name in ("__and__", "_add_to_context"):
            _judge("intersection", self, result)
        return result

    Shape._bool_op = watched_combine  # type: ignore[method-assign]
    Shape.intersect = watched_intersect  # type: ignore[method-assign]


def _judge(operation: str, before: Shape, after: Any) -> None:
    line = _line_of_request(sys._getframe(2))
    if line is None or len(NOTES) >= _MAX_NOTES or geometry.is_empty(before):
        return
    if isinstance(after, list):
        after = Compound(after)
    if geometry.is_empty(after):
        verdict = "left nothing: the shape is empty."
    elif unchanged := _unchanged(before, after):
        verdict = f"changed nothing: {unchanged}. Check where the two shapes lie."
    else:
        return
    NOTES[f"Note: the {operation} on line {line} {verdict}"] = None


def _unchanged(before: Shape, after: Shape) -> str | None:
    # Counting is cheap beside measuring, and settles nearly every boolean that did its job.
    if _count(before, TopAbs_EDGE) != _count(after, TopAbs_EDGE):
        return None
    if _count(before, TopAbs_SOLID):
        name, unit, old, new = "volume", "mm³", geometry.volume(before), geometry.volume(after)
    else:
        name, unit, old, new = "area", "mm²", before.area, after.area
    same = old > 0 and math.isclose(old, new, rel_tol=1e-10)
    return f"the {name} stayed {old:.6g} {unit}" if same else None


def _count(shape: Shape, kind: Any) -> int:
    return sum(1 for _ in geometry.explore(shape, kind))


def _line_of_request(start: FrameType) -> int | None:
    """The cell's line that asked for this boolean; None if it is a library's own business."""
    in_builder = False
    for frame, line in traceback.walk_stack(start):
        module = frame.f_globals.get("__name__", "")
        if module == "__main__":
            return line
        in_builder |= frame.f_code.co_name == "_add_to_context"
        passing = in_builder or frame.f_code.co_name in _OPERATORS
        if not (passing and module.startswith("build123d")):
            break
    return None
