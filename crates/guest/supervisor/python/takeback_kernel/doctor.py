"""What `takeback doctor` looks at from inside a sandbox."""

import ctypes
import os
import subprocess
import sys

import IPython

from .toolsets import command


@command
def missing_libraries(names: list[str]) -> list[str]:
    missing = []
    for name in names:
        try:
            ctypes.CDLL(name)
        except OSError:
            missing.append(name)
    return missing


@command
def uncompiled_packages() -> str | None:
    """The folder that IPython is in, if it has no bytecode there."""
    assert IPython.__spec__ and IPython.__spec__.cached
    if os.path.exists(IPython.__spec__.cached):
        return None
    return os.path.dirname(os.path.dirname(IPython.__file__))


@command
def index_fault() -> str | None:
    """Why pip cannot reach the package index, if it cannot."""
    command = [sys.executable, "-m", "pip", "index", "versions", "pip"]
    done = subprocess.run(
        [*command, "--retries=1", "--timeout=10"], capture_output=True, text=True, check=False
    )
    if done.returncode == 0:
        return None
    lines = [line for line in done.stderr.splitlines() if "experimental" not in line]
    return lines[0] if lines else f"pip ended with status {done.returncode}"
