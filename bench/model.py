"""A random walk over the tools, beside a model of what each call must do.

The property test and the soak share it.
"""

import copy
import re
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random
from typing import Any

from .client import Agent, Reply

Namespace = dict[str, Any]

UNDO_STEPS = 20
NAMES = "abcd"
CRASHES = ["__import__('ctypes').string_at(0)", "__import__('os')._exit(0)", "raise SystemExit(1)"]
# Equal lists at one place are aliases, so this shows identity as well as value.
VIEW = (
    "[(n, g[n], min(m for m in 'abcd' if g.get(m) is g[n]))"
    " for g in [globals()] for n in 'abcd' if n in g]"
)


@dataclass
class Session:
    present: Namespace = field(default_factory=dict)
    steps: list[Namespace] = field(default_factory=list)
    named: dict[str, Namespace] = field(default_factory=dict)

    def move_to(self, namespace: Namespace) -> None:
        self.steps = [*self.steps, self.present][-UNDO_STEPS:]
        self.present = namespace

    def after(self, code: str) -> Namespace:
        namespace = copy.deepcopy(self.present)
        exec(code, {}, namespace)
        return namespace


class Walk:
    def __init__(self, agent: Agent, random: Random, slow_faults: int = 0) -> None:
        """`slow_faults` is how many calls in a thousand hang, which takes over a second each."""
        self.agent, self.random = agent, random
        self.sessions = {"default": Session()}
        self.counts: Counter[str] = Counter()
        self.calls = 0
        # What the replies have said of restores, since the last check.
        self.reports: list[str] = []
        self.weights: dict[Callable[[Session], object], int] = {
            self.cell: 330,
            self.exception: 80,
            self.rollback: 70,
            self.crash: 70,
            self.timeout: 15,
            self.cancel: 15,
            self.hang: slow_faults,
            self.undo: 120,
            self.save: 80,
            self.restore: 80,
            self.delete: 20,
            self.reset: 20,
            self.fork: 50,
            self.close: 40,
        }

    def step(self) -> None:
        (action,) = self.random.choices(list(self.weights), list(self.weights.values()))
        self.counts[action.__name__] += 1
        self.do(action)

    def do(self, action: Callable[[Session], object]) -> None:
        self.handle = self.random.choice(list(self.sessions))
        session, self.reports = self.sessions[self.handle], []
        action(session)
        self.check(session, self.reports)
        # Any session, since no call may affect another.
        self.handle = self.random.choice(list(self.sessions))
        view, expected = self.view(self.sessions[self.handle])
        # Rolled back, so that looking is not a step.
        seen = self.execute(f"print({view}); 1/0", on_error="rollback").text
        assert seen.splitlines()[0] == str(expected), (action, seen, expected)

    def view(self, session: Session) -> tuple[str, object]:
        """An expression, and its value in a session that agrees with the model."""
        return VIEW, eval(VIEW, dict(session.present))

    def check(self, session: Session, reports: list[str]) -> None:
        assert not any("older" in report for report in reports), reports

    def cell(self, session: Session, then: str = "", **options: Any) -> Reply:
        code = self.change(session)
        reply = self.execute(f"{code}\n{then}", **options)
        assert (reply.is_error, reply.text) == (False, ""), reply
        session.move_to(session.after(code))
        return reply

    def exception(self, session: Session) -> None:
        code = self.change(session)
        assert self.execute(f"{code}; 1/0").is_error
        session.move_to(session.after(code))

    def rollback(self, session: Session) -> None:
        self.taken_back(session, "1/0", on_error="rollback")

    def crash(self, session: Session) -> None:
        self.taken_back(session, self.random.choice(CRASHES))

    def timeout(self, session: Session) -> None:
        self.taken_back(session, "__import__('time').sleep(99)", timeout=0.02, on_error="rollback")

    def hang(self, session: Session) -> None:
        """The timeout may come before the call that ignores it."""
        self.taken_back(session, "sum(range(10**13))", timeout=0.02, on_error="rollback")

    def cancel(self, session: Session) -> None:
        self.calls += 1
        code = f"{self.change(session)}; sum(range(10**13))"
        call = self.agent.start("execute_ipython_cell", code=code, session=self.handle)
        time.sleep(self.random.uniform(0.001, 0.01))
        call.cancel()

    def undo(self, session: Session) -> None:
        steps = self.random.choice([1, 1, 1, 2, 5, 12])
        assert self.succeeds("undo", steps=steps) == (steps <= len(session.steps))
        if steps <= len(session.steps):
            session.present, session.steps = session.steps[-steps], session.steps[:-steps]

    def save(self, session: Session) -> None:
        name = self.random.choice("xyz")
        assert self.succeeds("save_snapshot", name=name)
        session.named[name] = session.present

    def restore(self, session: Session) -> None:
        name = self.random.choice("xyz")
        assert self.succeeds("restore_snapshot", name=name) == (name in session.named)
        if name in session.named:
            session.move_to(session.named[name])

    def delete(self, session: Session) -> None:
        name = self.random.choice("xyz")
        assert self.succeeds("delete_snapshot", name=name) == (name in session.named)
        session.named.pop(name, None)

    def reset(self, session: Session) -> None:
        assert self.succeeds("reset")
        session.move_to({})

    def fork(self, session: Session) -> None:
        if len(self.sessions) < 5:
            self.calls += 1
            name = self.random.choice(["", *session.named])
            handle = self.agent.ok("fork_session", snapshot=name, session=self.handle).json[
                "session"
            ]
            start = session.named[name] if name else session.present
            self.sessions[handle] = Session(start, named=dict(session.named))

    def close(self, session: Session) -> None:
        if self.handle != "default":
            assert self.succeeds("close_session")
            del self.sessions[self.handle]

    def change(self, session: Session) -> str:
        target, number = self.random.choice(NAMES), self.random.randrange(100)
        choices = [f"{target} = [[{number}]]"]
        for known in filter(NAMES.__contains__, session.present):
            choices += [f"{known}[0].append({number})", f"{target} = {known}"]
            choices += [f"{known}.append({number})", f"del {known}"]
        return self.random.choice(choices)

    def taken_back(self, session: Session, fault: str, **options: Any) -> str:
        reply = self.execute(f"{self.change(session)}; {fault}", **options)
        assert reply.is_error and "State restored to" in reply.text, reply
        return reply.text

    def execute(self, code: str, **options: Any) -> Reply:
        return self.call("execute_ipython_cell", code=code, **options)

    def succeeds(self, tool: str, **arguments: Any) -> bool:
        return not self.call(tool, **arguments).is_error

    def call(self, tool: str, **arguments: Any) -> Reply:
        self.calls += 1
        reply = self.agent.call(tool, session=self.handle, **arguments)
        # The note on a cancelled call is about the state before this action.
        restores = "(?<!call was taken back. )State restored to .*"
        self.reports += re.findall(restores, f"{reply.text}\n{reply.notes}")
        return reply
