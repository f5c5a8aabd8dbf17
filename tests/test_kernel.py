"""takeback as a Jupyter kernel, driven by Jupyter's own client."""

import json
import os
import re
import signal
import sys
from pathlib import Path

import jupyter_kernel_test
import nbformat
import psutil
import pytest
from conftest import eventually
from jupyter_client import KernelManager
from nbclient import NotebookClient
from notebooks import BIG, PLOT, SEGFAULT, install_kernel


@pytest.fixture(scope="module", autouse=True)
def installed(tmp_path_factory, data_folder):
    data = tmp_path_factory.mktemp("jupyter")
    install_kernel(data, "--python", sys.executable, check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JUPYTER_DATA_DIR", str(data))
        patch.chdir(tmp_path_factory.mktemp("notebooks"))
        yield


class Kernel:
    def __init__(self, manager):
        self.manager, self.client = manager, manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(120)

    def run(self, code, on_output=lambda: None, **options):
        """The reply, with all that the cell showed under `text`."""
        shown = []

        def collect(message):
            content = message["content"]
            if text := content.get("text") or content.get("data", {}).get("text/plain"):
                shown.append(text)
                on_output()

        reply = self.client.execute_interactive(code, output_hook=collect, timeout=120, **options)
        return {**reply["content"], "text": "".join(shown)}


@pytest.fixture
def start(workspace):
    kernels = []

    def start(environment=None, **options):
        manager = KernelManager(kernel_name="takeback", **options)
        manager.start_kernel(cwd=workspace, env={**os.environ, **(environment or {})})
        kernels.append(Kernel(manager))
        return kernels[-1]

    yield start
    for kernel in kernels:
        kernel.client.stop_channels()
        kernel.manager.shutdown_kernel(now=True)


class TestConformance(jupyter_kernel_test.KernelTests):
    kernel_name = "takeback"
    language_name = "python"
    file_extension = ".py"
    code_hello_world = "print('hello, world')"
    code_stderr = "import sys; print('oops', file=sys.stderr)"
    completion_samples = [{"text": "zi", "matches": {"zip"}}]
    complete_code_samples = ["1", "print('hello, world')", "def f(x):\n  return x*2\n\n\n"]
    incomplete_code_samples = ["print('''hello", "def f(x):\n  x*2"]
    invalid_code_samples = ["import = 7q"]
    code_page_something = "zip?"
    code_generate_error = "raise ValueError('oops')"
    code_execute_result = [{"code": "1+2+3", "result": "6"}, {"code": "[1]*2", "result": "[1, 1]"}]
    code_display_data = [
        {"code": "from IPython.display import HTML; display(HTML('<b>x</b>'))", "mime": "text/html"}
    ]
    code_history_pattern = "1?2*"
    supported_history_operations = ("tail", "range", "search")
    code_inspect_sample = "zip"
    code_clear_output = "from IPython.display import clear_output; clear_output()"

    def get_non_kernel_info_reply(self, timeout=None):
        reply = super().get_non_kernel_info_reply(timeout)
        # The suite allows a tenth of a second for a message, which a busy machine may not keep.
        if reply["msg_type"] == "execute_reply":
            self.kc.iopub_channel.socket.poll(60_000)
        return reply


def test_a_segfault_and_an_undo_each_cost_one_cell(start, workspace):
    kernel = start()
    (workspace / "beside.txt").write_text("beside the notebook")
    kernel.run("data = [open('beside.txt').read()]")
    crash = kernel.run(f"data.append(2)\n{SEGFAULT}")
    assert crash["status"] == "error"
    assert "SIGSEGV" in str(crash["traceback"]) and "State restored" in crash["traceback"][-1]
    kernel.run("data.clear()")
    assert "State restored to after cell 1" in kernel.run("%undo")["text"]
    assert kernel.run("data")["text"] == "['beside the notebook']"
    history = kernel.client.history(hist_access_type="tail", n=3, reply=True, timeout=60)
    assert [entry[2] for entry in history["content"]["history"]] == [
        "data.clear()",
        "%undo",
        "data",
    ]


@pytest.mark.parametrize("hidden", [{"store_history": False}, {"silent": True}], ids=str)
def test_a_front_ends_hidden_request_is_no_step_and_takes_no_number(start, hidden):
    kernel = start()
    kernel.run("x = 1")
    kernel.run("x = 2")
    assert kernel.run("helper = x", **hidden)["execution_count"] == 2
    assert "State restored to after cell 1" in kernel.run("%undo")["text"]
    kernel.run("helper = 10", **hidden)
    reply = kernel.run("x + helper")
    assert (reply["text"], reply["execution_count"]) == ("11", 2)


@pytest.mark.parametrize("by_signal", [False, True])
def test_an_interrupt_keeps_the_cells_effects(start, by_signal):
    kernel = start()

    def interrupt():
        if by_signal:
            kernel.manager.signal_kernel(signal.SIGINT)
        else:
            kernel.manager.interrupt_kernel()

    reply = kernel.run("import os, time; n = 1; os.write(1, b'go'); time.sleep(600)", interrupt)
    assert reply["ename"] == "KeyboardInterrupt"
    assert kernel.run("n")["text"] == "1"


def test_a_cell_that_ignores_an_interrupt_is_taken_back(start):
    kernel = start()
    kernel.run("import os, signal; n = 1")
    deaf = "signal.signal(2, signal.SIG_IGN); n = 2; os.write(1, b'go'); sum(range(10**13))"
    assert kernel.run(deaf, kernel.manager.interrupt_kernel)["status"] == "error"
    assert kernel.run("n")["text"] == "1"


def test_completion_and_inspection_see_live_objects_and_change_nothing(start):
    kernel = start()
    kernel.run(
        "class Trap:\n"
        "    def __dir__(self):\n"
        f"        {SEGFAULT}\n"
        "trap, table = Trap(), {'alpha': 1}\n"
        "def área(side):\n"
        "    'Of a square.'\n"
        "    return side ** 2"
    )

    def completed(code):
        reply = kernel.client.complete(code, reply=True, timeout=60)["content"]
        return [code[: reply["cursor_start"]] + match for match in reply.get("matches", [])]

    assert completed("'😀'; table.ite") == ["'😀'; table.items"]
    assert completed("table['al") == ["table['alpha"]
    assert completed("trap.") == []
    for detail, text in enumerate(["Of a square.", "side ** 2"]):
        reply = kernel.client.inspect("área(", detail_level=detail, reply=True, timeout=60)
        assert text in reply["content"]["data"]["text/plain"]
    assert not kernel.client.inspect("missing", reply=True, timeout=60)["content"]["found"]
    reply = kernel.run("", silent=True, user_expressions={"a": "área(3)"})
    assert reply["user_expressions"]["a"]["data"] == {"text/plain": "9"}
    assert reply["execution_count"] == 1


def test_cells_queued_behind_an_error_are_skipped(start):
    kernel = start()
    for code in ("__import__('time').sleep(2); 1 / 0", "skipped = False"):
        kernel.client.execute(code)
    replies = []
    while len(replies) < 2:
        if (message := kernel.client.get_shell_msg(timeout=60))["msg_type"] == "execute_reply":
            replies.append(message["content"]["status"])
    assert replies == ["error", "aborted"]
    assert kernel.run("'skipped' in dir()")["text"] == "False"


def test_a_request_with_the_wrong_key_is_ignored(start):
    kernel = start()
    session = kernel.client.session
    key, session.key = session.key, b"wrong"
    kernel.client.execute("forged = True")
    session.key = key
    assert kernel.run("'forged' in dir()")["text"] == "False"


def test_a_restart_starts_afresh_and_a_shutdown_leaves_no_process(start, tmp_path):
    kernel = start(transport="ipc", ip=str(tmp_path / "k"))
    kernel.run("n = 1")
    kernel.manager.restart_kernel()
    kernel.client.wait_for_ready(120)
    assert kernel.run("'n' in dir()")["text"] == "False"
    process = kernel.manager.provisioner.process
    family = psutil.Process(process.pid).children(recursive=True)
    kernel.client.shutdown()
    assert process.wait(60) == 0
    eventually(lambda: not any(map(is_alive, family)))


def test_a_notebook_in_the_home_folder_gets_another_workspace_and_says_so(start, workspace):
    (workspace / ".git-credentials").write_text("secret")
    kernel = start({"HOME": str(workspace)})
    text = kernel.run("!echo result > made; ls -A")["text"]
    assert ".git-credentials" not in text and "move it to a folder below" in text
    assert (Path(re.search(r"They work in (\S+)\. ", text)[1]) / "made").read_text() == "result\n"
    assert kernel.run("!cat made")["text"].strip() == "result"


def test_nbclient_runs_a_notebook_past_a_segfault():
    cells = [nbformat.v4.new_code_cell(code) for code in ("n = 5", SEGFAULT, PLOT, "n", BIG)]
    notebook = nbformat.v4.new_notebook(cells=cells)
    NotebookClient(notebook, kernel_name="takeback", allow_errors=True).execute()
    nbformat.validate(notebook)
    assert "image/png" in notebook.cells[2].outputs[-1].data
    assert notebook.cells[3].outputs[0].data["text/plain"] == "5"
    assert notebook.cells[4].outputs[0].data["application/json"] == {"id": 2**70 + 1}


def test_install_keeps_its_flags(tmp_path):
    flags = ["--name", "Small", "--memory", "1G", "--workspace", "w", "--with", "a", "--with", "b"]
    install_kernel(tmp_path, *flags, "--no-snapshots", "--prefix", "env", cwd=tmp_path, check=True)
    spec = json.loads((tmp_path / "env/share/jupyter/kernels/small/kernel.json").read_text())
    assert Path(spec["argv"][0]).is_absolute()
    kept = ["--memory=1G", "--no-snapshots", "--with=a", "--with=b", f"--workspace={tmp_path}/w"]
    assert sorted(spec["argv"][5:]) == kept
    assert "--name must" in install_kernel(tmp_path, "--name", "../x").stderr


@pytest.mark.parametrize("flag", ["--policy=p.yaml", "--toolsets=cad", "--audit-log=log"])
def test_a_flag_that_a_kernel_would_ignore_is_refused(tmp_path, flag):
    name = flag.partition("=")[0]
    assert f"{name} is about tools" in install_kernel(tmp_path, flag).stderr
    assert not list(tmp_path.iterdir())
    assert name not in install_kernel(tmp_path, "--help").stdout


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
