"""The Python that cells run on, and where its packages come from."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import BINARY, eventually
from package_index import serve_index, write_wheel

from bench.client import ROOT, connect, stdio


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def bare_python(tmp_path):
    """A virtual environment with nothing in it, not even pip."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    return tmp_path / "bare"


def test_first_use_with_uv_shows_progress_and_is_shared_by_two_servers(launch, data):
    path = os.pathsep.join([str(ROOT / ".tools/uv/bin"), os.environ["PATH"]])
    environment = {"XDG_DATA_HOME": str(data), "PATH": path}
    first = launch(python=None, environment=environment)
    lines = []

    async def progress(done, total, message):
        lines.append(message)

    waiting = first.start("execute_ipython_cell", code="1", progress=progress)
    second = launch(python=None, environment=environment)
    assert waiting.result().text == second.run("1") == "1"
    assert lines
    assert len(list(data.glob("takeback/environments/*/ready"))) == 1
    assert first.run("import IPython, os; os.path.exists(IPython.__spec__.cached)") == "True"
    assert "ModuleNotFoundError" in first.fail("import pytest")


def test_what_a_chosen_python_lacks_goes_in_an_overlay(launch, bare_python):
    def contents():
        return {path: path.lstat().st_mtime_ns for path in bare_python.rglob("*")}

    [packages] = bare_python.glob("lib/*/site-packages")
    (packages / "mine.py").write_text("NAME = 'mine'")
    before = contents()
    agent = launch(python=bare_python)
    assert agent.run("import mine, pip; mine.NAME") == "'mine'"
    assert contents() == before


def test_a_sandboxs_own_install_wins_over_with(launch, tmp_path):
    with serve_index(tmp_path / "index", [("tinker", "1.0"), ("tinker", "2.0")]) as index:
        agent = launch("--with", "tinker<2", environment={"PIP_INDEX_URL": index})
        assert agent.run("!tinker") == "1.0"
        agent.run("%pip install -q tinker==2.0")
    assert agent.run("import tinker; tinker.VERSION") == "'2.0'"


def test_a_build_that_was_cut_short_is_made_again(launch, tmp_path, data):
    flags = ["--with", write_wheel(tmp_path, "tinker", "1.0")]
    environment = {"XDG_DATA_HOME": str(data)}
    launch(*flags, environment=environment).run("import tinker")
    [ready] = data.glob("takeback/environments/*/ready")
    ready.unlink()
    shutil.rmtree(ready.with_name("venv") / "lib")
    assert launch(*flags, environment=environment).run("!tinker") == "1.0"


def test_the_indexs_password_stays_out_unless_asked_for(launch, tmp_path):
    packages = [("given", "1.0"), ("asked", "1.0")]
    with serve_index(tmp_path / "index", packages, login="me:hunter2") as index:
        (tmp_path / "pip.conf").write_text(f"[global]\nindex-url = {index}\n")
        environment = {"PIP_CONFIG_FILE": str(tmp_path / "pip.conf"), "PIP_INDEX_URL": ""}
        agent = launch("--with", "given", environment=environment)
        text = agent.run("import given\n!env; grep -r hunter /opt/takeback/python")
        assert "PIP_INDEX_URL=http://127.0.0.100/" in text and "hunter2" not in text
        agent = launch("--index-credentials", environment=environment)
        assert agent.run("!python -m pip install -q asked && asked") == "1.0"


def test_a_package_that_does_not_exist_is_named(launch, tmp_path):
    with serve_index(tmp_path, []) as index:
        agent = launch("--with", "tinkre", environment={"PIP_INDEX_URL": index})
        assert "cannot install tinkre" in agent.fail("1")


@pytest.mark.parametrize(
    ("script", "fault"),
    [
        (None, "there is no such file"),
        ("echo hello", "it is not a Python interpreter"),
        (
            "echo 'no such version' >&2; exit 1",
            "not a working Python interpreter (no such version)",
        ),
        (
            """echo '{"implementation": "CPython", "version": [3, 9, 18]}'""",
            "it is CPython 3.9.18, and takeback needs CPython 3.10 or later",
        ),
    ],
)
def test_a_wrong_interpreter_is_named(launch, tmp_path, script, fault):
    python = tmp_path / "python"
    if script:
        python.write_text(f"#!/bin/sh\n{script}\n")
        python.chmod(0o755)
    text = launch(python=python).fail("1")
    assert f"--python '{python}'" in text and fault in text


def test_a_default_workspace_is_kept_only_if_it_holds_files(data):
    for code in ["1", "!echo 1 > result.txt"]:
        server = stdio([BINARY, "mcp", "--python", sys.executable], {"XDG_DATA_HOME": str(data)})
        with connect(server) as agent:
            agent.run(code)
    # With no Docker in reach, since another test may have left a container there to be cleaned up.
    environment = {**os.environ, "XDG_DATA_HOME": data, "PATH": "/nowhere"}
    subprocess.run([BINARY, "cleanup"], env=environment, check=True)
    [kept] = filter(Path.is_dir, (data / "takeback/workspaces").iterdir())
    assert (kept / "result.txt").read_text() == "1\n"
    eventually(lambda: not os.listdir(data / "takeback/scratch"))
