"""Says how two states differ. Each is a throw-away process, and the two share a socket.

Neither sends its values. Both see them as trees of digests, and one follows unequal digests down
to the elements that changed.
"""

import pickle
import socket
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from ..link import Message
from ..variables import visible
from .tree import ROOT, Node, Tree

Expand = Callable[[int, bool], Node]

_MAX_DETAILS = 3
_MAX_DEPTH = 40


def answer(peer: int, hide_from: Sequence[str]) -> None:
    """Runs in the older state, until the other side has no more questions."""
    tree = Tree(visible(hide_from))
    with socket.socket(fileno=peer) as connection, connection.makefile("rwb") as stream:
        question: tuple[int, bool] | None = (ROOT, True)
        while question:
            pickle.dump(tree.expand(*question), stream)
            stream.flush()
            question = pickle.load(stream)


def compare(peer: int, hide_from: Sequence[str]) -> Message:
    """Runs in the newer state."""
    tree = Tree(visible(hide_from))
    with socket.socket(fileno=peer) as connection, connection.makefile("rwb") as stream:

        def ask(question: object) -> None:
            pickle.dump(question, stream)
            stream.flush()

        def expand_old(number: int, with_parts: bool) -> Node:
            ask((number, with_parts))
            node: Node = pickle.load(stream)
            return node

        new = tree.expand(ROOT, True).parts or {}
        old = pickle.load(stream).parts or {}
        added = {k: tree.expand(new[k].number, False).summary for k in new if k not in old}
        removed = {k: expand_old(old[k].number, False).summary for k in old if k not in new}
        changed = {}
        for name in new:
            if name in old and old[name].digest != new[name].digest:
                found = _changes(expand_old, old[name].number, tree.expand, new[name].number, "", 0)
                if details := list(islice(found, _MAX_DETAILS + 1)):
                    more = "; and more" if len(details) > _MAX_DETAILS else ""
                    changed[name] = "; ".join(details[:_MAX_DETAILS]) + more
        ask(None)
    unchanged = len(new) - len(added) - len(changed)
    return {"added": added, "removed": removed, "changed": changed, "unchanged": unchanged}


def _changes(
    expand_old: Expand, old_number: int, expand_new: Expand, new_number: int, path: str, depth: int
) -> Iterator[str]:
    old, new = (
        expand_old(old_number, depth < _MAX_DEPTH),
        expand_new(new_number, depth < _MAX_DEPTH),
    )
    where = f"{path} " if path else ""
    if old.parts is None or new.parts is None or old.form != new.form:
        if old.summary != new.summary:
            yield f"{where}{old.summary} → {new.summary}"
        else:
            yield f"{where}changed inside ({new.summary})"
        return
    found = False
    if old.size != new.size:
        found = True
        yield f"{where}{old.size} → {new.size}"
    if new.is_ordered and old.parts.keys() == new.parts.keys() and [*old.parts] != [*new.parts]:
        found = True
        yield f"{where}columns reordered"
    for label in [*new.parts, *(label for label in old.parts if label not in new.parts)]:
        # A label that starts with a space names a run of elements, which is no part of a path.
        is_run = label.startswith(" ")
        inner = path if is_run else path + label
        before, after = old.parts.get(label), new.parts.get(label)
        if before and after and before.digest != after.digest:
            for line in _changes(
                expand_old, before.number, expand_new, after.number, inner, depth + 1
            ):
                found = True
                yield line
        elif after and not before and not is_run:
            found = True
            yield f"{inner} added: {expand_new(after.number, False).summary}"
        elif before and not after and not is_run:
            found = True
            yield f"{inner} removed"
    if not found and not new.is_whole:
        yield f"{where}changed inside ({new.summary})"
