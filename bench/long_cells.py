"""Calls beside a cell that burns a core, and the memory that an hour's progress bar costs."""

import statistics
import tempfile
import time
from pathlib import Path

import psutil

from .client import Agent
from .measure import duration, median, table, takeback

CELL = "execute_ipython_cell"
BURN = "import time\nend = time.time() + {}\nwhile time.time() < end: pass\nend"
ROUNDS, CALLS = 7, 30
# tqdm redraws ten times a second, and a client that waits 50 s at a time asks 72 times an hour.
READS_AN_HOUR, REDRAWS_A_READ, HOURS = 72, 500, 3
BAR = f"""
import os, sys, time
for read in range({READS_AN_HOUR * HOURS}):
    for step in range({REDRAWS_A_READ}):
        sys.stderr.write(f"\\r{{read}} {{step:3}} |{{'#' * (step // 10):50}}|")
    while not os.path.exists(f"read-{{read}}"): time.sleep(0.001)
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, takeback("--workspace", folder) as agent:
        agent.run("data = list(range(1000)); open('log.txt', 'w').write('a line\\n' * 100)")
        delays = sorted(delay_after_end(agent) for _ in range(21))
        table(
            "From a cell's end to the reply of `wait_for_cell`",
            ["Median", "Worst of 21"],
            [[duration(statistics.median(delays)), duration(delays[-1])]],
        )
        table(
            "Beside a cell that burns a core",
            ["", "Idle", "Beside the cell", "Ratio"],
            [beside(agent, "read_file", relpath="log.txt"), beside(agent, "session_state")],
        )
        table(
            "The memory of the server and its supervisor under a progress bar",
            ["Redraws", "Resident"],
            progress_bar(agent, Path(folder)),
        )


def delay_after_end(agent: Agent) -> float:
    """The cell gives the time of its end, on the clock that it shares with this process."""
    agent.ok(CELL, code=BURN.format(0.3), wait=0)
    reply = agent.ok("wait_for_cell")
    return time.time() - float(reply.text)


def beside(agent: Agent, tool: str, **arguments: str) -> list[str]:
    idle, busy = [], []
    for _ in range(ROUNDS):
        idle.append(median(lambda: agent.ok(tool, **arguments), CALLS))
        agent.ok(CELL, code=BURN.format(100), wait=0)
        busy.append(median(lambda: agent.ok(tool, **arguments), CALLS))
        agent.error("interrupt_cell")
    quiet, loaded = statistics.median(idle), statistics.median(busy)
    return [f"`{tool}`", duration(quiet), duration(loaded), f"{loaded / quiet:.2f}×"]


def progress_bar(agent: Agent, workspace: Path) -> list[list[str]]:
    """Draws as often as hours would, without the pauses."""
    text = agent.ok(CELL, code=BAR, timeout=3600, wait=0).text
    rows = []
    for read in range(READS_AN_HOUR * HOURS):
        while f"{read} {REDRAWS_A_READ - 1} |" not in text:
            text = agent.ok("wait_for_cell", wait=0.02).text
        if read == 0 or (read + 1) % READS_AN_HOUR == 0:
            hours = (read + 1) // READS_AN_HOUR
            worth = f" ({hours} h at ten a second)" if hours else ""
            rows.append([f"{(read + 1) * REDRAWS_A_READ:,}{worth}", f"{resident(agent):.1f} MB"])
        (workspace / f"read-{read}").touch()
    agent.ok("wait_for_cell")
    return rows


def resident(agent: Agent) -> float:
    program = psutil.Process(agent.pid).exe()
    ours = agent.find(lambda each: each.name() == Path(program).name)
    return float(sum(each.memory_info().rss for each in ours)) / 2**20
