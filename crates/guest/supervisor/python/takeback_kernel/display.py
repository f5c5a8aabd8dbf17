"""Sends results and displays to the supervisor, as Jupyter's MIME bundles."""

import base64
import math
from json import dumps
from typing import Any

from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher

from . import streams
from .link import Message

# What is worth computing for a reader of text and images.
PLAIN_TYPES = ["text/plain", "text/markdown"]
PLAIN_TYPES += ["image/png", "image/jpeg", "image/gif", "image/webp", "image/svg+xml"]
_SIMPLE_KINDS = frozenset((bool, int, str, object))


class ResultHook(DisplayHook):
    # As traits, these would cost each cell a validation and a notification. See `shortcut`.
    shell: Any = None
    exec_result: Any = None

    def note_printers(self) -> None:
        formatter = self.shell.display_formatter
        self._formatters = formatter.formatters
        self._usual_count = len(self._formatters)
        plain = self._formatters["text/plain"]
        others = [each for each in self._formatters.values() if each is not plain]
        others += [formatter.ipython_display_formatter, formatter.mimebundle_formatter]
        self._text_printers = plain.type_printers
        self._usual_printers = {kind: self._text_printers.get(kind) for kind in (bool, int, str)}
        self._other_printers = [each.type_printers for each in others]

    def compute_format_data(self, result: Any) -> Any:
        """Unless told otherwise, a dozen formatters would agree that a number is its `repr`."""
        kind = type(result)
        if (
            kind in self._usual_printers
            and self._text_printers.get(kind) is self._usual_printers[kind]
            and len(self._formatters) == self._usual_count
            and all(map(_SIMPLE_KINDS.isdisjoint, self._other_printers))
            and (kind is str or result.bit_length() < 1000)
        ):
            return {"text/plain": repr(result)}, {}
        return super().compute_format_data(result)

    def quiet(self) -> bool:
        """IPython would tokenize the whole cell, to see whether it ends with a semicolon."""
        cell = self.shell.history_manager.inputs[0][-1].rstrip()
        return (cell.endswith(";") or (";" in cell and "#" in cell)) and bool(super().quiet())

    def write_output_prompt(self) -> None:
        pass

    def write_format_data(self, format_dict: Message, md_dict: Message | None = None) -> None:
        count = self.exec_result.execution_count if self.exec_result else self.prompt_count
        _send(self.shell, "result", format_dict, md_dict, execution_count=count)

    def log_output(self, format_dict: Message) -> None:
        """IPython would keep every image that was ever shown."""
        texts = self.shell.history_manager.output_hist_reprs
        texts[self.prompt_count] = format_dict.get("text/plain", "")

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
        streams.flush()
        self.shell.link.send({"event": "output", "output": {"kind": "clear", "wait": bool(wait)}})


def show_markup_as_text(shell: Any) -> None:
    """A reader of text would get nothing but the class of ``HTML(…)`` and its kin."""

    def write(value: Any, printer: Any, is_cycle: bool) -> None:
        if shell.rich or value.data is None:
            printer.text(repr(value))
        else:
            printer.text(value.data if isinstance(value.data, str) else dumps(_clean(value.data)))

    plain = shell.display_formatter.formatters["text/plain"]
    for name in ("HTML", "JSON", "Latex", "Math"):
        plain.for_type_by_name("IPython.core.display", name, write)


def _send(shell: Any, kind: str, data: Message, metadata: Message | None, **more: Any) -> None:
    metadata = _clean(metadata, shell.rich) if metadata else {}
    output = {"kind": kind, "data": _clean(data, shell.rich), "metadata": metadata, **more}
    streams.flush()
    shell.link.send({"event": "output", "output": output})


def _clean(value: Any, for_notebook: bool = False) -> Any:
    """Makes a value strictly valid JSON."""
    if isinstance(value, str):
        return value
    if isinstance(value, dict):
        return {str(key): _clean(item, for_notebook) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [_clean(item, for_notebook) for item in value]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, float) and not math.isfinite(value):
        return dumps(value)
    if for_notebook and isinstance(value, int) and abs(value) >= 2**63:
        # Rust would round it. The host's `python_json` writes this form back as a number.
        return {"$takeback::number": dumps(value)}
    return _clean(value.tolist(), for_notebook) if hasattr(value, "tolist") else value
