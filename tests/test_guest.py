"""The guest that `scripts/guest` builds alone."""

import os
import subprocess

from conftest import BINARY

GUEST = BINARY.with_name("takeback-guest")


def test_the_static_guest_brings_both_of_its_libraries(launch):
    linked = subprocess.run(["ldd", GUEST], capture_output=True, text=True)
    assert "statically linked" in linked.stdout, "run scripts/guest"
    agent = launch(environment={"TAKEBACK_GUEST": str(GUEST)})
    size = agent.run("import os; kept = 7; os.path.getsize('/opt/takeback/bin/takeback')")
    assert size == str(GUEST.stat().st_size)
    agent.crash("kept = 0")
    assert agent.run("kept, 'takeback-redirect' in open('/proc/self/maps').read()") == "(7, True)"


def test_a_guest_that_is_not_there_is_named():
    environment = {"TAKEBACK_GUEST": "/no/guest", "XDG_DATA_HOME": os.environ["XDG_DATA_HOME"]}
    done = subprocess.run(
        [BINARY, "mcp"], env=environment, input="", capture_output=True, text=True
    )
    assert done.returncode == 1 and "TAKEBACK_GUEST" in done.stderr and "/no/guest" in done.stderr
