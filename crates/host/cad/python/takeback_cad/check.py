"""The check before a cell runs. It keeps an agent on task; the sandbox is the boundary."""

import ast
import base64
import codecs
from collections.abc import Iterator
from importlib.util import decode_source
from typing import Any, NamedTuple

from . import CadError, tool

ALLOWED_IMPORTS = (
    *("abc", "base64", "bd_warehouse", "build123d", "collections", "contextlib", "copy"),
    *("dataclasses", "decimal", "enum", "fractions", "functools", "hashlib", "inspect", "io"),
    *("itertools", "json", "math", "numbers", "numpy", "OCP", "operator", "pprint", "random"),
    *("re", "statistics", "string", "struct", "textwrap", "time", "typing", "warnings"),
)
REFUSED_CALLS = ("__import__", "eval", "exec", "compile", "open", "breakpoint", "input")
EVERYDAY_DUNDERS = (
    *("__init__", "__post_init__", "__name__", "__qualname__", "__doc__", "__version__"),
    *("__repr__", "__str__", "__len__", "__eq__", "__hash__", "__enter__", "__exit__"),
)


class Refusal(NamedTuple):
    line: int
    message: str
    advice: str


@tool
def validate_code(code: str, allow_all: bool) -> dict[str, Any]:
    try:
        tree = parse(code)
    except SyntaxError as error:
        syntax = f"SyntaxError at line {error.lineno}: {error.msg}"
        return {"syntax": syntax, "blocked": [], "warnings": [], "ok": False}
    blocked = [] if allow_all else [refusal.message for refusal in refusals(tree)]
    return {
        "syntax": "ok",
        "blocked": blocked,
        "warnings": list(_warnings(tree)),
        "ok": not blocked,
    }


@tool
def read_file(title: str, source: str) -> str:
    return decode(title, source)


def decode(title: str, source: str) -> str:
    """Reads a Python file, sent in base64, as Python does. A byte order mark may say UTF-16."""
    data = base64.b64decode(source)
    try:
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return data.decode("utf-16").replace("\r\n", "\n")
        return decode_source(data)
    except (SyntaxError, UnicodeError, LookupError) as error:
        raise CadError(
            f"{title} cannot be read as Python source: {error}. Save it as UTF-8, or name its "
            "encoding on the first line, as in `# coding: cp1252`."
        ) from None


def parse(code: str, filename: str = "<cell>") -> ast.Module:
    """Also raises the errors that only the compiler finds, such as a stray `return`."""
    try:
        tree = ast.parse(code.removeprefix("\ufeff"), filename)
        compile(tree, filename, "exec", dont_inherit=True)
    except (ValueError, RecursionError, MemoryError) as error:
        message = str(error) or "too deeply nested"
        raise SyntaxError(message, (filename, 1, 1, "")) from None
    return tree


def refusals(tree: ast.Module) -> list[Refusal]:
    return sorted(refusal for node in ast.walk(tree) for refusal in _refuse(node))


def _refuse(node: ast.AST) -> Iterator[Refusal]:
    for module in _imported(node):
        if module.partition(".")[0] not in (*ALLOWED_IMPORTS, "__future__"):
            advice = f"Allowed: {', '.join(ALLOWED_IMPORTS)}."
            yield Refusal(
                getattr(node, "lineno", 1), f"Import of '{module}' is not allowed.", advice
            )
    match node:
        case ast.Call(func=ast.Name(id=name)) if name in REFUSED_CALLS:
            advice = "For files, use export and import_cad_file."
            yield Refusal(node.lineno, f"Call to '{name}' is not allowed.", advice)
        case ast.Attribute(attr=name) if name[:2] == name[-2:] == "__":
            if name not in EVERYDAY_DUNDERS:
                message = f"Access to dunder attribute '{name}' is not allowed."
                yield Refusal(node.lineno, message, "Use the operator or builtin that calls it.")


def _imported(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return ["." * node.level + (node.module or "")]
    return []


def _warnings(tree: ast.Module) -> Iterator[str]:
    nodes = list(ast.walk(tree))
    if not any(name.startswith("build123d") for node in nodes for name in _imported(node)):
        yield "The code does not import build123d, which is fine if an earlier cell did."
    if not any(isinstance(node, ast.Name) and node.id in ("result", "show") for node in nodes):
        yield "The code neither sets `result` nor calls show(), so it registers no shape by name."
