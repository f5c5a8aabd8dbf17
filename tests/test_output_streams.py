"""No output is lost, and a cell counts as failed when its code has failed."""

import re

import pytest

SET_NONBLOCK = "import os; os.set_blocking(1, False)"


def whole(text, workspace):
    path = re.search(r"All of the output is in /app/(\S+) …", text)[1]
    return (workspace / path).read_text()


@pytest.mark.parametrize(
    "code",
    [
        "print('a' * 10**6)",
        "print('a' * 10**6, file=sys.stderr)",
        "print('a' * 10**6, file=sys.__stdout__)",
        "display({'text/plain': 'a' * 10**6}, raw=True)",
        "!head -c 1000000 /dev/zero | tr '\\0' a",
    ],
)
def test_a_subprocess_that_leaves_the_output_nonblocking_loses_none(agent, workspace, code):
    spoil = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {SET_NONBLOCK!r}])"
    assert whole(agent.run(f"{spoil}\n{code}"), workspace) == "a" * 10**6


def test_c_code_in_a_later_cell_finds_the_output_blocking_again(agent, workspace):
    agent.run(f"!python -c '{SET_NONBLOCK}'")
    text = agent.run("import ctypes; ctypes.CDLL(None).puts(b'a' * 10**6);")
    assert whole(text, workspace) == "a" * 10**6


@pytest.mark.parametrize(
    "wrap",
    [
        "sys.stdout = io.TextIOWrapper(sys.stdout.buffer)",
        "sys.stdout = io.TextIOWrapper(sys.stdout.detach(), encoding='utf-8')",
        "sys.stdout = io.open(1, 'w', closefd=False)",
        "sys.stdout.reconfigure(write_through=False)",
    ],
)
def test_a_stream_with_a_buffer_still_reaches_the_reply_once(agent, wrap):
    agent.run("import gc, io, sys")
    assert agent.run(f"{wrap}; print('one')") == "one"
    assert agent.run(f"{wrap}; gc.collect(); print('two')\n!echo three\nprint('four'); 5") == (
        "two\nthree\nfour\n5"
    )
    agent.ok("undo")
    assert agent.run("print('six')") == "six"
    assert agent.run("sys.stdout.close(); sys.stdout = sys.__stdout__; print('seven')") == "seven"


@pytest.mark.parametrize("leave", ["sys.exit(0)", "sys.exit()", "exit()", "quit(0)"])
def test_a_clean_exit_ends_the_cell_as_a_success(agent, leave):
    code = f"import sys; kept = 1; print('before'); {leave}; kept = 2"
    assert agent.run(code, on_error="rollback") == "before"
    assert agent.run("kept") == "1"
    assert "State restored" in agent.fail("kept = 3; exit(1)")
    assert agent.run("kept") == "1"


@pytest.mark.parametrize(
    "run", ["%run bad.py", "%run -m bad", "get_ipython().run_cell('import bad');"]
)
def test_a_script_that_raises_fails_its_cell_with_the_output_in_order(agent, workspace, run):
    (workspace / "bad.py").write_text("print('inside')\nraise ValueError('boom')\n")
    text = agent.fail(f"n = 1; print('first')\n{run}\nprint('last')")
    places = [
        text.index(part) for part in ("first\n", "inside\n", "ValueError: boom\n", "\nlast\n")
    ]
    assert places == sorted(places) and text.count("Traceback (most") == 1
    assert text.endswith("Failed: ValueError: boom (its traceback is above).")
    error = agent.ok("last_error").json
    assert (error["type"], error["message"]) == ("ValueError", "boom")

    assert "State restored" in agent.fail(f"n = 2\n{run}", on_error="rollback")
    assert agent.run("n") == "1"


@pytest.mark.parametrize(
    ("script", "words"),
    [("def (", "SyntaxError"), ("import sys; sys.exit(2)", "SystemExit: 2")],
)
def test_a_script_that_fails_otherwise_keeps_the_cells_effects(agent, workspace, script, words):
    (workspace / "bad.py").write_text(script)
    text = agent.fail("n = 1\n%run bad.py")
    assert words in text and "restored" not in text
    assert agent.ok("last_error").json["line"] == 2
    assert agent.run("n") == "1"


def test_an_error_under_capture_is_not_hidden(agent):
    assert "ZeroDivisionError" in agent.fail("%%capture\n1 / 0")


def test_an_error_that_is_only_shown_fails_no_cell(agent):
    text = agent.run(
        "class Odd:\n    def _repr_markdown_(self): raise KeyError('shown')\n"
        "display(Odd()); print('after')"
    )
    assert text.index("KeyError: 'shown'") < text.index("\nafter")
    text = agent.run("try: 1 / 0\nexcept Exception: get_ipython().showtraceback()")
    assert "ZeroDivisionError" in text


def test_a_command_that_fails_is_no_error_and_gets_a_note(agent):
    reply = agent.ok("execute_ipython_cell", code="!exit 3")
    assert (reply.text, reply.notes) == ("", "Note: `exit 3` ended with exit status 3.")
    reply = agent.ok(
        "execute_ipython_cell",
        code="!true\n!exec python -c 'import os; os.kill(os.getpid(), 9)'\n_exit_code",
    )
    assert reply.text == "-9" and reply.notes.endswith("was ended by SIGKILL.")
    assert agent.ok("execute_ipython_cell", code="!true").notes == ""
