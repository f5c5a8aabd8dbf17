"""Cells that run on after their replies, held by files that the test makes."""

from conftest import eventually

CELL = "execute_ipython_cell"
# `at(name)` waits until the workspace has a file of that name.
AT = """
import os, time
def at(name):
    while not os.path.exists(name): time.sleep(0.005)
"""


def status(reply):
    return reply.result.structured_content["status"]


def run_on(agent, code, **arguments):
    """Starts a cell whose last line cannot be reached yet, and reads until it prints 'began'."""
    reply = agent.ok(CELL, code=f"{AT}{code}", wait=0, **arguments)
    assert status(reply) == "running", reply
    if "began" not in reply.text:
        read_until(agent, "began", session=arguments.get("session"))


def read_until(agent, line, **arguments):
    """The lines of output that the running cell gives, up to the reply that has this one."""
    lines = []

    def has_come():
        reply = agent.ok("wait_for_cell", wait=0.02, **arguments)
        assert status(reply) == "running", reply
        lines.extend(reply.text.splitlines())
        return line in lines

    eventually(has_come, seconds=120)
    return lines


def until_ended(agent):
    """Waits for the running cell's end without collecting it."""
    eventually(lambda: agent.ok("session_state").json["running"] is None, seconds=60)
