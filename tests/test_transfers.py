"""upload_file, download_file and read_file."""

import os

import pytest
from conftest import eventually


@pytest.fixture
def host(tmp_path):
    folder = tmp_path / "host"
    folder.mkdir()
    return folder


@pytest.fixture
def agent(launch, host):
    return launch("--allowed-dir", host)


@pytest.mark.parametrize("size", [0, 1, 3_000_001])
def test_a_file_goes_in_and_comes_out_whole(agent, host, size):
    data = os.urandom(size)
    (host / "in ü.bin").write_bytes(data)
    agent.ok("upload_file", relpath="new/folder/x", local_path=str(host / "in ü.bin"))
    assert agent.run("len(open('/app/new/folder/x', 'rb').read())") == str(size)
    agent.ok("download_file", relpath="/app/new/folder/x", local_path=str(host / "a/b/out"))
    assert (host / "a/b/out").read_bytes() == data
    assert os.listdir(host / "a/b") == ["out"]


def test_errors_name_the_path(agent, host, tmp_path):
    (host / "file").write_text("x")
    (tmp_path / "secret").write_text("x")
    (host / "link").symlink_to(tmp_path / "secret")
    (host / "dangling").symlink_to(tmp_path / "new")
    os.mkfifo(host / "pipe")
    agent.run(
        "import os; open('file', 'w').close(); os.mkdir('folder'); os.mkfifo('pipe')\n"
        "os.symlink('/etc/passwd', 'out'); os.symlink('/tmp', 'tmp'); os.symlink('/proc/1/fd/0', 'stream')"
    )
    outside = "Path '{}' is not within allowed directories for {}"
    for tool, relpath, local, expected in [
        ("upload", "x", tmp_path / "secret", outside.format(tmp_path / "secret", "upload")),
        ("upload", "x", host / "../secret", outside.format(host / "../secret", "upload")),
        ("upload", "x", host / "link", outside.format(host / "link", "upload")),
        ("upload", "x", host / "none", f"File not found: {host / 'none'}"),
        ("upload", "x", host, f"Not a file: {host}"),
        ("upload", "x", host / "pipe", f"Not a file: {host / 'pipe'}"),
        ("upload", "../x", host / "file", outside.format("../x", "upload")),
        ("upload", "tmp/x", host / "file", outside.format("tmp/x", "upload")),
        ("upload", "folder", host / "file", "Not a file: folder"),
        ("download", "file", host / "dangling", outside.format(host / "dangling", "download")),
        ("download", "file", host, f"Not a file: {host}"),
        ("download", "none", host / "new/x", "File not found: none"),
        ("download", "folder", host / "x", "Not a file: folder"),
        ("download", "pipe", host / "x", "Not a file: pipe"),
        ("download", "out", host / "x", outside.format("out", "download")),
        ("download", "stream", host / "x", outside.format("stream", "download")),
        ("download", "/etc/passwd", host / "x", outside.format("/etc/passwd", "download")),
    ]:
        assert expected in agent.error(f"{tool}_file", relpath=relpath, local_path=str(local))
    assert sorted(os.listdir(host)) == ["dangling", "file", "link", "pipe"]


def test_by_default_hidden_paths_in_the_home_folder_are_refused(launch, tmp_path):
    home = tmp_path / "home"
    (home / ".ssh").mkdir(parents=True)
    (home / ".ssh/key").write_text("secret")
    (home / "data.csv").write_text("a")
    agent = launch(environment={"HOME": str(home)})
    agent.ok("upload_file", relpath="x", local_path="~/data.csv")
    assert "Hidden paths" in agent.error("upload_file", relpath="x", local_path="~/.ssh/key")
    assert "Hidden paths" in agent.error("download_file", relpath="x", local_path="~/.bashrc")
    ours = os.environ["XDG_DATA_HOME"] + "/takeback/x"
    assert "belongs to takeback" in agent.error("download_file", relpath="x", local_path=ours)


@pytest.mark.parametrize("tool", ["upload_file", "download_file"])
def test_a_cancelled_transfer_leaves_the_old_target_whole(agent, host, workspace, tool):
    source, target = (host, workspace) if tool == "upload_file" else (workspace, host)
    agent.run("pass")
    with open(source / "f", "wb") as file:
        file.truncate(20 << 30)
    (target / "f").write_text("old")
    call = agent.start(tool, relpath="f", local_path=str(host / "f"))
    eventually(lambda: list(target.glob(".takeback-*load-*")))
    call.cancel()
    eventually(lambda: not list(target.glob(".takeback-*load-*")))
    assert (target / "f").read_text() == "old"
    (source / "f").unlink()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_text_is_read_in_pages(launch, workspace, encoding, newline):
    text = "é😀" * 70 + "\n" + "".join(f"line {n}\n" for n in range(30))
    (workspace / "t").write_text(text, encoding, newline=newline)
    agent, pages, offset = launch("--max-output", "101"), [], 0
    while "use offset=" in (page := agent.ok("read_file", relpath="t", offset=offset).text):
        page, _, footer = page.rpartition("\n")
        pages.append(page)
        offset = int(footer.rpartition("=")[2].rstrip(".]"))
    assert len(pages) > 3 and "".join(pages) + page == text


@pytest.mark.parametrize("encoding", ["windows-1252", "latin-1", "utf_16_be", "shift_jis"])
def test_an_encoding_is_named_and_never_guessed(launch, workspace, encoding):
    text = "a" + ("日本語" if encoding == "shift_jis" else "Zoé,Orléans") * 20
    (workspace / "t").write_text(text, encoding)
    agent = launch("--max-output", "100")
    unnamed = agent.call("read_file", relpath="t")
    assert "encoding" in (unnamed.text if unnamed.is_error else unnamed.notes)

    first = agent.ok("read_file", relpath="t", encoding=encoding)
    page, _, footer = first.text.partition("\n")
    offset = int(footer.rpartition("=")[2].rstrip(".]"))
    second = agent.ok("read_file", relpath="t", encoding=encoding, offset=offset)
    assert text.startswith(page + second.text.partition("\n")[0])
    assert first.notes == second.notes == ""
    assert "'klingon' is not known" in agent.error("read_file", relpath="t", encoding="klingon")


def test_read_file_refuses_what_it_cannot_show(agent, workspace):
    (workspace / "binary").write_bytes(bytes(9))
    (workspace / "short").write_text("abc")
    assert "neither text nor an image" in agent.error("read_file", relpath="binary")
    assert "has only 3 bytes" in agent.error("read_file", relpath="short", offset=4)
    assert agent.error("read_file", relpath="none") == "File not found: none"
