"""What a saved session holds, and what it means after a resume."""

import os
import re
from contextlib import ExitStack

import backends
import psutil
import pytest
from conftest import eventually
from long_cells import run_on
from package_index import serve_index

# `tree(folder)` describes all that lies in it, but for takeback's own files.
TREE = """
import hashlib, os, pathlib
def tree(folder):
    found = {}
    for path in sorted(pathlib.Path(folder).rglob("*")):
        name, facts = path.relative_to(folder), path.lstat()
        if path.is_symlink():
            found[name] = os.readlink(path)
        elif path.is_file():
            digest = hashlib.sha256(path.read_bytes()).hexdigest()
            found[name] = (facts.st_mode, facts.st_mtime_ns, facts.st_nlink, digest)
        else:
            found[name] = facts.st_mode
    return {name: facts for name, facts in found.items() if name.parts[0] != ".takeback"}
"""

ODD_FILES = """
os.makedirs("data/deep/er"); os.mkdir("empty"); os.mkfifo("pipe")
for number in range(200):
    pathlib.Path(f"data/{number}.txt").write_text("x" * number)
pathlib.Path("data/deep/er/large").write_bytes(os.urandom(700_000))
pathlib.Path(os.fsdecode(b"caf\\xe9")).write_text("not UTF-8")
with open("sparse", "wb") as file:
    file.seek(3 << 20); file.write(b"middle"); file.truncate(8 << 20)
os.link("data/7.txt", "linked"); os.symlink("/nowhere", "dangling")
os.chmod("data/1.txt", 0o751); os.chmod("data/deep", 0o555)
"""


@pytest.fixture(scope="module", params=["local", "landlock", "docker"])
def backend(request, tmp_path_factory):
    with backends.set_up(request.param, tmp_path_factory) as backend:
        yield backend


@pytest.fixture
def start(launch, tmp_path):
    """A server that has no --workspace, and shares its store with this test's others."""

    def start(*flags, workspace=None):
        store = ["--session-store", tmp_path / "store", "--saved-sessions", "0"]
        return launch(*store, *flags, workspace=workspace)

    return start


def moved(agent, start, *flags, **options):
    """Saves the session, and returns another server that has resumed it, and its reply."""
    agent.ok("save_session", name="work")
    other = start(*flags, **options)
    return other, other.ok("resume_session", name="work").text


def test_all_that_a_save_holds_comes_back_in_another_server(backend):
    with ExitStack() as stack:
        index = stack.enter_context(serve_index(backend.new_folder(), [("tinker", "1.0")]))
        flags = ["--saved-sessions", "0", "--container-env-var"]
        environment = {"PIP_INDEX_URL": index}
        agent = stack.enter_context(backend.connect(*flags, "KEY=old", environment=environment))
        agent.run("!pip install -q tinker")
        agent.run(TREE + ODD_FILES + "(pathlib.Path.home() / 'note').write_text('at home')")
        agent.run("sizes = [4]; pathlib.Path('draft').write_text('first')")
        agent.ok("save_snapshot", name="early")
        branch = agent.ok("fork_session").json["session"]
        agent.run("sizes.append('branch')", session=branch)
        agent.run("sizes.append(9); pathlib.Path('draft').write_text('second'); files = tree('.')")
        agent.ok("save_session", name="all")

    with ExitStack() as stack:
        index = stack.enter_context(serve_index(backend.new_folder(), [("tailor", "2.0")]))
        environment = {"PIP_INDEX_URL": index}
        agent = stack.enter_context(backend.connect(*flags, "KEY=new", environment=environment))
        reply = agent.ok("resume_session", name="all").text
        assert "after cell 4" in reply and "sizes" in reply and "Not restored" not in reply, reply
        assert "nothing to undo" in agent.error("undo").lower()
        assert agent.run("sizes, len(In) - 1, tree('.') == files") == "([4, 9], 5, True)"
        assert agent.run("os.stat('sparse').st_blocks < 2048") == "True"
        assert agent.run("(pathlib.Path.home() / 'note').read_text()") == "'at home'"
        assert agent.run("!tinker\nimport tinker; tinker.VERSION") == "1.0\n'1.0'"
        assert agent.run("!pip install -q tailor\nimport tailor; tailor.VERSION") == "'2.0'"
        assert agent.run("os.environ['KEY']") == "'new'"
        assert agent.run("sizes", session=branch) == "[4, 'branch']"

        agent.ok("restore_snapshot", name="early", files=True)
        assert agent.run("sizes, open('draft').read(), os.environ['KEY']") == (
            "([4], 'first', 'new')"
        )
        assert "Not restored" not in agent.ok("reset").text
        assert agent.run("import tinker; 'sizes' in dir()") == "False"
        agent.ok("undo", steps=2)
        assert agent.run("sizes") == "[4]"


def test_a_running_cell_is_named_and_its_files_are_kept_but_not_its_variables(start):
    agent = start()
    agent.run("x = 1; open('kept', 'w').write('finished'); open('gone', 'w').write('here')")
    writes = "open('kept', 'w').write('half'); os.remove('gone'); os.mkdir('new')"
    run_on(agent, f"x = 2; {writes}; print('began'); at('never')")
    other, reply = moved(agent, start)
    assert "Cell 2 was still running" in reply and "at('never')" in reply, reply
    listed = "sorted(name for name in os.listdir() if name[0] != '.')"
    assert other.run(f"import os; x, open('kept').read(), {listed}") == (
        "(1, 'half', ['kept', 'new'])"
    )
    assert "KeyboardInterrupt" in agent.error("interrupt_cell")
    assert agent.run("x, open('kept').read()") == "(2, 'half')"


@pytest.mark.parametrize("wait", [0, 500], ids=["run on", "awaited"])
def test_stopping_the_server_cancels_a_cell_and_its_work_comes_back(start, tmp_path, wait):
    flags = ["--session", "job", "--container-bind", f"{tmp_path / 'gate'}:/gate"]
    (tmp_path / "gate").mkdir()
    agent = start(*flags)
    agent.run("import os, time; epochs = 0")
    cell = """
try:
    epochs = 7; os.mkdir("/gate/began"); time.sleep(500)
finally:
    open("checkpoint", "w").write("seven"); print("tidied" + " up")
"""
    agent.start("execute_ipython_cell", code=cell, wait=wait, timeout=500)
    eventually((tmp_path / "gate/began").exists)
    (server := agent.processes()[0]).terminate()
    eventually(lambda: not server.is_running() or server.status() == psutil.STATUS_ZOMBIE, 120)

    other = start(*flags)
    first = other.ok("execute_ipython_cell", code="epochs, open('checkpoint').read()")
    assert first.text == "(0, 'seven')"
    for words in ("Cell 2 was stopped", 'restore_snapshot("cancelled")', "epochs = 7", "tidied up"):
        assert words in first.notes, first
    third, reply = moved(other, start)
    assert "was stopped" not in reply, reply
    third.ok("restore_snapshot", name="cancelled")
    assert third.run("epochs") == "7"


def test_what_a_thread_did_after_the_last_cell_is_not_done_again(start, workspace):
    agent = start(workspace=workspace)
    # It writes nothing but a folder, so no snapshot follows it before the save.
    agent.run("""
import os, threading, time
done = []
def work():
    while not os.path.exists("go"): time.sleep(0.005)
    done.append(os.getpid())
    os.mkdir("done")
thread = threading.Thread(target=work); thread.start()
""")
    (workspace / "go").touch()
    eventually((workspace / "done").exists)
    (workspace / "go").unlink()
    other, _ = moved(agent, start, workspace=workspace)
    assert other.run("len(done)") == "1"


def test_a_subprocess_is_reported_as_lost(start):
    agent = start()
    agent.run("import subprocess; child = subprocess.Popen(['sleep', '500'])")
    other, reply = moved(agent, start)
    assert re.search("Not restored: .*sleep", reply), reply
    assert other.run("child.wait()") == "-9"
    assert agent.run("child.poll() is None") == "True"


def test_a_workspace_is_not_copied_and_a_change_to_it_since_the_save_is_left_alone(
    start, workspace, tmp_path
):
    (workspace / "large").write_bytes(marker := os.urandom(100_000))
    for name in ("ours", "theirs"):
        (workspace / name).write_text("before")
    agent = start(workspace=workspace)
    agent.run("x = 1")
    agent.ok("save_snapshot", name="early")
    agent.run("for name in ('ours', 'theirs', 'made'): open(name, 'w').write('by a cell')")
    agent.ok("save_session", name="work")
    stored = [path for path in (tmp_path / "store").rglob("*") if path.is_file()]
    assert stored and not any(marker[:64] in path.read_bytes() for path in stored)

    (workspace / "theirs").write_text("by a person")
    other = start(workspace=workspace)
    other.ok("resume_session", name="work")
    assert "theirs" in other.ok("restore_snapshot", name="early", files=True).text
    assert (workspace / "ours").read_text() == "before"
    assert (workspace / "theirs").read_text() == "by a person"
    assert not (workspace / "made").exists()


def test_a_bound_folder_is_neither_saved_nor_written_by_a_resume(start, tmp_path):
    bound, later = tmp_path / "bound one", tmp_path / "later"
    for folder in (bound, later):
        folder.mkdir()
    (bound / "theirs").write_text("x")
    agent = start("--container-bind", f"{bound}:given data")
    agent.run("import os; os.mkdir('results'); open('results/mine', 'w').write('x')")
    other, _ = moved(agent, start, "--container-bind", f"{later}:results")
    assert other.run("os.path.exists('given data/theirs')") == "False"
    assert list(later.iterdir()) == []


def test_an_unused_snapshot_outlives_its_save_and_goes_into_the_next(start):
    agent = start()
    agent.run("x = 'early'; open('file', 'w').write('early')")
    agent.ok("save_snapshot", name="early")
    agent.run("x = 'late'; open('file', 'w').write('late')")
    second, _ = moved(agent, start)
    # The first save's pieces go when its name is taken by another session.
    stranger = start()
    stranger.run("pass")
    stranger.ok("save_session", name="work")
    third, _ = moved(second, start)
    assert "'early'" in third.ok("diff_snapshot", snapshot_a="early").text
    third.ok("restore_snapshot", name="early", files=True)
    assert third.run("x, open('file').read()") == "('early', 'early')"


def test_named_snapshots_need_no_more_memory_after_a_resume(start):
    agent = start("--memory", "400M")
    agent.run("import os; data = os.urandom(1 << 20) * 120")
    for number in range(4):
        agent.run(f"x = {number}")
        agent.ok("save_snapshot", name=f"s{number}")
    other, _ = moved(agent, start, "--memory", "400M")
    for number in (0, 2):
        other.ok("restore_snapshot", name=f"s{number}")
        assert other.run("x, len(data) >> 20") == f"({number}, 120)"

    small = start("--memory", "128M")
    small.run("mine = 1")
    assert "--memory" in small.error("resume_session", name="work")
    assert small.run("mine") == "1"


def test_undo_and_a_crash_go_back_as_far_as_the_resume(start):
    agent = start()
    agent.run("x = 1")
    agent.run("x = 2")
    other, _ = moved(agent, start)
    assert "after cell 2" in other.crash("x = 3")
    other.run("x = 4")
    other.error("undo", steps=2)
    other.ok("undo")
    assert other.run("x") == "2"


def test_without_snapshots_the_files_and_the_cells_are_still_saved(start):
    agent = start("--no-snapshots")
    agent.run("x = 1; open('file', 'w').write('kept')")
    reply = agent.ok("save_session", name="work").text
    assert "1 cell" in reply and "no variables" in reply, reply
    other = start()
    other.ok("resume_session", name="work")
    assert other.run("open('file').read(), 'x' in dir()") == "('kept', False)"


def test_a_save_needs_no_room_under_the_limit_of_processes(start):
    agent = start("--max-processes", "64")
    agent.run("import threading; stop = threading.Event()")
    agent.run("for _ in range(60): threading.Thread(target=stop.wait).start()")
    run_on(agent, "print('began'); at('never')")
    other, _ = moved(agent, start, "--max-processes", "64")
    assert "KeyboardInterrupt" in agent.error("interrupt_cell")
    assert agent.run("threading.active_count()") == other.run("threading.active_count()") == "61"
