"""The random walk, with cells that run on: waits, interrupts and cancellations come at random."""

import re
from collections import Counter

from conftest import eventually
from long_cells import AT, CELL, status

from bench.model import CRASHES, Walk

# Each line takes several writes, so that a reply can fall between them.
SAY = """
def say(first, last, then):
    for number in range(first, last):
        print("line", number); time.sleep(number % 3 / 1000)
    open(then, "w").close()
"""
DEEDS = ["wait", "wait", "wait", "cancel", "save", "fork", "undo", "cell", "elsewhere"]


class LongWalk(Walk):
    def __init__(self, agent, random, workspace):
        super().__init__(agent, random)
        self.workspace, self.files, self.deeds = workspace, 0, Counter()
        self.weights |= {self.run_on: 600, self.cancel_after_output: 60, self.cancel: 0}
        self.lines, self.has_cancelled = [], False

    def has_tried_everything(self):
        return {*DEEDS, "interrupt", "timeout", "note"} == set(self.deeds) and (
            "cancel_after_output" in self.counts
        )

    def run_on(self, session):
        ending = self.random.choice(
            ["", "", "1/0", self.random.choice(CRASHES[:2]), "stop", "late"]
        )
        on_error = self.random.choice(["keep", "rollback"])
        change, count, gates = self.change(session), 0, []
        code = [AT, SAY, change]
        for _ in range(self.random.randint(1, 3)):
            first, count = count, count + self.random.randint(1, 8)
            said, gate = self.new_file(), self.new_file()
            code += [f"say({first}, {count}, '{said.name}'); at('{gate.name}')"]
            gates += [gate]
        is_stopped = ending in ("stop", "late")
        code += ["" if is_stopped else ending]

        # A cancelled call may still have the turn.
        self.call("last_error")
        self.lines, self.has_cancelled = [], False
        first_reply = self.execute("\n".join(code), wait=self.short_wait(), on_error=on_error)
        assert status(first_reply) == "running", first_reply
        for gate in gates:
            for _ in range(self.random.randint(0, 3)):
                self.meanwhile(session)
            if gate != gates[-1] or not is_stopped:
                gate.touch()
        if is_stopped:
            eventually(said.exists)

        failed = self.collect(ending)
        assert failed == (ending != "")
        if not failed or (on_error == "keep" and ending not in CRASHES):
            session.move_to(session.after(change))
        assert self.lines == list(range(count))

    def collect(self, ending):
        """Sees the cell to its end in one way or another, and says whether it failed."""
        if ending == "stop":
            self.deeds["interrupt"] += 1
            return self.call("interrupt_cell").is_error
        if ending == "late":
            self.deeds["timeout"] += 1
            return self.call("wait_for_cell", timeout=0.001).is_error
        # A wait whose cancellation is still on its way would take the outcome first.
        if not self.has_cancelled and self.random.random() < 0.4:
            self.deeds["note"] += 1
            notes = self.execute("1/0", on_error="rollback").notes
            return re.search(r"had ended, (with|without) an error", notes)[1] == "with"
        # Drawn once, since the number of rounds differs from run to run.
        wait = self.short_wait()
        while status(reply := self.call("wait_for_cell", wait=wait)) == "running":
            pass
        return reply.is_error

    def meanwhile(self, session):
        """One call while the cell is held at a gate, or is on its way to one."""
        deed = self.random.choice(DEEDS)
        self.deeds[deed] += 1
        if deed == "wait":
            assert status(self.call("wait_for_cell", wait=self.short_wait())) == "running"
        elif deed == "cancel":
            self.has_cancelled = True
            waiting = self.agent.start("wait_for_cell", wait=600, session=self.handle)
            self.call("last_error")
            waiting.cancel()
        elif deed in ("save", "fork"):
            getattr(self, deed)(session)
        elif deed == "undo":
            assert "interrupt_cell" in self.call(self.random.choice(["undo", "reset"])).text
        elif deed == "cell":
            assert self.execute(self.change(session), wait=self.short_wait()).text[:7] == "Not run"
        elif others := [handle for handle in self.sessions if handle != self.handle]:
            busy, self.handle = self.handle, self.random.choice(others)
            self.cell(self.sessions[self.handle])
            self.handle = busy

    def cancel_after_output(self, session):
        count, said, self.lines = self.random.randint(1, 8), self.new_file(), []
        code = f"{AT}{SAY}{self.change(session)}; say(0, {count}, '{said.name}'); at('never')"
        call = self.agent.start(CELL, code=code, wait=600, session=self.handle)
        eventually(said.exists)
        call.cancel()
        self.call("last_error")
        assert self.lines == list(range(count))

    def short_wait(self):
        return self.random.choice([0, 0, 0.002, 0.01])

    def new_file(self):
        self.files += 1
        return self.workspace / f"file-{self.files}"

    def call(self, tool, **arguments):
        reply = super().call(tool, **arguments)
        found = re.findall(r"^line (\d+)$", f"{reply.text}\n{reply.notes}", re.MULTILINE)
        self.lines += map(int, found)
        return reply
