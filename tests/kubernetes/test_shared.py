"""The suite that every back end passes. Two tests differ, as a pod has no host folder."""

import subprocess

import backends
import pytest
from test_backends import *  # noqa: F403


@pytest.fixture(scope="module")
def backend(image, tmp_path_factory):
    folder = tmp_path_factory.mktemp("backend")
    flags = ["--sandbox=kubernetes", f"--container-tag={image}"]
    backend = backends.Backend("kubernetes", folder, flags)
    backend.home.mkdir()
    backend.scratch.mkdir(parents=True)
    return backend


def test_variables_and_binds_reach_cells(backend, start, folder):
    (folder / "cells.env").write_text("FROM_FILE='two words'\nBOTH=file\n")
    agent = start("--container-env-file", folder / "cells.env", "--container-env-var", "BOTH=a=1")
    assert (
        agent.run("import os; os.getenv('FROM_FILE'), os.getenv('BOTH')") == "('two words', 'a=1')"
    )
    command = backend.command("mcp", "--container-bind", f"{folder}:given")
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 1 and "--kubernetes-pod-patch" in done.stderr


# The files go with the pod. test_pods.py has the rest of this behaviour.
del test_a_killed_sandbox_loses_its_state_and_keeps_its_files  # noqa: F821
