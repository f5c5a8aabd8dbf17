"""Two releases of build123d-mcp, each in an environment of its own."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from .client import ROOT, Agent, connect, stdio

# 0.3.11 does not declare what it renders with, and does not start with version 2 of mcp.
_EXTRAS = {"0.3.11": ["mcp<2", "vtk", "matplotlib"], "0.3.91": []}


@contextmanager
def build123d_mcp(version: str, *flags: object) -> Iterator[Agent]:
    environment = ROOT / ".tools" / f"build123d-mcp-{version}"
    program = environment / "bin" / "build123d-mcp"
    if not program.exists():
        uv = ["uv", "--quiet"]
        subprocess.run(
            [*uv, "venv", "--clear", "--python", sys.executable, environment], check=True
        )
        install = ["pip", "install", "--compile-bytecode", "--python", str(environment)]
        subprocess.run([*uv, *install, f"build123d-mcp=={version}", *_EXTRAS[version]], check=True)
    with connect(stdio([program, *flags])) as agent:
        yield agent
