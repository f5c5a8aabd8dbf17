"""Describes the interpreter that runs it, as one line of JSON.

It must also parse and run on interpreters that are too old, so that the error can name them.
"""

import json
import os
import platform
import site
import sys
import sysconfig


def base_executable():  # type: () -> str
    executable = os.path.realpath(sys.executable)
    if sys.prefix != sys.base_prefix and executable.startswith(os.path.realpath(sys.prefix) + "/"):
        # A virtual environment that was made with copies.
        name = "python" + sysconfig.get_python_version() + sys.abiflags
        return os.path.realpath(os.path.join(sys.base_prefix, "bin", name))
    return executable


def site_folders():  # type: () -> list[str]
    folders = site.getsitepackages()
    if sys.prefix == sys.base_prefix:
        folders.insert(0, site.getusersitepackages())
    return folders


def distributions(folders):  # type: (list[str]) -> dict[str, str]
    found = {}  # type: dict[str, str]
    for folder in filter(os.path.isdir, folders):
        for entry in os.listdir(folder):
            stem, extension = os.path.splitext(entry)
            if extension in (".dist-info", ".egg-info"):
                name, _, version = stem.partition("-")
                found.setdefault(name.lower().replace("_", "-"), version)
    return found


def editable_projects(folders):  # type: (list[str]) -> list[str]
    """Source folders that setuptools' import hooks lead to, which are not on sys.path."""
    paths = []  # type: list[str]
    for folder in folders:
        site.addsitedir(folder)
    for name, module in list(sys.modules.items()):
        if name.startswith("__editable__"):
            for path in getattr(module, "MAPPING", {}).values():
                paths += [path, path + ".py"]
    return paths


def describe():  # type: () -> dict[str, object]
    description = {
        "implementation": platform.python_implementation(),
        "version": list(sys.version_info[:3]),
    }  # type: dict[str, object]
    if tuple(sys.version_info) < (3, 10):
        return description
    folders = site_folders()
    editable = editable_projects(folders)
    threading = "t" if sysconfig.get_config_var("Py_GIL_DISABLED") else ""
    description.update(
        executable=base_executable(),
        library_name="python" + sysconfig.get_python_version() + threading,
        base_prefix=os.path.realpath(sys.base_prefix),
        prefix=os.path.realpath(sys.prefix),
        site_folders=[os.path.realpath(folder) for folder in folders],
        import_paths=[path for path in sys.path + editable if os.path.exists(path)],
        distributions=distributions(sys.path),
    )
    return description


print("\n" + json.dumps(describe()))
