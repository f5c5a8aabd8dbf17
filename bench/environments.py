"""Environments for peers and libraries whose requirements clash with ours."""

import subprocess
import sys
from pathlib import Path

from .client import ROOT


def environment(name: str, *requirements: str) -> Path:
    """Returns its folder of programs. It is made once, and kept in `.tools`."""
    folder, uv = ROOT / ".tools" / name, ROOT / ".tools/uv/bin/uv"
    if not folder.exists():
        subprocess.run([uv, "venv", "--quiet", "--python", sys.executable, folder], check=True)
    install = [uv, "pip", "install", "--quiet", "--compile-bytecode", "--python", folder]
    subprocess.run([*install, *requirements], check=True)  # type: ignore[list-item]
    return folder / "bin"
