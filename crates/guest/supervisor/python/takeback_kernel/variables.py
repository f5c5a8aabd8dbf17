"""Describes the session's variables in few words."""

import reprlib
import sys
from collections.abc import Sequence, Sized
from contextlib import suppress
from types import ModuleType
from typing import Any

from IPython.core.getipython import get_ipython

from .link import Message
from .toolsets import command

_MAX_VARIABLES = 500
_MAX_SAVED_NAMES = 5000


def visible(hide_from: Sequence[str] = ()) -> dict[str, Any]:
    """The user's variables, less what ``from module import *`` brought from `hide_from`."""
    shell: Any = get_ipython()
    sources = [shell.user_ns_hidden, *(vars(sys.modules[m]) for m in hide_from if m in sys.modules)]
    return {
        name: value
        for name, value in list(shell.user_ns.items())
        if isinstance(name, str)
        and not _is_history(name)
        and not any(name in source and source[name] is value for source in sources)
    }


def names() -> list[str]:
    return list(visible())


@command
def saved_names() -> list[str]:
    """Without modules, which a later session would rather import than resume."""
    kept = [name for name, value in visible().items() if not issubclass(type(value), ModuleType)]
    return kept[-_MAX_SAVED_NAMES:]


@command
def overview(hide_from: Sequence[str] = ()) -> Message:
    variables = list(visible(hide_from).items())
    listed = {name: describe(value) for name, value in variables[-_MAX_VARIABLES:]}
    if len(variables) > len(listed):
        return {"variables": listed, "variables_not_listed": len(variables) - len(listed)}
    return {"variables": listed}


def describe(value: Any) -> Message:
    """The type, and a shape, a length or a short value."""
    facts: Message = {"type": type(value).__name__}
    if isinstance(value, ModuleType):
        return {**facts, "value": value.__name__}
    with suppress(Exception):
        if not isinstance(value, type) and (shape := [int(size) for size in value.shape]):
            dtype = getattr(value, "dtype", None)
            return {**facts, "shape": shape, **({} if dtype is None else {"dtype": str(dtype)})}
    with suppress(Exception):
        if isinstance(value, Sized):
            facts["length"] = len(value)
    return {**facts, "value": short(value)}


def short(value: Any, limit: int = 80) -> str:
    printer = reprlib.Repr()
    printer.maxstring = printer.maxother = printer.maxlong = limit
    printer.maxlist = printer.maxtuple = printer.maxset = printer.maxdict = max(6, limit // 20)
    printer.maxlevel = 3 if limit <= 80 else 6
    try:
        text = printer.repr(value)
    except BaseException as error:
        return f"<repr raised {type(error).__name__}>"
    return text if len(text) <= limit else text[: limit - 1] + "…"


def _is_history(name: str) -> bool:
    """IPython's own: ``_``, ``_3``, ``_i3``, ``_exit_code``, ``__doc__`` and the like."""
    if not name.startswith("_"):
        return False
    rest = name.lstrip("_")
    return not rest.lstrip("i").strip("0123456789") or rest == "exit_code" or name.endswith("__")
