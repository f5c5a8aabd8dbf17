"""Threads come back with a restore."""

import pytest
from conftest import eventually

from bench.soak import resources

WORKLOADS = {
    "polars": (
        "import polars as pl\nframe = pl.select(n=pl.int_range(2_000_000)).with_columns(k=pl.col('n') % 7)",
        "frame.group_by('k').agg(pl.col('n').sum())['n'].sum()",
        "1999999000000",
    ),
    "thread pool": (
        "from concurrent.futures import ThreadPoolExecutor\npool = ThreadPoolExecutor(4)",
        "sum(pool.map(abs, range(-1000, 0)))",
        "500500",
    ),
    "to_thread": ("import asyncio", "await asyncio.to_thread(sum, range(1001))", "500500"),
    "duckdb": (
        "import duckdb\ndb = duckdb.connect(config={'threads': 4})\n"
        "db.execute('create table t as select range n from range(3000000)')",
        "len(db.sql('select n % 1000, count(*) from t group by 1').fetchall())",
        "1000",
    ),
    "numpy": ("import numpy as np\nm = np.ones((700, 700))", "int((m @ m)[3, 3])", "700"),
    "openmp": (
        "import numpy as np\nfrom sklearn.cluster import KMeans\n"
        "points = np.repeat([[0.0, 0], [9, 9]], 20000, axis=0)",
        "sorted(np.bincount(KMeans(2, n_init=1).fit_predict(points)).tolist())",
        "[20000, 20000]",
    ),
    "joblib": (
        "from joblib import Parallel, delayed",
        "sum(Parallel(2)(delayed(abs)(-n) for n in range(20)))",
        "190",
    ),
    "a loop in a thread": (
        "import asyncio, threading\nloop = asyncio.new_event_loop()\n"
        "threading.Thread(target=loop.run_forever, daemon=True).start()",
        "asyncio.run_coroutine_threadsafe(asyncio.sleep(0.01, 'up'), loop).result(30)",
        "'up'",
    ),
    "a server in a thread": (
        "import http.server, threading, urllib.request\n"
        "class Quiet(http.server.SimpleHTTPRequestHandler):\n"
        "    def log_message(self, *arguments): pass\n"
        "server = http.server.ThreadingHTTPServer(('127.0.0.1', 0), Quiet)\n"
        # A snapshot may catch a request that is not quite over, whose connection is then closed.
        "server.handle_error = lambda *arguments: None\n"
        "threading.Thread(target=server.serve_forever, daemon=True).start()",
        "urllib.request.urlopen(f'http://127.0.0.1:{server.server_port}').status",
        "200",
    ),
}


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_threaded_library_works_again_after_each_crash(agent, name):
    prepare, use, expected = WORKLOADS[name]
    agent.run(prepare)
    for _ in range(3):
        assert agent.run(use) == expected
        agent.crash()
        assert agent.run(use) == expected


def test_threads_that_run_before_the_main_thread_find_everything_mended(agent):
    agent.run(
        "import asyncio, os, subprocess, threading, time\n"
        "from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor\n"
        "from takeback_kernel.link import Link\n"
        "os.mkdir('here'); os.chdir('here')\n"
        "processes = ProcessPoolExecutor(1); processes.submit(int).result()\n"
        "manager, pool, pid = processes._executor_manager_thread, ThreadPoolExecutor(4), os.getpid()\n"
        "def wake():\n"
        "    while os.getpid() == pid: time.sleep(0.001)\n"
        "def poll(child):\n"
        "    while (status := child.poll()) is None: time.sleep(0.001)\n"
        "    return status\n"
        "begun = threading.Event()\n"
        "async def in_a_loop():\n"
        "    child = await asyncio.create_subprocess_exec('sleep', '999')\n"
        "    begun.set(); wake(); await asyncio.sleep(0.001)\n"
        "    return await child.wait()\n"
        "one, two = (subprocess.Popen(['sleep', '999']) for _ in 'ab')\n"
        "jobs = [pool.submit(one.wait), pool.submit(poll, two)]\n"
        "jobs += [pool.submit(asyncio.run, in_a_loop()), pool.submit(lambda: wake() or os.getcwd())]\n"
        "begun.wait(); greet = Link.receive_greeting\n"
        "def last(link):\n"
        "    for job in jobs: job.exception()\n"
        "    manager.join()\n"
        "    return greet(link)\n"
        "Link.receive_greeting = last"
    )
    text = agent.crash("os.rmdir('../here')", on_error="rollback_files")
    assert "Error" not in text and "255" not in text and "waitpid" not in text
    assert agent.run("[job.result() for job in jobs]") == "[-9, -9, -9, '/app/here']"


def test_a_restored_thread_keeps_its_locals_and_can_be_joined(agent):
    agent.run(
        "import queue, threading\njobs, local, results = queue.Queue(), threading.local(), []\n"
        "def work():\n"
        "    local.total = 0\n"
        "    while job := jobs.get(): local.total += job\n"
        "    results.append(local.total)\n"
        "worker = threading.Thread(target=work); worker.start(); jobs.put(5)"
    )
    agent.crash("jobs.put(100)")
    assert agent.run("jobs.put(2); jobs.put(0); worker.join(); results") == "[7]"


def test_a_native_thread_can_be_joined_after_a_restore(agent):
    agent.run(
        "import ctypes\nlibc = ctypes.CDLL(None)\n"
        "gate, thread = ctypes.create_string_buffer(64), ctypes.c_ulong()\n"
        "libc.sem_init(gate, 0, 0)\n"
        "libc.pthread_create(ctypes.byref(thread), None, libc.sem_wait, gate)"
    )
    agent.crash()
    assert agent.run("libc.sem_post(gate); libc.pthread_join(thread, None)") == "0"


def test_a_task_runs_on_between_cells_and_its_progress_survives_a_crash(agent, workspace):
    agent.run(
        "import asyncio, os\nticks = 0\n"
        "async def tick():\n"
        "    global ticks\n"
        "    while True:\n"
        "        ticks += 1\n"
        "        if ticks == 20: open('twenty', 'x').close()\n"
        "        await asyncio.sleep(0.01)\n"
        "task = asyncio.create_task(tick())"
    )
    eventually((workspace / "twenty").exists)
    agent.crash()
    before = int(agent.run("ticks"))
    assert before >= 20
    eventually(lambda: int(agent.run("ticks")) > before)


def test_a_task_that_blocks_the_loop_does_not_cost_the_session(agent, workspace):
    agent.run(
        "import asyncio\nkept = 1\n"
        "async def block():\n"
        "    open('blocking', 'w').close()\n"
        "    while True: pass\n"
        "task = asyncio.create_task(block())"
    )
    eventually((workspace / "blocking").exists)
    agent.call("execute_ipython_cell", code="pass", timeout=1)
    assert agent.run("kept") == "1"


def test_a_thread_that_will_not_pause_is_reported_and_the_last_snapshot_stays(agent):
    agent.run("import ctypes, threading, time\nx = 1")
    agent.run(
        "stop, deaf = threading.Event(), threading.Event()\n"
        "def ignore_signals():\n"
        "    ctypes.CDLL(None).syscall(14, 0, ctypes.byref(ctypes.c_long(-1)), None, 8)\n"
        "    deaf.set(); stop.wait()\n"
        "threading.Thread(target=ignore_signals).start(); deaf.wait(); x = 2"
    )
    reply = agent.call("execute_ipython_cell", code="import os; os.abort()")
    assert "a thread would not pause" in reply.notes
    assert "after cell 1, which is older" in reply.text
    assert agent.run("x") == "1"


def test_a_thousand_restores_while_threads_come_and_go(launch):
    agent = launch("--undo-steps", "3")
    agent.run(
        "import hashlib, threading, time, zlib\nrounds = [0, 0]\n"
        "def brief():\n"
        "    hashlib.sha1(zlib.compress(bytes(20000))).digest()\n"
        "def churn(index):\n"
        "    while True:\n"
        "        threads = [threading.Thread(target=brief) for _ in range(3)]\n"
        "        for each in threads: each.start()\n"
        "        for each in threads: each.join()\n"
        "        rounds[index] += 1\n"
        "def advance():\n"
        "    seen = list(rounds)\n"
        "    while any(now == then for now, then in zip(rounds, seen)): time.sleep(0.0005)\n"
        "for index in (0, 1): threading.Thread(target=churn, args=(index,), daemon=True).start()"
    )

    def rounds(count):
        for _ in range(count):
            agent.run("advance()")
            agent.run("lost = 1")
            assert "Not restored" not in agent.ok("undo").text
        processes, descriptors, _, kilobytes = resources(agent)
        return processes, descriptors, kilobytes << 10

    early, late = rounds(100), rounds(900)
    assert late[:2] == early[:2]
    # IPython keeps each cell's source, and the allocator's arenas settle.
    assert late[2] < early[2] + 30e6
    assert agent.run("'lost' in globals()") == "False"
