"""Two releases of build123d-mcp, each in an environment of its own."""

from collections.abc import Iterator
from contextlib import contextmanager

from .client import Agent, connect, stdio
from .environments import environment

# 0.3.11 does not declare what it renders with, and does not start with version 2 of mcp.
_EXTRAS = {"0.3.11": ["mcp<2", "vtk", "matplotlib"], "0.3.91": []}


@contextmanager
def build123d_mcp(version: str, *flags: object) -> Iterator[Agent]:
    programs = environment(
        f"build123d-mcp-{version}", f"build123d-mcp=={version}", *_EXTRAS[version]
    )
    with connect(stdio([programs / "build123d-mcp", *flags])) as agent:
        yield agent
