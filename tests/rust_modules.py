"""Which modules of a crate import which, read from its source."""

import re
from collections import defaultdict

USE = re.compile(r"^\s*(?:pub(?:\(\w+\))? )?use ([^;]+);", re.MULTILINE)


def imports_between_siblings(source):
    """Maps each module under the folder `source` to the siblings that it, or a part of it, uses."""
    files = {module_of(path, source): code_of(path) for path in source.rglob("*.rs")}
    files = {module: code for module, code in files.items() if "tests" not in module}
    exported = {
        (*module, path[-1]): absolute(path, module, files)
        for module, code in files.items()
        for tree in re.findall(r"\bpub(?:\(\w+\))? use ([^;]+);", code)
        for path in leaves(tree)
    }
    graph = defaultdict(set)
    for module, code in files.items():
        used = [path for tree in USE.findall(code) for path in leaves(tree)]
        used += [path.split("::") for path in re.findall(r"\b(?:crate|super)(?:::\w+)+", code)]
        for path in used:
            target = defining_module(absolute(path, module, files), files, exported)
            for depth, (ours, theirs) in enumerate(zip(module, target, strict=False), 1):
                if ours != theirs:
                    graph["::".join(module[:depth])].add("::".join(target[:depth]))
                    break
    return graph


def module_of(path, source):
    parts = path.relative_to(source).with_suffix("").parts
    return parts[:-1] if parts[-1] == "mod" or parts in [("lib",), ("main",)] else parts


def code_of(path):
    """Without comments, and without the tests at its end."""
    return re.sub(r"//.*", "", re.split(r"#\[cfg\(test\)\]\s*mod \w+ \{", path.read_text())[0])


def leaves(tree):
    """`a::{b, c::d}` gives `a::b` and `a::c::d`, as lists."""
    prefixes, path = [[]], []
    for token in re.findall(r"\w+|[{},]", re.sub(r"\sas \w+", "", tree) + ","):
        if token == "{":
            prefixes.append(prefixes[-1] + path)
        elif token in ",}":
            if path:
                yield prefixes[-1] + path
            if token == "}":
                prefixes.pop()
        else:
            path = [*path, token]
            continue
        path = []


def absolute(path, module, files):
    """From the crate's root. A path into another crate gives the root itself."""
    if path[0] == "crate":
        module = ()
    elif path[0] not in ("self", "super") and (*module, path[0]) not in files:
        return ()
    module = module[: len(module) - path.count("super")]
    return (*module, *(name for name in path if name not in ("crate", "self", "super")))


def defining_module(path, files, exported):
    """Follows `pub use`, behind which a circle could otherwise hide."""
    for length in range(len(path), 0, -1):
        if path[:length] in files:
            return path[:length]
        if path[:length] in exported:
            return defining_module(exported[path[:length]], files, exported)
    return ()
