"""Cells of the notebook and CAD toolsets that run on after their reply."""

import pytest
from conftest import eventually
from notebooks import add, refused, saved, sources

HOLD = "open('began', 'w').close()\nwhile not os.path.exists('go'): time.sleep(0.01)"


@pytest.fixture
def agent(launch):
    agent = launch("--toolsets", "notebook")
    add(agent, "import os, time")
    return agent


def test_a_notebook_is_usable_while_its_cell_runs_on(agent, workspace):
    path = workspace / "notebook.ipynb"
    first = add(agent, f"n = 1; print('so ' + 'far')\n{HOLD}\nprint('the end')", wait=0)
    assert first["status"] == "running"
    eventually(lambda: "so far\\n" in path.read_text())
    later = agent.ok("wait_for_cell", wait=0, evaluate="n + 1")
    assert later.json["status"] == "running" and "\n2\n" in later.notes
    assert first["output_text"] + later.json["output_text"] == "so far"

    assert agent.ok("get_cell_text_output", index=1).json["output_text"].strip() == "so far"
    assert agent.ok("get_notebook_info").json["notebook_info"]["cell_count"] == 2
    agent.ok("move_cell", index=1, position=0)
    assert "interrupt_cell" in refused(agent, "open_notebook", path="other.ipynb")["message"]
    assert "Not run" in refused(agent, "insert_and_execute_cell", content="2", wait=0)["message"]
    add(agent, "# Meanwhile", cell_type="markdown", wait=0)
    assert len(sources(agent)) == 3

    (workspace / "go").touch()
    last = agent.ok("wait_for_cell", wait=120).json
    assert last["status"] == "success" and last["output_text"].split("\n")[1] == "the end"
    assert saved(path).cells[0].outputs[0].text == "so far\nthe end\n"
    assert add(agent, "n")["output_text"] == "1"


def test_an_interrupt_ends_a_run_of_all_cells(agent, workspace):
    for source in (f"n = 1\n{HOLD}", "n = 2"):
        add(agent, "")
        agent.ok("edit_cell_content", index=len(sources(agent)) - 1, content=source, execute=False)
    assert agent.ok("run_all_cells", wait=0).json["status"] == "running"
    eventually((workspace / "began").exists)
    reply = refused(agent, "interrupt_cell")
    assert reply["index"] == 1 and "interrupted" in reply["message"]
    assert saved(workspace / "notebook.ipynb").cells[1].outputs[-1].ename == "KeyboardInterrupt"
    assert add(agent, "n")["output_text"] == "1"


def test_text_that_is_overwritten_does_not_count_against_a_cell(agent, workspace):
    redraw = "os.write(1, b'#' * 15_000); clear_output(wait=True)"
    add(agent, "from IPython.display import clear_output")
    add(agent, f"for _ in range(1200): {redraw}\nprint('the result')")
    (output,) = saved(workspace / "notebook.ipynb").cells[-1].outputs
    assert output.text == "the result\n"


@pytest.mark.parametrize("tool", ["execute", "execute_file"])
def test_a_cad_cell_runs_on_and_the_model_before_it_can_be_measured(cad, tool):
    began, go = cad.workspace / "began", cad.workspace / "go"
    cad.execute("show(Box(1, 1, 1), 'cube')")
    cad.run(f"import os, time\ndef hold():\n    {HOLD.replace(chr(10), chr(10) + '    ')}")
    code = "side = 2; show(Box(side, 1, 1), 'cube'); hold(); print('built')"
    (cad.workspace / "slow.py").write_text(code)
    arguments = {"code": code} if tool == "execute" else {"path": "slow.py"}
    try:
        assert "wait_for_cell" in cad.ok(tool, wait=0, **arguments).notes
        eventually(began.exists, 120)
        measured = cad.ok("measure", query="volume", object_name="cube")
        assert measured.json["volume"] == pytest.approx(1) and "state before" in measured.notes
        assert "\n2\n" in cad.ok("wait_for_cell", wait=0, evaluate="side").notes
        go.touch()
        assert cad.ok("wait_for_cell", wait=120).text.startswith("built")
        assert cad.ok("measure", query="volume", object_name="cube").json[
            "volume"
        ] == pytest.approx(2)

        go.unlink(), began.unlink()
        cad.ok("execute", code="side = 3; hold()", wait=0)
        eventually(began.exists, 120)
        assert "State restored" in cad.error("interrupt_cell")
        assert cad.run("side") == "2"
    finally:
        cad.call("interrupt_cell")
        for leftover in (began, go, cad.workspace / "slow.py"):
            leftover.unlink(missing_ok=True)
