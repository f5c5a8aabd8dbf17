"""Runs the benchmarks named, or the one against ipykernel."""

import importlib
import sys
from pathlib import Path

known = sorted(
    path.stem
    for path in Path(__file__).parent.glob("[a-z]*.py")
    if "\ndef main(" in path.read_text()
)
for name in sys.argv[1:] or ["core"]:
    if name not in known:
        sys.exit(f"There is no benchmark '{name}'. Choose from: {', '.join(known)}.")
    importlib.import_module(f"bench.{name}").main()
