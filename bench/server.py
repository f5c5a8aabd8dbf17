"""A running `takeback serve`, for the tests and the benchmarks."""

import re
import subprocess
import sys
import threading
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any

import httpx2
import psutil
from mcp.client.streamable_http import streamable_http_client

from .client import Agent, connect


class Server:
    """Where no token is given, it sends the one that the server made, if there is one."""

    def __init__(self, process: "subprocess.Popen[str]") -> None:
        self.process, self.log, self.url = process, "", ""
        self.token_file: Path | None = None
        self._settled = threading.Event()
        threading.Thread(target=self._read_log, daemon=True).start()
        self._settled.wait()
        assert self.url, self.log
        self.port = int(self.url.rpartition(":")[2])

    def connect(self, token: str = "", **client_options: Any) -> AbstractContextManager[Agent]:
        return connect(self.transport(token), **client_options)

    @asynccontextmanager
    async def transport(self, token: str = "") -> AsyncIterator[Any]:
        async with (
            httpx2.AsyncClient(headers=self._bearer(token), **_PLAIN) as client,
            streamable_http_client(f"{self.url}/mcp", http_client=client) as streams,
        ):
            yield streams

    def request(
        self,
        method: str,
        path: str,
        token: str = "",
        headers: Mapping[str, str] = {},
        **options: Any,
    ) -> httpx2.Response:
        headers = {**self._bearer(token), **headers}
        return httpx2.request(method, self.url + path, headers=headers, **_PLAIN, **options)

    def metrics(self, token: str = "") -> dict[str, float]:
        """Each sample by its name and labels, less the common prefix."""
        text = self.request("GET", "/metrics", token).raise_for_status().text
        samples = re.findall(r"^takeback_(\S+) (\S+)$", text, re.MULTILINE)
        return {name: float(value) for name, value in samples}

    def processes(self) -> list[psutil.Process]:
        """The server and everything under it."""
        server = psutil.Process(self.process.pid)
        return [server, *server.children(recursive=True)]

    def _bearer(self, token: str) -> dict[str, str]:
        return bearer(token or (self.token_file.read_text().strip() if self.token_file else ""))

    def _read_log(self) -> None:
        for line in self.process.stderr or ():
            self.log += line
            sys.stderr.write(line)
            if found := re.search(r"the bearer token in (.+)", line):
                self.token_file = Path(found[1])
            if found := re.search(r"Listening on (\S+)/mcp", line):
                self.url = found[1]
                self._settled.set()
        self._settled.set()


@contextmanager
def serving(command: Sequence[object]) -> Iterator[Server]:
    """Runs a `takeback serve` command on a free port, and stops it afterwards."""
    arguments = [*map(str, command), "--listen", "127.0.0.1:0"]
    process = subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True)
    try:
        yield Server(process)
    finally:
        process.terminate()
        process.wait()


def bearer(token: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {token}"} if token else {}


# No proxy from the environment, and no time spent loading certificates that plain HTTP never uses.
_PLAIN: dict[str, Any] = {"timeout": 300, "trust_env": False, "verify": False}
