"""Old versions stay within reach: of open notebooks, of what a crash left, and of downloads."""

import re
from pathlib import Path

import nbformat
import pytest
from conftest import eventually
from notebooks import add

WRITE = "open({!r}, 'w').write({!r})".format


def earlier(text, name):
    return Path(re.search(r"held before is set aside in (\S+)", text)[1], name).read_text()


@pytest.fixture
def writer(launch):
    agent = launch("--toolsets", "notebook")
    agent.ok("open_notebook", path="other.ipynb")
    add(agent, "# Hours of notes", cell_type="markdown")
    return agent


@pytest.mark.parametrize("damage", ["!rm other.ipynb", WRITE("other.ipynb", "")])
@pytest.mark.parametrize("crashes", [False, True])
def test_a_notebook_that_a_cell_deletes_or_empties_comes_back(writer, workspace, damage, crashes):
    before = (workspace / "other.ipynb").read_text()
    if crashes:
        assert "Not restored: other.ipynb was" in writer.fail(f"{damage}\n__import__('os').abort()")
        writer.run("1")
    else:
        writer.run(damage)
    assert "Files: other.ipynb" in writer.ok("undo", steps=int(not crashes), files=True).text
    assert (workspace / "other.ipynb").read_text() == before


def test_what_an_overwritten_notebook_held_is_set_aside(writer, workspace):
    before, other = (workspace / "other.ipynb").read_text(), nbformat.v4.new_notebook()
    writer.run(WRITE("other.ipynb", nbformat.writes(other)))
    add(writer, "# Added since", cell_type="markdown")
    text = writer.ok("undo", files=True).text
    assert "Left alone: other.ipynb" in text and earlier(text, "other.ipynb") == before
    assert "Added since" in (workspace / "other.ipynb").read_text()


def test_outputs_saved_while_a_cell_runs_are_not_the_cells_writes(writer, workspace):
    wait = "while 'ab' * 2 not in open('other.ipynb').read(): time.sleep(0.02)"
    add(writer, f"import time; print('ab' * 2, flush=True)\n{wait}")
    assert "ipynb" not in writer.ok("undo", files=True).text
    assert "abab" in (workspace / "other.ipynb").read_text()


def test_what_crashes_left_comes_back_after_later_cells(agent, workspace):
    (workspace / "d.csv").write_text("good")
    agent.crash(WRITE("d.csv", "bad"))
    agent.crash(WRITE("d.csv", "worse"))
    agent.run(f"seen = open('d.csv').read(); {WRITE('later', 'kept')}")
    for version in ["bad", "good"]:
        assert "Files: d.csv restored." in agent.ok("undo", steps=0, files=True).text
        assert (workspace / "d.csv").read_text() == version
    assert agent.ok("undo", steps=0, files=True).text.endswith("No file had changed.")
    assert agent.run("seen, open('later').read()") == "('worse', 'kept')"


def test_what_a_crash_overwrote_is_set_aside_if_a_later_step_changed_the_file(agent, workspace):
    (workspace / "d.csv").write_text("good")
    agent.crash(WRITE("d.csv", "bad"))
    agent.run(WRITE("d.csv", "newer"))
    text = agent.ok("undo", steps=0, files=True).text
    assert "Left alone: d.csv (changed by a later step)." in text
    assert (earlier(text, "d.csv"), (workspace / "d.csv").read_text()) == ("good", "newer")


def test_cells_can_read_what_a_download_replaced_in_the_workspace(launch, workspace):
    (workspace / "n.csv").write_text("new")
    (workspace / "o.csv").write_text("old")
    agent = launch("--allowed-dir", workspace)
    text = agent.ok("download_file", relpath="n.csv", local_path=str(workspace / "o.csv")).text
    copy = text.rpartition("set aside in ")[2]
    assert agent.run(f"open({copy!r}).read(), open('o.csv').read()") == "('old', 'new')"


def test_a_threads_write_between_cells_is_not_blamed_on_an_outsider(agent, workspace):
    agent.run(
        "import os, threading, time\n"
        "def work():\n"
        "    while not os.path.exists('go'): time.sleep(0.02)\n"
        "    open('log', 'w').close()\n"
        "threading.Thread(target=work).start()"
    )
    (workspace / "go").touch()
    eventually((workspace / "log").exists)
    assert "log (changed from outside or by background work)" in agent.ok("undo", files=True).text


def test_a_failed_deletion_says_that_it_could_not_delete(serve, workspace):
    (workspace / "loop").symlink_to("loop")
    response = serve("--workspace", workspace).request("DELETE", "/files/loop")
    assert "Cannot delete loop" in response.text
