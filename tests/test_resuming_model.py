"""A random walk that also saves, kills its server and resumes, beside a model."""

import copy
import os
import random
import time
from contextlib import ExitStack, suppress

import psutil
import pytest
from resuming import server

from bench.model import Session, Walk


class SavingWalk(Walk):
    """Each save has a number, in a variable and in a file, which shows which one came back."""

    def __init__(self, start, random):
        super().__init__(start(), random)
        self.start, self.number = start, 0
        # By name and number. A name has several if a kill may have cut a save short.
        self.saves = {}
        self.weights |= {self.save_session: 60, self.resume_session: 30, self.kill: 25}
        self.weights[self.kill_while_saving] = 35

    def save_session(self, _):
        name, candidate = self.prepare_save()
        self.agent.ok("save_session", name=name)
        self.saves[name] = candidate

    def resume_session(self, _, name=None):
        name = name or self.random.choice("pq")
        reply = self.agent.call("resume_session", name=name)
        candidates = self.saves.get(name, {None: None})
        if reply.is_error:
            assert None in candidates, reply
            self.saves.pop(name, None)
            return
        self.handle = "default"
        seen = self.execute("print(number, open('number').read()); 1/0", on_error="rollback")
        number, in_file = map(int, seen.text.split()[:2])
        assert number == in_file and number in candidates, (seen, candidates)
        self.saves[name] = {number: candidates[number]}
        self.sessions = copy.deepcopy(candidates[number])
        for session in self.sessions.values():
            session.steps = []
        assert set(self.agent.ok("session_state").json["sessions"]) == set(self.sessions)
        self.counts["resumed"] += 1

    def kill(self, session, name=None):
        """Ends the server alone, as a client would, or all its processes, as a power cut would."""
        processes = self.agent.processes()
        for process in self.random.choice([processes[:1], processes]):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.agent, self.sessions = self.start(), {"default": Session()}
        self.resume_session(session, name)

    def kill_while_saving(self, session):
        name, candidate = self.prepare_save()
        call = self.agent.start("save_session", name=name)
        # Any moment will do. These run from before the call has arrived until after its reply.
        time.sleep(10 ** self.random.uniform(-3, 0))
        if call.done():
            assert not call.result().is_error, call.result()
            self.saves[name] = candidate
        else:
            self.saves[name] = self.saves.get(name, {None: None}) | candidate
        self.kill(session, name)

    def prepare_save(self):
        self.number += 1
        session, code = self.sessions["default"], f"number = {self.number}"
        self.agent.run(f"{code}\nwith open('number', 'w') as file: file.write(str(number))")
        session.move_to(session.after(code))
        return self.random.choice("pq"), {self.number: copy.deepcopy(self.sessions)}


@pytest.mark.parametrize("seed", range(int(os.environ.get("RESUMING_SEEDS", 1))))
def test_a_session_that_is_saved_killed_and_resumed_agrees_with_the_model(tmp_path, seed):
    with ExitStack() as stack:
        walk = SavingWalk(lambda: stack.enter_context(server(tmp_path)), random.Random(seed))
        for action in [walk.save_session, walk.kill_while_saving, walk.kill] * 2:
            for _ in range(10):
                walk.step()
            walk.do(action)
        for name in list(walk.saves):
            walk.do(lambda session, name=name: walk.kill(session, name))
        assert walk.counts["resumed"]
