"""Real libraries, each used, saved, resumed in a new server and used again."""

import pytest
from resuming import OTHER_PYTHON, server

from bench.libraries import CASES

# Those whose cases need no more than the tests' own environment has.
INSTALLED = ["numpy", "polars", "duckdb", "scipy", "scikit-learn", "joblib", "matplotlib", "pillow"]
INSTALLED += ["requests", "httpx"]
LIBRARIES = list(CASES) if OTHER_PYTHON else INSTALLED
UNPICKLABLE = """
import asyncio, os, sqlite3
import pandas as pd
table = pd.DataFrame({"k": list("aab"), "n": [1, 2, 4]})
squares = (n * n for n in range(9)); next(squares), next(squares)
db = sqlite3.connect("t.db"); db.executescript("create table t (n); insert into t values (1)")
gone = open("gone", "w+"); gone.write("abcdef"); gone.seek(2); os.remove("gone")
signal = asyncio.Event()
task = asyncio.create_task(signal.wait()); await asyncio.sleep(0)
"""


@pytest.mark.parametrize("name", LIBRARIES)
def test_a_library_is_used_again_in_a_new_server(tmp_path, name):
    build, use = CASES[name]
    with server(tmp_path) as agent:
        agent.run(build, timeout=300)
        expected = agent.run(use, timeout=300)
        agent.ok("save_session", name=name)
    with server(tmp_path) as agent:
        agent.ok("resume_session", name=name)
        assert agent.run(use) == expected
        # A resumed process must take snapshots as well as any other.
        agent.crash(use)
        assert agent.run(use) == expected


def test_what_pickle_drops_goes_on_from_where_it_was(tmp_path):
    with server(tmp_path) as agent:
        agent.run(UNPICKLABLE, timeout=300)
        agent.ok("save_session", name="s")
    with server(tmp_path) as agent:
        agent.ok("resume_session", name="s")
        assert agent.run("table.groupby('k').n.sum().to_dict()") == "{'a': 3, 'b': 4}"
        assert (
            agent.run("next(squares), gone.read(), os.path.exists('gone')") == "(4, 'cdef', False)"
        )
        agent.run("db.execute('insert into t values (2)'); db.commit()")
        assert agent.run("sqlite3.connect('t.db').execute('select * from t').fetchall()") == (
            "[(1,), (2,)]"
        )
        assert agent.run("was = task.done(); signal.set(); was, await task") == "(False, True)"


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
