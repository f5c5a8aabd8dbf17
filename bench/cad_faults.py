"""The same faults on takeback and on build123d-mcp, and what each one costs."""

from .cad import BRACKET, NATIVE_HANG, SERVERS, Server, execute
from .client import Agent
from .measure import table

# Enough for build123d-mcp to import build123d again after a fault, on a busy machine.
TIMEOUT = 25
FAULTS = {
    "An exception": "1 / 0",
    "A Python loop past the timeout": "while True: pass",
    "Native code past the timeout": NATIVE_HANG,
    "A segmentation fault": "import ctypes; ctypes.string_at(0)",
    "`os._exit(0)`": "import os; os._exit(0)",
}


def main() -> None:
    columns = [costs(server) for server in SERVERS.values()]
    table("CAD: what a fault costs", ["", *SERVERS], zip(FAULTS, *columns, strict=True))


def costs(server: Server) -> list[str]:
    with server("--exec-timeout", TIMEOUT, "--allow-all-imports") as agent:
        return [cost(agent, title) for title in FAULTS]


def cost(agent: Agent, title: str) -> str:
    agent.ok("reset")
    assert "Registered" in execute(agent, BRACKET.format(length=60) + "sizes = {'holes': [[3]]}")
    agent.ok("save_snapshot", name="safe")
    execute(agent, f"sizes['holes'][0].append(4)\n{FAULTS[title]}")
    sizes = execute(agent, "print(sizes)")
    kept = {
        "variables lost": "holes" in sizes,
        "the cell's change stays": "4]" not in sizes,
        "model lost": "bracket" in agent.call("session_state").text,
        "snapshot lost": "'safe' restored" in agent.call("restore_snapshot", name="safe").text,
    }
    losses = ", ".join(loss for loss, is_kept in kept.items() if not is_kept)
    return losses or "nothing"
