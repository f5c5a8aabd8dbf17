"""`takeback serve` with no --token-file makes a token of its own."""

import subprocess

import httpx2
import pytest
from conftest import BINARY


@pytest.fixture
def token(tmp_path, monkeypatch):
    """Where the token will be, in a new data folder."""
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    return tmp_path / "data/takeback/serve-token"


def anonymous(server, method, path):
    return httpx2.request(method, server.url + path, trust_env=False, timeout=60)


def test_only_who_can_read_the_token_may_call(serve, token):
    server = serve()
    assert server.token_file == token
    assert token.stat().st_mode & 0o777 == 0o600
    secret = token.read_text().strip()
    assert len(secret) >= 32 and secret not in server.log
    for method, path in [
        ("POST", "/mcp"),
        ("GET", "/files/a"),
        ("GET", "/directories/"),
        ("GET", "/metrics"),
    ]:
        assert anonymous(server, method, path).status_code == 401
        assert server.request(method, path, "a-wrong-token").status_code == 401
    with server.connect(secret) as agent:
        assert agent.run("6 * 7") == "42"
    assert serve().request("GET", "/metrics", secret).is_success, "a later server keeps the token"


def test_no_cell_or_transfer_reads_the_token(serve, token, tmp_path):
    server = serve("--workspace", tmp_path, "--allowed-dir", tmp_path)
    secret, inside = token.read_text().strip(), token.relative_to(tmp_path)
    (tmp_path / "other").write_text("visible")
    with server.connect() as agent:
        shown = agent.run(f"!cat other {inside} {token}")
        assert "visible" in shown and secret not in shown
        assert "not within" in agent.error("upload_file", relpath="a", local_path=str(token))
    assert secret not in server.request("GET", f"/files/{inside}").text


@pytest.mark.parametrize(
    ("text", "mode", "cause"),
    [("a-token-that-others-have-seen", 0o644, "other users"), ("", 0o600, "one token")],
)
def test_a_spoilt_token_stops_the_start_and_names_the_remedy(token, text, mode, cause):
    token.parent.mkdir(parents=True)
    token.write_text(text)
    token.chmod(mode)
    command = [BINARY, "serve", "--listen", "127.0.0.1:0"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert ended.returncode == 1 and cause in ended.stderr and "remove it" in ended.stderr


def test_a_client_that_looks_for_oauth_finds_none(serve, token):
    server = serve()
    for path in [
        "/.well-known/oauth-protected-resource",
        "/.well-known/oauth-protected-resource/mcp",
        "/.well-known/oauth-authorization-server",
        "/register",
    ]:
        assert anonymous(server, "GET", path).status_code == 404


def test_ipyboxs_status_route_needs_no_token(serve, token):
    server = serve()
    for path in ("/status", "/status/"):
        assert anonymous(server, "GET", path).json() == {"status": "ok"}
