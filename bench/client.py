"""The official MCP client, made synchronous, for the tests and the benchmarks."""

import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from anyio.from_thread import BlockingPortal, start_blocking_portal
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client

ROOT = Path(__file__).resolve().parent.parent


class Reply:
    def __init__(self, result: Any) -> None:
        self.result = result
        self.is_error = bool(result.is_error)
        texts = [block.text for block in result.content if block.type == "text"]
        self.text: str = texts[0] if texts else ""
        self.notes = "\n".join(texts[1:])
        self.images = [block for block in result.content if block.type == "image"]

    @property
    def json(self) -> Any:
        return json.loads(self.text)

    def __repr__(self) -> str:
        return f"Reply(is_error={self.is_error}, text={self.text!r}, notes={self.notes!r})"


class Agent:
    """One connection to an MCP server."""

    def __init__(self, portal: BlockingPortal, client: Client, pid: int | None) -> None:
        self.portal, self.client, self.pid = portal, client, pid

    def start(self, tool: str, /, progress: Any = None, **arguments: Any) -> "Future[Reply]":
        """Cancelling the future cancels the call."""

        async def call() -> Reply:
            return Reply(await self.client.call_tool(tool, arguments, progress_callback=progress))

        return self.portal.start_task_soon(call)

    def call(self, tool: str, /, **arguments: Any) -> Reply:
        return self.start(tool, **arguments).result()

    def ok(self, tool: str, /, **arguments: Any) -> Reply:
        reply = self.call(tool, **arguments)
        assert not reply.is_error, reply
        return reply

    def error(self, tool: str, /, **arguments: Any) -> str:
        reply = self.call(tool, **arguments)
        assert reply.is_error, reply
        return reply.text

    def run(self, code: str, **arguments: Any) -> str:
        """Runs a cell that must succeed, and returns its text."""
        return self.ok("execute_ipython_cell", code=code, **arguments).text

    def fail(self, code: str, **arguments: Any) -> str:
        """Runs a cell that must fail, and returns its text."""
        return self.error("execute_ipython_cell", code=code, **arguments)

    def crash(self, before: str = "", **arguments: Any) -> str:
        """Runs `before`, then a segmentation fault, in one cell."""
        text = self.fail(f"{before}\n__import__('ctypes').string_at(0)", **arguments)
        assert "SIGSEGV" in text and "State restored" in text, text
        return text

    def tools(self) -> list[Any]:
        return list(self.portal.call(self.client.list_tools).tools)

    def processes(self) -> list[psutil.Process]:
        """The server and everything under it."""
        server = psutil.Process(self.pid)
        return [server, *server.children(recursive=True)]

    def server(self) -> psutil.Process:
        return behind_front(psutil.Process(self.pid))

    def find(self, is_wanted: Callable[[psutil.Process], bool]) -> list[psutil.Process]:
        """Among the processes, any of which may exit while it is looked at."""
        found = []
        for each in self.processes():
            with suppress(psutil.NoSuchProcess):
                found += [each] if is_wanted(each) else []
        return found

    def kernels(self) -> list[psutil.Process]:
        """The live ones. A snapshot is among them for its first moment."""
        return self.find(
            lambda each: each.name() == "takeback-kernel" and each.status() != psutil.STATUS_ZOMBIE
        )


@contextmanager
def connect(server: Any, **client_options: Any) -> Iterator[Agent]:
    """`server` is whatever `mcp.Client` takes: a URL or a transport."""
    known = set(psutil.Process().children())
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(Client(server, **client_options)) as client,
    ):
        started = set(psutil.Process().children()) - known
        yield Agent(portal, client, started.pop().pid if started else None)


def behind_front(process: psutil.Process) -> psutil.Process:
    """A stdio server that saves is the child of the process that its client started."""
    for child in process.children():
        with suppress(psutil.NoSuchProcess):
            if child.cmdline()[1:] == process.cmdline()[1:]:
                return child
    return process


def stdio(command: Sequence[object], environment: Mapping[str, str] = {}) -> Any:
    program, *arguments = map(str, command)
    server = StdioServerParameters(
        command=program, args=arguments, env={**os.environ, **environment}
    )
    return stdio_client(server, errlog=sys.stderr)


def binary(profile: str) -> Path:
    return Path(os.environ.get("TAKEBACK_BINARY", ROOT / "target" / profile / "takeback"))
