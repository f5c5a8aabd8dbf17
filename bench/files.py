"""What the file history costs a cell, and taking back a file against `git stash`."""

import statistics
import subprocess
import tempfile
from functools import partial
from pathlib import Path

from .client import Agent
from .measure import duration, ratio, seconds, table, takeback

SIZES = (100, 100_000)
ROUNDS, CELLS_A_ROUND, RESTORES = 40, 25, 7
TARGET = "0/0.txt"
EDIT = f"open('{TARGET}', 'w').write('edited')"


def main() -> None:
    overheads, restores = [], []
    for count in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            tree = Path(folder, "tree")
            make_tree(tree, count)
            git = ["git", f"--git-dir={folder}/git", f"--work-tree={tree}", "-c", "gc.auto=0"]
            git += ["-c", "user.name=bench", "-c", "user.email=bench@example.invalid"]
            # Many small objects go into one pack, as they would after a clone.
            for command in ("init -q", "-c core.bigFileThreshold=1 add .", "commit -qm start"):
                subprocess.run([*git, *command.split()], cwd=tree, check=True)
            with (
                takeback("--workspace", tree, "--file-history", 0) as without,
                takeback("--workspace", tree) as agent,
            ):
                first = seconds(partial(agent.run, "1"))
                wait_for_first_copy(agent, count)
                off, on = idle_cells(without, agent)
                ours = statistics.median(take_back(agent, tree) for _ in range(RESTORES))
            peer = statistics.median(stash(git, tree) for _ in range(RESTORES))
        slowdown = f"{on / off - 1:+.1%}"
        overheads.append((f"{count:,}", duration(off), duration(on), slowdown, duration(first)))
        restores.append((f"{count:,}", duration(peer), duration(ours), ratio(peer, ours)))
    header = ["Files", "History off", "History on", "Slowed by", "Start and first cell"]
    table("A cell that touches no file", header, overheads)
    header = ["Files", "`git stash`", "`undo(files=true)`", "Faster by"]
    table("Taking back one small file", header, restores)


def make_tree(tree: Path, count: int) -> None:
    for number in range(count):
        path = tree / str(number // 100) / f"{number % 100}.txt"
        if number % 100 == 0:
            path.parent.mkdir(parents=True)
        path.write_text(f"file {number}\n" * 20)


def wait_for_first_copy(agent: Agent, count: int) -> None:
    """It runs in the background, on a thread that ends when it is done."""
    wait = (
        "import glob, os, time\n"
        "names = f'/proc/{os.getppid()}/task/*/comm'\n"
        "def threads(): return [open(path).read() for path in glob.glob(names)]\n"
        "while 'file-history\\n' in threads(): time.sleep(0.05)"
    )
    agent.run(wait, timeout=30 + count / 100)


def idle_cells(*agents: Agent) -> list[float]:
    """The servers take turns, so that the machine's moods fall on both alike."""
    times: dict[Agent, list[float]] = {agent: [] for agent in agents}
    for _ in range(ROUNDS):
        for agent in agents:
            times[agent] += [seconds(partial(agent.run, "x = 1")) for _ in range(CELLS_A_ROUND)]
    return [statistics.median(each) for each in times.values()]


def take_back(agent: Agent, tree: Path) -> float:
    """The whole MCP call, which restores Python's memory as well."""
    original = (tree / TARGET).read_text()
    agent.run(EDIT)
    taken = seconds(partial(agent.ok, "undo", files=True))
    assert (tree / TARGET).read_text() == original
    return taken


def stash(git: list[str], tree: Path) -> float:
    original = (tree / TARGET).read_text()
    (tree / TARGET).write_text("edited")
    taken = seconds(partial(subprocess.run, [*git, "stash", "-q"], cwd=tree, check=True))
    assert (tree / TARGET).read_text() == original
    return taken
