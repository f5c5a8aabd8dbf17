"""Answers a Jupyter front end's questions. Each function returns the content of a reply."""

from typing import Any

from IPython.core.completer import provisionalcompleter, rectify_completions
from IPython.core.getipython import get_ipython
from IPython.utils.tokenutil import token_at_cursor
from takeback_kernel.toolsets import command

Message = dict[str, Any]


@command
def complete(code: str, cursor: int | None) -> Message:
    cursor = _within(code, cursor)
    completer = _shell().Completer
    # This runs in a fresh copy each time, where Jedi would spend a second filling its caches.
    completer.use_jedi = False
    with provisionalcompleter():
        found = list(rectify_completions(code, completer.completions(code, cursor)))
    kinds = [
        {"start": each.start, "end": each.end, "text": each.text, "type": each.type}
        for each in found
    ]
    return {
        "matches": [each.text for each in found],
        "cursor_start": found[0].start if found else cursor,
        "cursor_end": found[0].end if found else cursor,
        "metadata": {"_jupyter_types_experimental": kinds},
    }


@command
def inspect(code: str, cursor: int | None, detail: int) -> Message:
    try:
        data = _shell().object_inspect_mime(token_at_cursor(code, _within(code, cursor)), detail)
    except KeyError:
        return {"found": False, "data": {}, "metadata": {}}
    return {"found": True, "data": {"text/plain": data["text/plain"]}, "metadata": {}}


@command
def is_complete(code: str) -> Message:
    status, indent = _shell().input_transformer_manager.check_complete(code)
    if status == "incomplete":
        return {"status": status, "indent": " " * indent}
    return {"status": status}


@command
def evaluate(expressions: dict[str, str]) -> Message:
    return dict(_shell().user_expressions(expressions))


def _within(code: str, cursor: int | None) -> int:
    return len(code) if cursor is None else min(max(cursor, 0), len(code))


def _shell() -> Any:
    return get_ipython()
