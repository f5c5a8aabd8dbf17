"""The toolsets' own Python, and the functions in it that the host may call."""

import importlib
import sys
from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])
_commands: dict[str, Callable[..., Any]] = {}


def command(function: _Function) -> _Function:
    """Lets the host call a function by its dotted name. It gives JSON, or JSON and bytes."""
    _commands[f"{function.__module__}.{function.__name__}"] = function
    return function


def find(name: str) -> Callable[..., Any]:
    if not name.startswith("takeback_"):
        name = f"{__package__}.{name}"
    if name not in _commands:
        importlib.import_module(name.rpartition(".")[0])
    return _commands[name]


def load(modules: dict[str, str]) -> None:
    """Takes each module's source by its path. If any differs, those in use are run again.

    As with `importlib.reload`, a module keeps each global that it does not assign again.
    """
    sources: dict[str, str] = __spec__.loader.sources  # type: ignore[union-attr]
    if modules.items() <= sources.items():
        return
    sources.update(modules)
    # A module comes after those that it imports.
    for name, module in list(sys.modules.items()):
        if name.startswith("takeback_") and module.__spec__ and module.__spec__.origin in modules:
            importlib.reload(module)
