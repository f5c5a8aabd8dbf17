"""Remembers which variables an object was shown from, to tell when it no longer matches them."""

import ast
import functools
import linecache
import sys
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from build123d import Builder, Shape

# What a variable holds, as OCP's shapes where they stand. None, if it holds no shape.
Held = list[Any] | None


@dataclass
class Origin:
    held: dict[str, Held] = field(default_factory=dict)
    # Whether the object is the variable of its own name, and so changes with it.
    follows: bool = False
    # The file and line of the call to `show`.
    call: tuple[str, int] | None = None

    def remember(self, name: str) -> None:
        self.held[name] = _held_by(name)

    def has_changed(self, name: str) -> bool:
        """A variable that is gone, or holds no shape, has nothing newer to offer."""
        old, new = self.held[name], _held_by(name)
        if old is None or new is None:
            return new is not None
        return len(old) != len(new) or not all(a.IsEqual(b) for a, b in zip(old, new, strict=True))


def variable(name: str) -> object:
    return vars(sys.modules["__main__"]).get(name)


def of_call(frame: FrameType, name: str) -> Origin:
    """The variables with shapes that the first argument of a call to `show` is made from."""
    origin = Origin(call=(frame.f_code.co_filename, frame.f_lineno))
    source = "".join(linecache.getlines(frame.f_code.co_filename))
    for call in _calls_to_show(source):
        given = [*call.args[1:], *(each.value for each in call.keywords if each.arg == "name")]
        is_another = any(isinstance(each, ast.Constant) and each.value != name for each in given)
        if call.lineno <= frame.f_lineno <= (call.end_lineno or 0) and not is_another:
            for node in ast.walk(call.args[0]):
                used = node.id if isinstance(node, ast.Name) else ""
                if used not in frame.f_code.co_varnames and _held_by(used) is not None:
                    origin.remember(used)
    return origin


def _held_by(name: str) -> Held:
    value = variable(name)
    value = value._obj if isinstance(value, Builder) else value
    shapes: Any = value if isinstance(value, list | tuple) and value else [value]
    if not all(isinstance(shape, Shape) for shape in shapes):
        return None
    # Copies, since a shape can be moved in place.
    return [shape.wrapped.Located(shape.wrapped.Location()) for shape in shapes if shape]


@functools.lru_cache(maxsize=8)
def _calls_to_show(source: str) -> list[ast.Call]:
    try:
        calls = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)]
    except SyntaxError:
        return []
    return [call for call in calls if call.args and getattr(call.func, "id", "") == "show"]
