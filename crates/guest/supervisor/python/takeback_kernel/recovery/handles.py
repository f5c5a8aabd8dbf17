"""Acts on the descriptors that a wake could not restore as they were, and lists the losses."""

import gc
import io
import os
import sys
import threading
from contextlib import suppress
from typing import Any

from .. import snapshot
from ..snapshot import Loss

# What the supervisor calls the subject of each kind of loss.
_SUBJECTS = {
    **dict.fromkeys(("appended", "changed", "locked", "left", "mapping", "closed", "pipe"), "path"),
    **dict.fromkeys(("connection", "unbound"), "address"),
}


def mend(losses: list[Loss]) -> list[dict[str, str]]:
    listed, disabled = [], set()
    for kind, descriptor, subject in losses:
        if kind == "appended":
            old_size, _, subject = subject.partition(" ")
            _drop_repeated_writes(descriptor, int(old_size))
        elif kind == "shared":
            _take_buffered(descriptor)
        elif kind in ("changed", "locked", "left"):
            disabled.add(subject)
        if kind in _SUBJECTS:
            listed.append({"kind": kind, _SUBJECTS[kind]: _relative(subject)})
    if disabled:
        _close_sqlite(disabled)
        _close_duckdb(disabled)
    return listed


def _drop_repeated_writes(descriptor: int, old_size: int) -> None:
    """What waited in a buffer at the snapshot may have been written by the cell taken back."""
    with suppress(OSError):
        if waiting := _take_buffered(descriptor):
            with open(f"/proc/self/fd/{descriptor}", "rb") as file:
                file.seek(old_size)
                if file.read(len(waiting)) != waiting:
                    os.write(descriptor, waiting)


def _take_buffered(descriptor: int) -> bytes:
    """Empties Python's buffers for a descriptor, without writing to its file."""
    kinds = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
    files = [each for each in gc.get_objects() if type(each) in kinds]
    inheritable = os.get_inheritable(descriptor)
    original = os.dup(descriptor)
    with open(os.memfd_create("buffered"), "rb") as sink:
        os.dup2(sink.fileno(), descriptor)
        try:
            for file in files:
                with suppress(OSError, ValueError):
                    if file.fileno() == descriptor:
                        file.flush()
        finally:
            os.dup2(original, descriptor, inheritable)
            os.close(original)
        return os.pread(sink.fileno(), os.fstat(sink.fileno()).st_size, 0)


def _close_sqlite(paths: set[str]) -> None:
    """A new connection would share the dead handles of one that is still open."""
    sqlite: Any = sys.modules.get("sqlite3")
    if sqlite is None:
        return
    for connection in [
        each for each in gc.get_objects() if issubclass(type(each), sqlite.Connection)
    ]:
        try:
            rows = sqlite.Connection.execute(connection, "PRAGMA database_list").fetchall()
            is_dead = any(tuple(row)[2] in paths for row in rows)
        except sqlite.Error as error:
            is_dead = "disk I/O error" in str(error)
        if is_dead:
            with suppress(sqlite.Error):
                connection.close()


def _close_duckdb(paths: set[str]) -> None:
    """DuckDB hands out the same stale database for as long as any connection to it is open."""
    duckdb: Any = sys.modules.get("duckdb")
    if duckdb is None:
        return
    # The collector does not track these, so find them through whatever refers to them.
    held = gc.get_referents(*gc.get_objects(), vars(sys.modules["__main__"]))
    found = {id(each): each for each in held if type(each) is duckdb.DuckDBPyConnection}

    def close_all() -> None:
        # Closing checkpoints and deletes the log by name, which would lose newer commits.
        if not snapshot.make_thread_read_only():
            return
        for connection in found.values():
            with suppress(duckdb.Error):
                rows = connection.cursor().execute("SELECT path FROM duckdb_databases()").fetchall()
                if any(path and os.path.realpath(path) in paths for (path,) in rows):
                    connection.close()

    closer = threading.Thread(target=close_all)
    closer.start()
    closer.join()


def _relative(path: str) -> str:
    with suppress(OSError):
        return path.removeprefix(os.getcwd() + "/")
    return path
