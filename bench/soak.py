"""100,000 mixed calls, each checked against a model, while the server's resources are watched."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from random import Random

import psutil

from .background import FLAGS, BackgroundWalk
from .client import Agent
from .measure import table, takeback
from .model import UNDO_STEPS, Walk

CALLS = int(os.environ.get("SOAK_CALLS", 100_000))


def main() -> None:
    with takeback(*FLAGS) as agent:
        walk = BackgroundWalk(agent, Random(0), slow_faults=1)
        rows = ([walk.calls, *use] for use in soak(walk, CALLS, 5))
        table("Soak", ["Calls", "Processes", "Descriptors", "Server KB", "All KB (PSS)"], rows)
        print(f"\n{', '.join(f'{name} {count}' for name, count in walk.counts.most_common())}")


def soak(walk: Walk, calls: int, looks: int) -> Iterator[tuple[int, int, int, int]]:
    for number in range(1, looks + 1):
        while walk.calls < calls * number / looks:
            walk.step()
        come_to_rest(walk)
        yield resources(walk.agent)


def come_to_rest(walk: Walk) -> None:
    """One session with a full history and no named snapshot, so that looks can be compared."""
    for handle, session in list(walk.sessions.items()):
        walk.handle = handle
        walk.close(session)
    walk.handle, session = "default", walk.sessions["default"]
    while session.named:
        walk.delete(session)
    # There is one if any cancelled cell stopped in time.
    walk.agent.call("delete_snapshot", name="cancelled")
    walk.reset(session)
    for _ in range(UNDO_STEPS + 1):
        walk.cell(session)


def is_leaving(process: psutil.Process) -> bool:
    """A snapshot that stays is asleep."""
    return process.name() == "takeback-frozen" and process.status() != psutil.STATUS_SLEEPING


def resources(agent: Agent) -> tuple[int, int, int, int]:
    # Dropped snapshots exit in their own time, and an automatic save may begin at any.
    before, now = None, look(agent)
    while not (before and now and before[:2] == now[:2]):
        time.sleep(1)
        before, now = now, look(agent)
    return now


def look(agent: Agent) -> tuple[int, int, int, int] | None:
    """None while a snapshot is leaving, or the store of saved sessions is in use."""
    with suppress(psutil.NoSuchProcess, psutil.AccessDenied, FileNotFoundError):
        processes, server = agent.processes(), agent.server()
        is_saving = any(file.path.endswith("/lock") for file in server.open_files())
        if not is_saving and not agent.find(is_leaving):
            memory = {each: each.memory_full_info().pss >> 10 for each in processes}
            descriptors = sum(each.num_fds() for each in processes)
            return len(processes), descriptors, memory[server], sum(memory.values())
    return None
