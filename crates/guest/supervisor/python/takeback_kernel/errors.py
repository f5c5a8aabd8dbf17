"""Words exceptions, and keeps the last one for `last_error`."""

import linecache
import re
import sys
import traceback
from asyncio import CancelledError
from types import FrameType, TracebackType
from typing import Any

from . import streams
from .link import Message
from .variables import describe, short

_CELL = re.compile(r"<ipython-cell-(\d+)(?:-\d+)?>")
_CELL_FRAME = re.compile(rf'File "{_CELL.pattern}", (line \d+)(?:, in <module>)?')
_MAX_MESSAGE_LENGTH = 10_000
_MAX_LOCALS = 100

_last: BaseException | None = None
# Errors that IPython showed once the cell's code had ended. One may be the cell's own.
_deferred: list[BaseException] = []
# The first error in code that a magic such as `%run` ran. The cell goes on after it.
_nested: BaseException | None = None


def cell_name(number: int, repeat: int = 0) -> str:
    """The file name of a cell's code. numba and joblib know a cell by its prefix."""
    return f"<ipython-cell-{number}-{repeat}>" if repeat else f"<ipython-cell-{number}>"


def cell_number(filename: str) -> int | None:
    return int(match[1]) if (match := _CELL.fullmatch(filename)) else None


def show(error: BaseException, fails_cell: bool) -> None:
    """Prints an error in its place among the output, unless the reply may yet end with it."""
    global _nested
    callers = [frame for frame, _ in traceback.walk_stack(sys._getframe()) if _is_cell(frame)]
    if not callers:
        _deferred.append(error)
    elif not fails_cell:
        _print(error)
    elif error is not _nested and not is_clean_exit(error):
        # The traceback stops at the magic that caught it, short of the cell's line.
        for frame in callers:
            error.__traceback__ = TracebackType(
                error.__traceback__, frame, frame.f_lasti, frame.f_lineno
            )
        _print(error)
        _nested = error if _nested is None else _nested


def print_unreported(reported: BaseException | None) -> BaseException | None:
    """Ends a cell's output. Returns the first error that a magic printed and the cell survived."""
    global _nested
    streams.flush()
    for error in _deferred:
        if error is not reported:
            _print(error)
    _deferred.clear()
    nested, _nested = _nested, None
    return nested


def conclude(error: BaseException | None, interrupted: bool) -> Message:
    """Says whether a cell has failed, given the exception that ended it, if one did."""
    nested = print_unreported(error)
    if error is not None and error is not nested and not is_clean_exit(error):
        return record(error, interrupted)
    if nested is None:
        return {}
    return {"error": {**record(nested, interrupted)["error"], "traceback": ""}}


def is_clean_exit(error: BaseException) -> bool:
    return isinstance(error, SystemExit) and isinstance(error.code, int | None) and not error.code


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
        answer["evaluate"] = try_evaluating(evaluate, {**outer, **inner})
    return answer


def try_evaluating(expression: str, scope: dict[str, Any]) -> Message:
    try:
        return {"value": short(eval(expression, scope), _MAX_MESSAGE_LENGTH)}
    except BaseException as error:
        return {"error": f"{type(error).__name__}: {_shorten(str(error))}"}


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


def _print(error: BaseException) -> None:
    # Past `%%capture`, since the reply points to it.
    streams.flush()
    print(format_traceback(error), file=sys.__stderr__)


def _is_cell(frame: FrameType) -> bool:
    return bool(_CELL.fullmatch(frame.f_code.co_filename))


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
    in_cells = [entry for entry in frames if _is_cell(entry[0])]
    return in_cells[-1] if in_cells else (None, None)


def _shorten(text: str) -> str:
    if len(text) <= _MAX_MESSAGE_LENGTH:
        return text
    half = _MAX_MESSAGE_LENGTH // 2
    return f"{text[:half]} … {len(text) - 2 * half:,} characters cut … {text[-half:]}"
