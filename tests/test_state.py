"""No cell costs more than itself."""

import os

import pytest
from conftest import bring_down, eventually


def test_state_lasts_from_cell_to_cell(agent):
    assert agent.run("x = 20") == ""
    reply = agent.ok("execute_ipython_cell", code="print('so far'); x * 2 + 2")
    assert reply.text == reply.result.structured_content["result"] == "so far\n42"


def test_an_exception_shows_only_the_users_frames_and_keeps_its_effects(agent):
    agent.run("def divide(n):\n    return 1 / n")
    text = agent.fail("print('before')\nkept = True\ndivide(0)")
    lines = [line for line in text.splitlines() if line.strip(" ~^")]
    assert lines == [
        "before",
        "Traceback (most recent call last):",
        "  Cell In[2], line 3",
        "    divide(0)",
        "  Cell In[1], line 2, in divide",
        "    return 1 / n",
        "ZeroDivisionError: division by zero",
    ]
    assert agent.run("kept") == "True"


def test_a_syntax_error_names_its_line(agent):
    text = agent.fail("a = 1\nb = (")
    assert "line 2" in text and "SyntaxError" in text and "Traceback" not in text


def test_a_c_call_that_ignores_the_timeout_is_taken_back(agent):
    agent.run("keep = 41")
    assert agent.fail("keep = 0; sum(range(10**13))", timeout=3) == (
        "Timed out: after 3 s the cell would not stop, and was ended at line 1.\n"
        "State restored to after cell 1."
    )
    assert agent.run("keep") == "41"


def test_a_cell_that_stops_at_its_timeout_counts_as_an_exception(agent):
    text = agent.fail("import time; partial = 3; time.sleep(99)", timeout=2.5)
    assert text.endswith("Timed out: the cell was interrupted after 2.5 s.")
    assert agent.run("partial") == "3"
    agent.fail("partial = 4; time.sleep(99)", timeout=0.5, on_error="rollback")
    assert agent.run("partial") == "3"


def test_a_segfault_names_the_signal_the_line_and_the_state(agent):
    agent.run("n = 1")
    text = agent.fail("n = 2\nimport ctypes; ctypes.string_at(0)")
    assert text.endswith(
        "Crashed: the cell was ended by SIGSEGV at line 2.\nState restored to after cell 1."
    )
    assert agent.run("n") == "1"


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("os._exit(0)", "status 0"),
        ("raise SystemExit(3)", "SystemExit: 3"),
        ("sys.exit('why')", "SystemExit: why"),
        ("os.abort()", "SIGABRT"),
        ("os.kill(os.getpid(), 9)", "SIGKILL"),
        ("os.killpg(0, 9)", "SIGKILL"),
        ("os.kill(os.getpid(), signal.SIGSTOP)", "would not stop"),
        ("os.execv('/bin/true', ['true'])", "status 0"),
        ("os.closerange(0, 1000)", "Exited"),
        ("signal.signal(2, signal.SIG_IGN)\nwhile True: pass", "would not stop"),
        ("while True:\n    try: time.sleep(9)\n    except BaseException: pass", "would not stop"),
        ("sys.setrecursionlimit(10**8); a = []\nfor _ in range(10**6): a = [a]\nos.abort()", "SIG"),
    ],
)
def test_every_way_to_end_the_process_costs_one_cell(agent, code, words):
    agent.run("import os, signal, sys, time; v = 5")
    text = agent.fail(f"v = 6\n{code}", timeout=3 if words == "would not stop" else 120)
    assert words in text and "State restored to after cell 1." in text
    assert agent.run("v") == "5"


def test_the_first_cell_may_crash(agent):
    assert "State restored to the clean start." in agent.crash()
    assert agent.run("1 + 1") == "2"


def test_a_cell_that_forks_does_not_answer_twice(agent):
    agent.run("import os; child = os.fork()")
    assert agent.run("os.waitpid(child, 0)[1]") == "0"


def test_killing_python_by_name_spares_the_session(agent):
    agent.run("import psutil; kept = 1")
    agent.run(
        "for each in psutil.process_iter():\n"
        "    if 'python' in ' '.join([each.name(), *each.cmdline()]): each.kill()"
    )
    agent.crash()
    assert agent.run("kept") == "1"


def test_a_killed_snapshot_is_reported_and_never_hangs(agent):
    agent.run("import psutil; kept = 1")
    text = agent.fail(
        "for each in psutil.process_iter():\n"
        "    if each.name() == 'takeback-frozen': each.kill()\n"
        "__import__('os').abort()"
    )
    assert "all variables are lost" in text
    agent.run("again = 2")
    agent.crash()
    assert agent.run("again") == "2"


def test_running_out_of_memory_costs_one_cell(launch):
    agent = launch("--memory", "512M", mode="legacy")
    agent.run("ok = 7")
    agent.ok("save_snapshot", name="safe")
    hog = agent.start("execute_ipython_cell", code='hog = [b"x" * 2**24 for _ in range(64)]')
    while not hog.done():
        agent.portal.call(agent.client.send_ping)
    assert hog.result().is_error
    assert "Out of memory" in hog.result().text and "512M" in hog.result().text
    assert agent.run("ok") == "7"
    state = agent.ok("session_state").json
    assert (state["snapshots"], state["undo_steps"]) == (["safe"], 2)
    agent.ok("restore_snapshot", name="safe")


def test_a_subprocess_counts_against_the_memory_limit(launch):
    agent = launch("--memory", "256M")
    text = agent.fail("!python -c \"import time; a = b'x' * 2**29; time.sleep(60)\"")
    assert "Out of memory" in text


def test_an_await_that_never_ends_times_out(agent):
    text = agent.fail("import asyncio; await asyncio.Event().wait()", timeout=1)
    assert "interrupted after 1 s" in text and "restored" not in text
    assert agent.run("1 + 1") == "2"


@pytest.mark.parametrize(
    "wait", ["await __import__('asyncio').Event().wait()", "sum(range(10**13))"]
)
def test_a_cancelled_cell_is_taken_back(agent, workspace, wait):
    agent.run("x = 1")
    call = agent.start("execute_ipython_cell", code=f"x = 2; open('started', 'w').close(); {wait}")
    eventually((workspace / "started").exists)
    call.cancel()
    reply = agent.ok("execute_ipython_cell", code="x + 1")
    assert reply.text == "2"
    assert "cancelled call was taken back" in reply.notes


def test_input_fails_at_once(agent):
    assert "EOFError: nobody can type here" in agent.fail('input("size? ")')
    assert agent.run("import sys; sys.stdin.read()") == "''"
    assert agent.run("!cat") == ""


def test_rollback_takes_back_changes_in_place_and_keeps_aliases(agent):
    agent.run('a = {"k": [1]}; b = a["k"]')
    assert agent.fail("b.append(2); 1/0", on_error="rollback").endswith("to after cell 1.")
    assert agent.run('b, b is a["k"]') == "([1], True)"


def test_a_slow_preload_does_not_hold_up_the_protocol(launch, workspace):
    (workspace / "slow.py").write_text(
        "import os, time; time.sleep(12)\n"
        "while not os.path.exists('/app/go'): time.sleep(0.01)\n"
        "open('loaded', 'w').close()"
    )
    agent = launch("--preload", "slow")
    assert agent.tools() and not (workspace / "loaded").exists()
    (workspace / "go").touch()
    agent.ok("reset")
    (workspace / "loaded").unlink()
    assert agent.run("import sys; 'slow' in sys.modules") == "True"
    assert not (workspace / "loaded").exists()


def test_a_preload_that_fails_is_named(launch):
    reply = launch("--preload", "no_such_module").ok("execute_ipython_cell", code="1")
    assert "Could not preload 'no_such_module'" in reply.notes


def test_reset_clears_variables_and_imports_and_keeps_files(agent, workspace):
    agent.run("import wave; x = 1; open('kept', 'w').close()")
    assert agent.ok("reset").text == "Session reset."
    assert agent.run("import sys; 'x' in globals(), 'wave' in sys.modules") == "(False, False)"
    assert (workspace / "kept").exists()


@pytest.mark.parametrize(
    ("start", "stopped"),
    [
        ("def work():\n    while not os.path.exists('go'): time.sleep(0.05)\n    os.abort()\nthreading.Thread(target=work).start()", "the thread that crashed"),
        ("async def work():\n    while not os.path.exists('go'): await asyncio.sleep(0.05)\n    os.abort()\ntask = asyncio.create_task(work())", "the background tasks"),
    ],
    ids=["thread", "task"],
)  # fmt: skip
def test_background_work_that_would_crash_again_is_stopped(agent, workspace, start, stopped):
    agent.run(f"import asyncio, os, threading, time\n{start}")
    agent.run("kept = 1")
    bring_down(agent, workspace)
    reply = agent.ok("execute_ipython_cell", code="await asyncio.sleep(0.3); kept")
    assert reply.text == "1" and stopped in reply.notes
    agent.crash()
    assert agent.run("await asyncio.sleep(0.3); kept") == "1"


def test_history_can_be_searched_and_rerun(agent):
    for code in ["ticks = 0", "ticks += 1", "other = 2"]:
        agent.run(code)
    assert agent.run("%history -l 2") == "ticks += 1\nother = 2"
    assert "ticks = 0" in agent.run("%history -g ticks")
    agent.run("%rerun -g +=")
    assert agent.run("ticks") == "2"


def test_a_crash_between_cells_is_reported_by_the_next(agent, workspace):
    agent.run(
        "import ctypes, os, threading, time\nx = 1\n"
        "def later():\n"
        "    while not os.path.exists('go'): time.sleep(0.01)\n"
        "    os.remove('go'); ctypes.string_at(0)\n"
        "threading.Thread(target=later).start()"
    )
    agent.run("pass")
    bring_down(agent, workspace)
    reply = agent.ok("execute_ipython_cell", code="x")
    assert reply.text == "1"
    assert "Between cells" in reply.notes and "SIGSEGV" in reply.notes


def test_without_snapshots_a_crash_says_that_the_state_is_lost(launch):
    agent = launch("--no-snapshots")
    agent.run("x = 1")
    assert agent.ok("session_state").json["variables"] == {"x": {"type": "int", "value": "1"}}
    assert "--no-snapshots" in agent.error("undo")
    assert (
        "effects stay" in agent.call("execute_ipython_cell", code="1/0", on_error="rollback").notes
    )
    assert "all variables are lost" in agent.fail("import os; os.abort()")
    agent.run("y = 2")
    agent.ok("reset")
    assert agent.run("'y' in globals()") == "False"


def test_cells_run_in_the_order_in_which_they_were_sent(agent):
    agent.run("seen = []")
    calls = [agent.start("execute_ipython_cell", code=f"seen.append({n})") for n in range(30)]
    assert not any(call.result().is_error for call in calls)
    assert agent.run("seen == list(range(30))") == "True"


def test_ipython_is_real(agent):
    assert agent.run("name = 'x'\n!echo {name} $name") == "x x"
    assert agent.run("lines = !printf 'a\\nb'\nlines") == "['a', 'b']"
    assert "Wall time" in agent.run("%time 1")
    assert agent.run("%%bash\necho $((6 * 7))") == "42"
    assert agent.run("%%capture caught\n!echo hidden") == ""
    assert agent.run("caught.stdout") == "'hidden\\n'"
    assert "Return the number of items" in agent.run("len?")
    assert agent.run("5") == agent.run("_") == "5"
    assert agent.run("5;") == ""
    assert "UsageError: Line magic function `%nope` not found" in agent.fail("%nope")
    agent.run("def f():\n    return 1")
    assert agent.run("import inspect; print(inspect.getsource(f))") == "def f():\n    return 1"


def test_asyncio_works_as_in_a_script_and_as_in_a_notebook(agent):
    agent.run("import asyncio\nasync def seven():\n    await asyncio.sleep(0)\n    return 7")
    assert agent.run("await seven()") == "7"
    assert agent.run("asyncio.run(seven())") == "7"
    assert agent.run("asyncio.get_event_loop().run_until_complete(seven())") == "7"
    agent.run("task = asyncio.create_task(seven())")
    assert agent.run("await task") == "7"


def test_objects_lie_on_huge_pages_which_are_restored_and_given_back(agent):
    agent.run(
        "import os, psutil, re\n"
        "def flags(value):\n"
        "    found = re.findall(r'(?ms)^(\\w+)-(\\w+) .*?^VmFlags:(.*?)$', open('/proc/self/smaps').read())\n"
        "    return next(f.split() for a, b, f in found if int(a, 16) <= id(value) < int(b, 16))\n"
        "words = [str(n) for n in range(2_000_000)]"
    )
    has_huge_pages = os.path.exists("/sys/kernel/mm/transparent_hugepage")
    assert agent.run("'hg' in flags(words[-1])") == str(has_huge_pages)
    resident = "psutil.Process().memory_info().rss >> 20"
    full = int(agent.run(resident))
    assert int(agent.run(f"del words; {resident}")) < full - 100
    agent.ok("undo")
    assert agent.run("sum(map(int, words))") == str(sum(range(2_000_000)))
    assert agent.run("'GLIBC_TUNABLES' in os.environ") == "False"
