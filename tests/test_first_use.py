"""What a new user runs: the demo, real work in a fresh environment, and the newest Python."""

import shutil
import subprocess

import pytest
from conftest import BINARY
from sklearn.datasets import load_wine

from bench.client import ROOT

pytestmark = pytest.mark.usefixtures("automatic_saves")


def test_the_demo_survives_its_faults_with_snapshots_on():
    result = subprocess.run([BINARY, "demo"], capture_output=True, text=True, check=True)
    for expected in ("SIGSEGV", "would not stop", "Took back 1 step", '{"session":"default.1"}'):
        assert expected in result.stdout
    after_restart = result.stdout.partition("Start another server")[2]
    assert "resume_session(" in after_restart and "10080 readings, mean" in after_restart
    assert result.stdout.endswith("10080 levels from 2.0 to 10.0\n")


def test_the_demo_names_a_wrong_flag():
    result = subprocess.run([BINARY, "demo", "--bogus"], capture_output=True, text=True)
    assert result.returncode == 2 and "--bogus" in result.stderr
    assert "did not start" not in result.stderr


def test_an_agent_fits_a_model_and_crashes_halfway(launch, tmp_path):
    load_wine(as_frame=True).frame.to_csv(tmp_path / "wine.csv", index=False)
    agent = launch("--allowed-dir", tmp_path, python=None)
    agent.run("!pip install --quiet --no-compile pandas scikit-learn matplotlib", timeout=500)
    agent.ok("upload_file", relpath="wine.csv", local_path=str(tmp_path / "wine.csv"))
    agent.run(
        "import pandas as pd\nfrom sklearn.ensemble import RandomForestClassifier\n"
        "wine = pd.read_csv('wine.csv'); target = wine.pop('target')\n"
        "model = RandomForestClassifier(n_jobs=2, random_state=0).fit(wine, target)"
    )
    agent.crash("wine.drop(wine.index, inplace=True); del model")
    plot = "pd.Series(model.feature_importances_, wine.columns).plot.barh();"
    assert len(agent.ok("execute_ipython_cell", code=plot).images) == 1
    agent.run("wine.assign(predicted=model.predict(wine)).predicted.to_csv('out.csv', index=False)")
    agent.ok("download_file", relpath="out.csv", local_path=str(tmp_path / "out.csv"))
    assert (tmp_path / "out.csv").read_text().split()[1:] == list(map(str, load_wine().target))


def install_python(version):
    """With micromamba where there is one, and otherwise as uv builds it."""
    folder = ROOT / ".tools" / f"python{version}"
    if not list(folder.glob("**/bin/python3")):
        conda = ["micromamba", "create", "-qyp", folder, "-c", "conda-forge", f"python={version}"]
        uv = [ROOT / ".tools/uv/bin/uv", "python", "install", "--no-bin", "-i", folder, version]
        subprocess.run(conda if shutil.which("micromamba") else uv, check=True)
    return next(folder.glob("**/bin/python3"))


@pytest.mark.parametrize("version", ["3.10", "3.15"])
def test_the_oldest_and_newest_python_keep_their_threads(launch, version):
    agent = launch(python=install_python(version))
    assert agent.run("import sys; print(*sys.version_info[:2], sep='.')") == version
    agent.run(
        "import asyncio, subprocess\nfrom concurrent.futures import ThreadPoolExecutor\n"
        "pool, data, child = ThreadPoolExecutor(3), {'k': [1]}, subprocess.Popen(['sleep', '99'])"
    )
    agent.ok("save_snapshot", name="s")
    for _ in range(3):
        use = "sum(pool.map(abs, range(-9, 0))), await asyncio.to_thread(abs, -1)"
        assert agent.run(use) == "(45, 1)"
        assert "at line 2" in agent.crash("data.clear()")
    assert agent.run("data['k'].append(2); child.wait()") == "-9"
    assert "['k'][1] added: 2" in agent.ok("diff_snapshot", snapshot_a="s").text
    assert "interrupted" in agent.fail("await asyncio.sleep(99)", timeout=0.2)
    assert agent.fail("def f(n): return 1 / n\nf(0)", on_error="rollback").startswith(
        "Traceback (most recent call last):\n  Cell In["
    )
    assert agent.ok("last_error", evaluate="n + 1").json["evaluate"] == {"value": "1"}
    assert agent.run("!echo hi\nasyncio.run(asyncio.sleep(0, 5))") == "hi\n5"


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_completions_know_the_flags(shell):
    script = subprocess.check_output([BINARY, "completions", shell], text=True)
    assert "allowed-domain" in script
