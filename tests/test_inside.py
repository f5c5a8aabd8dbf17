"""Looking inside a running cell, and the work of a cancelled one."""

import re
import sys
from contextlib import suppress

import pytest
from conftest import BINARY, eventually

from bench.client import connect, stdio

CELL = "execute_ipython_cell"
PRELUDE = """
import asyncio, ctypes, os, signal, subprocess, threading, time
from concurrent.futures import ThreadPoolExecutor
def began(): open('began', 'w').close()
def hold():
    began()
    while not os.path.exists('go'): time.sleep(0.01)
"""


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    workspace = tmp_path_factory.mktemp("inside")
    flags = ["--python", sys.executable, "--workspace", workspace, "--memory", "400m"]
    with connect(stdio([BINARY, "mcp", *flags])) as agent:
        agent.workspace = workspace
        yield agent


@pytest.fixture
def agent(shared):
    shared.call("interrupt_cell")
    shared.ok("reset")
    for name in ("began", "go"):
        (shared.workspace / name).unlink(missing_ok=True)
    shared.run(PRELUDE)
    return shared


def begin(agent, code):
    """Starts a cell that calls `began`, and returns once it has."""
    reply = agent.ok(CELL, code=code, wait=0, timeout=600)
    assert reply.result.structured_content["status"] == "running"
    eventually((agent.workspace / "began").exists)


def look(agent, expression):
    """The line on the cell's place, and what follows it."""
    reply = agent.ok("wait_for_cell", evaluate=expression, wait=0)
    assert reply.result.structured_content["status"] == "running"
    place, _, value = reply.result.content[1].text.partition("\n")
    return place, value


def finish(agent):
    (agent.workspace / "go").touch()
    return agent.ok("wait_for_cell", wait=120).text


def cancel(agent, code):
    (agent.workspace / "began").unlink(missing_ok=True)
    call = agent.start(CELL, code=code, timeout=600)
    eventually((agent.workspace / "began").exists)
    call.cancel()


def test_an_expression_sees_the_locals_of_the_functions_under_way(agent):
    begin(
        agent,
        "rate = 0.5\n"
        "def step(batch):\n"
        "    began(); time.sleep(600)\n"
        "def train(epoch): step('abc')\n"
        "train(7)",
    )
    # `began` may not have returned yet.
    eventually(lambda: look(agent, "0")[0] == "Evaluated at line 3 of cell 2, in step:")
    assert look(agent, "[epoch * rate for _ in batch]")[1] == "[3.5, 3.5, 3.5]"
    assert look(agent, "print('aside')")[1] == "aside\nNone"
    assert look(agent, "missing")[1] == "NameError: name 'missing' is not defined"
    assert look(agent, "x = 1")[1].startswith("SyntaxError")


def test_an_expression_follows_a_cell_that_computes(agent):
    begin(agent, "count = 0; began()\nwhile not os.path.exists('go'): count += 1\n'done'")
    first = int(look(agent, "count")[1])
    eventually(lambda: int(look(agent, "count")[1]) > first)
    assert finish(agent) == "'done'"


def test_an_expression_sees_into_a_cell_that_awaits(agent):
    begin(
        agent,
        "async def poll(name):\n"
        "    began()\n"
        "    while not os.path.exists('go'): await asyncio.sleep(0.2)\n"
        "await poll('x'); 'done'",
    )
    assert look(agent, "name")[1] == "'x'"
    assert finish(agent) == "'done'"


def test_an_expression_changes_nothing(agent):
    begin(agent, "items = [1]; log = open('log', 'w', buffering=1); hold(); log.close(); items")
    assert look(agent, "items.append(2) or items")[1] == "[1, 2]"
    for change in ("log.write('a\\n')", "open('go', 'w')", "os.remove('log')", "os.kill(0, 0)"):
        assert look(agent, change)[1].startswith("OSError")
    assert finish(agent) == "[1]"
    assert (agent.workspace / "log").read_text() == ""


def test_an_expression_takes_no_lock_that_processes_share(agent):
    begin(agent, "lock = __import__('multiprocessing').Lock(); hold(); lock.acquire(False)")
    assert look(agent, "lock.acquire()")[1] == "True"
    assert finish(agent) == "True"


@pytest.mark.parametrize(
    "expression, word",
    [
        ("ctypes.string_at(0)", "SIGSEGV"),
        ("os._exit(3)", "status 3"),
        ("[b'x' * 50_000_000 for _ in range(20)] and time.sleep(600)", "Out of memory"),
    ],
)
def test_an_expression_that_brings_python_down_costs_only_its_copy(agent, expression, word):
    begin(agent, "x = 1; hold(); x")
    assert word in "".join(look(agent, expression))
    assert finish(agent) == "1"


def test_an_expression_that_hangs_holds_nothing_up(agent):
    begin(agent, "x = 1; hold(); x")
    name = "ctypes.CDLL(None).prctl(15, b'hanging')"
    hanging = agent.start("wait_for_cell", evaluate=f"{name}, sum(range(10**13))", wait=0)
    (copy,) = eventually(lambda: agent.find(lambda each: each.name() == "hanging"))
    assert look(agent, "x")[1] == "1"
    assert finish(agent) == "1"
    hanging.cancel()
    eventually(lambda: not copy.is_running())


@pytest.mark.parametrize(
    "wait",
    [
        "os.read(reader, 1)",
        "__import__('select').select([reader], [], [])[0] and os.read(reader, 1)",
        "subprocess.run(['head', '-c1'], stdin=reader, capture_output=True).stdout",
        "ThreadPoolExecutor().submit(os.read, reader, 1).result()",
    ],
)
def test_a_wait_goes_on_after_a_look(agent, wait):
    agent.run("reader, writer = os.pipe()")
    sender = "threading.Thread(target=lambda: (hold(), os.write(writer, b'!'))).start()"
    begin(agent, f"x = 5; {sender}\n{wait}")
    assert [look(agent, "x")[1] for _ in range(3)] == ["5"] * 3
    assert finish(agent) == "b'!'"


def test_native_code_gets_a_clear_answer_and_its_sleep_goes_on(agent):
    begin(agent, "began(); ctypes.CDLL(None).sleep(600); open('woke', 'w').close()")

    def is_asleep(process):
        with suppress(OSError), open(f"/proc/{process.pid}/wchan") as call:
            return process.name() == "takeback-kernel" and "nanosleep" in call.read()

    eventually(lambda: agent.find(is_asleep))
    assert "The cell is in native code" in look(agent, "1")[0]
    assert not (agent.workspace / "woke").exists()


def test_a_look_that_was_given_up_leaves_nothing_behind(agent):
    begin(agent, "os.system('touch began; until [ -e go ]; do sleep 0.02; done')")
    assert "The cell is in native code" in look(agent, "1")[0]
    assert finish(agent) == "0"
    assert agent.run("6 * 7") == "42"


def test_a_cancelled_cell_leaves_its_work_and_its_output(agent):
    agent.run("x = 1")
    cancel(agent, "x = 2; print('epoch 1'); open('model', 'w').write('a'); hold(); x = 3")
    reply = agent.ok(CELL, code="os.remove('model'); x")
    assert reply.text == "1" and "was taken back" in reply.notes
    assert 'restore_snapshot("cancelled")' in reply.notes
    assert reply.notes.endswith("The cancelled cell had printed:\nepoch 1")

    agent.ok("restore_snapshot", name="cancelled", files=True)
    assert agent.run("x, open('model').read()") == "(2, 'a')"
    agent.ok("undo", steps=2)
    assert agent.run("x") == "1"
    agent.ok("delete_snapshot", name="cancelled")
    assert "cancelled" in agent.error("restore_snapshot", name="cancelled")


def test_a_cancelled_cell_replaces_no_snapshot_of_the_users(agent):
    agent.run("x = 1")
    agent.ok("save_snapshot", name="cancelled")
    cancel(agent, "x = 2; hold()")
    assert 'restore_snapshot("cancelled+")' in agent.ok("session_state").notes
    for name, value in [("cancelled+", "2"), ("cancelled", "1")]:
        agent.ok("restore_snapshot", name=name)
        assert agent.run("x") == value
        agent.ok("delete_snapshot", name=name)


def test_a_cancelled_cell_that_will_not_stop_promises_nothing(agent):
    cancel(agent, "signal.signal(2, signal.SIG_IGN); print('so far'); hold()")
    notes = agent.ok(CELL, code="1").notes
    assert "was taken back" in notes and "so far" in notes and "restore_snapshot" not in notes


def test_a_cancelled_cells_long_output_is_cut_and_saved(agent):
    cancel(agent, "print(*range(5000), sep='\\n'); hold()")
    notes = agent.ok(CELL, code="1").notes
    assert len(notes) < 5000 and notes.endswith("4999")
    (path,) = re.findall(r"/app/(\.takeback/output-\w+\.txt)", notes)
    assert (agent.workspace / path).read_text().split() == [str(n) for n in range(5000)]


def test_output_that_nobody_reads_is_bounded_and_saved(agent):
    bar = "for n in range(20_000): os.write(1, b'\\r%d ' % n + b'#' * 1000)"
    flood = "print(); print(*range(50_000), sep='\\n')"
    agent.ok(CELL, code=f"hold()\n{bar}\n{flood}\nopen('ended', 'w');", wait=0)
    (agent.workspace / "go").touch()
    eventually((agent.workspace / "ended").exists, 120)
    text = finish(agent)
    assert text.startswith("19999 ###") and text.endswith("49999") and len(text) < 41_000
    (path,) = re.findall(r"/app/(\.takeback/output-\w+\.txt)", text)
    assert (agent.workspace / path).read_text().split()[2:] == [str(n) for n in range(50_000)]
