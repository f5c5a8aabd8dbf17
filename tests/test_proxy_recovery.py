"""`takeback proxy --upstream` before a scripted HTTP server that forgets, drops and defers."""

import json
import os
import queue
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from conftest import BINARY
from operators import Operator, when

STATELESS = {"io.modelcontextprotocol/protocolVersion": "2026-07-28"}
REGION = {"type": "string", "x-mcp-header": "Region"}
PAGES = {
    None: {"tools": [{"name": "git_status", "inputSchema": {}}], "nextCursor": "2"},
    "2": {"tools": [{"name": "git_checkout", "inputSchema": {"properties": {"region": REGION}}}]},
}


class Upstream(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.session, self.handshakes, self.is_old, self.keeps_sessions = None, 0, False, True
        # The methods that it acted on, and the results of the next calls.
        self.served, self.results = [], []
        # Refusals for the next GETs, and what the open stream is to send. None ends the stream.
        self.stream_statuses, self.events = [], queue.Queue()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=None, kind="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        if self.server.session:
            self.send_header("Mcp-Session-Id", self.server.session)
        self.end_headers()
        if body:
            self.wfile.write(json.dumps(body).encode())

    def is_forgotten(self):
        return self.headers["Mcp-Session-Id"] != self.server.session

    def do_GET(self):
        if self.server.stream_statuses or self.is_forgotten():
            return self.reply((self.server.stream_statuses or [404]).pop(0))
        self.reply(200, kind="text/event-stream")
        if self.server.is_old:
            self.wfile.write(b"event: endpoint\ndata: /messages\n\n")
        while event := self.server.events.get():
            self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())

    def do_POST(self):
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        method, params = request["method"], request.get("params", {})
        answer = {"jsonrpc": "2.0", "id": request.get("id"), "result": {}}
        if server.is_old:
            if self.path == "/messages" and "id" in request:
                server.events.put(answer)
            return self.reply(202 if self.path == "/messages" else 400)
        if method == "initialize" and not self.headers["Mcp-Session-Id"]:
            server.handshakes += 1
            server.session = str(server.handshakes)
        elif self.is_forgotten() or (method == "tools/call" and not server.keeps_sessions):
            return self.reply(404)
        if params.get("arguments", {}).get("region") != self.headers["Mcp-Param-Region"]:
            return self.reply(400, {"error": {"code": -32020, "message": "A header is missing."}})
        server.served.append(method)
        if method == "tools/list":
            answer["result"] = PAGES[params.get("cursor")]
        elif server.results:
            answer["result"] = server.results.pop(0)
        self.reply(*((200, answer) if "id" in request else (202,)))


class Client(Operator):
    """Speaks raw JSON, so that it does no recovering of its own."""

    def start(self, upstream):
        url = f"http://127.0.0.1:{upstream.server_port}/mcp"
        self.process = subprocess.Popen(
            [BINARY, "proxy", *self.flags, "--upstream", url],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "NO_PROXY": "127.0.0.1"},
            text=True,
        )
        self.sent, self.lines = 0, queue.Queue()
        threading.Thread(target=lambda: [*map(self.lines.put, self.process.stdout)]).start()

    def send(self, method, **params):
        self.sent += 1
        request = {"jsonrpc": "2.0", "method": method, "params": params}
        request |= {} if method.startswith("notifications/") else {"id": self.sent}
        print(json.dumps(request), file=self.process.stdin, flush=True)

    def receive(self):
        return json.loads(self.lines.get(timeout=60))

    def ask(self, method, **params):
        self.send(method, **params)
        answer = self.receive()
        assert answer["id"] == self.sent
        return answer

    def shake_hands(self):
        assert "result" in self.ask("initialize")
        self.send("notifications/initialized")
        self.ask("ping")

    def end(self):
        self.process.stdin.close()
        self.process.wait(60)


@pytest.fixture
def upstream():
    with Upstream() as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server
        server.events.put(None)
        server.shutdown()


@pytest.fixture
def client(tmp_path, upstream):
    client = Client(tmp_path)
    client.start(upstream)
    yield client
    client.end()


def test_a_forgotten_session_is_opened_again_once_for_all_calls(client, upstream):
    client.shake_hands()
    for method, uri in [("subscribe", "a"), ("subscribe", "b"), ("unsubscribe", "a")]:
        client.ask(f"resources/{method}", uri=uri)
    upstream.session, upstream.served = "forgotten", []
    for _ in range(5):
        client.send("tools/call", name="git_status")
    assert all("result" in client.receive() for _ in range(5))
    setup = ["initialize", "notifications/initialized", "resources/subscribe"]
    assert upstream.served == setup + ["tools/call"] * 5
    assert client.log("outcome") == [("ok",)] * 5


def test_a_call_is_retried_only_once(client, upstream):
    client.shake_hands()
    upstream.keeps_sessions = False
    assert "404" in client.ask("tools/call", name="git_status")["error"]["message"]
    assert upstream.handshakes == 2


def test_a_400_leads_to_the_older_transport(client, upstream):
    upstream.is_old = True
    client.shake_hands()
    assert "result" in client.ask("tools/call", name="git_status")


@pytest.mark.parametrize("mishap", ["an outage", "a restart"])
def test_the_notification_stream_comes_back(client, upstream, mishap):
    notice = {"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}
    client.shake_hands()
    upstream.events.put(notice)
    assert client.receive() == notice
    if mishap == "an outage":
        upstream.stream_statuses.append(503)
    else:
        upstream.session = "forgotten"
    upstream.events.put(None)
    upstream.events.put(notice)
    assert client.receive() == notice


def test_a_client_with_cached_tools_still_gets_its_headers_sent(client, upstream):
    call = {"name": "git_checkout", "arguments": {"region": "eu"}, "_meta": STATELESS}
    for _ in range(2):
        assert "result" in client.ask("tools/call", **call)
    assert upstream.served == ["tools/list"] * 2 + ["tools/call"] * 2
    assert client.log("outcome") == [("ok",)] * 2


def test_a_task_is_audited_with_its_real_outcome(client, upstream):
    def answer(result, method, **params):
        upstream.results.append(result)
        client.ask(method, **params)

    client.shake_hands()
    for name in ["good", "raises", "fails", "dropped"]:
        task = {"resultType": "task", "taskId": name, "status": "working"}
        answer(task, "tools/call", name=name)
    for name in ["fetched", "notified"]:
        answer({"task": {"taskId": name, "status": "working"}}, "tools/call", name=name)
    answer({"taskId": "good", "status": "working"}, "tasks/get", taskId="good")
    assert client.log() == []

    for name, status, result in [
        ("good", "completed", {}),
        ("raises", "completed", {"isError": True}),
        ("fails", "failed", None),
    ]:
        answer({"taskId": name, "status": status, "result": result}, "tasks/get", taskId=name)
    answer({"isError": True}, "tasks/result", taskId="fetched")
    status = {"taskId": "notified", "status": "cancelled"}
    upstream.events.put({"method": "notifications/tasks/status", "params": status})
    client.receive()
    client.end()
    assert client.log("tool", "outcome") == [
        ("good", "ok"),
        ("raises", "error"),
        ("fails", "error"),
        ("fetched", "error"),
        ("notified", "cancelled"),
        ("dropped", "interrupted"),
    ]


def test_a_rule_that_names_no_tool_is_warned_of_once_all_are_known(tmp_path, upstream, capfd):
    client, misspelt = Client(tmp_path), {"deny_if": when("args.regoin", "eq", "eu")}
    client.write(tools={"git_chekout": {"action": "deny"}, "git_checkout": misspelt})
    client.start(upstream)
    client.shake_hands()
    for _ in range(2):
        client.ask("tools/list")
        client.ask("tools/list", cursor="2")
    client.end()
    warnings = [line.partition("line 1: ")[2] for line in capfd.readouterr().err.splitlines()]
    assert sorted(filter(None, warnings)) == [
        "git_checkout has no argument regoin.",
        "this server has no tool git_chekout.",
    ]
