"""Whatever takeback replaces is set aside first, and stays until someone asks for its removal."""

import json
import os
import platform
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
from conftest import ADA, BINARY, BO, eventually

from bench.client import connect, stdio

DAY = 24 * 60 * 60
FSYNC = {"x86_64": 74, "aarch64": 82}[platform.machine()]

# Runs a command for which every `fsync` fails, as on a disk that is dying.
WITHOUT_FSYNC = f"""
import ctypes, os, struct, sys
fsync, EIO = {FSYNC}, 5
rules = [(0x20, 0, 0, 0), (0x15, 0, 1, fsync), (6, 0, 0, 0x50000 | EIO), (6, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
prctl = ctypes.CDLL(None).prctl
assert prctl(38, 1, 0, 0, 0) == prctl(22, 2, struct.pack("HP", 4, ctypes.addressof(code))) == 0
os.execv(sys.argv[1], sys.argv[1:])
"""


@pytest.fixture
def data(tmp_path, monkeypatch):
    """A data folder of this test's own, for the tests that look into it or clean it."""
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    return tmp_path / "data/takeback"


@pytest.fixture
def host(tmp_path):
    (tmp_path / "host").mkdir()
    (tmp_path / "host/a.txt").write_text("the host's")
    return tmp_path / "host"


@pytest.fixture
def agent(launch, host, workspace):
    (workspace / "a.txt").write_text("the workspace's")
    return launch("--allowed-dir", host)


def copy_in(text):
    return Path(re.search(r"set aside in (\S+)", text)[1])


def clean_up(*flags):
    """With no Docker in reach, so that it leaves the daemon alone."""
    environment = {**os.environ, "PATH": "/nowhere"}
    return subprocess.check_output([BINARY, "cleanup", *flags], env=environment, text=True)


def backdate(*paths, days):
    for path in paths:
        os.utime(path, (time.time() - days * DAY,) * 2)


def on_a_small_disk(folder, size, workspace, host):
    """A server for which `folder` is a file system of that size."""
    mount = f'mount -t tmpfs -o size={size} small "$0" && exec "$@"'
    small_disk = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", mount, folder]
    flags = ["--python", sys.executable, "--workspace", workspace, "--allowed-dir", host]
    return stdio([*small_disk, BINARY, "mcp", *flags, "--sandbox", "none"])


def one_session(code):
    with connect(stdio([BINARY, "mcp", "--python", sys.executable])) as agent:
        agent.run(code)


def test_a_download_sets_the_hosts_file_aside_where_no_cell_sees_it(agent, host):
    (host / "a.txt").chmod(0o600)
    transfer = {"relpath": "a.txt", "local_path": str(host / "a.txt")}
    copy = copy_in(agent.ok("download_file", **transfer).text)
    assert (host / "a.txt").read_text() == "the workspace's"
    assert (copy.read_text(), copy.stat().st_mode & 0o777) == ("the host's", 0o600)
    assert os.listdir(host) == ["a.txt"]

    assert "FileNotFoundError" in agent.fail(f"open('{copy}')")
    assert "not within allowed" in agent.error("read_file", relpath=str(copy))
    assert "belongs to takeback" in agent.error("upload_file", relpath="b", local_path=str(copy))
    assert "set aside" not in agent.ok("download_file", **transfer).text


def test_an_upload_sets_the_workspaces_file_aside(agent, host, workspace):
    transfer = {"relpath": "a.txt", "local_path": str(host / "a.txt")}
    copy = copy_in(agent.ok("upload_file", **transfer).text)
    assert (workspace / "a.txt").read_text() == "the host's"
    assert copy.read_text() == agent.run(f"print(open('{copy}').read())") == "the workspace's"
    assert "not within allowed" in agent.error("upload_file", **transfer | {"relpath": str(copy)})

    assert "set aside" not in agent.ok("upload_file", **transfer).text
    assert "set aside" not in agent.ok("upload_file", **transfer | {"relpath": "new"}).text
    assert list(copy.parent.parent.iterdir()) == [copy.parent]


def test_a_put_sets_the_old_file_aside_for_its_own_grant(serve, token_file):
    server = serve("--token-file", token_file)
    assert "set_aside" not in server.request("PUT", "/files/a", ADA, content=b"old").json()
    copy = server.request("PUT", "/files/a", ADA, content=b"new").json()["set_aside"]
    assert server.request("GET", f"/files/{copy}", ADA).text == "old"
    assert server.request("DELETE", f"/files/{copy}", ADA).status_code == 403
    assert server.request("GET", f"/files/{copy}", BO).status_code == 403
    with server.connect(BO) as other:
        assert "FileNotFoundError" in other.fail(f"open('{copy}')")


def test_an_export_sets_the_old_file_aside(cad, tmp_path):
    cad.execute("show(Box(1, 2, 3), 'box')")
    for folder, name in [(cad.workspace, "drawn.stl"), (tmp_path, str(tmp_path / "drawn.stl"))]:
        (folder / "drawn.stl").write_text("drawn by hand")
        assert copy_in(cad.ok("export", filename=name).notes).read_text() == "drawn by hand"
        assert (folder / "drawn.stl").read_bytes() != b"drawn by hand"


def test_a_restore_keeps_links_modes_and_times_but_no_copy_of_what_survives(agent, workspace):
    agent.run("import os; open('b.txt', 'w').write('same')")
    agent.run(
        "os.rename('a.txt', 'moved'); open('b.txt', 'w').write('same'); os.symlink('/etc', 'link')\n"
        "os.mkdir('bin'); open('bin/run', 'w').write('exit'); os.chmod('bin/run', 0o755)\n"
        "os.utime('bin/run', (1000, 1000))"
    )
    folder = copy_in(agent.ok("undo", files=True).text)
    assert sorted(os.listdir(folder)) == ["bin", "link"]
    assert os.readlink(folder / "link") == "/etc"
    found = (folder / "bin/run").stat()
    assert (found.st_mode & 0o777, found.st_mtime) == (0o755, 1000)
    assert "not within allowed" in agent.error("read_file", relpath=f"{folder}/link/passwd")


def test_the_next_server_on_a_workspace_shows_its_earlier_copies(agent, launch):
    agent.run("open('out.txt', 'w').write('results')")
    folder = copy_in(agent.ok("undo", files=True).text)
    assert launch().ok("read_file", relpath=f"{folder}/out.txt").text == "results"


def test_no_file_is_changed_before_the_journal_and_the_copies_are_flushed(host, workspace):
    flags = ["--python", sys.executable, "--workspace", workspace, "--allowed-dir", host]
    with connect(stdio([BINARY, "mcp", *flags])) as agent:
        agent.run("open('a.txt', 'w').write('first')")
    with connect(stdio([sys.executable, "-c", WITHOUT_FSYNC, BINARY, "mcp", *flags])) as agent:
        for tool in ("upload_file", "download_file"):
            text = agent.error(tool, relpath="a.txt", local_path=str(host / "a.txt"))
            assert "could not be set aside: Input/output error" in text
        assert (host / "a.txt").read_text() == "the host's"
        # A new name needs no copy, so this one waits for the journal alone.
        agent.run("import os; os.rename('a.txt', 'b.txt')")
        assert "not taken back: Input/output error" in agent.ok("undo", files=True).text
        assert (workspace / "b.txt").read_text() == "first"


def test_on_a_full_disk_nothing_changes_and_the_error_names_the_file(workspace, host):
    with connect(on_a_small_disk(workspace, "4m", workspace, host)) as agent:
        agent.run("import os; x = 1; open('a', 'w').write('old')")
        agent.ok("save_snapshot", name="s")
        code = "x = 2; open('a', 'w').write('new'); open('filler', 'wb').write(bytes(5 << 20))"
        assert "No space left" in agent.fail(code)
        for tool, arguments in [("undo", {}), ("restore_snapshot", {"name": "s"})]:
            text = agent.error(tool, files=True, **arguments)
            assert text.startswith("Nothing was changed.") and "set aside: filler (" in text
        text = agent.error("upload_file", relpath="up", local_path=str(host / "a.txt"))
        assert text.startswith("Cannot write up: No space left") and "/proc" not in text

        assert agent.run("os.remove('filler'); x, open('a').read()") == "(2, 'new')"
        agent.ok("undo", steps=2, files=True)
        assert agent.run("x, open('a').read()") == "(1, 'old')"


def test_a_file_stays_if_the_data_folder_has_no_room_for_its_copy(data, workspace, host):
    (data / "set-aside").mkdir(parents=True)
    (workspace / "large").write_bytes(bytes(2 << 20))
    with connect(on_a_small_disk(data / "set-aside", "1m", workspace, host)) as agent:
        text = agent.error("upload_file", relpath="large", local_path=str(host / "a.txt"))
        assert "could not be set aside" in text and "left as it was" in text
        agent.run("open('large', 'ab').write(b'more')")
        assert "set aside: large (2M)" in agent.error("undo", files=True)
        assert (workspace / "large").read_bytes() == bytes(2 << 20) + b"more"


def test_a_journal_of_format_1_and_copies_in_the_workspace_still_open(launch, workspace):
    """As an earlier release left them, killed while it took back `edited` and `made`."""
    old = workspace / ".takeback/set-aside/20261225-113000"
    work = workspace / ".takeback/work/0123456789abcdef0123456789abcdef"
    for folder in (old, work):
        folder.mkdir(parents=True)
    (old / "edited").write_text("the cell's")
    (old / "made").write_text("results")
    (workspace / "edited").write_text("half restored")
    (workspace / "deleted").write_text("brought back")

    def name(text):
        return {"Unix": list(text.encode())}

    def file(path, inode):
        backup = name(f"{old.relative_to(workspace)}/{path}")
        return {"file": {"inode": inode, "mode": 0o644, "modified": [1000, 0], "backup": backup}}

    entries = [
        [name("deleted"), "absent"],
        [name("edited"), file("edited", (workspace / "edited").stat().st_ino)],
        [name("made"), file("made", (old / "made").stat().st_ino)],
    ]
    (work / "journal.json").write_text(json.dumps({"format": 1, "entries": entries}))

    agent = launch()
    notes = agent.ok("execute_ipython_cell", code="1").notes
    assert "was interrupted, and has been reversed" in notes
    files = {path.name: path.read_text() for path in workspace.iterdir() if path.is_file()}
    assert files == {"edited": "the cell's", "made": "results"}
    kept = {path.name: path.read_text() for path in copy_in(notes).iterdir()}
    assert kept == {"edited": "half restored", "deleted": "brought back"}
    assert agent.ok("read_file", relpath=f"{old.relative_to(workspace)}/made").text == "results"


def test_cleanup_removes_copies_only_by_its_flag_and_their_age(data, agent, host):
    transfer = {"relpath": "a.txt", "local_path": str(host / "a.txt")}
    copies = [copy_in(agent.ok("download_file", **transfer).text)]
    for text in ("old", "recent"):
        agent.run(f"open('a.txt', 'w').write('{text}')")
        copies.append(copy_in(agent.ok("upload_file", **transfer).text))
    backdate(*(data / "set-aside/host").iterdir(), copies[1].parent, days=40)

    clean_up()
    clean_up("--workspaces", "0")
    assert [copy.exists() for copy in copies] == [True, True, True]
    assert f"Removed {copies[1].parent}" in clean_up("--set-aside", "30d")
    assert [copy.exists() for copy in copies] == [False, False, True]
    clean_up("--set-aside", "0")
    assert not copies[2].exists()

    agent.run("open('a.txt', 'w').write('later')")
    later = copy_in(agent.ok("upload_file", **transfer).text)
    assert agent.run(f"open('{later}').read()") == "'later'"


@pytest.mark.parametrize("name", ["notebook.ipynb", ".takeback/set-aside/20261225-113000/a"])
def test_a_default_workspace_stays_until_cleanup_is_asked(data, name):
    one_session(f"!mkdir -p $(dirname {name}); head -c 2048 /dev/zero > {name}")
    [kept] = (data / "workspaces").glob(f"*/{name}")
    clean_up()
    backdate(*(data / "workspaces").iterdir(), days=8)
    one_session("1")
    clean_up("--set-aside", "0", "--workspaces", "9d")
    assert kept.exists()
    assert "Removed" in clean_up("--workspaces", "7d")
    assert not kept.exists()


def test_the_doctor_gives_the_size_of_what_is_kept(data):
    for name, size in [("workspaces/a/b/c", 3 << 20), ("set-aside/host/b/c", 2 << 10)]:
        (data / name).parent.mkdir(parents=True)
        (data / name).write_bytes(bytes(size))
    command = [BINARY, "doctor", "--python", sys.executable, "--network", "none"]
    report = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    assert f"default workspaces hold 3M, and set-aside copies 2K, in {data}" in report


def test_serve_removes_old_workspaces_and_copies_if_asked(data, serve, token_file):
    server = serve("--token-file", token_file, "--keep-workspaces", "1s")
    with server.connect(ADA) as agent:
        agent.run("open('in-use', 'w').close()")
        session = agent.ok("new_session").json["session"]
        agent.run("open('ended', 'w').close()", session=session)
        [ended] = (data / "workspaces").glob("*/ended")
        agent.ok("close_session", session=session)
        old = data / "set-aside/host/20261225-113000"
        old.mkdir(parents=True)
        eventually(lambda: not ended.exists() and not old.exists())
        assert agent.run("open('in-use').read()") == "''"
