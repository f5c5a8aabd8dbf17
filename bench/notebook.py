"""The notebook tools beside jupyter-mcp-server: adding a cell, and the same faults on each."""

import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from concurrent.futures import TimeoutError as NoReply
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import nbformat
from nbformat import v4

from .client import Reply, connect, stdio
from .environments import environment
from .jupyter_lab import TOKEN, Lab, start_lab
from .measure import duration, median, ratio, table, takeback

PEER = "jupyter-mcp-server==2.2.4"
SIZES = (0, 100, 300, 1000)
TIMEOUT, PATIENCE = 2, 45
FAULTS = {
    "Segmentation fault": "import ctypes; ctypes.string_at(0)",
    "`os._exit(0)`": "import os; os._exit(0)",
    "SIGKILL, as when out of memory": "import os; os.kill(os.getpid(), 9)",
    f"Hang in C, timeout {TIMEOUT} s": "sum(range(10**13))",
    f"Endless `await`, timeout {TIMEOUT} s": "import asyncio; await asyncio.Event().wait()",
    "`input()`": "input('size? ')",
}

# Appends a cell and runs it, with a timeout in seconds.
Append = Callable[[str, int], "Future[Reply]"]

_names = (f"bench-{number}.ipynb" for number in count())


def main() -> None:
    # It brings JupyterLab. It needs httpx too, and does not say so.
    programs = environment("jupyter-mcp-server", PEER, "httpx")
    with (
        tempfile.TemporaryDirectory() as folder,
        start_lab(Path(folder), python=str(programs / "python")) as lab,
    ):
        table(
            "Adding and running `111 * 111` (medians)",
            ["Cells before", PEER, "takeback, file", "Faster", "takeback, JupyterLab", "Faster"],
            (_speed(lab, programs, size) for size in SIZES),
        )
        table(
            "`keep = 41`, then `keep = 0` and a fault, then `keep`",
            ["Fault", PEER, "takeback, file"],
            (_faults(lab, programs, name, code) for name, code in FAULTS.items()),
        )


def _speed(lab: Lab, programs: Path, size: int) -> list[object]:
    def timed(append: Append, runs: int) -> float:
        def once() -> None:
            reply = append("111 * 111", 60).result()
            assert not reply.is_error and "12321" in reply.text, reply

        once()
        return median(once, runs)

    with _peer(lab, programs, size) as append:
        peer = timed(append, 9)
    with _ours(lab, size, live=False) as append:
        file = timed(append, 41)
    with _ours(lab, size, live=True) as append:
        live = timed(append, 41)
    ours = [duration(file), ratio(peer, file), duration(live), ratio(peer, live)]
    return [f"{size:,}", duration(peer), *ours]


def _faults(lab: Lab, programs: Path, name: str, code: str) -> list[object]:
    with _peer(lab, programs, 0) as peer, _ours(lab, 0, live=False) as ours:
        return [name, _fault(peer, code), _fault(ours, code)]


def _fault(append: Append, code: str) -> str:
    def attempt(code: str, timeout: int) -> Reply | None:
        call = append(code, timeout)
        try:
            return call.result(PATIENCE)
        except NoReply:
            call.cancel()
            return None

    append("keep = 41", 60).result()
    start = time.perf_counter()
    reply = attempt(f"keep = 0\n{code}", TIMEOUT)
    took = duration(time.perf_counter() - start)
    answer = f"{'error' if reply.is_error else 'no error flag'} in {took}" if reply else "no reply"
    after = attempt("print(f'keep is {keep}')", 15)
    text = after.text + after.notes if after else ""
    signs = {"keep is 41": "41", "keep is 0": "0", "NameError": "lost"}
    found = (value for sign, value in signs.items() if sign in text)
    return f"{answer}; then {next(found, 'no answer from the next cell')}"


@contextmanager
def _ours(lab: Lab, size: int, live: bool) -> Iterator[Append]:
    with _notebook(lab, size) as name:
        flags: list[object] = ["--workspace", lab.root, "--notebook", lab.root / name]
        if live:
            flags = ["--jupyter-url", f"{lab.url}?token={TOKEN}", "--notebook", name]
        with takeback("--toolsets", "notebook", *flags) as agent:
            yield lambda code, timeout: agent.start(
                "insert_and_execute_cell", content=code, position=-1, timeout=timeout
            )


@contextmanager
def _peer(lab: Lab, programs: Path, size: int) -> Iterator[Append]:
    # Its log of every request would bury the tables.
    command = ["sh", "-c", 'exec "$0" start 2>/dev/null', programs / "jupyter-mcp-server"]
    variables = {"JUPYTER_URL": lab.url, "JUPYTER_TOKEN": TOKEN}
    with _notebook(lab, size) as name, connect(stdio(command, variables)) as agent:
        agent.ok("use_notebook", notebook_name=name, notebook_path=name)
        yield lambda code, timeout: agent.start(
            "insert_execute_code_cell", cell_index=-1, cell_source=code, timeout=timeout
        )


@contextmanager
def _notebook(lab: Lab, size: int) -> Iterator[str]:
    """A notebook whose cells each have three lines of code and ten of output."""
    output = v4.new_output("stream", text="one line of a table, about forty wide\n" * 10)
    source = "rows = load()\nrows = rows[rows.year > 2000]\nprint(rows)"
    cells = [v4.new_code_cell(source, outputs=[output]) for _ in range(size)]
    name = next(_names)
    nbformat.write(v4.new_notebook(cells=cells), lab.root / name)
    try:
        yield name
    finally:
        for kernel in lab.api("kernels"):
            lab.api(f"kernels/{kernel['id']}", "DELETE")
