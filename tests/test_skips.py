"""A skip cannot hide a test from CI."""

import subprocess
import sys

import pytest

from bench.client import ROOT


@pytest.mark.parametrize(
    ("code", "passes"),
    [
        ("def test_it(): pytest.skip('there is no Docker daemon')", True),
        ("def test_it(): pytest.skip('it is hard')", False),
        ("@pytest.mark.skipif(True, reason='it is hard')\ndef test_it(): pass", False),
        ("@pytest.mark.xfail(reason='it is hard')\ndef test_it(): assert False", False),
        ("pytest.importorskip('no_such_module')", False),
    ],
)
def test_only_a_listed_reason_may_skip(tmp_path, code, passes):
    (tmp_path / "test_it.py").write_text(f"import pytest\n{code}\n")
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "skips", "--strict-skips"],
        cwd=tmp_path,
        env={"PYTHONPATH": str(ROOT / "tests"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert (result.returncode == 0) == passes, result.stdout
    assert ("tests/skips.py allows" in result.stdout) != passes
