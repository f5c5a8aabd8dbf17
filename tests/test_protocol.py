"""The MCP stream and the command line, with input that no good client would send."""

import json
import subprocess
import sys

import pytest
from conftest import BINARY


class Raw:
    def __init__(self, *arguments):
        command = [BINARY, *arguments, "--python", sys.executable]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def send(self, line):
        self.process.stdin.write(line + b"\n")
        self.process.stdin.flush()

    def exchange(self, line):
        self.send(line)
        return json.loads(self.process.stdout.readline())

    def request(self, method, **params):
        message = {"jsonrpc": "2.0", "id": 7, "method": method, "params": params}
        return self.exchange(json.dumps(message).encode())

    def initialize(self, revision="2025-06-18"):
        client = {"name": "test", "version": "1"}
        answer = self.request(
            "initialize", protocolVersion=revision, capabilities={}, clientInfo=client
        )
        self.send(b'{"jsonrpc": "2.0", "method": "notifications/initialized"}')
        return answer["result"]

    def run(self, code):
        return self.request("tools/call", name="execute_ipython_cell", arguments={"code": code})[
            "result"
        ]


@pytest.fixture
def raw():
    # With no command and input that is not a terminal, takeback serves MCP.
    server = Raw()
    yield server
    server.process.stdin.close()
    assert server.process.wait(30) == 0
    assert server.process.stdout.read() == b""


@pytest.mark.parametrize("revision", ["2025-06-18", "2025-11-25"])
def test_each_revision_with_a_handshake_is_served(raw, revision):
    assert raw.initialize(revision)["protocolVersion"] == revision
    reply = raw.run("import os; os.system('echo shell'); 6 * 7")
    assert reply["structuredContent"].pop("seconds") >= 0
    assert reply == {
        "content": [{"type": "text", "text": "shell\n42"}],
        "structuredContent": {"result": "shell\n42", "status": "ok", "cell": 1},
        "isError": False,
    }


def test_the_official_client_uses_the_newest_revision(agent):
    assert agent.client.protocol_version == "2026-07-28"


def test_the_core_tool_list_is_under_11_kb(agent):
    tools = [tool.model_dump_json(by_alias=True, exclude_unset=True) for tool in agent.tools()]
    assert 0 < len(",".join(tools)) < 11_000


def test_no_malformed_message_ends_the_server(raw):
    raw.send(b'{"jsonrpc": "2.0", "id": 1, "result": {}}')
    raw.initialize()
    raw.run("x = 1")
    for line, code, answered in [
        (b"hello", -32700, None),
        (b"\xff\xfe", -32700, None),
        (b'{"jsonrpc": "2.0", "id": 3, "method": "ping"', -32700, 3),
        (b"[" * 100_000, -32700, None),
        (b"[]", -32600, None),
        (b'{"id": "a"}', -32600, "a"),
        (b'{"jsonrpc": "2.0", "id": 4, "method": "nope"}', -32601, 4),
        (
            b'{"jsonrpc": "2.0", "id": 5, "method": "ping", "params": "'
            + b"x" * (17 << 20)
            + b'"}',
            -32600,
            5,
        ),
    ]:
        answer = raw.exchange(line)
        assert (answer["error"]["code"], answer["id"]) == (code, answered), line[:50]
    raw.send(b"")
    raw.send(b'{"jsonrpc": "2.0", "method": "notifications/cancelled", "params": 5}')
    assert "Unknown tool 'nope'" in raw.request("tools/call", name="nope")["error"]["message"]
    assert (
        raw.exchange(b'\xef\xbb\xbf{"jsonrpc": "2.0", "id": 6, "method": "ping"}\r')["result"] == {}
    )
    assert raw.run("x")["structuredContent"]["result"] == "1"


def test_a_wrong_argument_is_named(agent):
    for arguments, expected in [
        ({}, "Missing argument `code`."),
        ({"code": 5}, "Wrong argument `code`"),
        ({"code": "1", "timeout": 0}, "Wrong argument `timeout`"),
        ({"code": "1", "timeout": "soon"}, "Wrong argument `timeout`"),
        ({"code": "1", "timeout": 1e300}, "Wrong argument `timeout`"),
        ({"code": "1", "on_error": "ignore"}, "`keep`"),
        ({"code": "1", "session": 5}, "Wrong argument `session`"),
        ({"code": "1", "timout": 5}, "Unknown argument `timout`"),
        ({"code": "#" * (5 << 20)}, "limit of 4 MB"),
    ]:
        assert expected in agent.error("execute_ipython_cell", **arguments)
    assert agent.error("close_session") == "Missing argument `session`."
    assert agent.run("1", timeout=None, session=None) == "1"


@pytest.mark.parametrize(
    "flags",
    [
        ("--memory", "lots"),
        ("--memory", "512"),
        ("--toolsets", "core,nope"),
        ("--sandbox", "jail"),
        ("--preload", "a-b"),
        ("--allowed-dir", "/no/such/folder"),
        ("--workspace", __file__),
    ],
)
def test_a_wrong_flag_is_named(flags):
    result = subprocess.run([BINARY, "mcp", *flags], input="", capture_output=True, text=True)
    assert result.returncode != 0 and result.stdout == ""
    assert flags[0] in result.stderr and flags[1].split(",")[-1] in result.stderr
