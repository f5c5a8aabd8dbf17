"""Steps that a clone takes before any thread runs Python code again.

Other threads may get the GIL at the first bytecode, so each step is an iterator made of C functions
that keep the GIL. ``snapshot.freeze`` advances each of them once.
"""

import os
from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat, starmap
from typing import Any

Step = Iterator[object]

_getpid = os.getpid


def results(function: Callable[..., Any], *arguments: object) -> Iterator[Any]:
    """Calls it again for each item."""
    return starmap(function, repeat(arguments))


def assign(target: object, name: str, value: object) -> Step:
    return results(setattr, target, name, value)


def assign_pid(target: object, name: str) -> Step:
    return map(partial(setattr, target, name), results(_getpid))


def members(weak: Any) -> list[Any]:
    """Of a weak set or dictionary. Iterating over it would raise if a thread added to it."""
    return [member for reference in list(weak.data) if (member := reference()) is not None]
