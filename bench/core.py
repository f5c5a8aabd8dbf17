"""Start, warm calls and reset beside a bare ipykernel; a crash; a large transfer."""

import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from .client import behind_front
from .ipykernel_peer import ipykernel
from .measure import duration, median, ratio, seconds, table, takeback
from .wire import wire

CELL = "x = 1 + 1; x"
ROUNDS = 11


def main() -> None:
    # Processes differ by more than the calls of one do, so each round starts new ones.
    rounds = [one_round() for _ in range(ROUNDS)]
    rows = {
        name: [*map(statistics.median, zip(*(each[name] for each in rounds), strict=True))]
        for name in rounds[0]
    }
    table(
        "Against ipykernel",
        ["", "ipykernel", "takeback", "Ratio", "With the Python MCP client", "Ratio"],
        [
            [
                name,
                duration(peer),
                duration(ours),
                ratio(peer, ours),
                duration(sdk),
                ratio(peer, sdk),
            ]
            for name, (peer, ours, sdk) in rows.items()
        ],
    )
    table("On its own", ["", "takeback"], [*crash(), *transfer()])


def one_round() -> dict[str, list[float]]:
    """The sides take turns, so that a noisy moment falls on all alike."""
    first = [first_result(start) for start in (ipykernel, wire, takeback)]
    with ipykernel() as kernel, wire() as plain, takeback() as official:
        sides: list[Any] = [kernel, plain, official]

        def warm(runs: int, pause: float) -> list[float]:
            return [median(partial(side.run, CELL), runs, pause) for side in sides]

        warm(30, 0)
        return {
            "Start to first result": first,
            "Warm call, back to back": warm(200, 0),
            "Warm call, 100 ms apart": warm(15, 0.1),
            "Reset and next result": [
                seconds(kernel.restart) + seconds(partial(kernel.run, CELL)),
                median(lambda: (plain.call("reset"), plain.run(CELL)), 5, 0.05),
                median(lambda: (official.ok("reset"), official.run(CELL)), 5, 0.05),
            ],
        }


def first_result(start: Callable[[], AbstractContextManager[Any]]) -> float:
    began = time.perf_counter()
    with start() as side:
        assert side.run(CELL) == "2"
        return time.perf_counter() - began


def crash() -> list[list[str]]:
    with wire() as server:
        server.run("import ctypes; heap = [str(n) for n in range(2_100_000)]")
        resident = int(server.run("import psutil; psutil.Process().memory_info().rss")) >> 20

        def crash_and_use() -> None:
            server.run("heap.pop(); ctypes.string_at(0)", fails=True)
            assert server.run("len(heap)") == "2100000"

        took = median(crash_and_use, 15, 0.1)
    return [[f"Segfault, its reply and the next result, at {resident} MB", duration(took)]]


def transfer() -> list[list[str]]:
    with tempfile.TemporaryDirectory() as folder, wire("--workspace", f"{folder}/app") as server:
        source = Path(folder, "big")
        with source.open("wb") as file:
            file.writelines(bytes([n % 251]) * (1 << 20) for n in range(1024))
        server.run("pass")
        pid = behind_front(psutil.Process(server.pid)).pid
        before = peak_megabytes(pid)
        up = seconds(lambda: server.call("upload_file", relpath="big", local_path=str(source)))
        down = seconds(lambda: server.call("download_file", relpath="big", local_path=f"{source}2"))
        assert Path(f"{source}2").stat().st_size == 1 << 30
        added = peak_megabytes(pid) - before
    return [
        ["Upload of 1 GB, and download", f"{duration(up)}, {duration(down)}"],
        ["What they add to the server's peak memory", f"{added:.1f} MB"],
    ]


def peak_megabytes(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024
