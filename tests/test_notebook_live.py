"""The notebook tools on a real JupyterLab, with a person at it in headless Chromium."""

import json
import re
import shutil
import socket
import ssl
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import nbformat
import pytest
from conftest import eventually
from notebooks import BIG, PLOT, SEGFAULT, add, add_failing, install_kernel, refused, sources
from playwright.sync_api import expect, sync_playwright
from relay import Relay

from bench.jupyter_lab import TOKEN, start_lab

expect.set_options(timeout=90_000)
FOREIGN = "is not takeback's, so it has no sandbox and no undo"
# Before version 2.1, jupyter-server-ydoc queued a request to save as any other, and so ignored it.
IGNORE_SAVES = """
import os
from jupyter_server_ydoc.handlers import YDocWebSocketHandler as Handler

async def on_message(self, message, usual=Handler.on_message):
    if os.path.exists("ignore-saves"):
        self._message_queue.put_nowait(message)
    else:
        await usual(self, message)

Handler.on_message = on_message
"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory, data_folder):
    folder = tmp_path_factory.mktemp("lab")
    install_kernel(folder / "data", "--python", sys.executable, check=True)
    (folder / "config").mkdir()
    (folder / "config/jupyter_server_config.py").write_text(IGNORE_SAVES)
    with start_lab(folder) as lab:
        yield lab


@pytest.fixture
def join(lab, launch):
    """Makes a notebook with one cell on the server, and connects an agent to it."""

    def join(name, kernel="python3", url=lab.url):
        metadata = {"kernelspec": {"name": kernel, "display_name": kernel}}
        cells = [nbformat.v4.new_code_cell("")]
        nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=metadata), lab.root / name)
        flags = ("--toolsets", "notebook", "--jupyter-url", url, "--notebook", name)
        return launch(*flags, environment={"JUPYTER_TOKEN": TOKEN})

    yield join
    for session in lab.api("sessions"):
        lab.api(f"sessions/{session['id']}", "DELETE")


@pytest.fixture
def page():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "install chromium"
    with sync_playwright() as playwright:
        # No name resolves, so the browser reaches nothing but the test's own server.
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=chromium, args=[offline])
        page = browser.new_page(viewport={"width": 1100, "height": 1400})
        page.set_default_timeout(90_000)
        yield page
        browser.close()


@pytest.mark.parametrize("kernel", ["python3", "takeback"])
def test_a_person_and_an_agent_work_side_by_side(lab, join, page, kernel, tmp_path):
    agent = join(f"both-{kernel}.ipynb", kernel)
    notes = add(agent, "from_agent = 20").get("notes", [])
    assert (FOREIGN in str(notes)) == (kernel == "python3")
    page.goto(f"{lab.url}/lab/workspaces/{kernel}/tree/both-{kernel}.ipynb?token={TOKEN}")
    cells = page.locator(".jp-Notebook .jp-Cell")
    expect(cells.nth(1)).to_contain_text("from_agent = 20")
    expect(page.locator(".jp-Notebook-ExecutionIndicator[data-status=idle]")).to_be_visible()

    gate = lab.root / f"typed-{kernel}"
    wait = f"import os, time\nwhile not os.path.exists('{gate.name}'): time.sleep(0.05)"
    cells.first.locator(".cm-content").click()
    running = agent.start(
        "insert_and_execute_cell", content=f"print('plot' + 'ting')\n{wait}\n{PLOT}", position=-1
    )
    page.keyboard.type("from_person = from_agent + 1", delay=20)
    expect(cells.nth(2).locator(".jp-OutputArea")).to_contain_text("plotting")
    expect(cells.nth(2).locator(".jp-InputPrompt")).to_have_text("[*]:")
    gate.touch()
    page.keyboard.type("; from_person * 100", delay=20)
    assert running.result().json["has_images"]
    expect(cells.nth(2).locator(".jp-OutputArea img")).to_be_visible()
    expect(cells.nth(2).locator(".jp-InputPrompt")).to_have_text("[2]:")

    page.keyboard.press("Control+Enter")
    expect(cells.first.locator(".jp-OutputArea")).to_contain_text("2100")
    assert add(agent, "from_person * 2")["output_text"] == "42"
    eventually(lambda: agent.ok("get_cell_text_output", index=0).json["output_text"] == "2100")

    typed = sources(agent)[0]
    assert typed == "from_person = from_agent + 1; from_person * 100"
    agent.ok("edit_cell_content", index=0, content=f"# Checked\n{typed}")
    expect(cells.first).to_contain_text("# Checked")

    # JupyterLab does not trust the agent's cells, and so takes the scripts out of their HTML.
    add(agent, """display({"text/html": "<b onclick='alert(1)'>bold</b>"}, raw=True)""")
    expect(cells.nth(4).locator(".jp-OutputArea b")).to_have_text("bold")
    assert cells.nth(4).locator(".jp-OutputArea [onclick]").count() == 0

    add(agent, "## Added by the agent", cell_type="markdown")
    agent.ok("move_cell", index=5, position=0)
    expect(cells.first).to_contain_text("Added by the agent")
    page.screenshot(path=tmp_path / "lab.png")
    agent.ok("save_notebook")
    notebook = nbformat.read(lab.root / f"both-{kernel}.ipynb", 4)
    nbformat.validate(notebook)
    assert notebook.cells[1].source == f"# Checked\n{typed}"
    assert "image/png" in notebook.cells[3].outputs[-1].data


def test_every_tool_works_on_a_kernel_that_is_not_ours(lab, join):
    agent = join("foreign.ipynb")
    assert FOREIGN in agent.ok("ping").json["notes"][0]
    add(agent, "shown = display('old', display_id=True); 'stale' in dir()", slideshow_type="slide")
    add(agent, "shown.update('new'); stale = 1")
    assert agent.ok("get_cell_text_output", index=1).json["output_text"] == "'new'\nFalse"
    assert "IndexError" in add_failing(agent, "[][2]")["output_text"]
    assert "Timed out" in add_failing(agent, "import time; time.sleep(600)", timeout=3)["message"]
    assert "Nothing was run" in add_failing(agent, "1", on_error="rollback")["message"]
    assert "variables are lost" in add_failing(agent, SEGFAULT)["message"]
    for index in (5, 4, 3):
        agent.ok("delete_cell", index=index)
    add(agent, "stale = 2")
    reply = agent.ok("run_all_cells", from_index=2).json
    assert reply["cells"][0]["output_text"] == "'old'\nFalse"
    assert "started from cell 1" in str(reply["notes"])
    assert "0 to 3" in refused(agent, "run_cell", index=4)["message"]

    agent.ok("set_slideshow_type", index=2, slideshow_type="fragment")
    agent.ok("save_notebook")
    cells = nbformat.read(lab.root / "foreign.ipynb", 4).cells
    assert [cell.metadata.slideshow.slide_type for cell in cells[1:3]] == ["slide", "fragment"]
    info = agent.ok("open_notebook", path="new folder/é #1?.ipynb").json["notebook_info"]
    assert (info["notebook_name"], info["kernel_name"]) == ("é #1?.ipynb", "takeback")
    assert (lab.root / "new folder/é #1?.ipynb").exists()


def test_on_our_kernel_cells_can_be_taken_back(lab, join):
    agent = join("ours.ipynb", "takeback")
    assert "notes" not in agent.ok("ping").json
    add(agent, "open('runs', 'a').write('x'); data = [1]")
    assert "SIGSEGV" in add_failing(agent, f"data.clear(); {SEGFAULT}")["output_text"]
    agent.ok("delete_cell", index=2)
    add_failing(agent, "data.clear(); 1 / 0", on_error="rollback")
    reply = agent.ok("edit_cell_content", index=2, content="data.append(2); data").json
    assert reply["output_text"] == "[1, 2]"
    reply = agent.ok("run_all_cells", from_index=2).json
    assert (reply["from_index"], reply["cells"][0]["output_text"]) == (2, "[1, 2]")
    assert (lab.root / "runs").read_text() == "x"


def test_a_stale_index_never_destroys_a_persons_cell(lab, join, launch):
    agent = join("stale.ipynb")
    add(agent, "mine", cell_type="raw")
    assert sources(agent) == ["", "mine"]
    person = launch("--jupyter-url", f"{lab.url}/lab/tree/stale.ipynb?token={TOKEN}")
    person.ok("insert_and_execute_cell", cell_type="raw", content="hers", position=1)
    for tool, arguments in [("edit_cell_content", {"content": "new"}), ("delete_cell", {})]:
        assert "now at index 2" in refused(agent, tool, index=1, **arguments)["message"]
    person.ok("edit_cell_content", index=2, content="mine, edited")
    assert "has edited the cell" in refused(agent, "delete_cell", index=2)["message"]
    assert sources(agent) == ["", "hers", "mine, edited"]
    agent.ok("delete_cell", index=2)
    assert sources(person) == ["", "hers"]


def test_a_new_notebook_gets_our_kernel_and_the_core_tools_do_not_pass_for_it(
    lab, join, workspace, tmp_path
):
    agent = join("first.ipynb")
    agent.ok("open_notebook", path="new.ipynb")
    apart = agent.ok("execute_ipython_cell", code="apart = 1")
    assert "cannot reach the live notebook's kernel" in apart.notes
    assert "notes" not in add(agent, "k = 99")
    assert [session["kernel"]["name"] for session in lab.api("sessions")] == ["takeback"]

    (tmp_path / "data.csv").write_text("1")
    transfer = {"relpath": "data.csv", "local_path": str(tmp_path / "data.csv")}
    for tool, arguments in [
        *((tool, {}) for tool in ("undo", "reset", "fork_session")),
        *((tool, {"name": "a"}) for tool in ("save_snapshot", "restore_snapshot")),
        *((tool, transfer) for tool in ("upload_file", "download_file")),
    ]:
        assert f"{tool} cannot reach the live notebook's kernel" in agent.error(tool, **arguments)
    assert not (workspace / "data.csv").exists()
    assert "cannot reach" in agent.ok("session_state").notes
    assert "`%undo`" in agent.error("undo")
    add(agent, "%undo")
    assert add(agent, "'k' in dir()")["output_text"] == "False"

    agent.run("apart = 2")
    assert "own sandbox" in agent.ok("undo").notes
    assert agent.run("apart") == "1"


def test_a_notebook_that_names_no_kernel_gets_ours_and_keeps_every_digit(lab, join):
    agent = join("unnamed.ipynb", kernel="")
    assert "notes" not in add(agent, BIG)
    agent.ok("save_notebook")
    (output,) = nbformat.read(lab.root / "unnamed.ipynb", 4).cells[1].outputs
    assert output.data["application/json"] == {"id": str(2**70 + 1)}


def test_a_server_too_old_to_save_on_request_is_named(lab, join):
    agent = join("old.ipynb")
    switch = lab.root.parent / "ignore-saves"
    switch.touch()
    try:
        add(agent, "kept", cell_type="raw")
        assert "jupyter-server-ydoc 2.1 or later" in refused(agent, "save_notebook")["message"]
    finally:
        switch.unlink()
    assert sources(agent) == ["", "kept"]


@contextmanager
def self_signed_server(folder, *options):
    """An HTTPS server that is no Jupyter server. Gives its URL and its certificate."""
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    command = ["openssl", "req", "-x509", "-nodes", "-newkey", "rsa:2048", "-subj", "/CN=lab"]
    command += ["-keyout", key, "-out", certificate, *options]
    subprocess.run(command, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with ThreadingHTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"https://127.0.0.1:{server.server_port}", certificate
        server.shutdown()


def test_a_refused_certificate_comes_with_a_remedy_that_works(launch, tmp_path):
    def why(*options):
        with self_signed_server(tmp_path, *options) as (url, certificate):
            agent = launch("--jupyter-url", url, environment={"SSL_CERT_FILE": str(certificate)})
            return refused(agent, "ping")["message"]

    (remedy,) = re.findall(r"`openssl req -x509 (.*)`", why())
    assert "not answer as a Jupyter server" in why(*remedy.split())


def test_a_dropped_connection_is_made_again_and_no_cell_runs_twice(lab, join):
    with closing(Relay(lab.port)) as relay:
        agent = join("dropped.ipynb", url=relay.url)
        add(agent, "import os, time; runs = 0")
        relay.cut()
        code = (
            "runs += 1; open('began', 'w')\nwhile not os.path.exists('go'): time.sleep(0.05)\nruns"
        )
        call = agent.start("insert_and_execute_cell", content=code, position=-1)
        eventually((lab.root / "began").exists)
        relay.cut()
        eventually(lambda: lab.api("kernels")[0]["connections"] == 1 and relay.connections)
        (lab.root / "go").touch()
        reply = call.result().json
        assert reply["output_text"] == "1" and "connection dropped" in str(reply["notes"])
        assert sources(agent) == ["", "import os, time; runs = 0", code]


def test_a_cancelled_call_interrupts_its_cell_and_a_persons_cell_is_left_alone(lab, join, launch):
    agent = join("busy.ipynb")
    url = f"{lab.url}/lab/tree/busy.ipynb?token={TOKEN}"
    other = launch("--jupyter-url", url, environment={"JUPYTER_TOKEN": ""})
    add(other, "import time")
    call = agent.start("insert_and_execute_cell", content="open('busy', 'w'); time.sleep(600)")
    eventually((lab.root / "busy").exists)
    assert "nothing was run" in add_failing(other, "queued = 1", timeout=1)["message"]
    assert not call.done()
    call.cancel()
    assert "KeyboardInterrupt" in agent.ok("get_cell_text_output", index=2).json["output_text"]
    assert add(other, "'queued' in dir()")["output_text"] == "False"


def test_a_live_cell_runs_on_until_it_is_interrupted_or_its_new_timeout_passes(lab, join):
    agent = join("long.ipynb")
    stops = [("interrupt_cell", {}), ("wait_for_cell", {"timeout": 0.01, "wait": 120})]
    for tool, arguments in stops:
        code = f"import time; open('{tool}', 'w'); time.sleep(600)"
        assert add(agent, code, wait=0, timeout=600)["status"] == "running"
        eventually((lab.root / tool).exists, 120)
        assert sources(agent)[-1] == code
        assert "the cell was interrupted" in refused(agent, tool, **arguments)["message"]
    assert add(agent, "6 * 7")["output_text"] == "42"


def test_a_rename_is_followed_and_a_restart_is_told(lab, join):
    agent = join("untitled.ipynb", "takeback")
    add(agent, "n = 1")
    agent.ok("save_notebook")
    (session,) = lab.api("sessions")
    lab.api("contents/untitled.ipynb", "PATCH", {"path": "named.ipynb"})
    lab.api(f"sessions/{session['id']}", "PATCH", {"path": "named.ipynb"})
    eventually(lambda: "named.ipynb" in agent.ok("ping").json["message"])
    reply = add(agent, "n")
    assert (reply["output_text"], "notes" in reply) == ("1", False)
    lab.api(f"kernels/{session['kernel']['id']}/restart", "POST", {})
    assert "variables are gone" in add_failing(agent, "n")["notes"][0]


def test_each_failure_to_join_names_its_cause(lab, launch, tmp_path):
    def why(url, token=TOKEN, name="absent.ipynb"):
        flags = ("--jupyter-url", url, "--notebook", name)
        reply = refused(launch(*flags, environment={"JUPYTER_TOKEN": token}), "ping")
        assert TOKEN not in json.dumps(reply)
        return reply["message"]

    assert "JUPYTER_TOKEN" in why(lab.url, token="wrong")
    assert "JUPYTER_TOKEN" in why(lab.url, token="")
    assert "not answer as a Jupyter server" in why(f"{lab.url}/elsewhere?token={TOKEN}")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert "Cannot reach" in why(f"127.0.0.1:{unused.getsockname()[1]}")
    (lab.root / "bad.ipynb").write_text('{"cells": [')
    assert "cannot be read as a notebook" in why(lab.url, name="bad.ipynb")
    assert (lab.root / "bad.ipynb").read_text() == '{"cells": ['
    assert not (lab.root / "absent.ipynb").exists()

    without = "--ServerApp.jpserver_extensions=jupyter_server_ydoc=False"
    with start_lab(tmp_path, without) as plain:
        assert "pip install jupyter-collaboration" in why(plain.url)
        assert not list(plain.root.iterdir())
