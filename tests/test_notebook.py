"""The notebook tools, on a file."""

import base64
import json
import sys

import nbformat
import pytest
from conftest import eventually
from nbclient import NotebookClient
from nbconvert import SlidesExporter
from notebooks import PLOT, SEGFAULT, add, add_failing, refused, saved, sources


@pytest.fixture
def agent(launch):
    return launch("--toolsets", "notebook")


@pytest.fixture
def path(workspace):
    return workspace / "notebook.ipynb"


def test_a_first_notebook(agent, path):
    assert agent.ok("ping").json["status"] == "success"
    reply = agent.ok("insert_and_execute_cell", content="3 * 3").json
    add(agent, "")
    agent.ok("edit_cell_content", index=1, content="never_run", execute=False)
    add(agent, "# Notes", cell_type="markdown")
    assert agent.ok("save_notebook").json == {"status": "success", "notebook_path": str(path)}

    cells = saved(path).cells
    assert reply == {
        "status": "success",
        "position": 0,
        "cell_id": cells[0].id,
        "output_text": "9",
        "is_truncated": False,
        "has_images": False,
    }
    assert len({cell.id for cell in cells}) == 3
    assert [cell.get("execution_count") for cell in cells] == [1, None, None]
    assert agent.ok("get_cells_info").json["cells"][1] == {
        "id": cells[1].id,
        "position": 1,
        "content": "never_run",
        "type": "code",
        "prompt_number": None,
    }
    assert agent.ok("get_notebook_info").json["notebook_info"] == {
        "notebook_name": "notebook.ipynb",
        "notebook_path": str(path),
        "kernel_name": "python3",
        "cell_count": 3,
        "modified": False,
        "trusted": False,
    }


def test_a_cell_with_no_position_is_appended(agent):
    cells = ["a = 1", "b = a + 1", "b + 1"]
    replies = [agent.ok("insert_and_execute_cell", content=code).json for code in cells]
    assert [reply["position"] for reply in replies] == [0, 1, 2]
    assert sources(agent) == cells
    assert agent.ok("run_all_cells").json["cells"][-1]["output_text"] == "3"


def test_an_integer_keeps_every_digit(agent, path):
    numbers = [2**70 + 1, -(2**63) - 1, 2**63, 2**53 + 1]
    reply = add(agent, f"from IPython.display import JSON; JSON({{'id': {numbers}}})")
    assert json.loads(reply["output_text"]) == {"id": numbers}
    add(agent, "display({'text/x-own': 2**70 + 1}, raw=True, metadata={'id': 2**70 + 1})")
    (first,), (second,) = (cell.outputs for cell in saved(path).cells)
    assert first.data["application/json"] == {"id": numbers}
    assert (second.data["text/x-own"], second.metadata.id) == (str(numbers[0]), numbers[0])


def test_a_cell_that_raises_stays_with_its_error(agent, path):
    reply = add_failing(agent, "print('x' * 5000)\n[][2]")
    assert reply["message"] == "IndexError: list index out of range"
    assert reply["output_text"].endswith(reply["message"]) and reply["is_truncated"]
    whole = agent.ok("get_cell_text_output", index=0, max_length=9000).json
    assert "IndexError" in whole["output_text"] and not whole["is_truncated"]
    assert saved(path).cells[0].outputs[-1].ename == "IndexError"


def test_long_output_is_cut_in_the_reply_alone(agent, path):
    reply = add(agent, "print('é' * 2000)")
    assert (reply["output_text"], reply["is_truncated"]) == ("é" * 1500, True)
    assert saved(path).cells[0].outputs[0].text == "é" * 2000 + "\n"


def test_positions(agent, path):
    for content, position, landed in [("b", 1, 0), ("a", 0, 0), ("c", -1, 2), ("d", 3, 3)]:
        arguments = {"cell_type": "raw", "content": content, "position": position}
        assert agent.ok("insert_and_execute_cell", **arguments).json["position"] == landed
    assert sources(agent) == list("abcd")
    agent.ok("move_cell", index=0, position=2)
    agent.ok("move_cell", index=1, position=-1)
    agent.ok("delete_cell", index=0)
    assert [cell.source for cell in saved(path).cells] == list("adc")


def test_a_wrong_argument_names_the_right_ones_and_changes_nothing(agent, path):
    add(agent, "runs = 1")
    before = path.read_bytes()
    for tool, arguments, hint in [
        ("insert_and_execute_cell", {"position": 999, "content": "runs = 2"}, "0 to 1, or -1"),
        ("insert_and_execute_cell", {"position": -2}, "0 to 1, or -1"),
        ("insert_and_execute_cell", {"cell_type": "sql"}, "markdown"),
        ("insert_and_execute_cell", {"slideshow_type": "movie"}, "subslide"),
        ("edit_cell_content", {"index": 1, "content": "x"}, "0 to 0"),
        ("run_cell", {"index": -1}, "0 to 0"),
        ("run_cell", {}, "index"),
        ("run_all_cells", {"from_index": 1}, "0 to 0"),
        ("get_cell_text_output", {"index": 2**62}, "0 to 0"),
        ("get_image_output", {"index": 1}, "0 to 0"),
        ("set_slideshow_type", {"index": 1}, "0 to 0"),
        ("delete_cell", {"index": 1}, "0 to 0"),
        ("move_cell", {"index": 0, "position": 5}, "0 to 1"),
        ("open_notebook", {"path": "script.py"}, ".ipynb"),
        ("open_notebook", {"path": "../out.ipynb"}, "leaves /app"),
    ]:
        assert hint in refused(agent, tool, **arguments)["message"], (tool, arguments)
    assert path.read_bytes() == before
    assert agent.run("runs") == "1"


def test_cells_share_the_session_and_survive_faults(agent, path):
    agent.run("kept = 1")
    crash = add_failing(agent, f"kept = 2; print('last words')\n{SEGFAULT}")
    assert "SIGSEGV" in crash["message"] and "State restored" in crash["message"]
    assert crash["output_text"].startswith("last words\n")
    add_failing(agent, "kept = 3; sum(range(10**13))", timeout=3)
    add_failing(agent, "kept = 4; 1 / 0", on_error="rollback")
    add(agent, "kept += 10")
    assert agent.run("kept") == "11"
    agent.ok("undo", steps=2)
    assert agent.run("kept") == "1"
    assert [cell.outputs[-1].output_type for cell in saved(path).cells[:3]] == ["error"] * 3


def test_output_is_saved_as_it_comes_and_a_cancelled_cell_says_so(agent, path):
    add(agent, "import time; n = 1")
    code = "n = 2; print('so ' + 'far'); time.sleep(600)"
    call = agent.start("insert_and_execute_cell", content=code)
    eventually(lambda: "so far" in path.read_text())
    call.cancel()
    assert add(agent, "n")["output_text"] == "1"
    printed, error = saved(path).cells[1].outputs
    assert (printed.text, error.ename) == ("so far\n", "Cancelled")


def test_a_flood_leaves_a_notebook_of_modest_size(agent, path):
    add(agent, "for _ in range(10_000): print('x' * 1000)\nprint('the end')")
    assert path.stat().st_size < 4 << 20
    text = saved(path).cells[0].outputs[0].text
    assert "left out" in text and text.endswith("the end\n")


def test_images_come_as_image_blocks(agent):
    assert add(agent, PLOT)["has_images"]
    (image,) = agent.ok("get_image_output", index=0).images
    assert image.mime_type == "image/png"
    assert base64.b64decode(image.data).startswith(b"\x89PNG")
    add(agent, "from IPython.display import SVG; SVG('<svg><circle r=\"4\"/></svg>')")
    vector = agent.ok("get_image_output", index=1)
    assert not vector.images and "<circle" in vector.text


def test_outputs_are_those_of_nbclient_on_ipykernel(agent, path, workspace, monkeypatch):
    cells = [
        "import sys\nfrom IPython.display import *\nprint('a', end=''); print('é')",
        "print('out', flush=True); print('err', file=sys.stderr, flush=True); 6 * 7",
        "42;",
        "{'wide': list(range(40))}",
        "display(HTML('<b>x</b>\\n<i>y</i>'), Markdown('*m*'), Latex('$x$')); Javascript('1')",
        "JSON({'b': [1, 2.5, 1e-7, None], 'a': {}})",
        "display({'application/x-own': 'z'}, raw=True, metadata={'k': 1})",
        "handle = display('first', display_id=True); print('between')",
        "handle.update(HTML('second'))",
        "print('gone', flush=True); clear_output(); print('left')",
        "for i in range(3):\n    clear_output(wait=True); display(i)\nclear_output(wait=True)",
        "for i in range(3): print(f'\\r{i}%', end='', flush=True)",
        "import pandas as pd; pd.DataFrame({'a': [1, 2]})",
        PLOT,
        "import asyncio; await asyncio.sleep(0, 'awaited')",
        "",
        "print('before'); [][2]",
        "def f(:",
        "_2",
    ]
    for cell in cells:
        agent.call("insert_and_execute_cell", content=cell, position=-1)
    ours, theirs = saved(path), saved(path)
    assert "transient" not in path.read_text()
    monkeypatch.setenv("IPYTHONDIR", str(workspace / "ipython"))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    for cell in theirs.cells:
        cell.outputs, cell.execution_count = [], None
    NotebookClient(theirs, allow_errors=True, coalesce_streams=True, startup_timeout=180).execute()

    def comparable(cell):
        for output in cell.outputs:
            # Tracebacks are worded differently, and a syntax error's text holds a file's name.
            output.pop("traceback", None)
            if output.get("ename") == "SyntaxError":
                output.evalue = output.evalue.partition(" (")[0]
        return cell.source, cell.execution_count, cell.outputs

    for our_cell, their_cell in zip(ours.cells, theirs.cells, strict=True):
        assert comparable(our_cell) == comparable(their_cell)
    assert ours.metadata.language_info == theirs.metadata.language_info


def test_nbconvert_makes_slides(agent, path):
    add(agent, "# Title", cell_type="markdown", slideshow_type="slide")
    add(agent, "print('shown' * 2)")
    add(agent, "print('hidden' * 2)", slideshow_type="skip")
    add(agent, "more", cell_type="markdown", slideshow_type="slide")
    reply = agent.ok("set_slideshow_type", index=1, slideshow_type="slide").json
    assert (reply["index"], reply["slideshow_type"]) == (1, "slide")
    for removal in ("", "-", None):
        agent.ok("set_slideshow_type", index=3, slideshow_type="notes")
        agent.ok("set_slideshow_type", index=3, slideshow_type=removal)
        assert saved(path).cells[3].metadata == {}
    page, _ = SlidesExporter().from_filename(str(path))
    assert page.count("<section><section>") == 2
    assert "shownshown" in page and "hiddenhidden" not in page


def test_run_all_restarts_and_stops_at_the_first_error(agent):
    for code in ("'stale' in dir()", "1 / zero", "'not reached'"):
        agent.call("insert_and_execute_cell", content=code, position=-1)
    agent.run("stale = zero = 1")
    reply = refused(agent, "run_all_cells")
    assert [(cell["index"], cell["status"]) for cell in reply["cells"]] == [
        (0, "success"),
        (1, "error"),
    ]
    assert reply["cells"][0]["output_text"] == "False"
    assert reply["message"].startswith("Stopped at cell 1. NameError")


SLOW = "open('runs', 'a').write('x'); data = [1]"


def test_run_all_from_an_index_repeats_nothing_above_it(agent, workspace):
    add(agent, SLOW)
    add(agent, "Prose", cell_type="markdown")
    add(agent, "data.append(2); stale = 1")
    add(agent, "data, 'stale' in dir()")
    agent.ok("edit_cell_content", index=1, content="Other prose")
    for number in (3, 4):
        agent.ok("edit_cell_content", index=2, content=f"data.append({number})")
        reply = agent.ok("run_all_cells", from_index=2).json
        assert (reply["from_index"], "notes" in reply) == (2, False)
        assert reply["cells"][-1]["output_text"] == f"([1, {number}], False)"
    assert (workspace / "runs").read_text() == "x"

    agent.ok("edit_cell_content", index=2, content="data.append(5)", execute=False)
    reply = agent.ok("run_all_cells", from_index=3).json
    assert reply["from_index"] == 2 and "started from cell 2" in reply["notes"][0]
    assert reply["cells"][-1]["output_text"] == "([1, 5], False)"
    assert (workspace / "runs").read_text() == "x"


def test_a_snapshot_that_other_code_has_touched_is_not_used(agent):
    add(agent, "data = [1]")
    agent.run("data.append('from outside')")
    add(agent, "data.append(2)")
    add(agent, "data")
    reply = agent.ok("run_all_cells", from_index=2).json
    assert (reply["from_index"], reply["cells"][-1]["output_text"]) == (1, "[1, 2]")


def test_a_slow_first_cell_is_remembered_in_a_long_notebook(agent, workspace):
    add(agent, f"{SLOW}; __import__('time').sleep(2)")
    for number in range(70):
        add(agent, f"n = {number}")
    assert agent.ok("run_all_cells", from_index=1).json["from_index"] == 1
    assert (workspace / "runs").read_text() == "x"


def test_run_all_works_without_snapshots(launch):
    agent = launch("--toolsets", "notebook", "--no-snapshots")
    add(agent, "data = [1]")
    add(agent, "data.append(2); data")
    reply = agent.ok("run_all_cells", from_index=1).json
    assert (reply["from_index"], reply["cells"][-1]["output_text"]) == (0, "[1, 2]")


def test_each_session_has_its_own_open_notebook(agent, workspace, path):
    add(agent, "shared = 1")
    branch = agent.ok("fork_session").json["session"]
    agent.ok("open_notebook", path="tries/other.ipynb", session=branch)
    assert add(agent, "shared + 1", session=branch)["output_text"] == "2"
    add(agent, "shared")
    assert len(saved(path).cells) == 2
    assert len(saved(workspace / "tries/other.ipynb").cells) == 1


def test_another_language_is_edited_but_not_run(agent, path):
    spec = {"name": "ir", "display_name": "R", "language": "R"}
    nbformat.write(nbformat.v4.new_notebook(metadata={"kernelspec": spec}), path)
    assert "--jupyter-url" in add_failing(agent, "x <- 1")["message"]
    add(agent, "Prose", cell_type="markdown")
    assert [cell.source for cell in saved(path).cells] == ["Prose"]


def test_notebook_flags_turn_the_toolset_on(launch, tmp_path):
    agent = launch("--notebook", tmp_path / "mine.ipynb", python=sys.executable)
    add(agent, "1")
    assert len(saved(tmp_path / "mine.ipynb").cells) == 1
