"""`takeback serve` under load, and a new session from its pool beside a new ipykernel."""

import asyncio
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from jupyter_client.manager import start_new_kernel
from mcp import Client

from .client import Reply, binary
from .measure import duration, ratio, table
from .server import Server, serving

GRANTS = 20
SIZES = (20, 200)
SECONDS = 5
STARTS = 9
TOKENS = [f"token-of-grant-{number:02}" for number in range(GRANTS + 1)]

BURN = "while True: pass"
EXHAUST = "hoard = []\nwhile True: hoard.append(b'x' * 2**20)"


@dataclass
class Session:
    """Knows what its next reply must be, so a lost, repeated or misrouted cell shows."""

    client: Client
    handle: str
    count: int = 0

    async def run(self, code: str, timeout: float = 120) -> Reply:
        arguments = {"code": code, "session": self.handle, "timeout": timeout}
        return Reply(await self.client.call_tool("execute_ipython_cell", arguments))

    async def step(self) -> bool:
        self.count += 1
        reply = await self.run("count += 1; print(name, count)")
        return not reply.is_error and reply.text.split() == [self.handle, str(self.count)]


@dataclass
class Tally:
    times: list[float] = field(default_factory=list)
    wrong: int = 0
    out_of_memory: int = 0


def main() -> None:
    with takeback_serve() as server:
        compare_starts(server)
    with takeback_serve() as server:
        rows = asyncio.run(load(server))
    header = ["Sessions", "Neighbours", "Cells", "Wrong or lost", "p50", "p99", "Memory a session"]
    # The clients share one Python process and the server's machine, so they add to the latency.
    header.append("Clients' own load")
    table(f"{GRANTS} clients that send cells without a pause for {SECONDS} s", header, rows)


@contextmanager
def takeback_serve() -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder:
        tokens = Path(folder, "tokens")
        tokens.write_text("".join(f"g{number}:{token}\n" for number, token in enumerate(TOKENS)))
        flags = ["--python", sys.executable, "--token-file", tokens, "--memory", "512M"]
        with serving([binary("release"), "serve", *flags]) as server:
            yield server


def compare_starts(server: Server) -> None:
    opened, answered, peer = [], [], []
    with server.connect(TOKENS[0]) as agent:
        agent.tools()
        for _ in range(STARTS):
            while server.metrics(TOKENS[0])["sandboxes_warm"] < 2:
                time.sleep(0.1)
            began = time.perf_counter()
            session = agent.ok("new_session").json["session"]
            opened.append(time.perf_counter() - began)
            assert agent.run("1 + 1", session=session) == "2"
            answered.append(time.perf_counter() - began)
            agent.ok("close_session", session=session)
    for _ in range(STARTS):
        began = time.perf_counter()
        manager, client = start_new_kernel()
        assert client.execute_interactive("1 + 1", output_hook=id)["content"]["status"] == "ok"
        peer.append(time.perf_counter() - began)
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    theirs = statistics.median(peer)
    rows = [
        [name, duration(ours), duration(theirs), ratio(theirs, ours)]
        for name, ours in [
            ("`new_session`", statistics.median(opened)),
            ("`new_session` and its first cell", statistics.median(answered)),
        ]
    ]
    header = ["", "From the pool", "A new ipykernel and its first cell", "Sooner by"]
    table(f"A new session, median of {STARTS}", header, rows)


async def load(server: Server) -> list[list[object]]:
    rows: list[list[object]] = []
    async with AsyncExitStack() as stack:
        *clients, neighbour = [
            await stack.enter_async_context(Client(server.transport(token))) for token in TOKENS
        ]
        burner, hoarder = await open_session(neighbour), await open_session(neighbour)
        owned: list[list[Session]] = [[] for _ in clients]
        for size in SIZES:
            while len(owned[0]) < size // GRANTS:
                opened = await asyncio.gather(*map(open_session, clients))
                for sessions, session in zip(owned, opened, strict=True):
                    sessions.append(session)
            for is_noisy in (False, True):
                tally, end = Tally(), time.monotonic() + SECONDS
                work = [keep_busy(sessions, end, tally) for sessions in owned]
                if is_noisy:
                    work += [burn(burner, tally), exhaust(hoarder, end, tally)]
                began, spent = time.monotonic(), time.process_time()
                await asyncio.gather(*work)
                clients_load = (time.process_time() - spent) / (time.monotonic() - began)
                metrics = server.metrics(TOKENS[0])
                each = memory(server) / (metrics["sandboxes"] + metrics["sandboxes_warm"])
                cuts = statistics.quantiles(tally.times, n=100)
                noise = f"one burns CPU, one runs out of memory {tally.out_of_memory} times"
                rows.append(
                    [size, noise if is_noisy else "none", len(tally.times), tally.wrong]
                    + [duration(cuts[49]), duration(cuts[98]), f"{each / 2**20:.0f} MB"]
                    + [f"{clients_load:.0%} of a core"]
                )
    return rows


async def open_session(client: Client) -> Session:
    handle = json.loads(Reply(await client.call_tool("new_session", {})).text)["session"]
    session = Session(client, handle)
    assert not (await session.run(f"name, count = {handle!r}, 0")).is_error
    return session


async def keep_busy(sessions: list[Session], end: float, tally: Tally) -> None:
    while time.monotonic() < end:
        for session in sessions:
            began = time.perf_counter()
            try:
                is_right = await asyncio.wait_for(session.step(), 60)
            except Exception as error:
                print(f"{session.handle}: {error!r}", file=sys.stderr)
                is_right = False
            tally.times.append(time.perf_counter() - began)
            tally.wrong += not is_right


async def burn(session: Session, tally: Tally) -> None:
    is_right = (await session.run(BURN, timeout=SECONDS)).is_error and await session.step()
    tally.wrong += not is_right


async def exhaust(session: Session, end: float, tally: Tally) -> None:
    while time.monotonic() < end:
        is_right = "Out of memory" in (await session.run(EXHAUST)).text and await session.step()
        tally.out_of_memory += is_right
        tally.wrong += not is_right


def memory(server: Server) -> int:
    """The proportional set size of the server and all under it, snapshots included."""
    total = 0
    for process in server.processes():
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total
