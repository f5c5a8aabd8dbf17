"""`/directories`, which moves a folder as a `.tar.gz`."""

import gzip
import io
import os
import random
import re
import tarfile

import pytest
from operators import Operator, when

FILES = {
    "a.txt": b"one",
    "empty": b"",
    "deep/é/" + "long" * 40: b"x" * 512,
    "deep/random.bin": random.Random(1).randbytes(1_200_001),
}


@pytest.fixture
def server(serve, workspace):
    return serve("--workspace", workspace, "--max-upload", "4M")


def pack(files, links=()):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
        for name in links:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = tarfile.SYMTYPE, ".."
            archive.addfile(member)
    return buffer.getvalue()


def unpack(response):
    with tarfile.open(fileobj=io.BytesIO(response.raise_for_status().content)) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def test_each_file_that_an_archive_replaces_is_set_aside(server):
    server.request("POST", "/directories/d", content=pack({"a": b"old", "b": b"same"}))
    sent = server.request("POST", "/directories/d", content=pack({"a": b"new", "b": b"same"}))
    [(name, copy)] = sent.json()["set_aside"].items()
    assert (name, server.request("GET", f"/files/{copy}").text) == ("a", "old")


def test_a_folder_goes_in_and_comes_out(server, workspace):
    (workspace / "data").mkdir()
    (workspace / "data/there").write_text("before")
    sent = server.request("POST", "/directories/data", content=pack(FILES) + bytes(999)).json()
    assert (sent["files"], sent["left_out"]) == (4, [])
    assert {name: (workspace / "data" / name).read_bytes() for name in FILES} == FILES

    got = server.request("GET", "/directories/data")
    assert unpack(got) == {**FILES, "there": b"before"}
    assert got.headers["Content-Disposition"] == 'attachment; filename="data.tar.gz"'
    assert "data/a.txt" in unpack(server.request("GET", "/directories/"))
    for path in ("missing", "data/a.txt"):
        assert server.request("GET", f"/directories/{path}").status_code == 404


def test_what_is_no_file_is_left_out_and_named(server, workspace, tmp_path):
    sent = server.request("PUT", "/directories/d", content=pack({"./a": b"1"}, links=["up"]))
    assert sent.json()["left_out"] == ["up"] and os.listdir(workspace / "d") == ["a"]

    (tmp_path / "private").write_text("private")
    (workspace / "d/out, é").symlink_to(tmp_path / "private")
    os.mkfifo(workspace / "d/pipe")
    got = server.request("GET", "/directories/d")
    assert unpack(got) == {"a": b"1"}
    assert set(got.headers["Takeback-Left-Out"].split(", ")) == {"out%2C%20%C3%A9", "pipe"}
    assert server.request("GET", "/directories/..%2F").status_code == 403


def test_a_bad_archive_writes_nothing(server, workspace):
    whole = pack(FILES)
    for content, status, cause in [
        (b"", 400, ".tar.gz"),
        (b"plain text, and long enough for a header", 400, ".tar.gz"),
        (whole[:-100], 400, ".tar.gz"),
        (gzip.compress(gzip.decompress(whole)[:100_000]), 400, ".tar.gz"),
        (pack({"a": b"1", "../b": b"2"}), 400, "no path inside"),
        (pack({"a": b"1", "/app/b": b"2"}), 400, "no path inside"),
        (pack({"a": b"1", "zeros": bytes(5 << 20)}), 413, "--max-upload"),
    ]:
        response = server.request("POST", "/directories/d", content=content)
        assert (response.status_code, cause in response.text) == (status, True), response.text
    assert not (workspace / "d").exists() and not (workspace / "b").exists()


def test_a_folder_that_is_too_large_is_not_sent(server, workspace):
    (workspace / "large").write_bytes(bytes(5 << 20))
    assert server.request("GET", "/directories/").status_code == 413


def test_the_policy_judges_each_file_and_asks_once(serve, workspace, tmp_path):
    operator, private = Operator(tmp_path), when("args.relpath", "regex", "^d/private")
    upload = {"deny_if": private, "approve_if": when("args.relpath", "regex", "txt$")}
    operator.write(tools={"upload_file": upload, "download_file": {"deny_if": private}})
    server = serve("--workspace", workspace, *operator.flags)

    def send(*names):
        return server.request("POST", "/directories/d", content=pack(dict.fromkeys(names, b"")))

    assert send("a", "./private/b").status_code == 403
    operator.approvals("approve", re.search(r"approve (\w+)", send("a.txt", "b.txt").text)[1])
    assert not (workspace / "d").exists()
    assert send("a.txt", "b.txt").is_success
    assert len(unpack(server.request("GET", "/directories/d"))) == 2
    (workspace / "d/private").touch()
    for folder in ("d", ""):
        assert server.request("GET", f"/directories/{folder}").status_code == 403
    decisions = [decision for (decision,) in operator.log("decision")]
    assert decisions == ["deny", "ask", "allow", "allow", "deny", "deny"]
