"""`takeback serve`: the file routes, and what is refused before it reaches a sandbox."""

import json
import random
import select
import socket
from contextlib import ExitStack
from email.message import Message
from urllib.parse import quote, unquote

import pytest
from conftest import ADA, BO, eventually

GUARDED = [("POST", "/mcp"), ("GET", "/files/a"), ("DELETE", "/files/a"), ("GET", "/metrics")]


def begin(server, target, *headers):
    """Sends only the head of a request."""
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    if server.token_file:
        headers = (*headers, f"Authorization: Bearer {server.token_file.read_text().strip()}")
    connection.sendall(
        "\r\n".join([f"{target} HTTP/1.1", "Host: localhost", *headers, "\r\n"]).encode()
    )
    return connection


def answer(connection):
    with connection, connection.makefile("rb") as stream:
        return stream.read().decode()


def test_no_token_or_a_wrong_one_is_401(serve, token_file):
    server = serve("--token-file", token_file)
    for header in ["", "Bearer", f"Bearer {ADA[:-1]}", f"Bearer ada:{ADA}", f"Basic {ADA}", ADA]:
        for method, path in GUARDED:
            response = server.request(
                method, path, headers={"Authorization": header} if header else {}
            )
            assert response.status_code == 401, (header, path)
            assert response.headers["WWW-Authenticate"].startswith("Bearer")
    assert server.request("GET", "/metrics", headers={"Authorization": f"bearer  {BO}"}).is_success
    assert server.request("GET", "/healthz").text == "ok\n"
    assert server.request("GET", "/", ADA).status_code == 404
    assert server.metrics(ADA)["sandboxes"] == 0


def test_host_and_origin_are_checked_on_every_route(serve):
    page = "https://app.example.com"
    server = serve("--allowed-host", "team.example.com", "--allowed-origin", page)
    for name, value in [
        ("Host", "other.example"),
        ("Origin", "http://other.example"),
        ("Origin", "null"),
    ]:
        for method, path in GUARDED:
            response = server.request(method, path, headers={name: value})
            assert response.status_code == 403 and f"--allowed-{name.lower()}" in response.text
    for headers in [{"Host": "Team.example.com:443"}, {"Origin": page}, {"Origin": server.url}]:
        assert server.request("GET", "/metrics", headers=headers).is_success

    asked = {"Origin": page, "Access-Control-Request-Headers": "authorization"}
    preflight = server.request("OPTIONS", "/mcp", headers=asked).headers
    assert preflight["Access-Control-Allow-Origin"] == page
    assert preflight["Access-Control-Allow-Headers"] == "authorization"


def test_a_file_goes_in_comes_out_and_is_deleted(serve):
    server, content = serve(), random.Random(1).randbytes(3_000_000)
    with server.connect() as agent:
        session = agent.ok("new_session").json["session"]
        path = f"/files/plots/a.PNG?session={session}"
        sent = server.request("POST", path, content=iter([content[:7], content[7:]]))
        assert sent.json() == {"relpath": "plots/a.PNG", "bytes": len(content)}
        assert agent.run("len(open('plots/a.PNG', 'rb').read())", session=session) == "3000000"

    got = server.request("GET", path)
    assert (got.content == content, got.headers["Content-Type"]) == (True, "image/png")
    assert got.headers["Content-Disposition"] == 'attachment; filename="a.PNG"'
    assert server.request("HEAD", path).headers["Content-Length"] == "3000000"
    assert server.request("GET", "/files/plots/a.PNG").status_code == 404
    assert server.request("DELETE", path).is_success
    for method in ("GET", "DELETE"):
        gone = server.request(method, path)
        assert gone.status_code == 404 and "File not found: plots/a.PNG" in gone.text


def test_a_file_name_stays_text_in_its_header(serve):
    server = serve()
    for name in ['a"; b=c.txt', "a\r\nSet-Cookie: b=c", "résumé 100%.csv", "a\\b+c?#"]:
        path = f"/files/{quote(name)}"
        assert server.request("POST", path).json() == {"relpath": name, "bytes": 0}
        response, message = server.request("GET", path), Message()
        header = message["Content-Disposition"] = response.headers["Content-Disposition"]
        assert [key for key, _ in message.get_params(header="Content-Disposition")] == [
            "attachment",
            "filename",
            "filename",
        ]
        assert unquote(header.partition("UTF-8''")[2]) == name
        assert "Set-Cookie" not in response.headers


def test_a_path_cannot_leave_the_workspace(serve, workspace, tmp_path):
    server, outside = serve("--workspace", workspace), tmp_path / "outside"
    outside.write_text("private")
    (workspace / "link").symlink_to(outside)
    (workspace / "up").symlink_to("..")
    for path in ["..%2Foutside", "%2e%2e/outside", quote(str(outside)), "link", "up/outside"]:
        for method in ("GET", "POST", "DELETE"):
            response = server.request(method, f"/files/{path}")
            assert response.status_code == 403 and "not within allowed" in response.text
    assert outside.read_text() == "private"


def test_a_request_that_makes_no_sense_names_its_fault(serve, workspace):
    server = serve("--workspace", workspace)
    (workspace / "folder").mkdir()
    for method, path, status, expected in [
        ("GET", "/files/", 400, "give a path"),
        ("GET", "/files/%ff", 400, "UTF-8"),
        ("GET", "/files/a%00", 400, "give a path"),
        ("GET", "/files/folder", 400, "Not a file"),
        ("POST", "/files/a?sesion=s-1", 400, "Unexpected `sesion`"),
        ("POST", "/files/a?session=s-1", 404, "Unknown session"),
        ("PATCH", "/files/a", 405, "Use GET"),
    ]:
        response = server.request(method, path)
        assert (response.status_code, expected in response.text) == (status, True), response.text
    assert "--data-binary" in server.request("POST", "/files/a", files={"file": b"1"}).text
    assert not (workspace / "a").exists()


def test_the_policy_covers_the_file_routes_for_each_grant(serve, token_file, tmp_path):
    policy, log = tmp_path / "policy.json", tmp_path / "audit.jsonl"
    private = {"path": "args.relpath", "op": "regex", "value": "private"}
    tools = {
        "upload_file": {
            "limits": [{"counter": "in", "window": "hour", "max": 1, "scope": "grant"}]
        },
        "download_file": {"deny_if": [{"conditions": [private], "on_deny": "Not that one."}]},
    }
    policy.write_text(json.dumps({"version": "1", "default": "deny", "tools": tools}))
    flags = ["--policy", policy, "--state-dir", tmp_path / "state", "--audit-log", log]
    server = serve("--token-file", token_file, *flags)

    assert server.request("POST", "/files/a", ADA, content=b"1").is_success
    again = server.request("POST", "/files/a", ADA, content=b"2")
    assert again.status_code == 429 and int(again.headers["Retry-After"]) > 0
    with server.connect(ADA) as agent:
        assert "Policy denied" in agent.error("upload_file", relpath="a", local_path="a")
    assert server.request("POST", "/files/a", BO).is_success
    assert "Policy denied: Not that one." in server.request("GET", "/files/%70rivate", ADA).text
    assert server.request("DELETE", "/files/a", ADA).status_code == 403
    assert server.request("GET", "/files/a", ADA).text == "1"

    entries = [json.loads(line) for line in log.read_text().splitlines()]
    logged = {(entry["grant"], entry["tool"], entry["decision"]) for entry in entries}
    assert {("bo", "upload_file", "allow"), ("ada", "delete_file", "deny")} <= logged


def test_an_oversized_body_is_refused_and_the_old_file_stays(serve):
    server = serve("--max-upload", "1M")
    server.request("POST", "/files/a", content=b"old")
    for target in ("POST /mcp", "POST /files/a"):
        assert answer(begin(server, target, f"Content-Length: {2**30}")).startswith("HTTP/1.1 413")
    for path, megabytes in [("/files/a", 2), ("/mcp", 17)]:
        unannounced = server.request("POST", path, content=iter([b" " * 2**20] * megabytes))
        assert unannounced.status_code == 413 and "over the limit" in unannounced.text
    assert server.request("GET", "/files/a").text == "old"


@pytest.mark.parametrize("target", ["POST /mcp", "POST /files/a"])
def test_a_slow_sender_is_refused(serve, workspace, target):
    server = serve("--read-timeout", "2s", "--workspace", workspace)
    (workspace / "a").write_text("old")
    connection = begin(server, target, "Content-Length: 100000")
    while not select.select([connection], [], [], 0.1)[0]:
        connection.sendall(b" ")
    assert answer(connection).startswith("HTTP/1.1 408")
    assert (workspace / "a").read_text() == "old"


def test_headers_that_never_end_close_the_connection(serve):
    server = serve("--read-timeout", "1s")
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    connection.sendall(b"GET /healthz HTTP/1.1\r\nHost: loc")
    assert "200 OK" not in answer(connection)


def test_an_upload_that_breaks_off_leaves_the_old_file(serve, workspace):
    server = serve("--workspace", workspace)
    (workspace / "a").write_text("old")
    with begin(server, "POST /files/a", "Content-Length: 100") as connection:
        connection.sendall(b"new")
        eventually(lambda: list(workspace.glob(".takeback-upload-*")))
    eventually(lambda: not list(workspace.glob(".takeback-upload-*")))
    assert (workspace / "a").read_text() == "old"


def test_a_full_server_says_so_and_recovers(serve):
    server = serve("--max-connections", 4, "--read-timeout", "5m")
    with ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
        refused = server.request("GET", "/metrics")
        assert refused.status_code == 503 and "--max-connections" in refused.text
    eventually(lambda: server.request("GET", "/healthz").is_success)


def test_one_grant_cannot_take_every_connection(serve, token_file):
    server = serve("--token-file", token_file, "--max-connections", 16, "--read-timeout", "5m")
    with ExitStack() as stack:
        for _ in range(8):
            headers = [f"Authorization: Bearer {ADA}", "Content-Length: 9"]
            stack.enter_context(begin(server, "POST /mcp", *headers))
        eventually(lambda: server.metrics(BO)["http_requests_in_flight"] == 8)
        assert server.request("GET", "/files/a", ADA).status_code == 429
        assert server.request("GET", "/files/a", BO).status_code == 404
    eventually(lambda: server.metrics(BO)["http_requests_in_flight"] == 0)


def test_metrics_count_calls_and_name_no_grant(serve, token_file):
    server = serve("--token-file", token_file)
    with server.connect(ADA) as agent:
        agent.run("1")
        agent.fail("1 / 0")
    server.request("GET", "/metrics")

    metrics, tool = server.metrics(BO), 'tool="execute_ipython_cell"'
    assert (metrics["sandboxes"], metrics["grants"]) == (1, 2)
    assert metrics['http_requests_total{route="metrics",status="401"}'] == 1
    assert metrics[f'tool_calls_total{{{tool},outcome="error"}}'] == 1
    assert metrics[f'tool_call_seconds_bucket{{{tool},le="+Inf"}}'] == 2
    assert "ada" not in server.request("GET", "/metrics", BO).text
