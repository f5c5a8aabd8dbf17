"""Shows any value as a tree with a digest at each branch, and at most a few dozen branches."""

import sys
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..variables import describe, short
from .digest import attributes, digest

ROOT = 0

_FAN_OUT = 64
_MAX_KEYS = 4096


class Part(NamedTuple):
    number: int
    digest: bytes


class Node(NamedTuple):
    summary: str
    # Two values are compared part by part only if their forms are equal.
    form: str = ""
    size: str = ""
    parts: dict[str, Part] | None = None
    # Whether equal parts make equal values.
    is_whole: bool = True
    # Whether the order of the parts matters, as that of a table's columns does.
    is_ordered: bool = False


class Tree:
    def __init__(self, variables: dict[str, Any]) -> None:
        self._values: list[Any] = [variables]

    def expand(self, number: int, with_parts: bool) -> Node:
        value = self._values[number]
        if number == ROOT:
            return Node("", parts=self._number(value))
        node = Node(_summary(value))
        if not with_parts:
            return node
        try:
            node, parts = _take_apart(value, node)
        except Exception:
            return node
        return node if parts is None else node._replace(parts=self._number(parts))

    def _number(self, parts: dict[str, Any]) -> dict[str, Part]:
        first = len(self._values)
        self._values.extend(parts.values())
        return {
            label: Part(number, digest(part.items if isinstance(part, _Run) else part))
            for number, (label, part) in enumerate(parts.items(), first)
        }


class _Run(NamedTuple):
    """Neighbouring elements of a sequence."""

    items: Any
    start: int
    # How many elements it could hold. A power of the fan-out, so runs line up at any length.
    span: int
    label: Callable[[int], str]

    def parts(self) -> dict[str, Any]:
        if self.span <= _FAN_OUT:
            items = self.items.tolist() if hasattr(self.items, "tolist") else self.items
            return {self.label(index): item for index, item in enumerate(items, self.start)}
        step = self.span // _FAN_OUT
        return {
            f" {at}": _Run(self.items[at : at + step], self.start + at, step, self.label)
            for at in range(0, len(self.items), step)
        }


class _Keys(dict[Any, Any]):
    """Some of the entries of a large dict."""


def _take_apart(value: Any, node: Node) -> tuple[Node, dict[str, Any] | None]:
    kind, library = type(value).__name__, type(value).__module__.partition(".")[0]
    if isinstance(value, _Run):
        return node, value.parts()
    if isinstance(value, dict):
        return node._replace(form=kind, is_whole=kind in ("dict", "_Keys")), _entries(value)
    if isinstance(value, list | tuple | deque):
        return _elements(node, kind, list(value), "[{}]".format)
    if isinstance(value, set | frozenset) and len(value) <= _MAX_KEYS:
        return node._replace(form=kind), {f"{{{short(item)}}}": item for item in value}
    if (library, kind) == ("pandas", "DataFrame"):
        columns = {f"[{name!r}]": column for name, column in value.items()}
        node = node._replace(form=kind, is_whole=len(columns) == value.shape[1])
        if not len(value) or not columns:
            return node, None
        parts = {".index": value.index.to_numpy(), **columns}
        return node._replace(form=f"{kind} {len(value)}", is_ordered=True), parts
    if (library, kind) in (("polars", "DataFrame"), ("pyarrow", "Table")):
        names = value.columns if library == "polars" else value.column_names
        node = node._replace(form=f"{kind} {len(value)}", is_ordered=True)
        return node, {f"[{n!r}]": value[n] for n in names}
    if library in ("pandas", "polars", "pyarrow") and kind in ("Series", "ChunkedArray"):
        labels = value.index if library == "pandas" else range(len(value))
        form = f"{kind} {getattr(value, 'dtype', '')}"
        if library == "pandas":
            # Elements are named by their labels, so those must line up.
            form += digest(value.index.to_numpy()).hex()
        return _elements(node, form, value.to_numpy(), lambda at: f"[{_plain(labels[at])!r}]")
    if library == "torch" and hasattr(value, "detach"):
        value = value.detach().cpu().numpy()
    numpy: Any = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.ndarray):

        def position(at: int) -> str:
            return str([int(index) for index in numpy.unravel_index(at, value.shape)])

        return _elements(
            node, f"{value.dtype} {value.shape}", numpy.asarray(value).ravel(), position
        )
    parts = {f".{name}": item for name, item in attributes(value).items()}
    return node._replace(form=kind, is_whole=False), parts or None


def _elements(
    node: Node, form: str, items: Sequence[Any], label: Callable[[int], str]
) -> tuple[Node, dict[str, Any]]:
    span = _FAN_OUT
    while span < len(items):
        span *= _FAN_OUT
    node = node._replace(form=f"{form} {span}", size=f"length {len(items):,}")
    return node, _Run(items, 0, span, label).parts()


def _entries(mapping: dict[Any, Any]) -> dict[str, Any]:
    if len(mapping) <= _MAX_KEYS or isinstance(mapping, _Keys):
        return {f"[{short(key, 200)}]": item for key, item in mapping.items()}
    groups = [_Keys() for _ in range(_MAX_KEYS - 3)]
    for key, item in mapping.items():
        groups[hash(key) % len(groups)][key] = item
    return {f" {number}": group for number, group in enumerate(groups)}


def _plain(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else value


def _summary(value: Any) -> str:
    if isinstance(value, _Run):
        return ""
    facts = describe(value)
    if "shape" in facts:
        return f"{facts['type']} {tuple(facts['shape'])} {facts.get('dtype', '')}".rstrip()
    is_model = hasattr(type(value), "get_params")
    if facts.get("length", 0) > 6 and not isinstance(value, str) and not is_model:
        return f"{facts['type']} of {facts['length']:,}"
    return str(facts["value"])
