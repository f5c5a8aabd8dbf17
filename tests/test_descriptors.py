"""A snapshot holds nothing open, and a restore gives back what it safely can."""

import sqlite3
from contextlib import closing

import duckdb
import pytest
from conftest import eventually


def test_no_snapshot_holds_a_pipe_open(agent):
    agent.run('from subprocess import PIPE, Popen; p = Popen(["cat"], stdin=PIPE)')
    assert agent.run("p.stdin.close(); p.wait()", timeout=20) == "0"


def test_no_snapshot_holds_a_port_or_a_lock(agent):
    bind = "s = socket.socket(); s.bind(('127.0.0.1', 8123)); s.listen()"
    lock = "f = open('lock', 'w'); fcntl.flock(f, fcntl.LOCK_EX | fcntl.LOCK_NB)"
    agent.run(f"import fcntl, socket; {bind}; {lock}")
    agent.run(f"s.close(); f.close(); {bind}; {lock}")


def test_a_port_and_locks_are_held_again_after_a_restore(agent):
    agent.run(
        "import fcntl, socket\ns = socket.create_server(('127.0.0.1', 8123))\n"
        "f = open('a', 'w'); fcntl.flock(f, fcntl.LOCK_EX)\n"
        "g = open('b', 'w'); fcntl.lockf(g, fcntl.LOCK_EX)"
    )
    assert "Not restored" not in agent.crash("s.close(); f.close(); g.close()")
    agent.run("socket.create_connection(('127.0.0.1', 8123)).send(b'hi')")
    assert agent.run("s.accept()[0].recv(2)") == "b'hi'"
    for name, call in (("a", "flock"), ("b", "lockf")):
        attempt = f"import fcntl; fcntl.{call}(open('{name}', 'a'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
        assert "BlockingIOError" in agent.run(f'!python -c "{attempt}"')


def test_a_files_offset_is_restored_even_if_it_was_deleted(agent, workspace):
    (workspace / "data").write_bytes(bytes(range(40)))
    agent.run(
        "import os; f = open('data', 'rb', buffering=0); twin = os.dup(f.fileno()); f.read(10)"
    )
    agent.crash("f.read(10); os.remove('data')")
    assert agent.run("list(f.read(10))") == str(list(range(10, 20)))
    assert agent.run("os.read(twin, 1)[0]") == "20"


def test_waiting_data_comes_back(agent):
    agent.run(
        "import os, select, socket\nr, w = os.pipe(); os.write(w, b'pipe')\n"
        "a, b = socket.socketpair(type=socket.SOCK_DGRAM); a.send(b'one'); a.send(b'two')\n"
        "counter = os.eventfd(3); poller = select.epoll(); poller.register(r, select.EPOLLIN)"
    )
    drain = "len(poller.poll(0)), os.read(r, 9), b.recv(9), b.recv(9), os.eventfd_read(counter)"
    assert "Not restored" not in agent.crash(drain)
    assert agent.run(drain) == "(1, b'pipe', b'one', b'two', 3)"


def test_a_connection_is_reported_closed(agent):
    agent.run(
        "import socket; server = socket.create_server(('127.0.0.1', 8123))\n"
        "client = socket.create_connection(('127.0.0.1', 8123))"
    )
    assert "Not restored: the connection to port 8123 is closed." in agent.crash()
    assert agent.run("client.recv(1)") == "b''"
    assert "not connected" in agent.fail("client.getpeername()")
    assert "BrokenPipeError" in agent.fail("client.send(b'x')")


@pytest.mark.parametrize("mode", ["w", "a"])
def test_a_log_goes_on_at_its_end_and_repeats_nothing(agent, workspace, mode):
    agent.run(f"log = open('out.csv', '{mode}'); log.write('1')")
    assert "Not restored: out.csv was written." in agent.crash("log.write('2'); log.flush()")
    agent.run("log.write('3'); log.close()")
    assert (workspace / "out.csv").read_text() == "123"


def test_a_handle_on_a_rewritten_file_is_disabled(agent, workspace):
    agent.run("f = open('data', 'wb', buffering=0); f.write(b'old')")
    assert "data has changed, so its handle is closed" in agent.crash("f.seek(0); f.write(b'new')")
    assert "Bad file descriptor" in agent.fail("f.write(b'!')")
    assert (workspace / "data").read_bytes() == b"new"


def test_a_shared_mapping_is_reported(agent):
    agent.run("import numpy as np; m = np.memmap('big', 'u1', 'w+', shape=4096)")
    assert "the contents of big, which is mapped as shared memory" in agent.crash("m[0] = 1")


@pytest.mark.parametrize("journal", ["wal", "delete"])
@pytest.mark.parametrize("pending", ["", "db.execute('insert into t values (0)')"])
@pytest.mark.parametrize(
    "last", ["", "db.close()", "fill(); db.execute('pragma cache_size=1'); fill()"]
)
def test_sqlite_keeps_every_committed_row(agent, workspace, journal, pending, last):
    agent.run(
        f"import sqlite3\ndb = sqlite3.connect('x.db'); db.execute('pragma journal_mode={journal}')\n"
        "def fill(): db.executemany('insert into t values (?)', [(1,)] * 5000)\n"
        f"db.execute('create table t (n)'); fill(); db.commit(); {pending}"
    )
    text = agent.crash(f"fill(); db.commit(); {last}")
    if not pending and last != "db.close()":
        assert "handle is closed" not in text
    if "connect to it again" in text:
        agent.run("db = sqlite3.connect('x.db')")
    agent.run("fill(); db.commit(); db.close()")
    with closing(sqlite3.connect(workspace / "x.db")) as check:
        assert check.execute("pragma integrity_check").fetchall() == [("ok",)]
        assert check.execute("select sum(n) from t").fetchall() == [(15000,)]


@pytest.mark.parametrize("before", ["", "db.execute('checkpoint')"])
@pytest.mark.parametrize("last", ["", "db.execute('checkpoint')", "db.close()"])
def test_duckdb_keeps_every_committed_row(agent, workspace, before, last):
    fill = "db.execute('insert into t select 1 from range(5000)')"
    agent.run(
        "import duckdb\ndb = duckdb.connect('x.duckdb'); others = [db.cursor()]\n"
        f"db.execute('create table t (n int)'); {fill}; {before}"
    )
    assert "Not restored" not in agent.crash()
    assert "x.duckdb has changed" in agent.crash(f"{fill}; {last}")
    agent.fail(fill)
    agent.run(f"db = duckdb.connect('x.duckdb'); {fill}; db.close()")
    with duckdb.connect(str(workspace / "x.duckdb")) as check:
        assert check.sql("select sum(n) from t").fetchall() == [(15000,)]


def test_subprocesses_are_ended_and_count_as_killed(agent):
    agent.run(
        "import asyncio, os, subprocess\nsleeper = subprocess.Popen(['sleep', '999'])\n"
        "done = subprocess.Popen(['false']); os.waitid(os.P_PID, done.pid, os.WEXITED | os.WNOWAIT)\n"
        "other = await asyncio.create_subprocess_exec('sleep', '999')\n"
        "os.system('setsid sleep 999 &')"
    )
    reply = agent.crash()
    assert "3 subprocesses were ended" in reply and "returncode 255" not in reply
    assert "rewound" not in reply
    assert agent.run("sleeper.wait(), done.wait(), await other.wait()", timeout=20) == "(-9, 1, -9)"
    eventually(lambda: not agent.find(lambda each: each.name() == "sleep"))


def test_a_timeout_stops_the_cells_command_and_spares_an_earlier_one(agent):
    agent.run(
        "import os, subprocess, time; server = subprocess.Popen(['sleep', '999']); time.sleep(0.05)"
    )
    assert "restored" not in agent.fail("os.system('sleep 999')", timeout=3)
    assert agent.run("server.poll() is None") == "True"


def test_process_pools_fail_at_once_and_new_ones_work(agent):
    agent.run(
        "from concurrent.futures import ProcessPoolExecutor\nfrom multiprocessing import Pool\n"
        "pool, executor = Pool(2), ProcessPoolExecutor(2)\n"
        "pool.map(abs, [1]), executor.submit(abs, 1).result()"
    )
    agent.crash()
    assert "Pool not running" in agent.fail("pool.map(abs, [1])", timeout=20)
    assert "BrokenProcessPool" in agent.fail("executor.submit(abs, 1).result()", timeout=20)
    assert agent.run("with Pool(2) as pool: print(pool.map(abs, [-1]))") == "[1]"
