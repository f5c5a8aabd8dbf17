"""MCP's tasks and HTTP's keep-alives, in raw JSON, since the official client has no tasks."""

import json
import subprocess
import sys

import httpx2
import pytest
from conftest import ADA, BINARY, BO, eventually

from bench.server import bearer

TASKS = "io.modelcontextprotocol/tasks"
REVISION = "2026-07-28"
HOLD = "open('began', 'w').close()\nwhile not os.path.exists('go'): time.sleep(0.01)"


class Client:
    """`send` takes a request, and gives the response to it."""

    def __init__(self, send, extensions=(TASKS,)):
        self.send, self.extensions = send, {name: {} for name in extensions}

    def message(self, method, **params):
        params["_meta"] = {
            "io.modelcontextprotocol/protocolVersion": REVISION,
            "io.modelcontextprotocol/clientInfo": {"name": "test", "version": "1"},
            "io.modelcontextprotocol/clientCapabilities": {"extensions": self.extensions},
        }
        return {"jsonrpc": "2.0", "id": 7, "method": method, "params": params}

    def request(self, method, **params):
        return self.send(self.message(method, **params))

    def call(self, tool, **arguments):
        return self.request("tools/call", name=tool, arguments=arguments)["result"]

    def start(self, before="", after=""):
        code = f"import os, time; {before}\n{HOLD}\n{after}"
        task = self.call("execute_ipython_cell", code=code, timeout=600)
        assert (task["resultType"], task["status"], task["ttlMs"]) == ("task", "working", None)
        return task["taskId"]

    def get(self, task):
        return self.request("tasks/get", taskId=task)["result"]

    def end_of(self, task):
        return eventually(lambda: (now := self.get(task))["status"] != "working" and now, 120)

    def run(self, code):
        """On a busy machine any cell may become a task."""
        result = self.call("execute_ipython_cell", code=code)
        return self.end_of(result["taskId"])["result"] if "taskId" in result else result


def texts(result):
    return [block["text"] for block in result["content"]]


def headers(message):
    params = message["params"]
    name = params.get("name") or params.get("taskId")
    return {
        "Accept": "application/json, text/event-stream",
        "Mcp-Protocol-Version": REVISION,
        "Mcp-Method": message["method"],
        **({"Mcp-Name": name} if name else {}),
    }


def over_http(server, token):
    def send(message):
        body = server.request("POST", "/mcp", token, headers(message), json=message).text
        return json.loads(body.rpartition("\ndata: ")[2])

    return Client(send)


@pytest.fixture
def client(workspace):
    command = [BINARY, "mcp", "--python", sys.executable, "--workspace", workspace]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def send(message):
            process.stdin.write(json.dumps(message).encode() + b"\n")
            process.stdin.flush()
            return json.loads(process.stdout.readline())

        yield Client(send)


def test_a_slow_cell_becomes_a_task_whose_result_is_the_whole_reply(client, workspace):
    assert TASKS in client.request("server/discover")["result"]["capabilities"]["extensions"]
    task = client.start("print('first')", "print('second'); 1 / 0")
    eventually(lambda: client.get(task).get("statusMessage") == "first", 120)
    assert "error" not in client.request("tasks/update", taskId=task, inputResponses={})

    assert json.loads(texts(client.call("session_state"))[0])["running"]
    queued = client.call("execute_ipython_cell", code="'next'")["taskId"]
    (workspace / "go").touch()

    ended = client.end_of(task)
    assert (ended["status"], ended["result"]["isError"]) == ("completed", True)
    (text,) = texts(ended["result"])
    assert text.startswith("first\nsecond\n") and "ZeroDivisionError" in text
    assert texts(client.end_of(queued)["result"]) == ["'next'"]
    assert "error" not in client.request("tasks/cancel", taskId=task)
    assert client.get(task) == ended


def test_cancelling_a_task_takes_its_cell_back_and_keeps_the_work(client, workspace):
    client.run("x = 1")
    task = client.start("x = 2; print('so far')")
    eventually((workspace / "began").exists)
    queued = client.call("execute_ipython_cell", code="open('never', 'w')")["taskId"]
    for each in (queued, task):
        client.request("tasks/cancel", taskId=each)
        assert client.end_of(each)["status"] == "cancelled"
    text, *notes = texts(client.run("x"))
    assert text == "1" and not (workspace / "never").exists()
    assert "was taken back" in notes[0] and notes[-1].endswith("printed:\nso far")
    client.call("restore_snapshot", name="cancelled")
    assert texts(client.run("x")) == ["2"]


def test_a_tasks_cell_can_be_looked_into_and_interrupted(client, workspace):
    task = client.start("x = 2")
    eventually((workspace / "began").exists)
    client.call("session_state")
    assert texts(client.call("wait_for_cell", evaluate="x", wait=0))[1].endswith(":\n2")
    client.call("interrupt_cell")
    ended = client.end_of(task)
    assert ended["status"] == "completed" and "interrupted" in texts(ended["result"])[0]


def test_there_is_no_task_unless_the_request_declares_them_and_gives_no_wait(client):
    slow = "import time; time.sleep(1.5); 'done'"
    plain = Client(client.send, extensions=())
    assert texts(plain.call("execute_ipython_cell", code=slow)) == ["'done'"]
    assert texts(client.call("execute_ipython_cell", code=slow, wait=120)) == ["'done'"]
    assert plain.request("tasks/get", taskId="x")["error"]["code"] == -32021
    for method in ("tasks/get", "tasks/cancel"):
        assert client.request(method, taskId="x")["error"]["code"] == -32602


def test_a_revision_before_the_extension_gets_no_task(client):
    def send(method, **params):
        return client.send({"jsonrpc": "2.0", "id": 7, "method": method, "params": params})

    about = {"capabilities": {"extensions": {TASKS: {}}}, "clientInfo": {"name": "", "version": ""}}
    send("initialize", protocolVersion="2025-11-25", **about)
    arguments = {"code": "import time; time.sleep(1.5); 'done'"}
    answer = send("tools/call", name="execute_ipython_cell", arguments=arguments)
    assert texts(answer["result"]) == ["'done'"]


def test_a_task_over_http_belongs_to_its_grant(serve, token_file):
    server = serve("--token-file", token_file)
    ada, bo = over_http(server, ADA), over_http(server, BO)
    task = ada.start(after="'done'")
    for method in ("tasks/get", "tasks/cancel"):
        assert bo.request(method, taskId=task)["error"]["code"] == -32602
    server.request("PUT", "/files/go", ADA, content=b"").raise_for_status()
    assert texts(ada.end_of(task)["result"]) == ["'done'"]


def test_a_slow_call_over_http_gets_its_headers_and_keep_alives_first(serve, token_file):
    server = serve("--token-file", token_file)
    arguments = {"code": f"import os, time\n{HOLD}\n'done'", "timeout": 600}
    message = Client(None, ()).message(
        "tools/call", name="execute_ipython_cell", arguments=arguments
    )
    options = {"headers": {**headers(message), **bearer(ADA)}, "timeout": 120, "trust_env": False}
    with httpx2.stream("POST", f"{server.url}/mcp", json=message, **options) as response:
        assert response.headers["content-type"] == "text/event-stream"
        lines = filter(None, response.iter_lines())
        assert [next(lines), next(lines)] == [":", ":"]
        server.request("PUT", "/files/go", ADA, content=b"").raise_for_status()
        (event,) = [line for line in lines if line != ":"]
    assert texts(json.loads(event.removeprefix("data: "))["result"]) == ["'done'"]
