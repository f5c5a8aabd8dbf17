"""A save outlives a power cut. `scripts/test-resuming reboot` prepares the machine's files."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
from conftest import BINARY

from bench.wire import Wire

BUILD = """
import sqlite3
from concurrent.futures import ThreadPoolExecutor
import numpy as np
x = np.arange(10**6); numbers = iter(range(9)); next(numbers)
pool = ThreadPoolExecutor(2); pool.submit(x.sum).result()
db = sqlite3.connect("t.db"); db.executescript("create table t (n); insert into t values (7)")
"""
USE = "int(pool.submit(x.sum).result()), next(numbers), db.execute('select * from t').fetchall()"


@pytest.fixture
def disk(tmp_path):
    tree, disk = Path(os.environ["TAKEBACK_TREE"]), tmp_path / "disk"
    shutil.copy(Path(__file__).with_name("init"), tree / "init")
    (tree / "takeback").unlink(missing_ok=True)
    subprocess.run(["strip", "-o", tree / "takeback", BINARY], check=True)
    subprocess.run(["mke2fs", "-q", "-t", "ext4", "-d", tree, disk, "8G"], check=True)
    yield disk
    disk.unlink()


@contextmanager
def boot(disk):
    """Ends by cutting the power, so what the machine has not flushed is lost."""
    console = disk.with_name("console")
    command = ["qemu-system-x86_64", "-nodefaults", "-display", "none", "-no-reboot", "-m", "2G"]
    command += ["-cpu", "Nehalem", "-kernel", os.environ["TAKEBACK_LINUX"]]
    command += ["-append", "root=/dev/nvme0n1 rootwait rw init=/init console=ttyS0 quiet panic=-1"]
    command += ["-drive", f"file={disk},if=none,id=disk,format=raw,cache=unsafe"]
    command += ["-device", "nvme,drive=disk,serial=1"]
    command += ["-serial", f"file:{console}", "-serial", "stdio"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as machine:
        try:
            boot_id = machine.stdout.readline()
            yield boot_id, Wire(machine.pid, machine.stdin, machine.stdout)
        finally:
            machine.kill()
            print(console.read_text())


def test_a_session_resumes_after_a_power_cut(disk):
    with boot(disk) as (first_boot, server):
        server.run(BUILD)
        server.call("save_session", name="work")
    with boot(disk) as (second_boot, server):
        assert second_boot != first_boot
        server.call("resume_session", name="work")
        assert "State restored" in server.run(f"{USE}; __import__('os').abort()", fails=True)
        assert server.run(USE) == "(499999500000, 1, [(7,)])"
