"""Pauses, slow work and cancellations cost nothing, and a guest that is stuck is ended."""

import json
import os
import signal
import time
from contextlib import contextmanager, suppress

import psutil
import pytest
from conftest import eventually

HEARTBEAT = 6
WAIT_FOR_GO = """
import os, time
open('started', 'w').close()
while not os.path.exists('go'): time.sleep(0.01)
"""


@contextmanager
def stopped(processes):
    def send(number):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    send(signal.SIGSTOP)
    try:
        yield
    finally:
        send(signal.SIGCONT)


def test_a_cell_gets_its_answer_after_the_server_was_stopped(launch, workspace):
    agent = launch("--heartbeat-timeout", HEARTBEAT)
    agent.run("kept = 1")
    call = agent.start("execute_ipython_cell", code=f"{WAIT_FOR_GO}kept + 1")
    eventually((workspace / "started").exists)
    assert os.getpgid(agent.pid) == agent.pid
    os.killpg(agent.pid, signal.SIGSTOP)
    (workspace / "go").touch()
    time.sleep(HEARTBEAT + 1)
    os.killpg(agent.pid, signal.SIGCONT)
    assert call.result().text == "2"


def test_a_suspended_machine_uses_up_neither_the_heartbeat_nor_the_cells_timeout(launch, workspace):
    agent = launch("--heartbeat-timeout", HEARTBEAT)
    agent.run("kept = 1")
    call = agent.start("execute_ipython_cell", code=f"{WAIT_FOR_GO}kept + 1", timeout=10)
    eventually((workspace / "started").exists)
    with stopped(agent.processes()):
        time.sleep(11)
    (workspace / "go").touch()
    assert call.result().text == "2"


def test_a_silent_sandbox_is_ended_though_the_client_gives_up_on_each_call_sooner(launch):
    agent = launch("--heartbeat-timeout", HEARTBEAT)
    agent.run("open('kept.txt', 'w').write('kept')")

    def is_answered_soon():
        call = agent.start("execute_ipython_cell", code="1")
        with suppress(TimeoutError):
            return call.result(timeout=HEARTBEAT - 1)
        call.cancel()

    [silent] = agent.find(lambda each: each.cmdline()[1:2] == ["supervisor"])
    with stopped([silent]):
        eventually(is_answered_soon, seconds=90)
        eventually(lambda: not silent.is_running())
    assert agent.run("open('kept.txt').read()") == "'kept'"


def test_an_interrupt_that_comes_before_the_cell_has_begun_is_not_lost(agent):
    agent.run(
        "import time; link, background = get_ipython().link, get_ipython().background\n"
        "def receive_slowly():\n"
        "    del link.receive; command = link.receive()\n"
        "    while not background.was_interrupted: time.sleep(0.001)\n"
        "    return command\n"
        "link.receive = receive_slowly"
    )
    text = agent.fail("while True: time.sleep(0.01)", timeout=0.1)
    assert text.endswith("Timed out: the cell was interrupted after 0.1 s.")


def test_a_branch_that_is_closed_while_it_wakes_leaves_the_snapshot_usable(agent):
    agent.run("import os; kept = 1")
    branch = agent.ok("fork_session").json["session"]
    with stopped(agent.find(lambda each: each.name() == "takeback-frozen")):
        crash = agent.start("execute_ipython_cell", code="os._exit(1)", session=branch)
        eventually(lambda: len(agent.kernels()) == 1)
        agent.ok("close_session", session=branch)
        assert crash.result().is_error
    for _ in range(2):
        assert agent.crash().endswith("State restored to after cell 1.")
    assert agent.run("kept") == "1"


def test_taking_back_very_many_files_has_no_deadline(launch, workspace):
    agent = launch("--heartbeat-timeout", HEARTBEAT)
    agent.run("import os; kept = 1")
    agent.run("os.mkdir('many')\nfor n in range(20_000): open(f'many/{n}', 'w').close()")
    agent.ok("undo", files=True)
    assert not (workspace / "many").exists()
    assert agent.run("kept") == "1"


def test_a_preload_that_never_returns_is_named(launch, workspace):
    (workspace / "endless.py").write_text("import threading; threading.Event().wait()")
    agent = launch("--preload", "json", "--preload", "endless", "--preload-timeout", 3)
    text = agent.fail("1")
    assert "still importing 'endless'" in text and "--preload-timeout" in text


@pytest.mark.parametrize(
    "tool, arguments",
    [("execute_ipython_cell", {"code": "print(x)"}), ("read_file", {"relpath": "x.txt"})],
)
def test_a_restore_that_was_cancelled_too_late_is_told_by_the_next_reply(
    launch, workspace, tmp_path, tool, arguments
):
    audit = tmp_path / "audit.jsonl"
    agent = launch("--audit-log", audit)
    agent.run("from pathlib import Path; x = 'old'; Path('x.txt').write_text(x)")
    agent.ok("save_snapshot", name="old")
    snapshots = agent.find(lambda each: each.name() == "takeback-frozen")
    agent.run("x = 'new'; Path('x.txt').write_text(x); Path('extra.txt').touch()")

    # The files go back first. The restore then waits for a snapshot that cannot wake yet.
    with stopped(snapshots):
        call = agent.start("restore_snapshot", name="old", files=True)
        eventually(lambda: not (workspace / "extra.txt").exists())
        call.cancel()
        eventually(lambda: "cancelled" in audit.read_text())
    assert json.loads(audit.read_text().splitlines()[-1])["tool"] == "restore_snapshot"

    reply = agent.ok(tool, **arguments)
    assert "old" in reply.text
    assert "the restore was completed. State restored to after cell 1." in reply.notes
    assert "extra.txt removed" in reply.notes
    assert agent.ok("execute_ipython_cell", code="x").notes == ""
