"""What threads and tasks have finished is not done again, and those at fault are stopped."""

import os
import re

import pytest
from conftest import bring_down, eventually

PRELUDE = """
import asyncio, ctypes, os, re, sys, threading, time
from concurrent.futures import ThreadPoolExecutor, wait
kept, endless = 1, re.compile(r"(a+)+$")
def append(line="done"):
    with open("log", "a") as log: print(line, file=log)
def until(name):
    while not os.path.exists(name): time.sleep(0.01)
def thread(target, *arguments):
    started = threading.Thread(target=target, args=arguments, name=target.__name__, daemon=True)
    started.start()
    return started
def later(action):
    def culprit():
        until("go"); action()
    return thread(culprit)
def bystander():
    until("finish"); append("bystander")
def grow():
    held = []
    while True: held.append(b"x" * 2**20); time.sleep(0.001)
def spin():
    ctypes.PyDLL(None).mkdir(b"spinning", 0o700)
    endless.match("a" * 64 + "b")
"""
FAULTS = {
    "segfault": "ctypes.string_at(0)",
    "os._exit": "os._exit(3)",
    "exit in C": "ctypes.CDLL(None).exit(3)",
    "memory": "grow()",
}
STOPPED = "the thread that crashed, which was stopped: culprit"


@pytest.fixture
def agent(launch):
    agent = launch("--memory", "400M")
    agent.run(PRELUDE)
    return agent


def lines(workspace):
    log = workspace / "log"
    return log.read_text().split() if log.exists() else []


def is_at_rest(agent):
    """Whether a rollback finds no work under way, and none to stop."""
    return re.search(r"after cell \d+\.$", agent.fail("1/0", on_error="rollback"))


def hold_the_gil(agent, workspace):
    """Has a thread keep the GIL until the FIFO that this returns is closed."""
    os.mkfifo(workspace / "fifo")
    agent.run("holder = later(lambda: (append('began'), ctypes.PyDLL(None).system(b'cat fifo')))")
    (workspace / "go").touch()
    return open(workspace / "fifo", "wb", buffering=0)


GOING_BACK = {
    "crash": lambda agent: agent.crash(),
    "rollback": lambda agent: agent.fail("1/0", on_error="rollback"),
    "undo": lambda agent: (agent.run("x = 1"), agent.ok("undo")),
    "undo of files": lambda agent: agent.ok("undo", steps=0, files=True),
    "restore": lambda agent: [agent.ok(f"{verb}_snapshot", name="a") for verb in ("save", "restore")],
}  # fmt: skip


@pytest.mark.parametrize("way", GOING_BACK)
def test_a_timer_that_has_fired_does_not_fire_again(agent, workspace, way):
    agent.run("timer = threading.Timer(0.05, lambda: (until('go'), append())); timer.start()")
    (workspace / "go").touch()
    eventually(lambda: lines(workspace))
    GOING_BACK[way](agent)
    agent.run("timer.join()")
    assert lines(workspace) == ["done"]


def test_a_branch_does_not_repeat_what_has_finished_and_names_what_it_doubles(agent, workspace):
    agent.run("first = later(append); second = thread(bystander)")
    (workspace / "go").touch()
    eventually(lambda: lines(workspace))
    branch = agent.ok("fork_session").json
    agent.run("first.join()", session=branch["session"])
    assert lines(workspace) == ["done"]
    (doubled,) = (clause for clause in branch["not_copied"] if "both sessions" in clause)
    assert "bystander" in doubled


@pytest.mark.parametrize("start", ["thread(work)", "__import__('_thread').start_new_thread(work, ())"])  # fmt: skip
def test_a_thread_that_lives_on_and_does_little_does_not_repeat_it(agent, workspace, start):
    os.mkfifo(workspace / "fifo")
    agent.run(
        "done = threading.Event()\n"
        "def work():\n"
        "    os.open('fifo', os.O_RDONLY); append(); done.set(); threading.Event().wait()\n"
        f"{start}"
    )
    open(workspace / "fifo", "w").close()
    eventually(lambda: lines(workspace))
    agent.crash()
    assert agent.run("done.wait(30)") == "True"
    assert lines(workspace) == ["done"]


def test_jobs_that_finish_during_a_cell_that_crashes_are_named(agent):
    agent.run(
        "pool, gate = ThreadPoolExecutor(1, 'pool'), threading.Barrier(2)\n"
        "jobs = [pool.submit(lambda: (gate.wait(), gate.wait())), pool.submit(append)]; gate.wait()"
    )
    text = agent.crash("gate.wait(); wait(jobs)")
    assert text.endswith("Background threads were rewound and may repeat work: pool_0.")


def test_a_job_that_waits_in_a_library_is_named(agent):
    agent.run(
        "pool, gate = ThreadPoolExecutor(1, 'pool'), threading.Event(); pool.submit(gate.wait)"
    )
    assert agent.crash().endswith("may repeat work: pool_0.")


def test_tasks_and_timers_are_named_too(agent):
    agent.run(
        "async def nap(): await asyncio.sleep(999)\n"
        "task = asyncio.create_task(nap()); asyncio.get_event_loop().call_later(999, append)\n"
        "timer = threading.Timer(999, append); timer.name = 'timer'; timer.start()"
    )
    agent.run("x = 1")
    assert agent.ok("undo").text.endswith(
        "threads and tasks were rewound and may repeat work: timer (append), nap, append."
    )


def test_an_idle_pool_is_neither_named_nor_blamed_for_a_job_that_a_cell_gave_it(agent):
    agent.run("pool = ThreadPoolExecutor(1); pool.submit(int).result()")
    for _ in range(3):
        eventually(lambda: is_at_rest(agent))
        text = agent.fail("pool.submit(ctypes.string_at, 0).result()")
        assert "SIGSEGV" in text and "pool" not in text.splitlines()[-1].lower()
    assert agent.run("pool.submit(abs, -1).result()") == "1"


@pytest.mark.parametrize("fault", FAULTS)
def test_the_thread_at_fault_is_stopped_and_no_other(agent, workspace, fault):
    agent.run(f"other = thread(bystander); worker = later(lambda: {FAULTS[fault]})")
    for number in range(15):
        agent.run(f"v{number} = {number}")
    # So that the process that dies is one that has taken no snapshot of its own.
    agent.crash()
    bring_down(agent, workspace)
    reply = agent.ok("execute_ipython_cell", code="worker.join(); v0, v14")
    assert reply.text == "(0, 14)" and STOPPED in reply.notes
    assert "rewound and may repeat work: bystander" in reply.notes
    agent.crash()
    agent.ok("undo")
    agent.run("open('finish', 'w').close(); other.join(); worker.join()")
    assert lines(workspace) == ["bystander"]


@pytest.mark.parametrize("fault", FAULTS.values())
def test_a_thread_that_fails_during_a_cell_costs_that_cell_alone(agent, fault):
    agent.run(f"other = thread(bystander); worker = later(lambda: {fault})")
    assert STOPPED in agent.fail("kept = 2; open('go', 'w').close(); time.sleep(99)")
    assert agent.run("worker.join(); kept, other.is_alive()") == "(1, True)"


def test_a_thread_is_not_blamed_for_a_cell_that_grows(agent):
    agent.run("other = thread(bystander)")
    text = agent.fail("grow()")
    assert "Out of memory" in text and "stopped" not in text


def test_a_thread_that_takes_the_gil_during_a_cell_is_stopped_at_its_timeout(agent):
    agent.run("worker = later(spin)")
    code = "kept = 2; open('go', 'w').close(); time.sleep(99)"
    # On a slow machine the first cell may have timed out before the thread has begun.
    cell = {"code": code, "timeout": 0.5, "on_error": "rollback"}
    eventually(lambda: STOPPED in repr(agent.call("execute_ipython_cell", **cell)), 60)
    assert agent.run("worker.join(); kept") == "1"


def test_a_crash_between_cells_does_not_rewind_what_was_written_before_it(agent, workspace):
    agent.run("other = thread(bystander); worker = later(os.abort)")
    snapshot = max(agent.processes(), key=lambda each: (each.create_time(), each.pid))
    (workspace / "finish").touch()
    eventually(lambda: lines(workspace))
    # It exits once another has taken its place.
    eventually(lambda: not snapshot.is_running())
    bring_down(agent, workspace)
    assert STOPPED in agent.ok("execute_ipython_cell", code="other.join()").notes
    assert lines(workspace) == ["bystander"]


def test_a_timer_that_exits_costs_no_variable(agent, workspace):
    agent.run("timer = threading.Timer(999, os._exit, [3]); timer.start()")
    # As if its time had come: it wakes, and finds that it was not cancelled.
    agent.run("while not timer.finished._cond._waiters: time.sleep(0.01)")
    agent.run("later(timer.finished._cond._waiters[0].release)")
    bring_down(agent, workspace)
    reply = agent.ok("execute_ipython_cell", code="timer.join(); kept")
    assert reply.text == "1" and "status 3" in reply.notes and "(_exit)" in reply.notes


def test_a_thread_that_keeps_the_gil_for_good_is_stopped_and_the_cell_runs(agent, workspace):
    agent.run("other = thread(bystander); worker = later(spin)")
    for number in range(4):
        agent.run(f"v{number} = {number}")
    (workspace / "go").touch()
    eventually((workspace / "spinning").exists)
    reply = agent.call("execute_ipython_cell", code="worker.join()", timeout=2)
    assert STOPPED in reply.text + reply.notes
    assert agent.run("v0, v3, other.is_alive()") == "(0, 3, True)"


def test_a_thread_that_catches_everything_is_held_for_good(agent, workspace):
    agent.run(
        "def culprit():\n"
        "    while True:\n"
        "        try:\n"
        "            while True: until('go'); os.abort()\n"
        "        except BaseException: pass\n"
        "worker = thread(culprit)"
    )
    bring_down(agent, workspace)
    eventually(lambda: is_at_rest(agent))
    assert agent.run("kept, worker.is_alive()") == "(1, True)"


def test_where_no_culprit_shows_all_work_under_way_is_stopped(agent, workspace):
    agent.run("worker = later(lambda: os.kill(os.getpid(), 9))")
    bring_down(agent, workspace)
    reply = agent.ok("execute_ipython_cell", code="worker.join(); kept")
    assert (
        reply.text == "1" and "may have been the cause, which was stopped: culprit" in reply.notes
    )


@pytest.mark.parametrize("fault", ["ctypes.string_at(0)", "os._exit(3)"])
def test_the_task_at_fault_is_cancelled_and_no_other(agent, workspace, fault):
    agent.run(
        "async def nap(): await asyncio.sleep(999)\n"
        "async def culprit():\n"
        "    while not os.path.exists('go'): await asyncio.sleep(0.01)\n"
        f"    {fault}\n"
        "tasks = [asyncio.create_task(each()) for each in (nap, culprit)]"
    )
    bring_down(agent, workspace)
    reply = agent.ok("execute_ipython_cell", code="await asyncio.wait(tasks[1:]); tasks[0].done()")
    assert reply.text == "False" and "which were cancelled: culprit" in reply.notes


def test_a_task_that_catches_its_cancellation_is_stopped_all_the_same(agent, workspace):
    agent.run(
        "async def culprit():\n"
        "    while True:\n"
        "        try:\n"
        "            await asyncio.sleep(0.01)\n"
        "            if os.path.exists('go'): os.abort()\n"
        "        except BaseException: pass\n"
        "task = asyncio.create_task(culprit())"
    )
    bring_down(agent, workspace)
    assert agent.run("await asyncio.wait([task]); await asyncio.sleep(0.05); kept") == "1"


@pytest.mark.parametrize("flags", [[], ["--no-snapshots"]])
def test_looking_leaves_a_thread_that_holds_the_gil_alone(launch, workspace, flags):
    agent = launch(*flags)
    agent.run(PRELUDE)
    with hold_the_gil(agent, workspace):
        reply = agent.call("session_state")
        assert "Python is busy" in reply.text if flags else "kept" in reply.json["variables"]
    reply = agent.ok("execute_ipython_cell", code="holder.join(); kept")
    assert (reply.text, reply.notes, lines(workspace)) == ("1", "", ["began"])


def test_background_work_stands_still_in_the_copy_that_is_looked_at(agent, workspace):
    agent.run(
        "pid = os.getpid()\n"
        "def in_a_copy():\n"
        "    while os.getpid() == pid: time.sleep(0.001)\n"
        "    os._exit(1)\n"
        "async def task():\n"
        "    while os.getpid() == pid: await asyncio.sleep(0)\n"
        "    os._exit(1)\n"
        "class Slow:\n"
        "    def __repr__(self): time.sleep(0.1); return 'slow'\n"
        "slow, worker, running = Slow(), thread(in_a_copy), asyncio.create_task(task())"
    )
    assert agent.ok("session_state").json["variables"]["slow"]["value"] == "slow"


def test_a_look_gets_the_lock_that_a_busy_thread_holds(agent):
    agent.run(
        "class Guarded:\n"
        "    lock = threading.Lock()\n"
        "    def __repr__(self):\n"
        "        with self.lock: return 'guarded'\n"
        "def work():\n"
        "    with value.lock: until('go')\n"
        "value = Guarded(); thread(work)\n"
        "while not value.lock.locked(): time.sleep(0.01)"
    )
    assert agent.ok("session_state", timeout=60).json["variables"]["value"]["value"] == "guarded"


@pytest.mark.parametrize("library", ["kept", "missing"])
def test_looking_changes_nothing_without_snapshots(launch, workspace, library):
    agent = launch("--no-snapshots")
    agent.run(
        "import os\nseen, log = [], open('log', 'a', buffering=1)\n"
        "class Nosy:\n"
        "    def __repr__(self): seen.append(1); print('seen', file=log); return 'nosy'\n"
        "nosy = Nosy()"
    )
    if library == "missing":
        agent.run("import takeback_kernel.snapshot as library; library._library = None")
    assert "nosy" in agent.ok("session_state").json["variables"]
    agent.run("Nosy.__repr__ = lambda self: os.abort()")
    assert agent.ok("session_state").json["variables_error"]
    assert (agent.run("seen"), lines(workspace)) == ("[]", [])


@pytest.mark.parametrize("device", ["os.devnull", "'/dev/zero'"])
def test_a_device_without_state_can_be_written_after_a_crash(agent, device):
    agent.run(f"f = open({device}, 'w')")
    assert "Not restored" not in agent.crash()
    assert agent.run("print(1, file=f, flush=True)") == ""


def test_settings_made_in_a_cell_that_awaits_last(agent):
    agent.run("import decimal, numpy as np")
    agent.run("await asyncio.sleep(0); np.set_printoptions(precision=2)")
    assert agent.run("np.array([1/3])") == "array([0.33])"
    agent.fail("await asyncio.sleep(0); decimal.setcontext(decimal.Context(3)); 1/0")
    assert agent.run("await asyncio.sleep(0); print(decimal.Decimal(1) / 3)") == "0.333"
