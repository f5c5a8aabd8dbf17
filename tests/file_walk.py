"""The walk of `bench.model` with work on files, beside a model of the workspace."""

import copy
import os

from bench.model import Session, Walk

# The model maps a path to a bytearray, which hard links share, or to a symlink's target.
# These two keys hold the folder's present name, and the file that the kernel has mapped.
FOLDER, MAPPED = "#folder", "#mapped"
IMPORTS = "import mmap, os, pathlib, subprocess; P = pathlib.Path\n"


class FileWalk(Walk):
    def __init__(self, agent, random, workspace):
        super().__init__(agent, random)
        # A cell that is stopped at a random moment has no one right effect on files.
        for action in (self.timeout, self.cancel, self.fork, self.close):
            self.weights[action] = 0
        self.workspace, self.file_code, self.operations = workspace, "", set()
        self.files = Session({FOLDER: "d"})
        (workspace / "d").mkdir()

    def step(self):
        super().step()
        found, expected = self.found(), self.expected()
        assert found == expected, [n for n in found | expected if found.get(n) != expected.get(n)]

    def cell(self, session):
        self.files.move_to(self.work())
        super().cell(session)

    def exception(self, session):
        self.files.move_to(self.work())
        super().exception(session)

    def taken_back(self, session, fault, **options):
        tree = self.work()
        if self.random.random() < 0.7:
            options["on_error"] = "rollback_files"
        else:
            self.files.present = unmapped(tree)
        super().taken_back(session, fault, **options)

    def succeeds(self, tool, **arguments):
        with_files = tool in ("undo", "restore_snapshot") and self.random.random() < 0.8
        if not super().succeeds(tool, **arguments, **({"files": True} if with_files else {})):
            return False
        files, kept = self.files, unmapped(self.files.present)
        if tool == "undo":
            steps = arguments["steps"]
            files.present = files.steps[-steps] if with_files else kept
            del files.steps[-steps:]
        elif tool == "save_snapshot":
            files.named[arguments["name"]] = files.present
        elif tool in ("restore_snapshot", "reset"):
            files.move_to(files.named[arguments["name"]] if with_files else kept)
        return True

    def execute(self, code, **options):
        before, self.file_code = self.file_code, ""
        return super().execute(before + code, **options)

    def work(self):
        """Prepares file operations for the next cell, and returns the tree that they will leave."""
        tree = copy.deepcopy(self.files.present)
        lines = [self.operate(tree) for _ in range(self.random.randrange(5))]
        self.file_code = IMPORTS + "".join(f"{line}\n" for line in lines)
        return tree

    def operate(self, tree):
        choice, folder = self.random.choice, tree[FOLDER]
        paths = ["p", "q", "r", f"{folder}/p", f"{folder}/q"]
        files = [path for path in paths if isinstance(tree.get(path), bytearray)]
        free = [path for path in paths if path not in tree]
        kinds = ["move folder", *["write"] * 2 * bool(free), *["symlink"] * bool(free)]
        kinds += ["delete"] * (len(free) < len(paths))
        if files:
            kinds += ["overwrite", "append", "truncate", "rename", *["link"] * bool(free)]
            path = choice(files)
            kinds += ["mmap", "keep mapped"] * bool(tree[path])
        kinds += ["write mapped"] * 3 * bool(tree.get(MAPPED))
        kind, text, size = choice(kinds), choice("uvwxyz"), choice([0, 1, 3, 3, 5000, 300_000])
        data, shell = text.encode() * size, None
        literal, source = f"b'{text}' * {size}", f"head -c {size} /dev/zero | tr '\\0' {text}"

        if kind in ("write", "overwrite"):
            path = choice(free) if kind == "write" else path
            tree.setdefault(path, bytearray())[:] = data
            code, shell = f"P('{path}').write_bytes({literal})", f"{source} > {path}"
        elif kind == "append":
            tree[path] += data
            code, shell = (
                f"with open('{path}', 'ab') as f: f.write({literal})",
                f"{source} >> {path}",
            )
        elif kind == "truncate":
            tree[path][:] = tree[path][:size].ljust(size, b"\0")
            code, shell = f"os.truncate('{path}', {size})", f"truncate -s {size} {path}"
        elif kind == "rename":
            target = choice(
                [other for other in paths if tree.get(other) is not tree[path]] or [path]
            )
            tree[target] = tree.pop(path)
            code = f"os.rename('{path}', '{target}')"
            shell = f"mv {path} {target}" if path != target else None
        elif kind == "link":
            tree[target := choice(free)] = tree[path]
            code, shell = f"os.link('{path}', '{target}')", f"ln {path} {target}"
        elif kind == "symlink":
            tree[path := choice(free)] = text
            code, shell = f"os.symlink('{text}', '{path}')", f"ln -s {text} {path}"
        elif kind == "delete":
            del tree[path := choice([path for path in paths if path in tree])]
            code, shell = f"os.remove('{path}')", f"rm {path}"
        elif kind == "move folder":
            tree[FOLDER] = target = "e" if folder == "d" else "d"
            for path in [path for path in tree if "/" in path]:
                tree[target + path[1:]] = tree.pop(path)
            code, shell = f"os.rename('{folder}', '{target}')", f"mv {folder} {target}"
        elif kind == "mmap":
            tree[path][-1:] = text.encode()
            code = f"with open('{path}', 'r+b') as f, mmap.mmap(f.fileno(), 0) as v: v[-1:] = b'{text}'"
        elif kind == "keep mapped":
            tree[MAPPED] = tree[path]
            code = f"with open('{path}', 'r+b') as f: mapped = mmap.mmap(f.fileno(), 1)"
        else:
            tree[MAPPED][:1] = text.encode()
            code = f"mapped[:1] = b'{text}'"

        if not any(tree.get(MAPPED) is entry for path, entry in tree.items() if path != MAPPED):
            tree.pop(MAPPED, None)
        in_shell = shell is not None and self.random.random() < 0.4
        self.operations.add((kind, in_shell))
        return f"subprocess.run({shell!r}, shell=True, check=True)" if in_shell else code

    def expected(self):
        tree = self.files.present
        entries = {path: entry for path, entry in tree.items() if path not in (FOLDER, MAPPED)}
        return {tree[FOLDER]: None} | describe(entries, lambda path: id(tree[path]))

    def found(self):
        entries, folders = {}, {}
        for path in [*self.workspace.glob("[a-z]*"), *self.workspace.glob("[a-z]*/*")]:
            name = str(path.relative_to(self.workspace))
            if path.is_dir():
                folders[name] = None
            else:
                entries[name] = os.readlink(path) if path.is_symlink() else path.read_bytes()
        return folders | describe(entries, lambda path: (self.workspace / path).lstat().st_ino)


def unmapped(tree):
    """Once memory has gone back without the files, the model no longer knows what is mapped."""
    return {path: entry for path, entry in tree.items() if path != MAPPED}


def describe(entries, identity):
    """Each file's bytes, with all of its names."""
    return {
        path: entry
        if isinstance(entry, str)
        else (bytes(entry), sorted(other for other in entries if identity(other) == identity(path)))
        for path, entry in entries.items()
    }
