"""What the notebook tests share."""

import json
import subprocess

import nbformat
from conftest import BINARY

SEGFAULT = "__import__('ctypes').string_at(0)"
BIG = "from IPython.display import JSON; JSON({'id': 2**70 + 1})"
PLOT = "import matplotlib.pyplot as plt\nplt.bar([1, 2], [3, 1])\nplt.show()"


def add(agent, content, **arguments):
    """Appends a cell that must succeed."""
    return agent.ok("insert_and_execute_cell", content=content, position=-1, **arguments).json


def add_failing(agent, content, **arguments):
    return refused(agent, "insert_and_execute_cell", content=content, position=-1, **arguments)


def refused(agent, tool, **arguments):
    reply = json.loads(agent.error(tool, **arguments))
    assert reply["status"] == "error" and reply["message"]
    return reply


def sources(agent):
    return [cell["content"] for cell in agent.ok("get_cells_info").json["cells"]]


def saved(path):
    """The notebook, after checking that nbformat finds it valid and would write the same bytes."""
    text = path.read_bytes().decode()
    assert not list(nbformat.validator.iter_validate(json.loads(text)))
    notebook = nbformat.reads(text, nbformat.NO_CONVERT)
    assert nbformat.writes(notebook) + "\n" == text
    return notebook


def install_kernel(data_folder, *flags, **options):
    command = [BINARY, "kernel", "install", *flags]
    environment = {"JUPYTER_DATA_DIR": str(data_folder)}
    return subprocess.run(command, env=environment, capture_output=True, text=True, **options)
