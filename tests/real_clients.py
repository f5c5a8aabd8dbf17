"""Claude Code and Codex, as their makers ship them, with the test in the place of the model.

Each runs in a network namespace that has only loopback, where it finds a mock of its model's API.
"""

import base64
import json
import os
import queue
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import distribution
from pathlib import Path

import psutil

# The namespace is new, so the port is free.
PORT = 8080
PATIENCE = 300
PASSED_ON = ["PATH", "XDG_DATA_HOME", "TAKEBACK_SAVED_SESSIONS"]


@dataclass
class Seen:
    """A tool's result, as the model gets it."""

    text: str
    pictures: list


class ClaudeCode:
    route = "/v1/messages"

    def command(self, home, server, time_limit):
        servers = {"mcpServers": {"takeback": server}}
        program = distribution("claude-agent-sdk").locate_file("claude_agent_sdk/_bundled/claude")
        flags = ["--mcp-config", json.dumps(servers), "--strict-mcp-config", "--tools", ""]
        return [program, *flags, "--allowedTools", "mcp__takeback", "--print", "Go."], {
            "ANTHROPIC_BASE_URL": f"http://127.0.0.1:{PORT}",
            "ANTHROPIC_API_KEY": "mock",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "MCP_CONNECTION_NONBLOCKING": "false",
            "MCP_CONNECT_TIMEOUT_MS": str(PATIENCE * 1000),
            "MCP_TIMEOUT": str(PATIENCE * 1000),
            "MCP_TOOL_TIMEOUT": str(time_limit * 1000),
        }

    def call(self, name, tool, arguments):
        block = {"type": "tool_use", "id": name, "name": f"mcp__takeback__{tool}", "input": {}}
        message = {"id": f"msg_{name}", "type": "message", "role": "assistant", "model": "mock"}
        usage = {"input_tokens": 1, "output_tokens": 1}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(arguments)}
        return [
            {"type": "message_start", "message": {**message, "content": [], "usage": usage}},
            {"type": "content_block_start", "index": 0, "content_block": block},
            {"type": "content_block_delta", "index": 0, "delta": delta},
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": usage},
            {"type": "message_stop"},
        ]

    def result(self, name, request):
        lists = [each["content"] for each in request["messages"] if type(each["content"]) is list]
        (blocks,) = [
            it["content"] for each in lists for it in each if it.get("tool_use_id") == name
        ]
        if isinstance(blocks, str):
            return Seen(blocks, [])
        return Seen(
            "\n".join(each["text"] for each in blocks if each["type"] == "text"),
            [base64.b64decode(it["source"]["data"]) for it in blocks if it["type"] == "image"],
        )


class Codex:
    route = "/v1/responses"

    def command(self, home, server, time_limit):
        settings = {
            "model": "gpt-5.5",
            "model_provider": "mock",
            "model_providers.mock.name": "mock",
            "model_providers.mock.base_url": f"http://127.0.0.1:{PORT}/v1",
            "mcp_servers.takeback.command": server["command"],
            "mcp_servers.takeback.args": server["args"],
            "mcp_servers.takeback.env_vars": PASSED_ON,
            "mcp_servers.takeback.required": True,
            "mcp_servers.takeback.default_tools_approval_mode": "approve",
            "mcp_servers.takeback.startup_timeout_sec": PATIENCE,
            "mcp_servers.takeback.tool_timeout_sec": time_limit,
        }
        (home / ".codex").mkdir()
        lines = [f"{key} = {json.dumps(value)}\n" for key, value in settings.items()]
        (home / ".codex/config.toml").write_text("".join(lines))
        program = distribution("openai-codex-cli-bin").locate_file("codex_cli_bin/bin/codex")
        return [program, "exec", "--skip-git-repo-check", "Go."], {}

    def call(self, name, tool, arguments):
        item = {"type": "function_call", "call_id": name, "namespace": "mcp__takeback"}
        item |= {"name": tool, "arguments": json.dumps(arguments)}
        return [
            {"type": "response.created", "response": {"id": name}},
            {"type": "response.output_item.done", "item": item},
            {"type": "response.completed", "response": {"id": name}},
        ]

    def result(self, name, request):
        items = [each for each in request["input"] if each.get("call_id") == name]
        (blocks,) = [each["output"] for each in items if "output" in each]
        if isinstance(blocks, str):
            return Seen(blocks, [])
        urls = [each["image_url"] for each in blocks if each["type"] == "input_image"]
        return Seen(
            "\n".join(each["text"] for each in blocks if each["type"] == "input_text"),
            [base64.b64decode(url.partition(",")[2]) for url in urls],
        )


class Model:
    """Answers each of the client's requests with the test's next tool call."""

    def __init__(self, client, log):
        self.client, self.log = client, log
        self.requests, self.answers = queue.Queue(), queue.Queue()
        self.calls = 0

    def call(self, tool, /, **arguments):
        self.calls += 1
        name = f"call_{self.calls}"
        self.answers.put(self.client.call(name, tool, arguments))
        return self.client.result(name, self.next_request())

    def run(self, code, **arguments):
        return self.call("execute_ipython_cell", code=code, **arguments)

    def next_request(self):
        request = self.requests.get(timeout=PATIENCE)
        assert request, f"the client has exited:\n{self.log.read_text()}"
        return request


class Api(BaseHTTPRequestHandler):
    def do_POST(self):
        model = self.server.model
        request = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path.partition("?")[0] != model.client.route:
            return self.send_error(404)
        model.requests.put(json.loads(request))
        events = model.answers.get()
        body = "".join(f"event: {it['type']}\ndata: {json.dumps(it)}\n\n" for it in events)
        with suppress(ConnectionError):
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            self.wfile.write(body.encode())

    def log_message(self, *arguments):
        pass


@contextmanager
def running(client, home, server, time_limit=PATIENCE):
    """Gives the model of a client that has `server`, a command, as its one MCP server."""
    home.mkdir()
    program, *arguments = map(str, server)
    command, variables = client.command(home, {"command": program, "args": arguments}, time_limit)
    kept = {name: os.environ[name] for name in PASSED_ON if name in os.environ}
    as_root = [] if os.geteuid() == 0 else ["--user", "--map-current-user", "--keep-caps"]
    model = Model(client, home / "log")
    ours, theirs = socket.socketpair()
    script = [sys.executable, Path(__file__).with_name("loopback_only.py"), theirs.fileno(), PORT]
    with theirs, model.log.open("w") as log:
        process = subprocess.Popen(
            [str(each) for each in ["unshare", "--net", *as_root, *script, *command]],
            env={**kept, "HOME": str(home), **variables},
            cwd=home,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[theirs.fileno()],
        )
    with ours:
        _, descriptors, _, _ = socket.recv_fds(ours, 1, 1)
    assert descriptors, model.log.read_text()
    with ThreadingHTTPServer(None, Api, bind_and_activate=False) as api:
        api.socket.close()
        api.socket, api.model = socket.socket(fileno=descriptors[0]), model
        threading.Thread(target=api.serve_forever, args=[0.05], daemon=True).start()
        threading.Thread(target=lambda: (process.wait(), model.requests.put(None))).start()
        try:
            model.first_request = model.next_request()
            yield model
        finally:
            _end(process)
            model.answers.put([])
            api.shutdown()


def _end(process):
    started = []
    with suppress(psutil.NoSuchProcess):
        started = psutil.Process(process.pid).children(recursive=True)
    for each in [process, *started]:
        with suppress(psutil.NoSuchProcess):
            each.kill()
    process.wait()
