"""This build beside another, which TAKEBACK_OTHER names: has a change made anything slower?"""

import os
import statistics
import sys
from functools import partial
from pathlib import Path

from .client import binary
from .core import CELL, first_result
from .measure import duration, median, table
from .wire import wire

ROUNDS = 20


def main() -> None:
    other = os.environ.get("TAKEBACK_OTHER") or sys.exit("Set TAKEBACK_OTHER to another build.")
    programs = Path(other), binary("release")
    theirs: list[dict[str, float]] = []
    ours: list[dict[str, float]] = []
    for number in range(ROUNDS):
        # Each goes first in half of the rounds.
        for program, rounds in [*zip(programs, (theirs, ours), strict=True)][:: (-1) ** number]:
            rounds.append(one_round(program))
    rows = []
    for name in ours[0]:
        before, after = ([each[name] for each in rounds] for rounds in (theirs, ours))
        changes = [new / old - 1 for old, new in zip(before, after, strict=True)]
        low, middle, high = statistics.quantiles(changes)
        times = (duration(statistics.median(each)) for each in (before, after))
        rows.append([name, *times, f"{middle:+.0%}", f"{low:+.0%} to {high:+.0%}"])
    table("Beside another build", ["", "Other", "This", "Change", "Quartiles"], rows)


def one_round(program: Path) -> dict[str, float]:
    start = partial(wire, program=program)
    first = first_result(start)
    with start() as server:
        cell = partial(server.run, CELL)
        crash = partial(server.run, "import ctypes; ctypes.string_at(0)", fails=True)
        median(cell, 30)
        return {
            "Start to first result": first,
            "Warm call, back to back": median(cell, 200),
            "Warm call, 100 ms apart": median(cell, 15, 0.1),
            "Undo and next result": median(lambda: (server.call("undo"), cell()), 5, 0.05),
            "Segfault and next result": median(lambda: (crash(), cell()), 5, 0.05),
            "Reset and next result": median(lambda: (server.call("reset"), cell()), 5, 0.05),
            "`session_state`": median(partial(server.call, "session_state"), 5, 0.05),
            "Print 100,000 lines": median(
                partial(server.run, "for n in range(10**5): print(n)"), 1
            ),
        }
