"""Words exceptions, and keeps the last one for `last_error`."""

import linecache
import re
import sys
import traceback
from asyncio import CancelledError
from types import FrameType
from typing import Any

from .link import Message
from .variables import describe, short

_CELL = re.compile(r"<ipython-cell-(\d+)(?:-\d+)?>")
_CELL_FRAME = re.compile(rf'File "{_CELL.pattern}", (line \d+)(?:, in <module>)?')
_MAX_MESSAGE_LENGTH = 10_000
_MAX_LOCALS = 100

_last: BaseException | None = None
# What IPython was asked to show in this cell. A magic may show an error and carry on.
_shown: list[BaseException] = []


def cell_name(number: int, repeat: int = 0) -> str:
    """The file name of a cell's code. numba and joblib know a cell by its prefix."""
    return f"<ipython-cell-{number}-{repeat}>" if repeat else f"<ipython-cell-{number}>"


def show(error: BaseException) -> None:
    _shown.append(error)


def print_unreported(reported: BaseException | None) -> None:
    for error in _shown:
        if error is not reported:
            print(format_traceback(error), file=sys.stderr)
    _shown.clear()


def record(error: BaseException, interrupted: bool = False) -> Message:
    """Remembers an error that ended a cell, and describes it for the supervisor."""
    global _last
    if interrupted and isinstance(error, CancelledError):
        error = KeyboardInterrupt().with_traceback(error.__traceback__)
    _last = error
    sys.last_type, sys.last_value, sys.last_traceback = type(error), error, error.__traceback__
    return {
        "error": {**_locate(error), "traceback": format_traceback(error)},
        "exited": isinstance(error, SystemExit),
    }


def last_error(evaluate: str) -> Message:
    if _last is None:
        return {"error": None}
    answer = _locate(_last)
    frame, _ = _deepest_cell_frame(_last)
    if frame is None:
        outer = inner = vars(sys.modules["__main__"])
        answer["locals"] = {}
    else:
        outer, inner = frame.f_globals, dict(frame.f_locals)
        names = list(inner)
        if frame.f_code.co_name == "<module>":
            # At the top level the locals are the whole session, so keep to what the line uses.
            names = [name for name in frame.f_code.co_names if name in inner]
        answer["function"] = frame.f_code.co_name
        answer["locals"] = {name: describe(inner[name]) for name in names[:_MAX_LOCALS]}
    if evaluate:
        answer["evaluate"] = _evaluate(evaluate, {**outer, **inner})
    return answer


def excerpt(filename: str, line: int) -> str:
    """The line, marked, with two lines either side."""
    lines = linecache.getlines(filename)
    numbers = range(max(line - 2, 1), min(line + 2, len(lines)) + 1)
    return "\n".join(
        f"{number:3d}{'→' if number == line else ' '} {lines[number - 1].rstrip()[:500]}"
        for number in numbers
    )


def format_traceback(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    pending = [report]
    while pending:
        part = pending.pop()
        part.stack[:] = _without_our_frames(part.stack)
        others = [part.__cause__, part.__context__, *(getattr(part, "exceptions", None) or ())]
        pending.extend(other for other in others if other)
    text = "".join(_shorten(line) for line in report.format())
    return _CELL_FRAME.sub(r"Cell In[\1], \2", text).rstrip()


def _without_our_frames(stack: list[traceback.FrameSummary]) -> list[traceback.FrameSummary]:
    def is_ours(name: str) -> bool:
        return name.startswith(("<takeback_", "<decorator-gen")) or "/IPython/core/" in name

    return [frame for frame in stack if not is_ours(frame.filename)]


def _locate(error: BaseException) -> Message:
    frame, line = _deepest_cell_frame(error)
    filename = frame.f_code.co_filename if frame else ""
    if isinstance(error, SyntaxError) and not frame:
        filename, line = error.filename or "", error.lineno
    try:
        message = _CELL.sub(r"In[\1]", _shorten(str(error)))
    except Exception:
        message = "<the exception cannot be printed>"
    return {
        "type": type(error).__name__,
        "message": message,
        "line": line,
        "excerpt": excerpt(filename, line) if line else "",
    }


def _deepest_cell_frame(error: BaseException) -> tuple[FrameType | None, int | None]:
    frames = traceback.walk_tb(error.__traceback__)
    in_cells = [entry for entry in frames if _CELL.fullmatch(entry[0].f_code.co_filename)]
    return in_cells[-1] if in_cells else (None, None)


def _evaluate(expression: str, scope: dict[str, Any]) -> Message:
    try:
        return {"value": short(eval(expression, scope), _MAX_MESSAGE_LENGTH)}
    except BaseException as error:
        return {"error": f"{type(error).__name__}: {_shorten(str(error))}"}


def _shorten(text: str) -> str:
    if len(text) <= _MAX_MESSAGE_LENGTH:
        return text
    half = _MAX_MESSAGE_LENGTH // 2
    return f"{text[:half]} … {len(text) - 2 * half:,} characters cut … {text[-half:]}"
