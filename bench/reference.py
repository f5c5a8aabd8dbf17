"""Writes the tool and flag references from the built binary. A test keeps them current."""

import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from .client import ROOT, binary, connect, stdio

GENERATED = "Generated from the code by `scripts/reference`."


def pages(program: Path) -> dict[Path, str]:
    return {ROOT / "docs/tools.md": tools(program), ROOT / "docs/flags.md": flags(program)}


def tools(program: Path) -> str:
    lines = ["# Tools", "", GENERATED, ""]
    lines += ["`session` is a handle from `fork_session` or `new_session`. Without it, a call uses"]
    lines += ["the caller's default session. An argument that is null counts as left out."]
    core: list[Any] = []
    for toolset in ("core", "notebook", "cad"):
        command = [program, "mcp", "--toolsets", toolset, "--python", sys.executable]
        with connect(stdio(command, {"TAKEBACK_LOG": "off"})) as agent:
            listed = agent.tools()
        lines += ["", f"## `--toolsets {toolset}`"]
        for tool in listed:
            lines += [] if tool in core else describe(tool)
        core = core or listed
    return "\n".join(lines) + "\n"


def describe(tool: Any) -> list[str]:
    lines = ["", f"### {tool.name}", "", tool.description]
    rows = []
    for name, schema in tool.input_schema["properties"].items():
        choices = ", ".join(f"`{json.dumps(choice)}`" for choice in schema.get("enum", []))
        kinds = schema.get("type", "any")
        kind = choices or (" or ".join(kinds) if isinstance(kinds, list) else kinds)
        default = f"`{json.dumps(schema['default'])}`" if "default" in schema else ""
        if name in tool.input_schema.get("required", []):
            default = "required"
        meaning = " ".join(schema.get("description", "").split()).replace("|", "\\|")
        rows.append(f"| `{name}` | {kind} | {default} | {meaning} |")
    header = ["", "| Argument | Type | Default | Meaning |", "| --- | --- | --- | --- |"]
    return lines + header + rows if rows else lines


def flags(program: Path) -> str:
    lines = ["# Commands and flags", "", GENERATED, ""]
    lines += ["A flag that several commands take is listed under the first of them."]
    pending: list[list[str]] = [[]]
    listed: set[str] = set()
    while pending:
        command = pending.pop(0)
        text = subprocess.check_output([program, *command, "--help"], text=True, env={})
        commands = text.partition("\nCommands:\n")[2].partition("\n\n")[0]
        names = re.findall(r"^  ([a-z-]+)", commands, re.MULTILINE)
        pending[:0] = [[*command, name] for name in names if name != "help"]
        about, _, rest = text.partition("Usage: ")
        usage = rest.partition("\n\n")[0].replace("\n       ", "\n")
        lines += ["", f"## {' '.join(['takeback', *command])}", "", about.strip()]
        lines += ["", "```", usage, "```"]
        rows = [row for row in option_rows(rest) if command and row not in listed]
        listed.update(rows)
        lines += ["", "| Flag | Meaning |", "| --- | --- |", *rows] if rows else []
    return "\n".join(lines) + "\n"


def option_rows(text: str) -> list[str]:
    start = r" {2}(?:-\w, | {4})(--[\w-]+(?: <[^>]+>(?:\.\.\.)?)?)"
    entries = re.findall(rf"^{start}(.*(?:\n(?: {{8,}}.*)?)*)", text, re.MULTILINE)
    rows = [(flag, " ".join(meaning.split())) for flag, meaning in entries]
    return [
        f"| `{flag}` | {meaning} |" for flag, meaning in rows if flag not in ("--help", "--version")
    ]


if __name__ == "__main__":
    for path, page in pages(binary("debug")).items():
        path.write_text(page)
