"""How the time of a snapshot grows with the heap. Needs 12 GB of free memory."""

from pathlib import Path

from .client import ROOT
from .measure import duration, table
from .snapshots import snapshot
from .wire import wire

SIZES = [1, 2, 4, 6, 8, 10]
OBJECTS = "heap.append([bytes(423) + b'x' for _ in range(2_275_000)])"
# Each adds a gigabyte.
KINDS = {
    "Python objects, written since a snapshot": OBJECTS,
    "Python objects": OBJECTS,
    "NumPy arrays": "heap.append(np.ones(1 << 27))",
}
COLOURS = ["#c2410c", "#15803d", "#1d4ed8"]


def main() -> None:
    series = {kind: measure(cell, "written" in kind) for kind, cell in KINDS.items()}
    rows = [[kind, *map(duration, times)] for kind, times in series.items()]
    table("Snapshot time", ["Heap", *(f"{size} GB" for size in SIZES)], rows)
    draw(series, ROOT / "docs" / "snapshot-growth.svg")


def measure(add_gigabyte: str, is_written: bool) -> list[float]:
    times = []
    with wire("--memory", "14G", "--undo-steps", "1") as server:
        server.run("import numpy as np; heap = []")
        for size in range(1, SIZES[-1] + 1):
            server.run(add_gigabyte)
            if is_written:
                # Counting references writes to each object, which breaks up the huge pages.
                server.run("for each in heap[-1]: pass")
            if size in SIZES:
                times.append(snapshot(server, runs=5))
    return times


def draw(series: dict[str, list[float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.2), layout="constrained")
    axes = figure.subplots()
    for (kind, times), colour in zip(series.items(), COLOURS, strict=True):
        axes.plot(SIZES, [took * 1000 for took in times], "o-", color=colour, label=kind)
    axes.set(xlabel="Heap (GB)", ylabel="Snapshot (ms)", xlim=(0, None), ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
