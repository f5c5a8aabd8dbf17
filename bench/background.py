"""The walk of `model.py`, with threads, timers, executors and tasks at work between its cells.

Nothing here depends on timing: each piece of work waits until the walk lets it go.
"""

import fcntl
import re
import shutil
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from random import Random

from .client import Agent
from .model import UNDO_STEPS, Session, Walk

# For the server that is walked, since some of the work grows until it is stopped.
FLAGS = ("--memory", "768M")
KINDS = ("thread", "timer", "executor", "task")
QUICK_FAULTS, SLOW_FAULTS = ("crash", "exit"), ("grow", "spin")
MAX_WRITERS = 3
WORK = "__import__('background_work')"


class BackgroundWalk(Walk):
    def __init__(self, agent: Agent, random: Random, slow_faults: int = 0) -> None:
        super().__init__(agent, random, slow_faults)
        self.workspace = Path(agent.ok("session_state").json["workspace"])
        shutil.copy(Path(__file__).with_name("background_work.py"), self.workspace)
        for name in ("effects", "alive"):
            (self.workspace / name).touch()
        self.effects: Counter[str] = Counter()
        self.kinds: dict[str, str] = {}
        self.weights |= {
            self.start_writer: 90,
            self.finish: 50,
            self.finish_in_a_crash: 25,
            self.fault: 40,
            self.fault_in_a_cell: 20,
            self.slow_fault: slow_faults,
        }

    def view(self, session: Session) -> tuple[str, object]:
        code, expected = super().view(session)
        return f"({code}, {WORK}.writers())", (expected, writers(session))

    def check(self, session: Session, reports: list[str]) -> None:
        """Nothing was done twice, and each restore named the work that it rewound."""
        super().check(session, reports)
        assert Counter(self.written()) == self.effects
        for report in reports:
            named = re.findall(r"w\d+", report.partition("may repeat work")[2])
            assert set(writers(session)) <= set(named), (writers(session), report)

    def start_writer(self, session: Session, kind: str = "") -> None:
        if len(writers(session)) < MAX_WRITERS:
            name = self.start(session, kind, "write")
            session.present["writers"] = sorted([*writers(session), name])

    def finish(self, session: Session) -> None:
        """Between cells. A crash follows at once, which must not bring the work back."""
        if name := self.sole_writer(session):
            (self.workspace / f"{name}.go").touch()
            self.effects[name] += 1
            until(lambda: self.written().count(name) >= self.effects[name])
            self.forget(session, [name])
            self.crash(session)

    def finish_in_a_crash(self, session: Session) -> None:
        """The work is rewound with the cell, and waits to be let go again."""
        if name := self.sole_writer(session):
            self.effects[name] += 1
            self.taken_back(session, f"await {WORK}.let_write({name!r}); __import__('os').abort()")

    def fault(self, session: Session, kind: str = "", deed: str = "") -> None:
        deed = deed or self.random.choice(QUICK_FAULTS)
        name = self.start(session, kind, deed)
        gate = self.workspace / f"{name}.go"
        gate.touch()
        until(lambda: not gate.exists())
        with open(self.workspace / "alive") as alive:
            fcntl.flock(alive, fcntl.LOCK_EX)
        is_task = self.kinds[name] == "task"
        if is_task and deed == "grow":
            # Nothing shows which task it was.
            self.forget(session, [each for each in writers(session) if self.kinds[each] == "task"])
        notes = self.cell(session, "await __import__('asyncio').sleep(0.001)", timeout=5).notes
        if is_task and deed == "spin":
            assert "so it was interrupted" in notes, notes
        else:
            assert name in stopped(notes), notes
        if deed == "grow":
            self.replace_dropped_steps()

    def fault_in_a_cell(self, session: Session) -> None:
        name = self.start(session, "", self.random.choice(QUICK_FAULTS))
        wait = f"open('{name}.go', 'x').close(); await __import__('asyncio').sleep(99)"
        assert stopped(self.taken_back(session, wait)) == [name]

    def slow_fault(self, session: Session) -> None:
        self.fault(session, deed=self.random.choice(SLOW_FAULTS))

    def start(self, session: Session, kind: str, deed: str) -> str:
        name = f"w{len(self.kinds)}"
        self.kinds[name] = kind or self.random.choice(KINDS)
        self.cell(session, f"{WORK}.start({name!r}, {self.kinds[name]!r}, {deed!r})")
        return name

    def sole_writer(self, session: Session) -> str | None:
        """One that no branch has doubled, as it would be chance which of the two were let go."""
        running = Counter(name for each in self.sessions.values() for name in writers(each))
        names = [name for name in writers(session) if running[name] == 1]
        return self.random.choice(names) if names else None

    def forget(self, session: Session, names: list[str]) -> None:
        left = [name for name in writers(session) if name not in names]
        session.present = {**session.present, "writers": left}

    def replace_dropped_steps(self) -> None:
        """Steps may have made room for the work that grew. New ones push out the uncertainty."""
        current = self.handle
        for handle, session in self.sessions.items():
            self.handle = handle
            if self.call("session_state").json["undo_steps"] != len(session.steps):
                for _ in range(UNDO_STEPS):
                    self.cell(session)
        self.handle = current

    def written(self) -> list[str]:
        return (self.workspace / "effects").read_text().split()


def writers(session: Session) -> list[str]:
    return list(session.present.get("writers", ()))


def stopped(report: str) -> list[str]:
    clauses = re.findall(r"which (?:was stopped|were cancelled): ([^.;]*)", report)
    return re.findall(r"w\d+", " ".join(clauses))


def until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the background work did not go on"
        time.sleep(0.005)
