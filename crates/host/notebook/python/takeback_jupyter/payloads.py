"""Preloaded in the Jupyter kernel: sends the pager's text and ``%load``'s code to the front end.

They travel as displays of a type of our own, which the server moves into the reply's payload.
"""

from typing import Any

from IPython.core.getipython import get_ipython

from . import Message

_shell: Any = get_ipython()


def _page(shell: Any, data: Message | str, start: int = 0, screen_lines: int = 0) -> None:
    bundle = data if isinstance(data, dict) else {"text/plain": data}
    _send({"source": "page", "data": {"text/plain": bundle["text/plain"]}, "start": max(start, 0)})


def _set_next_input(text: str, replace: bool = False) -> None:
    _send({"source": "set_next_input", "text": text, "replace": replace})


def _send(item: Message) -> None:
    _shell.display_pub.publish({"application/vnd.takeback.payload+json": item})


_shell.set_hook("show_in_pager", _page)
_shell.set_next_input = _set_next_input
