"""Keeps the code that led to the present state, to give it back as one program."""

import ast
import base64
import sys
from typing import Any

from build123d import Builder, Shape

from . import model, tool
from .model import MODEL

_blocks: list[str] = []

_PRELUDE = """\
from build123d import *

try:
    show
except NameError:  # Outside takeback.
    _shown = {}
    get_object = lambda name="": _shown[name]

    def show(shape, name="shape", register=True):
        _shown[""] = _shown[name if register else ""] = getattr(shape, "_obj", shape)
"""

_READ_GEOMETRY = """\
def _geometry(text):
    import base64, io
    from build123d import Compound
    from OCP.BinTools import BinTools
    from OCP.TopoDS import TopoDS_Shape

    shape = TopoDS_Shape()
    BinTools.Read_s(shape, io.BytesIO(base64.b64decode(text)))
    return Compound.cast(shape)
"""

_LOADERS = {
    "step": "import_step({!r})",
    "stl": "Compound(Mesher().read({!r}))",
    "3mf": "Compound(Mesher().read({!r}))",
}


@tool
def program() -> dict[str, Any]:
    lines = "\n\n".join([_PRELUDE, *_blocks, *_closing()]).split("\n")
    futures = dict.fromkeys(line for line in lines if line.startswith("from __future__ import "))
    text = "\n".join([*futures, *(line for line in lines if line not in futures)])
    return {"script": text.rstrip("\n") + "\n", "blocks": len(_blocks)}


def record_cell(source: str, error: BaseException | None) -> None:
    """A cell that failed and was kept has left its effects, up to the same failure."""
    if error is not None:
        guard = ast.parse("try:\n    pass\nexcept BaseException:\n    pass").body[0]
        assert isinstance(guard, ast.Try)
        guard.body = ast.parse(source).body or guard.body
        source = f"# This cell ended in {type(error).__name__}.\n{ast.unparse(guard)}"
    _blocks.append(source.strip("\n"))


def record_follow(name: str) -> None:
    _blocks[-1] += f"\nshow({name}, {name!r})"


def record_import(name: str, path: str, format: str) -> None:
    _blocks.append(f"show({_LOADERS[format].format(path)}, {name!r})")


def record_part(name: str, source: str, arguments: dict[str, Any]) -> None:
    """The part's file goes inside a function, so that its names stay out of the user's way."""
    body = ast.parse(source).body
    imports = [node for node in body if _only_at_top(node)]
    wrapper = ast.parse("def _library_part():\n    return make").body[0]
    assert isinstance(wrapper, ast.FunctionDef)
    wrapper.body[:0] = [node for node in body if node not in imports]
    call = f"show(_library_part()(**{arguments!r}), {name!r})"
    _blocks.append("\n".join([*map(ast.unparse, [*imports, wrapper]), call]))


@tool
def restore_geometry(snapshot: str, packed: str) -> None:
    """The cells that made this geometry may not be among ours, so the script holds it as data."""
    model.unpack(packed)
    calls = [f"show({_literal(shape)}, {name!r})" for name, shape in MODEL.objects.items()]
    if MODEL.current is not None:
        calls.append(f"show({_literal(MODEL.current)}, register=False)")
    _blocks.append("\n".join([f"# The geometry of snapshot {snapshot!r}.", _READ_GEOMETRY, *calls]))


def _closing() -> list[str]:
    """Run as one cell, the program would leave current whatever was last shown."""
    if MODEL.current is None or MODEL.last_shown is None or MODEL.current is MODEL.last_shown:
        return []
    return [
        f"show({name}, register=False)"
        for name, value in vars(sys.modules["__main__"]).items()
        if not name.startswith("_")
        and isinstance(value, Shape | Builder)
        and model.as_shape(value) is MODEL.current
    ][:1]


def _literal(shape: Shape) -> str:
    if not shape:
        return "Compound()"
    text = base64.b64encode(model.serialize(shape)).decode()
    lines = (f'    "{text[start : start + 92]}"\n' for start in range(0, len(text), 92))
    return f"_geometry(\n{''.join(lines)})"


def _only_at_top(node: ast.stmt) -> bool:
    return isinstance(node, ast.ImportFrom) and (
        node.names[0].name == "*" or node.module == "__future__"
    )
