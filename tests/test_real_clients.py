"""What the model of Claude Code, and that of Codex, really gets."""

import io
import re
import sys
from contextlib import contextmanager

import pytest
from conftest import BINARY
from long_cells import AT
from operators import Operator, command, when
from PIL import Image
from real_clients import ClaudeCode, Codex, running

CLIENTS = [pytest.param(ClaudeCode(), id="claude-code"), pytest.param(Codex(), id="codex")]
# How each marks what it has cut or given up on by itself.
CUT = re.compile(r"truncated|omitted|persisted-output|exceeds maximum")
GAVE_UP = re.compile(r"timed out (awaiting tools/call )?after")


@contextmanager
def talking(client, folder, *flags, **options):
    workspace = folder / "workspace"
    server = [BINARY, "mcp", "--python", sys.executable, "--workspace", workspace, *flags]
    with running(client, folder / "home", server, **options) as model:
        model.workspace = workspace
        yield model


@pytest.fixture(scope="module", params=CLIENTS)
def model(request, tmp_path_factory):
    with talking(request.param, tmp_path_factory.mktemp("client"), "--wait", 250) as model:
        yield model


def the_rest(model, seen):
    """The file that a reply's last words name. It is the only one that the reply names."""
    assert not CUT.search(seen.text), seen.text[:500]
    (path,) = set(re.findall(r"/app/(\.takeback/output-\w+\.txt)", seen.text))
    assert seen.text.endswith(f"All of the output is in /app/{path}")
    return (model.workspace / path).read_text()


def test_a_plot_arrives_as_a_picture(model):
    seen = model.run(
        "import matplotlib.pyplot as plt\nplt.bar([1], [3], color='red'); print('one bar')"
    )
    (picture,) = [Image.open(io.BytesIO(each)).convert("RGB") for each in seen.pictures]
    assert picture.getpixel((picture.width // 2, picture.height // 2)) == (255, 0, 0)
    assert "one bar\n[Image: /app/.takeback/image-" in seen.text


def test_quoted_text_arrives_plain_and_whole(model):
    seen = model.run("""print('"a","b\\\\c"\\n' * 3990, end='END')""")
    assert seen.text.endswith('"a","b\\c"\n' * 3990 + "END")


@pytest.mark.parametrize("letter", ["a", "漢", "😀"])
def test_long_output_is_cut_by_us_alone(model, letter):
    seen = model.run(f"print('start' + '{letter}' * 100_000 + 'end')")
    assert f"start{letter}" in seen.text and f"{letter}end" in seen.text
    assert the_rest(model, seen) == f"start{letter * 100_000}end"


def test_an_error_after_long_output_keeps_its_traceback_and_its_file(model):
    seen = model.run("print('é' * 30_000); 1 / 0")
    assert "ZeroDivisionError: division by zero" in seen.text
    assert the_rest(model, seen).startswith("é" * 30_000)


def test_a_page_of_a_file_is_not_cut(model):
    (model.workspace / "long.txt").write_text("line\n" * 20_000)
    text = model.call("read_file", relpath="long.txt").text
    assert text.count("line\n") * 5 == int(re.search(r"use offset=(\d+)\.\]$", text)[1])


@pytest.mark.parametrize("client", CLIENTS)
def test_a_cell_outlasts_the_clients_time_limit(client, tmp_path):
    code = f"{AT}open('runs', 'a').write('.'); at('go'); answer = 42; print('done')"
    with talking(client, tmp_path, "--wait", 0.5, time_limit=15) as model:
        assert "wait_for_cell" in model.run(code).text
        # The cell is still held when the client's limit has passed.
        assert GAVE_UP.search(model.call("wait_for_cell", wait=1000).text)
        (model.workspace / "go").touch()
        assert "done" in model.call("wait_for_cell", wait=1000).text.splitlines()
        after = model.run("print(answer, open('runs').read())", wait=1000)
        assert "42 ." in after.text.splitlines()


def test_the_command_line_can_approve_what_codex_exec_declines(tmp_path):
    operator = Operator(tmp_path)
    operator.write(tools={"execute_ipython_cell": {"approve_if": when("args.code", "eq", "6 * 7")}})
    with talking(Codex(), tmp_path, *operator.flags) as model:
        refusal = model.run("6 * 7").text
        assert "the client declined" in refusal and "a person declined" not in refusal
        assert command(*re.search(r"`takeback (.*)`", refusal)[1].split()).returncode == 0
        assert model.run("6 * 7").text.endswith("\n42")
