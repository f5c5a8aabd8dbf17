"""A notebook file that an agent shares with a person, or with another server."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import nbformat
import pytest
from nbformat.v4 import new_code_cell
from notebooks import add, refused, saved, sources

DESTRUCTIVE = [("edit_cell_content", {"content": "'new'"}), ("delete_cell", {})]
OTHERS = [("run_cell", {}), ("move_cell", {"position": 0}), ("set_slideshow_type", {})]


@pytest.fixture
def path(workspace):
    return workspace / "notebook.ipynb"


@pytest.fixture(params=[5, 4], ids=["with ids", "without ids"])
def person(request, path):
    """Saves the notebook with these cells, as an editor would. A letter keeps its id."""

    def save(*cells):
        cells = [new_code_cell(repr(cell), id=cell[0]) for cell in cells]
        for cell in cells if request.param < 5 else []:
            del cell["id"]
        fields = {"cells": cells, "metadata": {}, "nbformat": 4, "nbformat_minor": request.param}
        path.write_text(json.dumps(fields))

    save("a", "b", "c")
    return save


@pytest.fixture
def agent(launch, person):
    agent = launch("--toolsets", "notebook")
    assert sources(agent) == ["'a'", "'b'", "'c'"]
    return agent


def letters(path):
    return [cell.source.strip("'") for cell in nbformat.read(path, 4).cells]


def test_a_stale_index_is_refused_with_the_new_one(agent, person, path):
    person("a", "hers", "b", "c")
    before = path.read_bytes()
    for tool, arguments in DESTRUCTIVE + OTHERS:
        assert "now at index 2" in refused(agent, tool, index=1, **arguments)["message"]
    assert path.read_bytes() == before
    agent.ok("edit_cell_content", index=2, content="'new'")
    assert letters(path) == ["a", "hers", "new", "c"]


def test_a_cell_that_a_person_edited_or_added_must_be_read_first(agent, person, path):
    person("a", "b, edited", "c")
    for tool, arguments in DESTRUCTIVE:
        assert "edited the cell at index 1" in refused(agent, tool, index=1, **arguments)["message"]
    assert agent.ok("run_cell", index=1).json["output_text"] == "'b, edited'"
    person("a", "b, edited", "c", "hers")
    assert "have not seen" in refused(agent, "delete_cell", index=3)["message"]
    sources(agent)
    agent.ok("delete_cell", index=3)
    agent.ok("delete_cell", index=1)
    assert letters(path) == ["a", "c"]


def test_the_cell_below_a_removed_one_is_not_taken_for_it(agent, person, path):
    person("a", "c")
    assert "no longer in the notebook" in refused(agent, "delete_cell", index=1)["message"]
    assert "now at index 1" in refused(agent, "delete_cell", index=2)["message"]
    assert letters(path) == ["a", "c"]


def test_only_listing_the_cells_makes_a_stale_index_good(agent, person, path):
    person("a", "hers", "b", "c")
    position = add(agent, "'d'")["position"]
    agent.ok("edit_cell_content", index=position, content="'e'")
    agent.ok("open_notebook", path="other.ipynb")
    agent.ok("open_notebook", path=path.name)
    for tool in ("get_notebook_info", "save_notebook", "run_all_cells"):
        agent.ok(tool)
        refused(agent, "delete_cell", index=1)
    agent.ok("delete_cell", index=0)
    assert letters(path) == ["hers", "b", "c", "e"]


def test_two_servers_append_to_one_notebook_and_lose_nothing(launch, path):
    def append(name, agent):
        for number in range(50):
            add(agent, f"'{name}{number}'")

    agents = {name: launch("--notebook", path) for name in "xy"}
    with ThreadPoolExecutor() as threads:
        list(threads.map(append, agents, agents.values()))
    cells = saved(path).cells
    assert all(cell.outputs[0].data["text/plain"] == cell.source for cell in cells)
    for name in agents:
        numbers = re.findall(rf"{name}(\d+)", " ".join(letters(path)))
        assert numbers == [str(number) for number in range(50)]
