"""ipybox 0.9.2 beside takeback, both through the Python MCP client: speed, and the same faults."""

import os
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import TimeoutError as NoAnswer
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial

import psutil

from .client import Agent, connect, stdio
from .core import CELL, first_result
from .environments import environment
from .measure import alternate, duration, median, ratio, seconds, table, takeback

FAULTS = {
    "Segfault": "import ctypes; ctypes.string_at(0)",
    "`os._exit(0)`": "import os; os._exit(0)",
    "A C call that ignores a 1 s timeout": "sum(range(10**13))",
    "SIGKILL, as when memory runs out": "import os; os.kill(os.getpid(), 9)",
}
PATIENCE = 8

Start = Callable[[], AbstractContextManager[Agent]]


def main() -> None:
    programs = environment("ipybox", "ipybox==0.9.2", "mcp<2")

    @contextmanager
    def ipybox() -> Iterator[Agent]:
        with tempfile.TemporaryDirectory() as folder:
            command = [programs / "ipybox", "--workspace", folder, "--log-level", "ERROR"]
            path = {"PATH": f"{programs}:{os.environ['PATH']}"}
            with connect(stdio(command, path), mode="legacy") as agent:
                yield agent
                # A kernel that is stuck in C would outlive it.
                for process in agent.processes()[1:]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()

    starts: list[Start] = [ipybox, takeback]
    rows = {"Start to first result": alternate(3, [partial(first_result, each) for each in starts])}
    with ipybox() as peer, takeback() as ours:
        calls = [partial(side.run, CELL) for side in (peer, ours)]
        rows["Warm call"] = alternate(3, [partial(median, call, 20) for call in calls])
        rows["Reset and next result"] = alternate(
            3, [partial(reset, side) for side in (peer, ours)]
        )
    lines = [[name, *map(duration, times), ratio(*times)] for name, times in rows.items()]
    table("Against ipybox", ["", "ipybox 0.9.2", "takeback", "Ratio"], lines)
    outcomes = ([name, *(after(start, code) for start in starts)] for name, code in FAULTS.items())
    table("The call after a fault", ["Fault", "ipybox 0.9.2", "takeback"], outcomes)


def reset(agent: Agent) -> float:
    return seconds(lambda: (agent.ok("reset"), agent.run(CELL)))


def after(start: Start, fault: str) -> str:
    with start() as agent:
        agent.run("keep = 41")
        for code, timeout in ((fault, 1), ("print(keep)", PATIENCE - 2)):
            call = agent.start("execute_ipython_cell", code=code, timeout=timeout)
            try:
                reply = call.result(PATIENCE)
            except NoAnswer:
                call.cancel()
                return f"no answer in {PATIENCE} s"
    if "41" in reply.text:
        return "state kept"
    return "state lost" if "NameError" in reply.text else f"fails: {reply.text[-60:].strip()}"
