"""Snapshot, restore and branch beside pickle; idle branches; growth with the heap."""

import json
import statistics
import time

import psutil

from .measure import duration, ratio, seconds, table
from .wire import Wire, wire

STATES = {
    "IPython alone": "state = list(range(1000))",
    "1 GB of arrays": "import numpy as np; state = [np.ones(1 << 24) for _ in range(8)]",
    "1 GB of Python objects": "state = [{'id': n, 'name': str(n)} for n in range(3_700_000)]",
}
SAVE = "with open('/tmp/state', 'wb') as file: pickle.dump(state, file, 5)"
LOAD = "with open('/tmp/state', 'rb') as file: loaded = pickle.load(file)"


def main() -> None:
    rows, idle = [], []
    for name, build in STATES.items():
        with wire() as server:
            server.run(build)
            resident = int(server.run("import psutil; psutil.Process().memory_info().rss")) >> 20
            ours = [snapshot(server), restore(server), branch(server)]
            idle.append([name, f"{idle_branches(server):.1f} MB"])
        peer = save_and_load(build)
        timings = [f"{duration(took)} ({ratio(sum(peer), took)})" for took in ours]
        rows.append([f"{name}, {resident} MB", " + ".join(map(duration, peer)), *timings])
    table("Against pickle", ["State", "pickle: save + load", "Snapshot", "Restore", "Branch"], rows)
    table("Each of 100 idle branches adds (PSS)", ["State", "Memory"], idle)


def snapshot(server: Wire, runs: int = 9) -> float:
    """`save_snapshot` straight after a cell has to wait for that cell's snapshot."""

    def once() -> float:
        time.sleep(0.1)
        server.run("pass")
        return seconds(lambda: server.call("save_snapshot", name="s"))

    return statistics.median(once() for _ in range(runs))


def restore(server: Wire, runs: int = 9) -> float:
    def once() -> float:
        server.run("pass")
        time.sleep(0.2)
        return seconds(lambda: server.call("restore_snapshot", name="s"))

    return statistics.median(once() for _ in range(runs))


def branch(server: Wire) -> float:
    def once() -> float:
        time.sleep(0.1)
        start = time.perf_counter()
        handle = json.loads(server.call("fork_session"))["session"]
        took = time.perf_counter() - start
        server.call("close_session", session=handle)
        return took

    return statistics.median(once() for _ in range(9))


def idle_branches(server: Wire) -> float:
    def megabytes() -> float:
        time.sleep(0.5)
        processes = psutil.Process(server.pid).children(recursive=True)
        return float(sum(each.memory_full_info().pss for each in processes)) / (1 << 20)

    before = megabytes()
    for _ in range(100):
        server.call("fork_session")
    return (megabytes() - before) / 100


def save_and_load(build: str) -> list[float]:
    """Plain pickle, which is faster than dill, in a process that has no snapshots to copy for."""
    with wire("--no-snapshots") as server:
        server.run(f"import pickle; {build}")
        return [seconds(lambda c=cell: server.run(c)) for cell in (SAVE, LOAD)]  # type: ignore[misc]
