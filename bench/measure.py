"""Timing, and the tables that the benchmarks print."""

import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain

from .client import Agent, binary, connect, stdio


@contextmanager
def takeback(*flags: object) -> Iterator[Agent]:
    """The release build, with its sandbox and snapshots on, and the benchmark's own Python."""
    command = [binary("release"), "mcp", "--python", sys.executable, *flags]
    with connect(stdio(command)) as agent:
        yield agent
        if "--toolsets" not in flags:
            # Or its automatic save would be written while the peer is timed, and then be kept.
            agent.ok("close_session", session="default")


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def median(action: Callable[[], object], runs: int, pause: float = 0) -> float:
    """The median time of `action`, in seconds, with `pause` seconds of rest before each run."""
    times = []
    for _ in range(runs):
        if pause:
            time.sleep(pause)
        times.append(seconds(action))
    return statistics.median(times)


def alternate(rounds: int, timers: list[Callable[[], float]]) -> list[float]:
    """Takes turns, so that a noisy moment falls on every side alike."""
    results = [[timer() for timer in timers] for _ in range(rounds)]
    return [statistics.median(times) for times in zip(*results, strict=True)]


def duration(amount: float) -> str:
    if amount >= 1:
        return f"{amount:.2f} s"
    return f"{amount * 1e3:.3g} ms" if amount >= 1e-4 else f"{amount * 1e6:.3g} µs"


def ratio(peer: float, ours: float) -> str:
    times = peer / ours
    return f"{times:,.0f}×" if times >= 20 else f"{times:.2f}×" if times < 2 else f"{times:.1f}×"


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n### {title}\n")
    for row in chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
