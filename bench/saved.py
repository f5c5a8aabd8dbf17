"""Saved sessions, beside dill's dump of a session and beside running the cells again."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from .client import Agent
from .core import CELL
from .measure import alternate, duration, ratio, seconds, table, takeback

ROUNDS = 3
FIT = """
import pandas as pd
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
rows, labels = make_classification(20_000, random_state=0)
frame = pd.DataFrame(rows)
model = RandomForestClassifier(30, random_state=0).fit(frame, labels)
"""
PREDICT = "int(model.predict(frame[:100]).sum())"
# Random, so that no store can share or compress it.
FILL = "import numpy as np; data = np.random.default_rng(0).integers(2**63, size=2**27)"
LAST = "int(data[-1])"


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        fitted_model(Path(name))
    with tempfile.TemporaryDirectory() as name:
        gigabyte(Path(name))


def fitted_model(folder: Path) -> None:
    with server(folder) as agent:
        agent.run(FIT)
        expected = agent.run(PREDICT)
        agent.ok("save_session", name="model")
        first = stored_bytes(folder)
        agent.run(CELL)
        agent.ok("save_session", name="again")
        second = stored_bytes(folder) - first
    # dill cannot dump IPython's own variables, so its session is one of plain Python.
    dump = f"{FIT}import dill; dill.dump_module('dump')"
    subprocess.run([sys.executable, "-c", dump], cwd=folder / "files", check=True)

    ways: dict[str, Callable[[Agent], object]] = {
        "`resume_session`": lambda agent: agent.ok("resume_session", name="model"),
        "dill's `load_module`": lambda agent: agent.run(
            "import dill; dill.load_module('/files/dump')"
        ),
        "Running the cells again": lambda agent: agent.run(FIT),
    }
    times = alternate(
        ROUNDS, [partial(back, folder, way, PREDICT, expected) for way in ways.values()]
    )
    table(
        "pandas, scikit-learn and a fitted model, from an empty session to a prediction",
        ["Way", "Time", "Resuming is sooner by"],
        [
            [name, duration(took), ratio(took, times[0]) if number else ""]
            for number, (name, took) in enumerate(zip(ways, times, strict=True))
        ],
    )
    table(
        "What a save adds to the store",
        ["The first", "A second, after a small cell", "Share"],
        [[f"{first / 1e6:.1f} MB", f"{second / 1e6:.1f} MB", f"{second / first:.1%}"]],
    )


def gigabyte(folder: Path) -> None:
    with server(folder) as agent:
        agent.run(f"{FILL}; data.tofile('/files/data')")
        expected = agent.run(LAST)
        saving = seconds(lambda: agent.ok("save_session", name="large"))

    ways: list[Callable[[Agent], object]] = [
        lambda agent: agent.ok("resume_session", name="large"),
        lambda agent: agent.run("import numpy as np; data = np.fromfile('/files/data', 'i8')"),
    ]
    ours, reading = alternate(ROUNDS, [partial(back, folder, way, LAST, expected) for way in ways])
    table(
        "1 GB, which Linux has in its page cache",
        ["`save_session`", "`resume_session`", "`numpy.fromfile`", "Resuming takes"],
        [[*map(duration, (saving, ours, reading)), ratio(ours, reading)]],
    )
    quiet, busy = map(
        statistics.median, zip(*(warm_calls(folder) for _ in range(ROUNDS)), strict=True)
    )
    table(
        "Warm calls, 20 ms apart",
        ["With no save", "While 1 GB is saved", "Change"],
        [[duration(quiet), duration(busy), f"{busy / quiet - 1:+.0%}"]],
    )


def warm_calls(folder: Path) -> tuple[float, float]:
    with tempfile.TemporaryDirectory(dir=folder) as empty, server(Path(empty)) as agent:

        def call() -> float:
            time.sleep(0.02)
            return seconds(lambda: agent.run(CELL))

        agent.run(FILL)
        quiet = [call() for _ in range(100)][50:]
        saving, busy = agent.start("save_session", name="large"), []
        while not saving.done():
            busy.append(call())
        assert not saving.result().is_error and len(busy) > 10, "the calls waited for the save"
        quiet += [call() for _ in range(50)]
        return statistics.median(quiet), statistics.median(busy)


def back(folder: Path, way: Callable[[Agent], object], use: str, expected: str) -> float:
    """The time that a new server, whose Python has started, takes to give the old result."""
    with server(folder) as agent:
        agent.ok("session_state")
        began = time.perf_counter()
        way(agent)
        assert agent.run(use) == expected
        return time.perf_counter() - began


@contextmanager
def server(folder: Path) -> Iterator[Agent]:
    """The peers' files are outside the workspace, so that no save holds them."""
    (folder / "files").mkdir(exist_ok=True)
    flags = ["--session-store", folder / "store", "--saved-sessions", 0]
    with takeback(*flags, f"--container-bind={folder / 'files'}:/files") as agent:
        yield agent


def stored_bytes(folder: Path) -> int:
    """Hard links count once."""
    files = [path.stat() for path in (folder / "store").rglob("*")]
    return sum({file.st_ino: file.st_blocks * 512 for file in files}.values())
