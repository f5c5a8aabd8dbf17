"""Rendering, recovery and reset beside build123d-mcp."""

import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

import trimesh

from .cad_peers import build123d_mcp
from .client import Agent
from .measure import duration, ratio, seconds, table, takeback

Server = Callable[..., AbstractContextManager[Agent]]

SERVERS: dict[str, Server] = {
    "takeback": partial(takeback, "--toolsets", "cad"),
    "0.3.11": partial(build123d_mcp, "0.3.11"),
    "0.3.91": partial(build123d_mcp, "0.3.91"),
}

# The length varies, so that no round finds its mesh in a cache.
BRACKET = """from build123d import *
body = Box({length}, 40, 6, align=Align.MIN) + Box(6, 40, 36, align=Align.MIN)
body = fillet(body.edges().filter_by(Axis.Y).group_by(Axis.Z)[1].sort_by(Axis.X)[0], radius=5)
body -= [Pos(42, y, 6) * CounterBoreHole(2.75, 5, 2.5, depth=6) for y in (10, 30)]
body -= Pos(0, 20, 23) * Rot(Y=90) * Cylinder(7, 20)
show(body, "bracket")
"""
# build123d-mcp has to import build123d within it, with two seconds to spare.
TIMEOUT = 10
NATIVE_HANG = "sum(range(10**13))"
# An agent thinks between calls, so no server is timed while it tidies up after the last one.
PAUSE = 0.2


def main() -> None:
    speeds = {name: speed(server) for name, server in SERVERS.items()}
    ours, *peers = speeds.values()
    rows = [
        [job, duration(time), *(f"{duration(p[job])} ({ratio(p[job], time)})" for p in peers)]
        for job, time in ours.items()
    ]
    table("CAD: one bracket, medians", ["", *SERVERS], rows)
    table("CAD: a million triangles", ["", "takeback"], million_triangles())


def speed(server: Server, rounds: int = 5) -> dict[str, float]:
    times: dict[str, list[float]] = {}

    def timed(job: str, action: Callable[[], object], less: float = 0) -> None:
        time.sleep(PAUSE)
        times.setdefault(job, []).append(seconds(action) - less)

    with server("--exec-timeout", TIMEOUT, "--allow-all-imports") as agent:

        def render(direction: str) -> None:
            assert agent.ok("render_view", direction=direction).images[0].mime_type == "image/png"

        def reset() -> None:
            agent.ok("reset")
            assert execute(agent, "from build123d import *").startswith("OK")

        def hang() -> None:
            execute(agent, NATIVE_HANG)
            execute(agent, "import build123d")

        for number in range(rounds + 1):
            built = execute(agent, BRACKET.format(length=60 + number))
            assert "Registered" in built, built
            timed(
                "First render of a model" if number else "First render after start",
                partial(render, "iso"),
            )
            timed("Second view", partial(render, "top"))
        for _ in range(rounds):
            execute(agent, BRACKET.format(length=60))
            timed("Reset, then import build123d", reset)
        for _ in range(3):
            execute(agent, BRACKET.format(length=60))
            timed("From a native timeout to the next result", hang, less=TIMEOUT)
    return {job: statistics.median(each) for job, each in times.items()}


def million_triangles() -> list[list[str]]:
    with (
        tempfile.TemporaryDirectory() as folder,
        SERVERS["takeback"]("--workspace", folder) as agent,
    ):
        times: list[list[float]] = []
        for radius in (30, 31, 32):
            ring = trimesh.creation.torus(radius, 10, 1000, 500)
            assert len(ring.faces) == 1_000_000
            ring.export(Path(folder, "ring.stl"))
            agent.ok("import_cad_file", path="ring.stl")
            time.sleep(PAUSE)
            views = (partial(agent.ok, "render_view", direction=d) for d in ("iso", "top"))
            times.append([seconds(view) for view in views])
    first, second = (duration(statistics.median(each)) for each in zip(*times, strict=True))
    return [["First render", first], ["Second view", second]]


def execute(agent: Agent, code: str) -> str:
    return agent.call("execute", code=code).text
