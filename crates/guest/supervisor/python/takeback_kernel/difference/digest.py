"""A digest of any value, comparable between clones of one process.

Clones share addresses and the hash seed, so where a value cannot be taken apart, its identity
will do.
"""

import hashlib
import pickle
from contextlib import suppress
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from ..variables import short


def digest(value: Any) -> bytes:
    hasher = hashlib.sha1(usedforsecurity=False)
    pickler = _Pickler(
        SimpleNamespace(write=hasher.update),
        protocol=5,
        buffer_callback=lambda buffer: hasher.update(buffer.raw()),
    )
    try:
        pickler.dump(value)
    except Exception:
        hasher.update(f"{id(value)} {short(value)}".encode(errors="replace"))
    return hasher.digest()


def attributes(value: Any) -> dict[str, Any]:
    if isinstance(value, ModuleType):
        # Importing adds submodules and fills private caches, and neither is the user's doing.
        public = ((name, item) for name, item in list(vars(value).items()) if name[:1] != "_")
        return {name: item for name, item in public if not isinstance(item, ModuleType)}
    with suppress(TypeError):
        return {str(name): item for name, item in vars(value).items() if name != "__slotnames__"}
    return {}


class _Pickler(pickle.Pickler):
    """Writes something for every value. Nothing ever loads it."""

    def reducer_override(self, value: Any) -> Any:
        if value is _opaque:
            return NotImplemented
        if isinstance(value, ModuleType):
            return _opaque, (id(value),), [(k, id(v)) for k, v in attributes(value).items()]
        if isinstance(value, type | FunctionType):
            return (
                _opaque,
                (id(value),),
                _contents(value) if value.__module__ == "__main__" else None,
            )
        if isinstance(value, CellType):
            with suppress(ValueError):
                return _opaque, (), [value.cell_contents]
        with suppress(Exception):
            if isinstance(reduced := value.__reduce_ex__(5), tuple):
                return reduced
        frame = getattr(value, "gi_frame", None) or getattr(value, "cr_frame", None)
        state = (frame.f_lasti, dict(frame.f_locals)) if frame else attributes(value)
        return _opaque, (id(value), short(value)), state


def _contents(value: Any) -> Any:
    if isinstance(value, type):
        return attributes(value)
    return id(value.__code__), value.__defaults__, value.__closure__, vars(value)


def _opaque(*facts: object) -> None:
    """Stands in a pickle for whatever cannot be pickled."""
