"""What a policy costs: one decision, and `takeback proxy` beside the same call made directly."""

import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from .client import ROOT, binary, connect, stdio
from .measure import duration, seconds, table

CALLS = 2000
POLICY = """
version: "1"
default: deny
tools:
  insert_and_execute_cell:
    deny_if: [{ conditions: [{ path: args.code, op: regex, value: subprocess }] }]
    limits: [{ counter: calls, window: hour, max: 1000000 }]
"""


def main() -> None:
    decisions()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "policy.yaml").write_text(POLICY)
        server = [sys.executable, ROOT / "tests/upstream.py", "/dev/null", "stdio"]
        proxy = [binary("release"), "proxy", "--policy", folder / "policy.yaml"]
        proxy += ["--state-dir", folder]
        calls(
            {
                "direct": server,
                "proxy, with a counter": [*proxy, "--", *server],
                "proxy, with a counter and an audit log": [
                    *proxy,
                    "--audit-log",
                    folder / "audit",
                    "--",
                    *server,
                ],
            }
        )


def decisions() -> None:
    # With the binary's package selected too, Cargo reuses the release build's dependencies.
    command = "cargo bench --quiet --locked -p takeback -p takeback-policy --bench decision"
    medians = json.loads(subprocess.check_output(command.split(), cwd=ROOT))
    rows = [
        ("three conditions, one a regex over 1 kB of code", duration(medians["rules_us"] / 1e6)),
        ("the same, and a counter in SQLite", duration(medians["counted_us"] / 1e6)),
    ]
    table("A policy's decision, with its check for an edited file", ["Rules", "Median"], rows)


def calls(commands: Mapping[str, list[object]]) -> None:
    """The ways take turns call by call, so that a change in the machine's load falls on all."""
    times: dict[str, list[float]] = {way: [] for way in commands}
    with ExitStack() as stack:
        agents = {
            way: stack.enter_context(connect(stdio(words))) for way, words in commands.items()
        }
        for _ in range(CALLS):
            for way, agent in agents.items():
                times[way].append(seconds(partial(agent.ok, "insert_and_execute_cell", code="1")))
    medians = {way: statistics.median(each) for way, each in times.items()}
    rows = [
        (way, duration(median), duration(median - medians["direct"]) if way != "direct" else "")
        for way, median in medians.items()
    ]
    table("A call to a server on the official Python SDK", ["Way", "Median", "Added"], rows)
