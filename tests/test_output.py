"""What a cell prints and shows."""

import base64
import re

from conftest import eventually


def test_unflushed_output_comes_with_a_timeout_and_with_a_crash(agent):
    assert agent.fail('import time; print("step 1"); time.sleep(99)', timeout=3).startswith(
        "step 1\n"
    )
    assert agent.crash('print("last", end=" words")').startswith("last words\n")


def test_output_from_python_c_and_subprocesses_keeps_its_order(agent):
    text = agent.run(
        "import ctypes, os, sys\nprint('one')\nctypes.CDLL(None).printf(b'from C\\n')\n"
        "print('three', file=sys.stderr)\nos.system('echo from sh; echo five >/dev/stderr')\n"
        "!echo six\n'seven'"
    )
    assert text.splitlines() == ["one", "from C", "three", "from sh", "five", "six", "'seven'"]
    assert agent.run("pass") == ""


def test_endless_output_keeps_its_head_and_tail_in_flat_memory(agent, workspace):
    agent.run("pass")
    ours = agent.processes()[:3]
    before = sum(each.memory_info().rss for each in ours)
    text = agent.fail('print("first")\nwhile True: print("x" * 1000)', timeout=2)
    cut, path = re.search(r"\[… (\d+) characters cut\. .* /app/(\S+) …\]", text).groups()
    assert text.startswith("first\nxxx") and len(text) < 41_000 and int(cut) > 1_000_000
    assert (workspace / path).read_text().startswith("first\nxxx")
    assert (workspace / path).stat().st_size <= 16 << 20
    assert sum(each.memory_info().rss for each in ours) < before + 20e6


def test_long_output_is_whole_in_its_file(launch, workspace):
    text = launch("--max-output", "100").run("print('é' * 50 + '-' * 900 + 'ü' * 50)")
    head, middle, tail = text.splitlines()
    assert (head, tail) == ("é" * 50, "ü" * 50)
    path = re.fullmatch(r"\[… 900 characters cut\. All of the output is in /app/(\S+) …\]", middle)[
        1
    ]
    assert (workspace / path).read_text() == "é" * 50 + "-" * 900 + "ü" * 50


def test_bad_bytes_never_break_a_reply(agent):
    assert agent.run('import os; os.write(1, b"a\\xffb");') == "a\ufffdb"
    assert agent.run('print("a\\udc80b")') == "a?b"
    assert "ValueError: a?b" in agent.fail('raise ValueError("a\\udc80b")')
    assert agent.run('print("\\U0001f600"); "\\U0001f600"') == "😀\n'😀'"
    agent.run("os.write(1, os.urandom(1 << 20));")


def test_a_progress_bar_leaves_its_last_state(agent):
    text = agent.run("from tqdm import tqdm\nfor _ in tqdm(range(10_000), mininterval=0): pass")
    assert len(text.splitlines()) == 1 and "10000/10000" in text


def test_a_plot_is_one_image_and_a_file(agent, workspace):
    code = 'import matplotlib.pyplot as plt\nplt.bar([1, 2], [3, 1]); plt.show(); print("after")'
    reply = agent.ok("execute_ipython_cell", code=code)
    (image,) = reply.images
    path = re.search(r"\[Image: /app/(\.takeback/\S+\.png)\]\nafter$", reply.text)[1]
    assert (workspace / path).read_bytes() == base64.b64decode(image.data)
    assert agent.ok("read_file", relpath=path).images[0].data == image.data

    following = agent.ok("execute_ipython_cell", code="1")
    assert (following.text, following.images) == ("1", [])
    for code in ("plt.plot([1, 2]);", "%matplotlib inline\nplt.plot([1, 2]);"):
        assert len(agent.ok("execute_ipython_cell", code=code).images) == 1


def test_displays_are_shown_as_text_and_can_be_cleared(agent):
    agent.run("from IPython.display import Markdown, clear_output")
    assert agent.run("display(Markdown('# Title'), [1])") == "# Title\n[1]"
    assert agent.run("for n in range(3): clear_output(wait=True); print(n)") == "2"


def test_markup_is_shown_as_its_source(agent):
    agent.run("from IPython.display import HTML, JSON, Math")
    assert agent.run("display(HTML('<b>a</b>'), JSON({'b': 1})); Math('c^2')") == (
        '<b>a</b>\n{"b": 1}\nc^2'
    )


def test_load_shows_the_code_and_does_not_run_it(agent, workspace):
    (workspace / "a.py").write_text("loaded = 1\n")
    assert agent.run("%load a.py").endswith("send it as a cell:\n# %load a.py\nloaded = 1")
    assert agent.run("'loaded' in dir()") == "False"


def test_progress_carries_the_latest_line(agent, workspace):
    agent.run(
        "import os, time\ndef at(name):\n    while not os.path.exists(name): time.sleep(0.01)"
    )
    seen = []

    async def progress(amount, total, message):
        seen.append((amount, message))

    code = "print('early'); at('early'); print('late'); at('late')"
    call = agent.start("execute_ipython_cell", code=code, progress=progress)
    for line, count in [("early", 1), ("late", 3)]:
        eventually(lambda: len(seen) >= count and seen[-1][1] == line)  # noqa: B023
        (workspace / line).touch()
    assert not call.result().is_error
    amounts, messages = zip(*seen, strict=True)
    assert list(amounts) == list(range(1, len(seen) + 1))
    assert "early" in messages and messages[-1] == "late"


def test_output_between_cells_comes_with_the_next(agent):
    agent.run("import threading; go = threading.Event()")
    agent.run("t = threading.Thread(target=lambda: go.wait() and print('late')); t.start()")
    assert agent.run("go.set(); t.join()") == "late"
