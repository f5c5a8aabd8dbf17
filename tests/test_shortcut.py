"""A plain cell skips IPython's `run_cell`, and nobody can tell."""

import re

import pytest

IS_SHORTCUT = (
    "import traceback\n'run_cell' not in {frame.name for frame in traceback.extract_stack()}"
)
CELLS = [
    "x = 1 + 1; x",
    "x;",
    "x; # quiet",
    "'a;' # not quiet",
    "_, __, _2, Out[2], In[2], _i, _ii",
    "",
    "# only a comment",
    "\n\n1 / 0",
    "  x",
    "print('before')\ndef f():\n    return [][1]\nf()",
    "get_ipython().last_execution_succeeded, get_ipython().execution_count",
    "import inspect; print(inspect.getsource(f))",
    "print('runs')\nreturn 3",
    "x = (",
    "pwd",
    "pwd = 3",
    "pwd",
    "echo hello",
    "x?",
    ">>> x + 1",
    "In [3]: x + 2",
    "%macro again 2",
    "again",
    "10 ** 5000",
    "-7",
    "True",
    "'two\\nlines ' * 30",
    "None",
    "list(range(40))",
    "%precision 2",
    "3.14159",
    "for n in range(2): n",
    "import sys; sys.displayhook = print; 5",
    "sys.displayhook = print",
    "6",
    "import warnings\nwarnings.warn('careful')",
    "from __future__ import annotations",
    "def g(a: missing): pass\ng.__annotations__",
    "class Loud(int): _repr_markdown_ = lambda self: '**loud**'\nLoud(1)",
    "'get_ipython' in vars(__builtin__), eval('get_ipython', {})() is get_ipython()",
    "import matplotlib.pyplot as plt\nplt.plot([1, 2]);",
    "plt.plot([2, 1]);",
    "raise KeyboardInterrupt",
    "exit",
    "exit(3)",
    "%history -n 2-4",
    "%reset -f",
    "x",
    "7",
    "_",
]
FORMATTER = "get_ipython().display_formatter"


def test_it_answers_as_run_cell_does(launch, tmp_path):
    quick, slow = launch(), launch(workspace=tmp_path)
    quick.run("hook = None")
    slow.run("hook = get_ipython().events.register('pre_run_cell', lambda info: None)")
    for code in CELLS:
        replies = [side.call("execute_ipython_cell", code=code) for side in (quick, slow)]
        ours, theirs = ((each.is_error, re.sub(r"image-\w+", "", each.text)) for each in replies)
        assert ours == theirs, code
    assert (quick.run(IS_SHORTCUT), slow.run(IS_SHORTCUT)) == ("True", "False")


@pytest.mark.parametrize(
    ("change", "code", "answer"),
    [
        ("%config InteractiveShell.ast_node_interactivity = 'all'", "1\n2", "1\n2"),
        ("%autocall 1", "str 3", "------> str(3)"),
        ("get_ipython().input_transformers_post.append(lambda lines: ['8'])", "1", "8"),
        ("get_ipython().input_transformers_cleanup.append(lambda lines: ['8'])", "1", "8"),
        ("get_ipython().input_transformers_post = [lambda lines: ['8']]", "1", "8"),
        ("get_ipython().events.register('pre_execute', lambda: print('pre'))", "1", "pre\n1"),
        ("get_ipython().events.register('post_run_cell', lambda r: print(r.result + 1 if r.result else ''))", "1", "1\n2"),
        ("get_ipython().set_custom_exc((KeyError,), lambda *a, **k: print('mine'))", "{}[1]", "mine"),
        (f"{FORMATTER}.formatters['text/plain'].for_type(int, lambda n, p, _: p.text(hex(n)))", "255", "0xff"),
        (f"{FORMATTER}.ipython_display_formatter.for_type(str, print);", "'a'", "a"),
    ],
)  # fmt: skip
def test_a_customised_shell_is_obeyed(agent, change, code, answer):
    agent.run(change)
    assert agent.call("execute_ipython_cell", code=code).text.startswith(answer)
