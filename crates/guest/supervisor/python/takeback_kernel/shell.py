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
from IPython.core.autocall import ExitAutocall
from IPython.core.compilerop import CachingCompiler
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

from . import errors, streams
from .background import Background
from .display import PLAIN_TYPES, Publisher, ResultHook, show_markup_as_text
from .history import History
from .link import Link, Message
from .shortcut import Shortcut

_MAX_EXIT_NOTES = 5


class Shell(InteractiveShell):
    link: Link
    background: Background
    display_formatter: Any
    displayhook: Any
    _standard_output: object
    _shortcut: Shortcut
    _at_start: list[tuple[Any, Any]]
    _notes: list[Message]
    # As traits, these would cost each cell a validation and a notification. See `shortcut`.
    execution_count = 1
    last_execution_succeeded = True
    last_execution_result = None
    history_manager: Any = None
    # Whether the cell's outputs go to a notebook, which can show every MIME type.
    rich = False
    # Libraries such as pandas look for this to tell a notebook from a terminal.
    kernel = SimpleNamespace()

    @classmethod
    def start(cls, link: Link, background: Background) -> "Shell":
        cls.link, cls.background = link, background
        folder = os.path.join(tempfile.gettempdir(), f"takeback-ipython-{os.getuid()}")
        os.makedirs(folder, mode=0o700, exist_ok=True)
        shell: Shell = cls.instance(
            ipython_dir=folder,
            colors="nocolor" if _ipython_version() >= 9 else "NoColor",
            compiler_class=_Compiler,
            displayhook_class=ResultHook,
            display_pub_class=Publisher,
            exiter=_Exit(),
            loop_runner=background.run_cell,
        )
        shell._standard_output, shell._notes = sys.stdout, []
        shell.display_formatter.active_types = PLAIN_TYPES
        shell.set_hook("show_in_pager", page.as_hook(page.display_page), 99)
        for name in ("undo", "snapshot", "restore"):
            shell.register_magic_function(_only_alone, magic_name=name)
        warnings.filterwarnings("ignore", "To exit: use 'exit'")
        warnings.filterwarnings("ignore", "Output cache limit")
        show_markup_as_text(shell)
        shell._shortcut = Shortcut(shell)
        shell.displayhook.note_printers()
        os.environ.setdefault("MPLBACKEND", "module://matplotlib_inline.backend_inline")
        return shell

    def run(self, code: str, rich: bool, silent: bool, store_history: bool = True) -> Message:
        if rich != self.rich:
            self.rich = rich
            formatter = self.display_formatter
            formatter.active_types = formatter.format_types if rich else PLAIN_TYPES
        error: BaseException | None
        self._notes.clear()
        try:
            # For C code and subprocesses, which would not wait. See `streams.write_all`.
            os.set_blocking(self.link.output, True)
            with self.background:
                result = self._shortcut.run(code) if store_history else None
                result = result or self.run_cell(code, store_history=store_history, silent=silent)
            error = result.error_before_exec or result.error_in_exec
        except BaseException as escaped:
            error = escaped
        answer = errors.conclude(error, self.background.was_interrupted)
        return {**answer, "notes": self._notes} if self._notes else answer

    def rehearse(self) -> None:
        code, callbacks = "answer = 6 * 7; answer", self.events.callbacks
        if callbacks["pre_run_cell"] or callbacks["post_run_cell"]:
            # A preloaded module watches cells, and must not take this for one of the user's.
            self.run_cell(code, store_history=False)
        else:
            self.run(code, self.rich, False)

    def forget_rehearsals(self) -> None:
        for container, copy in self._at_start:
            container.clear()
            (container.extend if isinstance(copy, list) else container.update)(copy)
        self.execution_count, self.last_execution_result = 1, None

    def note_start(self) -> None:
        history = self.history_manager
        containers = [self.user_ns, self.user_ns_hidden, vars(self.displayhook), linecache.cache]
        containers += [*history.inputs, history.output_hist, history.output_hist_reprs]
        self._at_start = [(container, container.copy()) for container in containers]

    def init_history(self) -> None:
        self.history_manager = History(self)

    def system(self, cmd: str) -> None:
        command = self.var_expand(cmd, depth=1)
        streams.flush()
        os.set_blocking(self.link.output, True)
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
                status = self.user_ns["_exit_code"] = child.wait()
            except KeyboardInterrupt:
                child.kill()
                raise
            finally:
                # It may have installed a package.
                importlib.invalidate_caches()
        if status and getattr(self, "system_raise_on_error", False):
            raise subprocess.CalledProcessError(status, command)
        if status and len(self._notes) < _MAX_EXIT_NOTES:
            self._notes.append({"kind": "exit_status", "command": command[:200], "status": status})

    def showtraceback(self, exc_tuple: Any = None, *arguments: Any, **options: Any) -> None:
        error = exc_tuple[1] if exc_tuple else sys.exc_info()[1]
        if error is None:
            error = getattr(sys, "last_value", None)
            print(errors.format_traceback(error) if error else "No traceback.", file=sys.stderr)
        else:
            # IPython's shell shows the errors of code that it ran, as for `%run`. Other callers
            # show those of a formatter or a callback, which leave the cell's work whole.
            caller = sys._getframe(1).f_globals.get("__name__")
            errors.show(error, fails_cell=caller == InteractiveShell.__module__)

    def showsyntaxerror(self, *arguments: Any, **options: Any) -> None:
        if (error := sys.exc_info()[1]) is not None:
            errors.show(error, fails_cell=True)

    def showindentationerror(self) -> None:
        self.showsyntaxerror()

    def set_next_input(self, s: str, replace: bool = False) -> None:
        """For ``%load`` and ``%recall``. There is no next cell to fill in, so this shows it."""
        print(f"This was not run. To run it, send it as a cell:\n{s}")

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


class _Exit(ExitAutocall):
    """IPython's ``exit`` takes no status, though scripts give it one."""

    def __call__(self, status: object = None) -> NoReturn:
        raise SystemExit(status)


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
