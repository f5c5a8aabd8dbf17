"""Sends results and displays to the supervisor, as Jupyter's MIME bundles."""

import base64
import math
from json import dumps
from typing import Any

from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher

from .link import Message

# What is worth computing for a reader of text and images.
PLAIN_TYPES = ["text/plain", "text/markdown", "image/png", "image/jpeg", "image/svg+xml"]


class ResultHook(DisplayHook):
    shell: Any

    def write_output_prompt(self) -> None:
        pass

    def write_format_data(self, format_dict: Message, md_dict: Message | None = None) -> None:
        count = self.exec_result.execution_count if self.exec_result else self.prompt_count
        _send(self.shell, "result", format_dict, md_dict, execution_count=count)

    def log_output(self, format_dict: Message) -> None:
        """IPython would keep every image that was ever shown."""
        if history := self.shell.history_manager:
            history.output_hist_reprs[self.prompt_count] = format_dict.get("text/plain", "")

    def finish_displayhook(self) -> None:
        self._is_active = False


class Publisher(DisplayPublisher):
    shell: Any

    def publish(
        self,
        data: Message,
        metadata: Message | None = None,
        *source: Any,
        transient: Message | None = None,
        update: bool = False,
        **options: Any,
    ) -> None:
        self._validate_data(data, metadata)
        display_id = (transient or {}).get("display_id")
        _send(self.shell, "update" if update else "display", data, metadata, display_id=display_id)

    def clear_output(self, wait: bool = False) -> None:
        self.shell.link.send({"event": "output", "output": {"kind": "clear", "wait": bool(wait)}})


def _send(shell: Any, kind: str, data: Message, metadata: Message | None, **more: Any) -> None:
    output = {"kind": kind, "data": _clean(data), "metadata": _clean(metadata or {}), **more}
    shell.link.send({"event": "output", "output": output})


def _clean(value: Any) -> Any:
    """Makes a value strictly valid JSON."""
    if isinstance(value, str):
        return value
    if isinstance(value, dict):
        return {str(key): _clean(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [_clean(item) for item in value]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, float) and not math.isfinite(value):
        return dumps(value)
    return _clean(value.tolist()) if hasattr(value, "tolist") else value
