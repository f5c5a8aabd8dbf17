"""Replies are fitted to the client that asks, and its loose ways are understood."""

import json
import os
import re
import subprocess

import pytest
from conftest import BINARY, eventually
from long_cells import AT, CELL
from mcp.types import Implementation
from operators import MODES, YES, Operator, Person, command, is_denied, when


def named(name, version="9.9"):
    return {"client_info": Implementation(name=name, version=version)}


def is_structured(agent):
    (tool,) = [each for each in agent.tools() if each.name == CELL]
    has_content = agent.ok(CELL, code="1").result.structured_content is not None
    assert (tool.output_schema is not None) == has_content
    return has_content


def outputs(workspace):
    return set(workspace.glob(".takeback/output-*"))


def whole(reply):
    return f"{reply.text}\n{reply.notes}"


@pytest.mark.parametrize("mode", MODES)
def test_structured_content_goes_by_the_clients_name_over_http(serve, mode):
    server = serve()
    names = {"claude-code": False, "Visual Studio Code": False, "Zed": True, "unheard-of": True}
    for name, expected in names.items():
        with server.connect(mode=mode, **named(name)) as agent:
            assert is_structured(agent) == expected, name


@pytest.mark.parametrize(("switch", "name"), [("on", "codex-mcp-client"), ("off", "unheard-of")])
def test_the_flag_overrides_the_table(launch, switch, name):
    assert is_structured(launch("--structured-content", switch, **named(name))) == (switch == "on")


def test_ending_a_protocol_session_is_a_204(serve):
    server = serve()
    hello = {"protocolVersion": "2025-11-25", "capabilities": {}}
    hello["clientInfo"] = {"name": "test", "version": "1"}
    request = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello}
    accept = {"Accept": "application/json, text/event-stream"}
    opened = server.request("POST", "/mcp", headers=accept, json=request)
    session = {"Mcp-Session-Id": opened.headers["Mcp-Session-Id"]}
    assert server.request("DELETE", "/mcp", headers=session).status_code == 204


def test_output_is_cut_once_to_the_clients_cap(launch, workspace):
    agent = launch("--structured-content", "on", **named("claude-code"))
    for printed, message in [(30_000, 10), (100_000, 10), (100_000, 9_000)]:
        before = outputs(workspace)
        code = f"print('<' + 'o' * {printed} + '>'); raise KeyError('e' * {message})"
        reply = agent.call(CELL, code=code)
        (file,) = outputs(workspace) - before
        assert 9_000 < len(whole(reply)) <= 10_000 and reply.notes.endswith(file.name)
        head, cut, tail = re.split(r"\n\[… (\d+) characters cut\. .* …\]\n", reply.text)
        saved = file.read_text()
        assert saved.startswith(f"<{'o' * printed}>") and saved.startswith(head)
        assert "e" * message in (tail if message == 10 else saved)
        traceback = max(saved, tail, key=lambda text: "Traceback" in text).partition(">")[2]
        assert len(head) + int(cut) + len(tail) == printed + 2 + len(traceback)
        content = reply.result.structured_content
        assert content["result"] == reply.text and content["notes"][-1].endswith(file.name)


def test_a_running_cells_output_is_cut_once_too(launch, workspace):
    agent = launch(**named("codex-mcp-client"))
    code = f"{AT}at('print'); print(('漢' * 99 + '\\n') * 7000); open('printed', 'w').close(); at('end')"
    agent.run(code, wait=0)
    (workspace / "print").touch()
    eventually((workspace / "printed").exists, seconds=120)
    # The pipe may still hold the end of what was printed, but no more than half of it.
    reply = agent.ok("wait_for_cell", wait=0.01)
    (file,) = outputs(workspace)
    assert len(whole(reply).encode()) <= 40_000 and file.name in reply.notes.splitlines()[-1]
    assert set(file.read_text()) == {"漢", "\n"}


def test_the_name_of_the_file_comes_last_for_any_client(agent, workspace):
    reply = agent.ok(
        CELL, code="print('a' * 50_000); display({'image/svg+xml': '<a/>'}, raw=True)\n!exit 3"
    )
    (file,) = outputs(workspace)
    assert reply.result.content[-1].text.endswith(f"is in /app/.takeback/{file.name}")


def test_any_tools_reply_is_under_a_megabyte(launch, workspace):
    cell = {"cell_type": "markdown", "id": "a", "metadata": {}, "source": '"' * 700_000}
    notebook = {"cells": [cell], "metadata": {}, "nbformat": 4, "nbformat_minor": 5}
    (workspace / "big.ipynb").write_text(json.dumps(notebook))
    agent = launch("--toolsets", "notebook")
    agent.ok("open_notebook", path="big.ipynb")
    reply = agent.ok("get_cells_info")
    (file,) = outputs(workspace)
    assert len(reply.result.model_dump_json()) < 1_000_000 and reply.notes.endswith(file.name)
    assert json.loads(file.read_text())["cells"][0]["content"] == cell["source"]


def test_a_raised_max_output_lifts_that_limit(launch):
    assert launch("--max-output", 2_000_000).run("print('a' * 1_500_000)") == "a" * 1_500_000


def test_a_known_client_that_gave_up_gets_a_shorter_wait(launch, workspace):
    # The table has no time limit for it, so at first it waits for as long as a cell runs.
    agent, seconds = launch(**named("Visual Studio Code")), [0]

    async def progress(amount, total, message):
        seconds.append(amount)

    code = f"{AT}open('began', 'w').close(); at('never')"
    call = agent.start(CELL, code=code, timeout=1000, progress=progress)
    eventually(lambda: seconds[-1] >= 5 and (workspace / "began").exists(), seconds=120)
    call.cancel()
    # This waits its turn behind the cancelled cell.
    agent.run("pass", wait=300)
    assert "wait_for_cell" in agent.ok(CELL, code=code, timeout=300).notes


def test_numbers_and_truths_may_be_written_loosely(launch, tmp_path):
    operator = Operator(tmp_path)
    limits = {CELL: when("args.timeout", "gt", 100), "undo": when("args.steps", "gt", 1)}
    operator.write(tools={tool: {"deny_if": rule} for tool, rule in limits.items()})
    agent = launch(*operator.flags)
    for number, timeout in enumerate(["60", " 60.5 ", "6e1"]):
        agent.run(f"n = {number}", timeout=timeout, wait="90")
    agent.ok("undo", steps=1.0, files="false")
    agent.ok("undo", steps="1.0")
    assert agent.run("n", timeout=60) == "0"
    assert agent.run("10", timeout=60) == "10"
    assert is_denied(agent.call(CELL, code="1", timeout="101"))
    assert is_denied(agent.call("undo", steps="2"))


def test_what_is_no_such_number_is_still_refused(agent):
    for steps in (1.5, "1.5", "one", "", "true", "-1", 1e300):
        assert agent.error("undo", steps=steps).startswith("Wrong argument `steps`"), steps
    for timeout in ("NaN", "10 s", "1,5"):
        assert agent.fail("1", timeout=timeout).startswith("Wrong argument `timeout`")
    assert agent.error("undo", files="1").startswith("Wrong argument `files`")


@pytest.mark.parametrize("mode", MODES)
def test_a_client_that_declines_leaves_the_approval_open(launch, tmp_path, mode):
    operator, person = Operator(tmp_path), Person("decline", "decline", YES)
    operator.write(tools={CELL: {"action": "require_approval"}})
    agent = launch(*operator.flags, mode=mode, elicitation_callback=person)
    refusal = agent.fail("1")
    assert refusal.startswith("Policy denied: the client declined")
    assert command(*re.search(r"`takeback (.*)`", refusal)[1].split()).returncode == 0
    assert agent.run("1") == "1"
    assert "the client declined" in agent.fail("2")
    assert agent.run("2") == "2"


@pytest.mark.parametrize(
    "words", ["policy schema", "completions bash", "approvals list", "--help", "--version"]
)
def test_a_command_whose_reader_has_gone_ends_quietly(words):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed:
        done = subprocess.run([BINARY, *words.split()], stdout=closed, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (0, b"")
