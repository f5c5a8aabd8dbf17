"""The least that an MCP client can be, so that a timing is the server's and not a library's."""

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from .client import binary


class Wire:
    def __init__(self, pid: int, requests: IO[bytes], answers: IO[bytes]) -> None:
        self.pid, self.requests, self.answers, self.number = pid, requests, answers, 0
        client = {"name": "bench", "version": "1"}
        self.request("initialize", protocolVersion="2025-11-25", capabilities={}, clientInfo=client)
        self.send({"method": "notifications/initialized"})

    def send(self, message: dict[str, Any]) -> None:
        self.requests.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
        self.requests.flush()

    def request(self, method: str, /, **params: Any) -> Any:
        self.number += 1
        self.send({"id": self.number, "method": method, "params": params})
        return json.loads(self.answers.readline())["result"]

    def call(self, tool: str, /, fails: bool = False, **arguments: Any) -> str:
        result = self.request("tools/call", name=tool, arguments=arguments)
        assert result["isError"] == fails, result
        return str(result["content"][0]["text"])

    def run(self, code: str, **arguments: Any) -> str:
        return self.call("execute_ipython_cell", code=code, timeout=600, **arguments)


@contextmanager
def wire(*flags: str, program: Path | None = None) -> Iterator[Wire]:
    """The release build, with its sandbox and snapshots on, and the benchmark's own Python."""
    command = [str(program or binary("release")), "mcp", "--python", sys.executable, *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        assert server.stdin and server.stdout
        client = Wire(server.pid, server.stdin, server.stdout)
        yield client
        client.call("close_session", session="default")
