"""The functions that a toolset's own Python offers to the host."""

from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])
_commands: dict[str, Callable[..., Any]] = {}


def command(function: _Function) -> _Function:
    """Lets the host call a function by its dotted name. It gives JSON, or JSON and bytes."""
    _commands[f"{function.__module__}.{function.__name__}"] = function
    return function


def find(name: str) -> Callable[..., Any]:
    __import__(name.rpartition(".")[0])
    return _commands[name]
