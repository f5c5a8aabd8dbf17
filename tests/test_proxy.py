"""`takeback proxy` between the official client and a server on the official SDK."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import BINARY, eventually
from mcp import MCPError
from operators import MODES, NO, YES, Operator, Person, command, is_denied, when

from bench.client import connect, stdio

UPSTREAM = [sys.executable, Path(__file__).with_name("upstream.py")]


class Proxy(Operator):
    def __init__(self, folder):
        super().__init__(folder)
        self.journal = folder / "journal"
        self.journal.touch()
        self.target = ["--", *UPSTREAM, self.journal, "stdio"]
        self.server = None

    def start_server(self, transport):
        if transport != "stdio":
            words = [*UPSTREAM, self.journal, transport]
            self.server = subprocess.Popen(words, stdout=subprocess.PIPE, text=True)
            url = self.server.stdout.readline().strip()
            self.target = ["--upstream", url, "--header", "Authorization: Bearer token"]

    def connect(self, **options):
        words = [BINARY, "proxy", *self.flags, *self.target]
        return connect(stdio(words, {"NO_PROXY": "127.0.0.1"}), **options)

    def received(self):
        return self.journal.read_text().splitlines()


@pytest.fixture
def proxy(tmp_path):
    proxy = Proxy(tmp_path)
    yield proxy
    if proxy.server:
        proxy.server.kill()
        proxy.server.communicate()


def test_a_hundred_callers_get_ten_calls_and_a_kill_refunds_none(proxy):
    proxy.use_example("ten-a-minute.json")
    with proxy.connect() as one, proxy.connect(mode="legacy") as other:
        calls = [agent.start("insert_and_execute_cell") for agent in [one, other] * 50]
        assert sum(is_denied(call.result()) for call in calls) == 90
        assert is_denied(one.call("pay", amount=1))
        for agent in [one, other]:
            os.kill(agent.pid, signal.SIGKILL)
    with proxy.connect() as agent:
        refusal = agent.error("insert_and_execute_cell")
    assert re.fullmatch(r"Policy denied: .* 10 per minute .* Try again in \d+ seconds?\.", refusal)
    assert proxy.received() == ["cell"] * 10


@pytest.mark.parametrize(
    ("transport", "mode"),
    [*((transport, mode) for transport in ["stdio", "http"] for mode in MODES), ("sse", "auto")],
)
def test_all_else_passes_through(proxy, transport, mode):
    proxy.write(hide=["secret"], tools={"greet": {"rate_limit": {"max": 1, "window": "day"}}})
    proxy.start_server(transport)
    progress = []

    async def note(*update):
        progress.append(update)

    with proxy.connect(mode=mode, elicitation_callback=Person({"name": "Ada"})) as agent:
        assert {"pay", "secret"} & {tool.name for tool in agent.tools()} == {"pay"}
        assert is_denied(agent.call("secret"))
        resource = agent.portal.call(agent.client.read_resource, "note://one")
        assert resource.contents[0].text == "a note"
        assert agent.ok("greet").text == "hello Ada"
        assert not is_denied(agent.call("pay", amount="much"))

        waiting = agent.start("wait", progress=note)
        assert eventually(lambda: progress) == [(1, 2, "half way")]
        waiting.cancel()
        assert eventually(proxy.received) == ["cancelled"]
        if transport == "http":
            assert agent.ok("header", region="é").text == "é Bearer token"
    assert proxy.log("tool", "decision", "outcome")[:4] == [
        ("secret", "deny", "not_run"),
        ("greet", "allow", "ok"),
        ("pay", "allow", "error"),
        ("wait", "allow", "cancelled"),
    ]


@pytest.mark.parametrize("mode", MODES)
def test_a_person_is_asked_through_the_client(proxy, mode):
    ask = {"action": "require_approval"}
    proxy.write(tools={"pay": ask, "greet": ask})
    person = Person(YES, NO, "decline", "cancel", YES, {"name": "Ada"})
    with proxy.connect(mode=mode, elicitation_callback=person) as agent:
        replies = [agent.call("pay", amount=5).text for _ in range(4)]
        assert agent.ok("greet").text == "hello Ada"
    assert replies[:2] == ["paid 5", "Policy denied: a person declined this call."]
    assert replies[2].startswith("Policy denied: the client declined")
    assert all("takeback approvals approve" in each for each in replies[2:])
    assert person.questions[0].endswith("Arguments:\n  amount: 5")
    assert proxy.received() == ["pay 5"]


def test_a_client_that_cannot_ask_gets_an_id_for_the_command_line(proxy):
    proxy.write(tools={"pay": {"approve_if": when("args.amount", "gt", 9)}})
    proxy.start_server("json")
    with proxy.connect() as agent:

        def pay(amount):
            return agent.call("pay", amount=amount).text

        assert pay(9) == "paid 9"
        words = re.search(r"`takeback (.*)`", pay(10))[1].split()
        assert f"{words[2]}: waiting" in proxy.approvals("list").stdout
        assert "amount: 10" in command(*words).stdout
        assert "denied" in proxy.approvals("deny", re.search(r"approve (\w+)", pay(11))[1]).stdout
        assert pay(11) == "Policy denied: a person declined this call."
        assert pay(10) == "paid 10"
        assert "no call waits" in command(*words).stderr
        assert "needs a person's approval" in pay(10)
    assert proxy.received() == ["pay 9", "pay 10"]


def test_a_server_that_is_down_is_an_error_and_not_a_hang(proxy):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        proxy.target = ["--upstream", f"http://127.0.0.1:{closed.getsockname()[1]}/mcp?key=hush"]
        failure = pytest.raises(MCPError, match="The upstream server failed")
        with proxy.connect(mode="2026-07-28") as agent, failure as error:
            agent.call("pay", amount=1)
    assert "hush" not in str(error.value)


def test_bad_lines_are_refused_and_the_next_one_passes(proxy):
    call = {"jsonrpc": "2.0", "method": "tools/call", "params": {"name": "pay"}}
    ping = '{"jsonrpc": "2.0", "id": 3, "method": "ping"}'
    lines = ["{", json.dumps(call), json.dumps([{**call, "id": 2}]), "1" * 2**26 + "1", ping]
    done = command("proxy", *proxy.flags, "--", "cat", input="\n".join(lines))
    broken, batch, huge, echo = done.stdout.splitlines()
    assert json.loads(broken)["error"]["code"] == -32700
    assert json.loads(batch)[0]["id"] == 2
    assert "larger than the limit" in huge
    assert echo == ping
    assert proxy.log("tool", "rule") == [("pay", "malformed")] * 2


def test_a_call_that_its_server_dies_in_is_logged_as_an_error(proxy):
    proxy.write()
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "pay"}}
    words = [BINARY, "proxy", *proxy.flags, "--", "sh", "-c", "read call; exit 7"]
    assert subprocess.run(words, input=json.dumps(call) + "\n", text=True).returncode == 7
    assert proxy.log("tool", "outcome") == [("pay", "error")]


def test_the_proxy_ends_as_its_server_does(proxy):
    assert command("proxy", *proxy.flags, "--", "sh", "-c", "exit 7").returncode == 7
    missing = command("proxy", *proxy.flags, "--", "no-such-server")
    assert missing.returncode == 1
    assert "cannot start the server no-such-server" in missing.stderr
