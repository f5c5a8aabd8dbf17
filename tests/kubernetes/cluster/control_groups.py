"""Control groups for the cluster, below this process's own, so that its limits still hold."""

import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

ROOT = Path("/sys/fs/cgroup")


@contextmanager
def private() -> Iterator[Callable[[], None]]:
    """Yields a function that moves its caller into the new groups."""
    if (ROOT / "cgroup.controllers").exists():
        raise RuntimeError("the test cluster needs a machine with version 1 control groups")
    groups = [own / f"takeback-cluster-{os.getpid()}" for _, own in hierarchies()]

    def enter() -> None:
        for group in groups:
            (group / "cgroup.procs").write_text("0")

    try:
        for group in groups:
            group.mkdir()
            for name in ["cpuset.cpus", "cpuset.mems"]:
                if (group / name).exists():
                    (group / name).write_text((group.parent / name).read_text())
        yield enter
    finally:
        for group in groups:
            for folder, _, _ in os.walk(group, topdown=False):
                os.rmdir(folder)


def mount_as_root() -> None:
    """Inside a new cgroup namespace, shows the private groups as if they were the machine's."""
    found = hierarchies()
    subprocess.run(["umount", "--recursive", ROOT], check=True)
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", ROOT], check=True)
    for controllers, folder in found:
        folder.mkdir()
        subprocess.run(["mount", "-t", "cgroup", "-o", controllers, "cgroup", folder], check=True)


def hierarchies() -> list[tuple[str, Path]]:
    """Each hierarchy's controllers, and the folder of this process's group in it."""
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    return [
        (controllers, ROOT / controllers.removeprefix("name=") / group.lstrip("/"))
        for _, controllers, group in lines
        if controllers
    ]
