"""What snapshots cost a real pandas and scikit-learn job, beside ipykernel."""

import json
import statistics
from itertools import starmap
from typing import Any

from .ipykernel_peer import ipykernel
from .measure import duration, seconds, table
from .wire import wire

IMPORTS = """
import numpy as np, pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score
from sklearn.model_selection import train_test_split
"""
CELLS = [
    "df = pd.DataFrame(np.random.default_rng(0).normal(size=(400_000, 20))).add_prefix('f')",
    "df['group'] = df.index % 1000; df['y'] = (df.f0 * df.f1 + df.f2 > 0).astype(int)",
    "df.describe().shape",
    "means = df.groupby('group')[['f0', 'f1']].mean().add_suffix('_mean')",
    "df = df.join(means, on='group').sort_values('f3')",
    "a, b, ya, yb = train_test_split(df.drop(columns=['y', 'group']), df.y, random_state=0)",
    "linear = LogisticRegression().fit(a, ya)",
    "trees = HistGradientBoostingClassifier(max_iter=60, random_state=0).fit(a, ya)",
    "accuracy_score(yb, linear.predict(b)), accuracy_score(yb, trees.predict(b))",
]
USAGE = "import resource; use = resource.getrusage(0); [use.ru_stime, use.ru_minflt]"
PROCESSES, ROUNDS = 3, 3
HEAPS = {
    "Empty": "pass",
    "2 GB of arrays": "heap = [np.ones(1 << 24) for _ in range(16)]",
    "1 GB of arrays and 1 GB of objects": (
        "heap = [np.ones(1 << 27), [str(n) for n in range(15_000_000)]]"
    ),
}


def main() -> None:
    header = ["Heap", "ipykernel", "takeback", "Change", "95% interval"]
    header += ["Added system time", "Added page faults"]
    table("A job of nine cells, back to back", header, starmap(compare, HEAPS.items()))


def compare(name: str, heap: str) -> list[str]:
    """Runs differ by more than the sides do, so each is set against its neighbour."""
    peer, ours = [], []
    for _ in range(PROCESSES):
        with ipykernel() as kernel, wire() as server:
            kernel.run(IMPORTS + heap)
            server.run(IMPORTS + heap)
            assert job(kernel) == job(server)
            for _ in range(ROUNDS):
                peer.append(measure(kernel))
                ours += [measure(server), measure(server)]
                peer.append(measure(kernel))
    changes = [one[0] / other[0] - 1 for one, other in zip(ours, peer, strict=True)]
    change = statistics.mean(changes)
    margin = 2 * statistics.stdev(changes) / len(changes) ** 0.5
    peer_time, peer_system, peer_faults = map(statistics.median, zip(*peer, strict=True))
    time, system, faults = map(statistics.median, zip(*ours, strict=True))
    return [
        name,
        duration(peer_time),
        duration(time),
        f"{change:+.1%}",
        f"{change - margin:+.1%} to {change + margin:+.1%}",
        f"{system - peer_system:.2f} s",
        f"{faults - peer_faults:,.0f}",
    ]


def measure(side: Any) -> list[float]:
    """The job's time, and the system time and page faults of its process."""
    before = json.loads(side.run(USAGE))
    took = seconds(lambda: job(side))
    after = json.loads(side.run(USAGE))
    return [took, after[0] - before[0], after[1] - before[1]]


def job(side: Any) -> list[str]:
    return [side.run(cell) for cell in CELLS]
