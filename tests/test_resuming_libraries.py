"""Real libraries, each used, saved, resumed in a new server and used again."""

import pytest
from resuming import OTHER_PYTHON, server

from bench.libraries import CASES

# Those whose cases need no more than the tests' own environment has.
INSTALLED = ["numpy", "polars", "duckdb", "scipy", "scikit-learn", "joblib", "matplotlib", "pillow"]
INSTALLED += ["requests", "httpx"]
LIBRARIES = list(CASES) if OTHER_PYTHON else INSTALLED
USED_AGAIN = "test_a_library_is_used_again_in_a_new_server"
UNPICKLABLE = """
import asyncio, os, sqlite3
import pandas as pd
table = pd.DataFrame({"k": list("aab"), "n": [1, 2, 4]})
squares = (n * n for n in range(9)); next(squares), next(squares)
notes = sqlite3.connect("/app/notes"); notes.executescript("create table t (n); insert into t values (1)")
gone = open("/app/gone", "w+"); gone.write("abcdef"); gone.seek(2); os.remove("/app/gone")
signal = asyncio.Event()
task = asyncio.create_task(signal.wait()); await asyncio.sleep(0)
"""


@pytest.fixture(scope="module")
def resumed(request, tmp_path_factory):
    """A new server with a session that has used each chosen library, and what each use gave."""
    store, results = tmp_path_factory.mktemp("store"), {}
    chosen = {test.name for test in request.session.items}
    with server(store) as agent:
        agent.run("import os; kept = {}")
        for name in (name for name in LIBRARIES if f"{USED_AGAIN}[{name}]" in chosen):
            build, use = CASES[name]
            agent.run(f"os.mkdir('/app/{name}'); os.chdir('/app/{name}')\n{build}", timeout=500)
            results[name] = agent.run(use, timeout=500)
            agent.run(f"kept['{name}'] = dict(globals())")
        agent.run(UNPICKLABLE, timeout=500)
        agent.ok("save_session", name="all")
    with server(store) as agent:
        agent.ok("resume_session", name="all")
        yield agent, results


@pytest.mark.parametrize("name", LIBRARIES)
def test_a_library_is_used_again_in_a_new_server(resumed, name):
    (agent, results), (_, use) = resumed, CASES[name]
    # The cases use the same names for variables and files.
    agent.run(f"globals().update(kept['{name}']); os.chdir('/app/{name}')")
    assert agent.run(use, timeout=300) == results[name]
    # A resumed process must take snapshots as well as any other.
    agent.crash(use, timeout=300)
    assert agent.run(use, timeout=300) == results[name]


def test_what_pickle_drops_goes_on_from_where_it_was(resumed):
    agent, _ = resumed
    assert agent.run("table.groupby('k').n.sum().to_dict()") == "{'a': 3, 'b': 4}"
    assert (
        agent.run("next(squares), gone.read(), os.path.exists('/app/gone')") == "(4, 'cdef', False)"
    )
    agent.run("notes.execute('insert into t values (2)'); notes.commit()")
    read = "sqlite3.connect('/app/notes').execute('select * from t').fetchall()"
    assert agent.run(read) == "[(1,), (2,)]"
    assert agent.run("was = task.done(); signal.set(); was, await task") == "(False, True)"


def test_a_fork_server_starts_again_in_a_new_server(tmp_path):
    use = "with multiprocessing.get_context('forkserver').Pool(1) as pool: print(pool.apply(abs, [-1]))"
    with server(tmp_path) as agent:
        agent.run(f"import multiprocessing\n{use}")
        agent.ok("save_session", name="s")
    with server(tmp_path) as agent:
        agent.ok("resume_session", name="s")
        assert agent.run(use) == "1"


def test_a_cad_model_is_measured_drawn_and_changed_in_a_new_server(tmp_path):
    flags = ["--toolsets", "core,cad", "--exec-timeout", 300]
    with server(tmp_path, *flags) as agent:
        agent.ok(
            "execute", code="from build123d import *\nresult = Box(40, 20, 10) - Cylinder(3, 10)"
        )
        measures = agent.ok("measure", query="summary").json
        agent.ok("save_session", name="plate")
    with server(tmp_path, *flags) as agent:
        agent.ok("resume_session", name="plate")
        assert agent.ok("measure", query="summary").json == measures
        assert len(agent.ok("render_view").images) == 1
        agent.ok("execute", code="result -= Pos(10, 0) * Cylinder(2, 10)")
        assert agent.ok("find_holes").json["count"] == 2
