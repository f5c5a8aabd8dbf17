"""Reads and runs library parts. The server sends their files, since the folder is on the host."""

import ast
import json
import linecache
import math
import traceback
from typing import Any

from . import CadError, check, geometry, model, script, tool
from .geometry import Json

_TYPES: dict[str, tuple[type, ...]] = {
    "float": (int, float),
    "int": (int,),
    "bool": (bool,),
    "str": (str,),
}


@tool
def describe(sources: dict[str, str]) -> list[Json]:
    """What each part says of itself, or why it cannot be read. Runs none of them."""
    entries = []
    for name, source in sources.items():
        entry = {"name": name, "category": name.rpartition("/")[0]}
        try:
            entries.append({**entry, **_read_info(name, check.decode(f"Part '{name}'", source))})
        except CadError as error:
            entries.append({**entry, "error": str(error)})
    return entries


@tool
def load(name: str, source: str, values: Json, allow_all: bool) -> str:
    source = check.decode(f"Part '{name}'", source)
    arguments = _arguments(name, _read_info(name, source)["parameters"], values)
    filename = f"{name}.py"
    tree = check.parse(source, filename)
    if not allow_all and (refusals := check.refusals(tree)):
        line, message, advice = refusals[0]
        raise CadError(f"Part '{name}', line {line}: {message} {advice}")
    linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)
    namespace: Json = {"__name__": "part"}
    try:
        exec(compile(tree, filename, "exec", dont_inherit=True), namespace)
        make = namespace.get("make")
        made = make(**arguments) if callable(make) else None
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        where = [f" at line {frame.lineno}" for frame in frames if frame.filename == filename]
        reason = f"{type(error).__name__}: {error}"
        raise CadError(f"Part '{name}' failed{''.join(where[-1:])}: {reason}") from None
    if not callable(make):
        raise CadError(f"Part '{name}' has no make() function.")
    shape = model.as_shape(made)
    if shape is None:
        raise CadError(f"Part '{name}': make() returned {type(made).__name__}, not a shape.")
    model.MODEL.register(name, shape)
    script.record_part(name, source, arguments)
    return f"Loaded '{name}': {geometry.headline(shape)}. Parameters: {arguments}"


def _read_info(name: str, source: str) -> Json:
    try:
        body = ast.parse(source).body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        reason = f"line {error.lineno}: {error.msg}" if isinstance(error, SyntaxError) else error
        raise CadError(f"Part '{name}' has a syntax error: {reason}.") from None
    info: Any = {}
    for statement in body:
        match statement:
            case (
                ast.Assign(targets=[ast.Name(id="PART_INFO")], value=value)
                | ast.AnnAssign(target=ast.Name(id="PART_INFO"), value=ast.expr() as value)
            ):
                try:
                    info = ast.literal_eval(value)
                    json.dumps(info, allow_nan=False)
                except (ValueError, TypeError, RecursionError):
                    raise CadError(
                        f"Part '{name}', line {statement.lineno}: PART_INFO must hold only plain "
                        "text, numbers, lists and dicts, since it is read without running the file."
                    ) from None
    return _checked(name, info)


def _checked(name: str, info: Any) -> Json:
    if not isinstance(info, dict):
        raise CadError(f"Part '{name}': PART_INFO must be a dict.")
    description, tags = info.get("description", ""), info.get("tags", [])
    parameters = info.get("parameters", {})
    if not isinstance(description, str):
        fault = "description must be text"
    elif not isinstance(tags, list | tuple) or not all(isinstance(tag, str) for tag in tags):
        fault = "tags must be a list of words"
    elif not isinstance(parameters, dict) or not all(
        isinstance(p, dict) for p in parameters.values()
    ):
        fault = "parameters must map each name to a dict of type, default and description"
    else:
        return {"description": description, "tags": list(tags), "parameters": parameters}
    raise CadError(f"Part '{name}': in PART_INFO, {fault}.")


def _arguments(name: str, parameters: Json, values: Json) -> Json:
    if unknown := [key for key in values if key not in parameters]:
        raise CadError(f"Unknown parameters: {unknown}. Expected: {list(parameters)}")
    arguments = {}
    for key, declared in parameters.items():
        if key in values:
            arguments[key] = _convert(name, key, declared, values[key])
        elif "default" in declared:
            arguments[key] = declared["default"]
    return arguments


def _convert(name: str, key: str, declared: Json, value: Any) -> Any:
    kind = str(declared.get("type")).lower()
    if kind not in _TYPES or (value is None and declared.get("default") is None):
        return value
    if kind == "int" and isinstance(value, float) and math.isfinite(value) and value.is_integer():
        return int(value)
    if type(value) not in _TYPES[kind]:
        raise CadError(f"Parameter '{key}' of '{name}' must be {kind}, not {json.dumps(value)}.")
    return value
