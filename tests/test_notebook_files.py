"""Notebook files as people have them, and as other programs and cells change them."""

import json
import random
import struct

import nbformat
import psutil
import pytest
from nbformat import v4
from notebooks import add, add_failing, refused, saved, sources


@pytest.fixture
def agent(launch):
    return launch("--toolsets", "notebook")


def sample(minor):
    widget = "application/vnd.jupyter.widget-view+json"
    markdown = {"cell_type": "markdown", "metadata": {"x": {}}, "source": "![é](attachment:a)\nb"}
    if minor >= 1:
        markdown["attachments"] = {"a": {"image/png": "AAAA\n", "image/svg+xml": "<a>\n</a>"}}
    data = {"text/plain": "one\r\ntwo\u2028", **({widget: {"model_id": "m"}} if minor else {})}
    outputs = [
        {"output_type": "display_data", "data": data, "metadata": {}},
        {"output_type": "stream", "name": "stdout", "text": "a\rb\n\x1b[1m\x7f"},
    ]
    code = {"cell_type": "code", "metadata": {}, "source": "", "execution_count": 7}
    cells = [markdown, {**code, "outputs": outputs}]
    if minor >= 5:
        cells = [{**cell, "id": f"cell-{index}"} for index, cell in enumerate(cells)]
    metadata = {"widgets": {"state": {"m": {"value": 1.0, "big": 10**30}}}, "unknown": [[], None]}
    fields = {"cells": cells, "metadata": metadata, "nbformat": 4, "nbformat_minor": minor}
    return nbformat.writes(nbformat.from_dict(fields)) + "\n"


def test_every_minor_version_is_saved_as_it_was(agent, workspace):
    for minor in range(6):
        clean = sample(minor)
        for name, variant in {
            "clean": clean.encode(),
            "windows": clean.replace("\n", "\r\n").encode("utf-8-sig"),
            "powershell": clean.encode("utf-16"),
            "compact": json.dumps(json.loads(clean)).encode(),
        }.items():
            path = workspace / f"{name}-{minor}.IPYNB"
            path.write_bytes(variant)
            agent.ok("open_notebook", path=path.name)
            assert path.read_bytes() == variant
            agent.ok("save_notebook")
            assert path.read_bytes() == clean.encode()
        add(agent, "1 + 1")
        assert saved(path).nbformat_minor == minor


def test_any_number_or_character_is_written_as_python_writes_it(agent, workspace):
    seeded = random.Random(1)
    numbers = [struct.unpack("d", seeded.randbytes(8))[0] for _ in range(5000)]
    numbers += [seeded.getrandbits(53) / 2 ** seeded.randrange(70) for _ in range(5000)]
    numbers += [-seeded.getrandbits(bits) for bits in range(1, 90)] + [float("inf"), float("nan")]
    text = "".join(map(chr, [*range(0x2100), 0xFEFF, 0x1F600]))
    notebook = v4.new_notebook(
        cells=[v4.new_raw_cell(text)], metadata={"numbers": numbers, "keys": dict.fromkeys(text)}
    )
    (workspace / "notebook.ipynb").write_text(json.dumps(notebook))
    agent.ok("save_notebook")
    assert (workspace / "notebook.ipynb").read_bytes() == f"{nbformat.writes(notebook)}\n".encode()


def test_missing_and_repeated_ids_are_mended(agent, workspace):
    notebook = json.loads(sample(5))
    notebook["cells"] += [notebook["cells"][0], {"cell_type": "raw", "source": "no id"}]
    (workspace / "notebook.ipynb").write_text(json.dumps(notebook))
    agent.ok("delete_cell", index=2)
    cells = saved(workspace / "notebook.ipynb").cells
    assert [cell.id for cell in cells[:2]] == ["cell-0", "cell-1"] and cells[2].source == "no id"


def test_a_damaged_notebook_is_named_and_left_alone(agent, workspace):
    add(agent, "'still open'")
    good = sample(5).encode()
    for content, cause in [
        (good[:200], "cut short"),
        (good.replace(b'"cells"', b"cells"), "line 2 column 2"),
        (good.replace(b' "cells"', b'<<<<<<< HEAD\n "cells"'), "merge conflict at line 2"),
        (good.replace("é".encode(), b"\xe9"), "not UTF-8"),
        (b"[" * 100_000, "recursion limit"),
        (b"[]", "not a JSON object"),
        (b'{"nbformat": 3, "worksheets": []}', "nbconvert"),
        (b'{"nbformat": 4, "cells": [{"cell_type": "code", "source": 5}]}', "cell 0 has no source"),
    ]:
        (workspace / "bad.ipynb").write_bytes(content)
        assert cause in refused(agent, "open_notebook", path="bad.ipynb")["message"]
        assert (workspace / "bad.ipynb").read_bytes() == content
    with (workspace / "bad.ipynb").open("wb") as file:
        file.truncate(513 << 20)
    assert "512 MiB" in refused(agent, "open_notebook", path="bad.ipynb")["message"]
    assert sources(agent) == ["'still open'"]


def test_an_outside_change_is_kept_even_during_a_cell(agent, workspace):
    path = workspace / "notebook.ipynb"
    add(agent, "import nbformat")
    notebook = saved(path)
    notebook.cells.append(v4.new_markdown_cell("between calls"))
    nbformat.write(notebook, path)
    during = (
        "book = nbformat.read('notebook.ipynb', 4)\n"
        "book.cells.insert(0, nbformat.v4.new_markdown_cell('during the cell'))\n"
        "nbformat.write(book, 'notebook.ipynb'); 'done'"
    )
    add(agent, during)
    cells = saved(path).cells
    expected = ["during the cell", "import nbformat", "between calls", during]
    assert [cell.source for cell in cells] == expected
    assert cells[3].outputs[0].data == {"text/plain": "'done'"}


def test_a_link_made_by_a_cell_is_not_followed(launch, workspace, tmp_path):
    private = tmp_path / "private.ipynb"
    private.write_text(sample(5))
    agent = launch("--toolsets", "notebook", "--allowed-dir", tmp_path)
    swap = f"!ln -s {tmp_path} up; ln -sf {private} notebook.ipynb; echo swapped"
    reply = add_failing(agent, swap)
    assert "symbolic link" in reply["message"] and reply["output_text"] == "swapped\n"
    assert "symbolic link" in refused(agent, "get_cells_info")["message"]
    for path in ("up/private.ipynb", "/app/up/new.ipynb", f"{workspace}/up/private.ipynb"):
        assert "symbolic link" in refused(agent, "open_notebook", path=path)["message"]
    later = launch("--notebook", workspace / "notebook.ipynb")
    assert "symbolic link" in refused(later, "save_notebook")["message"]
    assert private.read_text() == sample(5) and not (tmp_path / "new.ipynb").exists()


def test_host_notebooks_must_be_in_an_allowed_folder(launch, tmp_path):
    (tmp_path / "allowed").mkdir()
    agent = launch("--toolsets", "notebook", "--allowed-dir", tmp_path / "allowed")
    agent.ok("open_notebook", path=str(tmp_path / "allowed/a.ipynb"))
    assert saved(tmp_path / "allowed/a.ipynb").cells == []
    reply = refused(agent, "open_notebook", path=str(tmp_path / "allowed/../b.ipynb"))
    assert "--allowed-dir" in reply["message"] and not (tmp_path / "b.ipynb").exists()


def test_a_kill_in_the_middle_of_saving_120_megabytes_loses_nothing(launch, tmp_path):
    path = tmp_path / "big/big.ipynb"
    path.parent.mkdir()
    notebook = v4.new_notebook(cells=[v4.new_raw_cell("BULK") for _ in range(12)])
    path.write_text(nbformat.writes(notebook).replace("BULK", "x" * 10_000_000))
    agent = launch("--notebook", path)
    agent.ok("delete_cell", index=0)
    server = psutil.Process(agent.pid)

    def is_saving():
        return any(each != path and each.stat().st_size for each in path.parent.iterdir())

    # The server is looked at only while it is stopped, so it cannot finish unseen before the kill.
    for done in range(10):
        call = agent.start("insert_and_execute_cell", cell_type="raw", content="new")
        while not call.done():
            server.suspend()
            while any(is_running(thread.id) for thread in server.threads()):
                pass
            if is_saving():
                break
            server.resume()
        else:
            continue
        server.kill()
        assert len(json.loads(path.read_bytes())["cells"]) == 11 + done
        break
    else:
        pytest.fail("no save was caught in the middle")
    server.wait()
    launch("--notebook", path).ok("get_notebook_info")
    assert list(path.parent.iterdir()) == [path]


def is_running(thread):
    try:
        return psutil.Process(thread).status() != psutil.STATUS_STOPPED
    except psutil.NoSuchProcess:
        return False
