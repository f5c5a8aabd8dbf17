"""Runs `execute`'s cells, and follows every cell to see which shape it leaves current."""

import ast
import linecache
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from build123d import BuildPart, Shape
from IPython.core.getipython import get_ipython
from takeback_kernel import errors
from takeback_kernel.toolsets import command

from . import NOTES, booleans, check, geometry, model, script
from .model import MODEL

# The name that build123d-mcp gives a cell in a SyntaxError.
_UNRUN_CELL = "<mcp>"


class SecurityError(Exception):
    """The check refused a cell."""


@command
def execute(code: str, allow_all: bool) -> str:
    """Returns what follows the cell's own output in the reply."""
    code = code.removeprefix("\ufeff")
    linecache.cache[_UNRUN_CELL] = (len(code), None, code.splitlines(True), _UNRUN_CELL)
    tree = check.parse(code, _UNRUN_CELL)
    if not allow_all and (refusals := check.refusals(tree)):
        line, message, advice = refusals[0]
        raise SecurityError(f"{message}\nAt line {line}. {advice}")
    before = MODEL.current
    # A shape can be moved in place, so the object's identity does not tell the whole story.
    placed = before.wrapped.Located(before.wrapped.Location()) if before else None
    _run(code)
    lines = list(booleans.NOTES)
    after = MODEL.current
    if after is not None and (after is not before or (after and not after.wrapped.IsEqual(placed))):
        lines += ["--- current_shape ---", _diagnose(after)]
    return "\n".join(lines)


def watch() -> None:
    shell: Any = get_ipython()
    tracker = _Tracker(shell)
    shell.events.register("pre_run_cell", tracker.begin)
    shell.events.register("post_run_cell", tracker.end)


def _run(code: str) -> None:
    shell: Any = get_ipython()
    usual, shell.ast_node_interactivity = shell.ast_node_interactivity, "none"
    try:
        result = shell.run_cell(code, store_history=True)
    finally:
        shell.ast_node_interactivity = usual
    error = result.error_before_exec or result.error_in_exec
    errors.print_unreported(error)
    if error is not None:
        raise error


def _diagnose(shape: Shape) -> str:
    size = "×".join(f"{geometry.rounded(side, 6):.4g}" for side in geometry.bounds(shape).size)
    counts = "{faces}f {edges}e {vertices}v".format(**geometry.topology(shape))
    return f"volume: {geometry.volume(shape):.4g} mm³  |  bbox: {size} mm  |  {counts}"


@dataclass
class _Tracker:
    shell: Any
    variables: dict[str, Any] = field(default_factory=dict)
    times_shown: int = 0
    # A magic such as %%capture runs a cell inside the cell.
    depth: int = 0

    def begin(self, info: Any) -> None:
        self.depth += 1
        if self.depth == 1:
            self.variables = dict(self.shell.user_ns)
            self.times_shown = MODEL.times_shown
            booleans.NOTES.clear()
            NOTES.clear()

    def end(self, result: Any) -> None:
        self.depth = max(self.depth - 1, 0)
        if self.depth:
            return
        before, self.variables = self.variables, {}
        if result is None or result.error_before_exec or not result.info.store_history:
            return
        source = self.shell.transform_cell(result.info.raw_cell)
        script.record_cell(source, result.error_in_exec)
        if MODEL.times_shown == self.times_shown:
            shape = _last_bound(ast.parse(source), before, self.shell.user_ns)
            MODEL.current = MODEL.current if shape is None else shape
        if result.error_in_exec and self.shell.ast_node_interactivity == "none":
            return  # It is a cell of `execute`, and is about to be taken back.
        for name in MODEL.follow_variables():
            script.record_follow(name)
            print(f"Updated '{name}' from its variable: {geometry.headline(MODEL.objects[name])}")
        for note in NOTES:
            print(f"Note: {note}")


def _last_bound(tree: ast.Module, before: dict[str, Any], after: dict[str, Any]) -> Shape | None:
    order = dict(sorted(_bindings(tree), key=lambda binding: binding[1]))
    assigned = {
        target.id
        for statement in tree.body
        if isinstance(statement, ast.Assign)
        for target in statement.targets
        if isinstance(target, ast.Name)
    }
    bound = [
        name for name, value in after.items() if before.get(name) is not value or name in assigned
    ]
    if "result" in bound and (shape := model.as_shape(after["result"])) is not None:
        return shape
    # The variable of a loop over a part's faces is not what the cell made.
    loops = (node.target for node in ast.walk(tree) if isinstance(node, ast.For))
    counters = {name.id for target in loops for name in _stored(target)}
    public = [name for name in bound if not name.startswith("_") and name not in counters]
    public.sort(key=lambda name: order.get(name, (0, 0)))
    for name in reversed(public):
        value = after[name]
        if isinstance(value, Shape | BuildPart) and (shape := model.as_shape(value)) is not None:
            return shape
    return None


def _bindings(node: ast.AST) -> Iterator[tuple[str, tuple[int, int]]]:
    """Where each name is bound. A builder is finished only where its block ends."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda):
            continue
        if isinstance(child, ast.With):
            end = (child.end_lineno or 0, 10**6 - child.col_offset)
            yield from ((name.id, end) for item in child.items for name in _stored(item))
        elif isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store):
            yield child.id, (child.lineno, child.col_offset)
        yield from _bindings(child)


def _stored(node: ast.AST) -> Iterator[ast.Name]:
    names = (each for each in ast.walk(node) if isinstance(each, ast.Name))
    return (name for name in names if isinstance(name.ctx, ast.Store))
