"""Taking back files: `files=true`, `rollback_files`, and what a restore of memory alone says."""

import os
import re
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress

import psutil
import pytest
from conftest import BINARY, eventually

from bench.client import connect, stdio

PRELUDE = "import mmap, os, shutil, sqlite3, time; from pathlib import Path"


@pytest.fixture
def agent(launch, workspace):
    (workspace / "sales.csv").write_text("a,b\n")
    agent = launch()
    agent.run(PRELUDE)
    return agent


def set_aside(workspace, text):
    return workspace / re.search(r"set aside in (\S+)", text)[1]


def test_undo_brings_back_a_deleted_file_and_sets_aside_what_it_removes(agent, workspace):
    agent.run("os.remove('sales.csv'); Path('out.txt').write_text('results')")
    text = agent.ok("undo", files=True).text
    assert text.splitlines()[:2] == [
        "Took back 1 step. State restored to after cell 1.",
        "Files: out.txt removed; sales.csv brought back.",
    ]
    assert (workspace / "sales.csv").read_text() == "a,b\n"
    assert not (workspace / "out.txt").exists()
    assert (set_aside(workspace, text) / "out.txt").read_text() == "results"


@pytest.mark.parametrize("way", ["undo", "restore", "rollback", "crash", "hang"])
def test_a_restore_of_memory_alone_names_the_files_and_keeps_them(agent, workspace, way):
    agent.ok("save_snapshot", name="s")
    code = "os.remove('sales.csv'); Path('out.txt').write_text('results')"
    if way == "undo":
        agent.run(code)
        text = agent.ok("undo").text
    elif way == "restore":
        agent.run(code)
        text = agent.ok("restore_snapshot", name="s").text
    elif way == "rollback":
        text = agent.fail(f"{code}; 1/0", on_error="rollback")
    elif way == "crash":
        text = agent.crash(code)
    else:
        text = agent.fail(f"{code}; sum(range(10**13))", timeout=2)
    assert text.endswith("Not restored: out.txt was written; sales.csv was deleted.")
    assert (workspace / "out.txt").read_text() == "results"

    agent.ok("session_state")
    text = agent.ok("undo", steps=0, files=True).text
    assert "sales.csv brought back" in text and "0 steps" not in text


@pytest.mark.parametrize("ending", ["1/0", "os._exit(1)", "os.abort()"])
def test_rollback_files_takes_back_the_failed_cell_and_no_earlier_one(agent, workspace, ending):
    agent.crash("Path('hours.txt').write_text('results')")
    text = agent.fail(f"os.system('echo x > sales.csv'); {ending}", on_error="rollback_files")
    assert "Files: sales.csv restored." in text
    assert (workspace / "sales.csv").read_text() == "a,b\n"
    assert (workspace / "hours.txt").exists()
    agent.run("os.remove('sales.csv')", on_error="rollback_files")
    assert not (workspace / "sales.csv").exists()


def test_a_restore_of_files_can_be_undone_and_done_again(agent, workspace):
    agent.run("%snapshot s")
    agent.run("Path('sales.csv').write_text('new')")
    assert "sales.csv restored" in agent.run("%restore s --files")
    agent.run("%undo --files")
    assert (workspace / "sales.csv").read_text() == "new"
    agent.ok("restore_snapshot", name="s", files=True)
    assert (workspace / "sales.csv").read_text() == "a,b\n"
    assert agent.ok("restore_snapshot", name="s", files=True).text.endswith("No file had changed.")


def test_diff_lists_files(agent, workspace):
    agent.run("Path('same').write_text('1'); Path('edited').write_text('1')")
    agent.ok("save_snapshot", name="s")
    agent.run(
        "os.remove('sales.csv'); Path('same').write_text('1'); Path('edited').write_text('2')"
    )
    (workspace / "theirs").mkdir()
    text = agent.ok("diff_snapshot", snapshot_a="s").text
    assert text.endswith("\nfiles:\n~ edited\n+ theirs/\n- sales.csv")
    files = agent.ok("diff_snapshot", snapshot_a="s", format="json").json["files"]
    assert files == {
        "added": ["theirs/"],
        "removed": ["sales.csv"],
        "changed": ["edited"],
        "more": 0,
    }


def test_many_files_and_odd_names_make_a_short_reply(agent):
    agent.run(
        r"os.mkdir('out'); [Path(f'out/{n}').touch() for n in range(300)]; Path('a\nb').touch()"
    )
    assert agent.ok("undo").text.endswith(r'"a\nb" was written; out/ with 300 inside was created.')


def test_what_a_person_or_another_branch_changed_is_left_alone(agent, workspace):
    branch = agent.ok("fork_session").json["session"]
    agent.run("for name in 'abc': Path(name).write_text('cell')")
    (workspace / "a").write_text("person")
    agent.run("Path('b').write_text('branch')", session=branch)
    assert agent.ok("undo", files=True).text.splitlines()[1:4] == [
        "Files: c removed.",
        "Left alone: a (changed from outside or by background work).",
        "Left alone: b (changed by another branch).",
    ]
    assert [(workspace / name).read_text() for name in "ab"] == ["person", "branch"]


def test_an_upload_is_a_persons_change_even_during_a_cell(launch, workspace, tmp_path):
    agent = launch("--allowed-dir", tmp_path)
    (tmp_path / "source").write_text("uploaded")
    agent.run(PRELUDE)
    branch = agent.ok("fork_session").json["session"]
    code = "Path('started').touch()\nwhile not os.path.exists('up'): time.sleep(0.01)"
    cell = agent.start("execute_ipython_cell", code=code)
    eventually((workspace / "started").exists)
    agent.ok("upload_file", relpath="up", local_path=str(tmp_path / "source"), session=branch)
    cell.result()
    assert "Left alone: up (changed from outside" in agent.ok("undo", files=True).text
    agent.run("os.remove('up')")
    agent.ok("undo", files=True)
    assert (workspace / "up").read_text() == "uploaded"


def test_a_branch_closed_in_a_cell_does_not_cloud_later_changes(agent, workspace):
    branch = agent.ok("fork_session").json["session"]
    code = "Path('started').touch(); time.sleep(600)"
    cell = agent.start("execute_ipython_cell", code=code, session=branch)
    eventually((workspace / "started").exists)
    agent.ok("close_session", session=branch)
    cell.result()
    agent.run("os.remove('sales.csv')")
    assert "sales.csv brought back" in agent.ok("undo", files=True).text


DAMAGE = {
    "drop": "db.execute('DROP TABLE t'); db.commit()",
    "close": "db.execute('DELETE FROM t'); db.commit(); db.close()",
    "grow": "[db.execute('INSERT INTO t SELECT * FROM t') for _ in range(6)]; db.commit()",
    "delete": "db.execute('DROP TABLE t'); db.commit(); [p.unlink() for p in Path().glob('d.db*')]",
}
ROWS = (
    "WITH RECURSIVE c(n) AS (SELECT 1 UNION ALL SELECT n+1 FROM c WHERE n < 5000) SELECT n FROM c"
)
COUNT = "db.execute('SELECT count(*) FROM t').fetchall()[0][0]"


@pytest.mark.parametrize("engine", ["delete", "wal", "duckdb"])
def test_an_open_database_comes_back_with_its_connection(agent, engine):
    if engine == "duckdb":
        opening = "import duckdb; db = duckdb.connect('d.db')"
    else:
        opening = f"db = sqlite3.connect('d.db'); db.execute('PRAGMA journal_mode={engine}')"
    agent.run(f"{opening}; db.execute('CREATE TABLE t AS {ROWS}'); db.commit()")
    for rows, damage in enumerate([*DAMAGE.values()] * 2, start=5001):
        agent.run(damage)
        text = agent.ok("undo", files=True).text
        assert "Not " not in text and "Left alone" not in text, (damage, text)
        assert agent.run(f"db.execute('INSERT INTO t VALUES (0)'); db.commit(); {COUNT}") == str(
            rows
        )
    assert agent.run(f"db.close(); {opening}; {COUNT}") == "5008"
    if engine != "duckdb":
        assert agent.run("db.execute('PRAGMA integrity_check').fetchall()") == "[('ok',)]"


def test_a_database_that_a_person_has_open_is_left_alone(agent, workspace):
    agent.run("db = sqlite3.connect('d.db'); db.execute('CREATE TABLE t(n)'); db.close()")
    agent.run("db = sqlite3.connect('d.db'); db.execute('CREATE TABLE u(n)'); db.close()")
    with closing(sqlite3.connect(workspace / "d.db")) as theirs:
        theirs.execute("BEGIN IMMEDIATE")
        assert "Left alone: d.db (locked by another process)" in agent.ok("undo", files=True).text
    assert "d.db restored" in agent.ok("undo", steps=0, files=True).text


@pytest.mark.parametrize("removal", ["shutil.rmtree('out')", "os.rename('out', 'moved')"])
def test_handles_mappings_and_the_working_folder_come_back(agent, workspace, removal):
    agent.run(
        "os.mkdir('out'); os.chdir('out'); Path('in').write_text('0123'); Path('map').write_text('old')\n"
        "reader = open('in', 'rb', 0); reader.read(2); log = open('log', 'wb', 0); log.write(b'one ')\n"
        "mapped = mmap.mmap(os.open('map', os.O_RDWR), 0)"
    )
    damage = "mapped[:] = b'new'; log.write(b'lost'); Path('in').write_text('xxxxx')"
    agent.run(f"{damage}; os.chdir('..'); {removal}")
    assert "Not restored" not in agent.ok("undo", files=True).text
    code = "log.write(b'two'); mapped[:1] = b'O'; reader.read(), sorted(os.listdir())"
    assert agent.run(code) == "(b'23', ['in', 'log', 'map'])"
    assert [(workspace / "out" / name).read_text() for name in ("log", "map")] == ["one two", "Old"]


def test_a_handle_on_a_file_that_stays_deleted_is_closed(agent):
    agent.run("log = open('log', 'wb', 0)")
    agent.run("os.remove('log')")
    assert "log has changed, so its handle is closed" in agent.ok("undo").text
    assert "OSError" in agent.fail("log.write(b'into the void')")


def test_the_open_notebook_is_not_taken_back(launch, workspace):
    agent = launch("--toolsets", "notebook")
    agent.ok("insert_and_execute_cell", cell_type="code", content="open('a', 'w').close()")
    # As when an editor saves it while a cell runs.
    agent.run("!echo >> notebook.ipynb")
    saved = (workspace / "notebook.ipynb").read_text()
    assert "Left alone: notebook.ipynb" in agent.ok("undo", steps=2, files=True).text
    assert (workspace / "notebook.ipynb").read_text() == saved
    assert not (workspace / "a").exists()


def test_cells_cannot_reach_the_history(agent, workspace):
    agent.run("log = open('log', 'w'); log.write('kept'); log.flush()")
    agent.run("!rm -rf * .takeback")
    agent.ok("undo", files=True)
    assert [(workspace / name).read_text() for name in ("sales.csv", "log")] == ["a,b\n", "kept"]
    assert "PermissionError" in agent.fail("os.readlink(f'/proc/{os.getppid()}/fd/0')")


def test_a_file_over_the_budget_is_reported_twice(launch, workspace):
    agent = launch("--file-history", "1M")
    reply = agent.ok("execute_ipython_cell", code="open('big', 'wb').write(bytes(2 << 20))")
    assert reply.notes == (
        "Note: Not covered by file history: big "
        "(larger than the disk budget of 1M, set by --file-history)."
    )
    assert agent.ok("execute_ipython_cell", code="open('big', 'w').write('x')").notes == ""
    text = agent.ok("undo", files=True).text
    assert text.endswith("Not taken back: big (not covered: larger than the disk budget).")


def test_with_no_budget_a_restore_of_files_says_so(launch):
    agent = launch("--file-history", "0")
    agent.run("open('a', 'w').close()")
    assert "Files were not taken back: --file-history is 0." in agent.ok("undo", files=True).text


def test_on_a_full_disk_cells_run_and_the_history_resumes_later(workspace):
    mount = 'mount -t tmpfs -o size=4m small "$0" && exec "$@"'
    small_disk = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", mount, workspace]
    if subprocess.run([*small_disk, "true"], check=False).returncode:
        pytest.skip("this machine lets no one mount a small disk in a user namespace")
    flags = ["--python", sys.executable, "--workspace", workspace, "--sandbox", "none"]
    with connect(stdio([*small_disk, BINARY, "mcp", *flags])) as agent:
        agent.run(f"{PRELUDE}; Path('a').write_text('old')")
        code = "Path('a').write_text('new'); Path('filler').write_bytes(bytes(5 << 20))"
        assert "No space left" in agent.fail(code)
        reply = agent.ok("execute_ipython_cell", code="1 + 1")
        assert reply.text == "2" and "File history is off: the disk is full" in reply.notes
        assert "Nothing was changed" in agent.error("undo", steps=2, files=True)
        assert agent.run("Path('a').read_text()") == "'new'"

        assert agent.ok("execute_ipython_cell", code="os.remove('filler')").notes == ""
        agent.run("os.remove('a')")
        agent.ok("undo", files=True)
        assert agent.run("Path('a').read_text()") == "'new'"


def test_a_restore_that_is_killed_is_finished_or_reversed_at_the_next_start(launch, workspace):
    agent = launch()
    write = "for n in range(1000): open(f'{n:04}', 'w').write(text)"
    agent.run(f"text = 'old'\n{write}")
    agent.run(f"text = 'new'\n{write}")
    victims = agent.processes()
    undo = agent.start("undo", files=True)
    while not undo.done() and (workspace / "0000").read_text() == "new":
        pass
    for process in victims:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGKILL)
    undo.cancel()
    eventually(lambda: not any(map(is_running, victims)))
    was_interrupted = any(workspace.glob(".takeback/work/*/journal.json"))

    reply = launch().ok("execute_ipython_cell", code="1")
    assert ("was interrupted, and has been reversed" in reply.notes) == was_interrupted
    contents = [path.read_text() for path in workspace.glob("[0-9]*")]
    assert contents == ["new" if was_interrupted else "old"] * 1000


def test_a_session_leaves_no_links_behind(workspace):
    command = [BINARY, "mcp", "--python", sys.executable, "--workspace", workspace]
    with connect(stdio(command)) as agent:
        agent.run("log = open('log', 'w')")
    eventually(lambda: os.listdir(workspace) == ["log"])


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    return False


def test_a_write_through_a_new_mapping_is_rolled_back(agent, workspace):
    agent.run("import mmap, time; open('a', 'w').write('old'); time.sleep(0.05)")
    agent.run("pass")
    code = "with open('a', 'r+b') as f: view = mmap.mmap(f.fileno(), 0)\nview[:] = b'new'; 1/0"
    agent.fail(code, on_error="rollback_files")
    assert (workspace / "a").read_text() == "old"
