"""The sandbox's half of the CAD tools. Importing `start` turns them on."""

import functools
from collections.abc import Callable
from typing import Any

from takeback_kernel.toolsets import command

# What the running tool or cell has to say beside its result, as an ordered set.
NOTES: dict[str, None] = {}


class CadError(Exception):
    """A mistake in a request. Its message is the whole reply."""


def tool(function: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a function that the host calls. It takes JSON, and gives JSON, or JSON and bytes."""

    @functools.wraps(function)
    def answer(**arguments: Any) -> tuple[dict[str, Any], bytes]:
        NOTES.clear()
        result = function(**arguments)
        value, data = result if isinstance(result, tuple) else (result, b"")
        return {"value": value, "notes": list(NOTES)}, data

    return command(answer)
