"""``In``, ``_i`` and their kin, with no database: it would be a thread and a locked file."""

from fnmatch import fnmatchcase
from typing import Any

from IPython.core.history import HistoryManager


class History(HistoryManager):
    def __init__(self, shell: Any) -> None:
        super().__init__(shell=shell, parent=shell, enabled=False, hist_file=":memory:")
        self.inputs = (self.input_hist_parsed, self.input_hist_raw)
        self._namespaces = (shell.user_ns, shell.user_ns_hidden)

    def store_inputs(self, line_num: int, source: str, source_raw: str | None = None) -> None:
        parsed, typed = self.inputs
        earlier = ["", "", "", *typed[-3:]]
        parsed.append(source.rstrip("\n"))
        typed.append((source_raw or source).rstrip("\n"))
        names = {"_i": earlier[-1], "_ii": earlier[-2], "_iii": earlier[-3]}
        names[f"_i{line_num}"] = typed[-1]
        for namespace in self._namespaces:
            namespace.update(names)

    def get_tail(
        self,
        n: int | None = 10,
        raw: bool = True,
        output: bool = False,
        include_latest: bool = False,
    ) -> list[Any]:
        lines = list(self.get_range(raw=raw, output=output))
        return (lines if include_latest else lines[:-1])[-(n or 0) :]

    def search(
        self,
        pattern: str = "*",
        raw: bool = True,
        search_raw: bool = True,
        output: bool = False,
        n: int | None = None,
        unique: bool = False,
    ) -> list[Any]:
        texts = self.inputs[search_raw]
        found = {
            texts[line[1]] if unique else line[1]: line
            for line in self.get_range(raw=raw, output=output)
            if fnmatchcase(texts[line[1]], pattern)
        }
        return list(found.values())[-(n or 0) :]
