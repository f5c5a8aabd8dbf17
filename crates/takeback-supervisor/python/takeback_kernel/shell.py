"""IPython's shell, with its output, errors and ``!commands`` routed to the supervisor."""

import importlib
import linecache
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any, NoReturn

from IPython.core import page
from IPython.core.compilerop import CachingCompiler
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from . import errors
from .background import Background
from .display import PLAIN_TYPES, Publisher, ResultHook
from .link import Link, Message


class Shell(InteractiveShell):
    link: Link
    background: Background
    display_formatter: Any
    _standard_output: object
    # Whether the cell's outputs go to a notebook, which can show every MIME type.
    rich = False
    # Libraries such as pandas look for this to tell a notebook from a terminal.
    kernel = SimpleNamespace()

    @classmethod
    def start(cls, link: Link, background: Background) -> "Shell":
        cls.link, cls.background = link, background
        config = Config()
        # Its database would be a thread and a locked file in every snapshot.
        config.HistoryManager.enabled = False
        config.HistoryManager.hist_file = ":memory:"
        folder = os.path.join(tempfile.gettempdir(), f"takeback-ipython-{os.getuid()}")
        os.makedirs(folder, mode=0o700, exist_ok=True)
        shell: Shell = cls.instance(
            config=config,
            ipython_dir=folder,
            colors="nocolor" if _ipython_version() >= 9 else "NoColor",
            compiler_class=_Compiler,
            displayhook_class=ResultHook,
            display_pub_class=Publisher,
            loop_runner=background.run_cell,
        )
        shell._standard_output = sys.stdout
        shell.display_formatter.active_types = PLAIN_TYPES
        shell.set_hook("show_in_pager", page.as_hook(page.display_page), 99)
        for name in ("undo", "snapshot", "restore"):
            shell.register_magic_function(_only_alone, magic_name=name)
        warnings.filterwarnings("ignore", "To exit: use 'exit'")
        os.environ.setdefault("MPLBACKEND", "module://matplotlib_inline.backend_inline")
        return shell

    def run(self, code: str, rich: bool, silent: bool) -> Message:
        if rich != self.rich:
            self.rich = rich
            formatter = self.display_formatter
            formatter.active_types = formatter.format_types if rich else PLAIN_TYPES
        error: BaseException | None
        try:
            with self.background.interruptible():
                result = self.run_cell(code, store_history=not silent, silent=silent)
            error = result.error_before_exec or result.error_in_exec
        except BaseException as escaped:
            error = escaped
        errors.print_unreported(error)
        if error is None:
            return {}
        return errors.record(error, self.background.was_interrupted)

    def rehearse(self) -> None:
        """Takes the path of a cell without leaving a trace."""
        with self.background.interruptible():
            self.run_cell("(lambda x: x + 1)(1) and None")
        self.display_formatter.format(0)
        linecache.cache.pop(errors.cell_name(self.execution_count), None)

    def system(self, cmd: str) -> None:
        command = self.var_expand(cmd, depth=1)
        # The command writes straight to our output, unless something like %%capture wants it.
        pipe = None if sys.stdout is self._standard_output else subprocess.PIPE
        with subprocess.Popen(
            command,
            shell=True,
            executable=shutil.which("bash"),
            stdout=pipe,
            stderr=subprocess.STDOUT,
            errors="replace",
        ) as child:
            try:
                sys.stdout.writelines(child.stdout or ())
                self.user_ns["_exit_code"] = child.wait()
            except KeyboardInterrupt:
                child.kill()
                raise
            finally:
                # It may have installed a package.
                importlib.invalidate_caches()

    def showtraceback(self, exc_tuple: Any = None, *arguments: Any, **options: Any) -> None:
        error = exc_tuple[1] if exc_tuple else sys.exc_info()[1]
        if error is None:
            error = getattr(sys, "last_value", None)
            print(errors.format_traceback(error) if error else "No traceback.", file=sys.stderr)
        else:
            errors.show(error)

    def showsyntaxerror(self, *arguments: Any, **options: Any) -> None:
        self.showtraceback()

    def showindentationerror(self) -> None:
        self.showtraceback()

    def ask_exit(self) -> NoReturn:
        raise SystemExit(0)

    def enable_gui(self, gui: str | None = None) -> None:
        if gui not in (None, "inline"):
            raise UsageError(f"There is no display for '{gui}'. Use %matplotlib inline.")

    def init_virtualenv(self) -> None:
        """The sandbox has chosen the environment already."""

    def _tee(self, channel: str) -> AbstractContextManager[None]:  # type: ignore[override]
        """IPython would keep a copy of everything that was ever printed."""
        return nullcontext()

    def _format_exception_for_storage(self, exception: Any, *rest: Any, **options: Any) -> Any:
        """IPython would format each traceback a second time, slowly."""
        return {"ename": type(exception).__name__, "evalue": "", "traceback": []}


class _Compiler(CachingCompiler):
    def get_code_name(self, raw_code: str, transformed_code: str, number: int) -> str:
        name, repeat = errors.cell_name(number), 0
        # Code that is run outside the history shares its number with the next cell.
        while name in linecache.cache:
            repeat += 1
            name = errors.cell_name(number, repeat)
        return name


def _only_alone(line: str) -> NoReturn:
    """Takes back or saves the session's state. It must be alone in its cell."""
    raise UsageError("%undo, %snapshot and %restore must each be alone in a cell.")


def _ipython_version() -> int:
    return int(sys.modules["IPython"].version_info[0])
