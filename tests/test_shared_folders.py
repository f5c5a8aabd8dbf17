"""What may lie in a folder that cells are shown."""

import subprocess
import sys

import pytest
from conftest import BINARY

POLICY = '{"version": "1", "default": "allow"}'
FILES = {"--token-file": f"ada:{'a' * 20}\n", "--policy": POLICY, "--audit-log": ""}


def refusal(*arguments):
    done = subprocess.run(
        [BINARY, *arguments], input="", capture_output=True, text=True, timeout=120
    )
    assert done.returncode != 0
    return done.stderr


@pytest.mark.parametrize("flag", FILES)
@pytest.mark.parametrize("sandbox", ["local", "landlock", "docker"])
def test_a_file_of_ours_in_a_writable_folder_stops_start_up(flag, sandbox, workspace, tmp_path):
    (workspace / "inner").mkdir()
    (workspace / "inner/file").write_text(FILES[flag])
    (tmp_path / "link").symlink_to(workspace / "inner/file")
    serve = ["serve", "--listen", "127.0.0.1:0", "--sandbox", sandbox, flag, tmp_path / "link"]
    for sharing in [("--workspace", workspace), ("--container-bind", f"{workspace}:/data")]:
        text = refusal(*serve, *sharing)
        assert f"'{workspace}/inner/file' lies in '{workspace}'" in text and "Move it" in text


def test_a_read_only_bind_may_show_the_policy_but_no_secret(launch, tmp_path):
    given = tmp_path / "given"
    given.mkdir()
    (given / "policy.json").write_text(POLICY)
    flags = ["--container-bind", f"{given}:/data:ro", "--policy", given / "policy.json"]
    assert launch(*flags).run("!cat /data/policy.json") == POLICY
    assert "Move it" in refusal("mcp", *flags, "--audit-log", given / "audit")


def test_a_policy_behind_a_link_in_a_writable_bind_stops_start_up(workspace, tmp_path):
    (tmp_path / "policy.json").write_text(POLICY)
    (workspace / "link").symlink_to(tmp_path / "policy.json")
    text = refusal("mcp", "--container-bind", f"{workspace}:/data", "--policy", workspace / "link")
    assert "a cell could replace the symlink" in text


def test_a_file_in_the_data_folder_is_safe_even_in_the_workspace(launch, workspace):
    ours = workspace / "share/takeback"
    ours.mkdir(parents=True)
    flags = ["--audit-log", ours / "audit"]
    agent = launch(*flags, environment={"XDG_DATA_HOME": str(workspace / "share")})
    assert agent.run("!ls -A share/takeback") == ""


@pytest.mark.parametrize("access", ["", ":rw", ":ro"])
def test_a_mistyped_bind_is_refused_and_nothing_is_made(access, tmp_path):
    text = refusal(
        "mcp", "--python", sys.executable, "--container-bind", f"{tmp_path}/dta:/data{access}"
    )
    assert f"'{tmp_path}/dta' does not exist" in text and "make it first" in text
    assert not (tmp_path / "dta").exists()
