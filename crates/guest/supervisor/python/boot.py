"""Run with ``python -c``: imports the kernel from the sources that the supervisor sends.

The kernel is never on disk, so no cell can delete or change it, and it always matches the binary.
"""

import sys

# Until the kernel is loaded, a file in the workspace must not shadow the standard library.
sys.path.remove("")

import gc
import json
import os
from importlib.machinery import ModuleSpec
from types import ModuleType

# The control socket comes as standard input, until the kernel moves it.
CONTROL = 0


class EmbeddedModules:
    def __init__(self, sources: dict[str, str]) -> None:
        self.sources = sources

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        stem = name.replace(".", "/")
        for origin in (f"{stem}.py", f"{stem}/__init__.py"):
            if origin in self.sources:
                is_package = origin.endswith("/__init__.py")
                return ModuleSpec(name, self, origin=origin, is_package=is_package)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ and module.__spec__.origin
        origin = module.__spec__.origin
        exec(compile(self.sources[origin], f"<{origin}>", "exec"), vars(module))


def read(length: int) -> bytes:
    data = b""
    while len(data) < length:
        data += os.read(CONTROL, length - len(data)) or sys.exit(1)
    return data


def boot() -> None:
    # Imports make much that lasts and little garbage. The kernel turns collection on again.
    gc.disable()
    # The session is how the supervisor knows our children.
    os.setsid()
    lengths = [int.from_bytes(read(4), "little") for _ in range(2)]
    sources, library = json.loads(read(lengths[0])), read(lengths[1])
    sys.meta_path.insert(0, EmbeddedModules(sources))
    from takeback_kernel import snapshot

    # Before IPython is imported, since the library decides where objects lie.
    snapshot.load(library)
    from takeback_kernel.main import main

    main(CONTROL)


boot()
