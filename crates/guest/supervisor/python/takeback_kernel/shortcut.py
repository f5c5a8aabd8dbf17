"""Runs a cell of plain Python as IPython would, without passing through IPython's own machinery.

After a snapshot, each page must be copied before it is written, and merely calling a Python
function writes reference counts on several. ``run_cell`` therefore costs more than the snapshot
does. A cell that needs any of what it offers, or a shell that has been customised, still gets it.
"""

import ast
import re
import sys
from types import CodeType
from typing import Any

from IPython import version_info
from IPython.core.autocall import IPyAutocall
from IPython.core.interactiveshell import ExecutionInfo, ExecutionResult
from IPython.core.macro import Macro

# Text that may be valid Python and still mean something else to IPython, and the commonest that is
# not valid, so that its warnings are not given twice.
_NOT_PLAIN = re.compile(r"await|async|__future__|>>>|In \[|^[ \t]*[%!]|[\r\f]", re.MULTILINE)
_FIRST_WORD = re.compile(r"\s*([\w.*]*)")
_SETTINGS = [
    "ast_node_interactivity",
    "ast_transformers",
    "autocall",
    "input_transformer_manager",
    "input_transformers_post",
]
_CALLED = (Macro, IPyAutocall)
_PATCHABLE = ("run_cell", "run_cell_async", "run_ast_nodes", "run_code")


class Shortcut:
    def __init__(self, shell: Any) -> None:
        self.shell = shell
        # Earlier releases count a cell after it has run, and later ones are unknown.
        counts_first = shell.displayhook.prompt_count != shell.execution_count
        self.is_known = version_info[0] == 9 and counts_first
        self.compiler, self.hook, self.trap = shell.compile, shell.displayhook, shell.display_trap
        self.history, self.variables = shell.history_manager, shell.user_ns
        self.callbacks, self.logger = shell.events.callbacks, shell.logger
        self.magics = shell.magics_manager.magics["line"]
        self._note_settings()
        self.untouched = [list(each) for each in self.extensions]
        shell.observe(self._note_settings, _SETTINGS)
        # For good, so that no cell has to.
        shell.builtin_trap.__enter__()

    def run(self, code: str) -> Any:
        """Returns what ``run_cell`` would, or None if it has done nothing."""
        if not self._is_plain(code):
            return None
        shell, number = self.shell, self.shell.execution_count
        source = code if code.endswith("\n") else code + "\n"
        parts = self._compile(source, self.compiler.get_code_name(code, source, number))
        if not parts:
            return None
        info = ExecutionInfo(code, True, False, True, None)
        info.transformed_cell, result = source, ExecutionResult(info)
        result.execution_count, shell.execution_count = number, number + 1
        if self.callbacks["pre_execute"]:
            shell.events.trigger("pre_execute")
        self.history.store_inputs(number, source, code)
        self.compiler.cache(source, number, code)
        self.hook.exec_result, outer_hook, sys.displayhook = result, sys.displayhook, self.hook
        # A cell that runs a cell is left with this as its hook.
        self.trap.old_hook = self.hook
        try:
            for part in parts:
                exec(part, self.variables)
        except BaseException as error:
            result.error_in_exec = error
            shell.showtraceback()
        finally:
            self.hook.exec_result, sys.displayhook = None, outer_hook
        shell.last_execution_succeeded = result.error_in_exec is None
        shell.last_execution_result = result
        if self.callbacks["post_execute"]:
            shell.events.trigger("post_execute")
        if self.callbacks["post_run_cell"]:
            shell.events.trigger("post_run_cell", result)
        return result

    def _note_settings(self, change: object = None) -> None:
        shell, transformers = self.shell, self.shell.input_transformer_manager
        self.is_usual = shell.ast_node_interactivity == "last_expr" and not shell.autocall
        self.extensions = [
            shell.ast_transformers,
            shell.input_transformers_post,
            shell.prefilter_manager.checkers,
            shell.prefilter_manager.transformers,
            transformers.cleanup_transforms,
            transformers.line_transforms,
            transformers.token_transformers,
            self.callbacks["pre_run_cell"],
        ]

    def _is_plain(self, code: str) -> bool:
        shell = self.shell
        if (
            not (self.is_known and self.is_usual)
            or self.extensions != self.untouched
            or self.logger.log_active
            or shell.custom_exceptions
            or not vars(shell).keys().isdisjoint(_PATCHABLE)
            or _NOT_PLAIN.search(code)
            # IPython drops empty lines from the start, which moves the line numbers.
            or code[:1].isspace()
        ):
            return False
        if "\n" in code.rstrip("\n"):
            return True
        # A single line may start with a macro, or with a magic that lacks its %.
        word = _FIRST_WORD.match(code)[1]  # type: ignore[index]
        return not (word in self.magics or isinstance(self.variables.get(word), _CALLED))

    def _compile(self, source: str, name: str) -> list[CodeType]:
        flags = self.compiler.flags
        try:
            tree: Any = compile(source, name, "exec", flags | ast.PyCF_ONLY_AST, True)
            if not tree.body:
                return []
            shown = [tree.body.pop()] if isinstance(tree.body[-1], ast.Expr) else []
            parts = [compile(tree, name, "exec", flags, True)] if tree.body else []
            if shown:
                parts.append(compile(ast.Interactive(shown), name, "single", flags, True))
        except Exception:
            return []
        return parts
