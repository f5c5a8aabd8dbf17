"""Docker as people have it: behind a proxy, under root, rootless, or really Podman."""

import json
import os
import shutil
import subprocess
import uuid

import backends
import pytest
from backends import docker
from conftest import BINARY


@pytest.fixture
def image(tmp_path_factory):
    return backends.image(tmp_path_factory)


@pytest.fixture
def engine(tmp_path):
    """Puts a script before the real `docker`, and gives the environment that finds it."""

    def install(script):
        path = tmp_path / "bin/docker"
        path.parent.mkdir()
        path.write_text(f'#!/bin/sh\nreal={shutil.which("docker")}\n{script}\nexec $real "$@"\n')
        path.chmod(0o755)
        return {"PATH": f"{path.parent}:{os.environ['PATH']}"}

    return install


def test_an_image_keeps_no_proxy(image, engine, tmp_path):
    secret, tag = uuid.uuid4().hex, f"takeback-test:{uuid.uuid4().hex}"
    names = ["httpProxy", "httpsProxy", "ftpProxy", "allProxy"]
    proxies = dict.fromkeys(names, f"http://me:{secret}@proxy.invalid:3128")
    (tmp_path / "config.json").write_text(json.dumps({"proxies": {"default": proxies}}))
    environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    environment |= {"DOCKER_CONFIG": str(tmp_path)}
    # The recipe is the first line of the build's input, and the rest only keeps it running.
    environment |= engine(f"""if [ $1 = run ]; then
    read -r recipe; printf '%s\\n' "$recipe" > {tmp_path}/recipe; mkfifo {tmp_path}/input
    exec 3<> {tmp_path}/input; cat {tmp_path}/recipe >&3; exec $real "$@" <&3
fi""")
    subprocess.run([BINARY, "build", "--tag", tag, "--base", image], env=environment, check=True)
    try:
        assert secret not in docker("image", "inspect", tag) + docker("history", "--no-trunc", tag)
    finally:
        docker("rmi", tag)
    assert secret in json.loads((tmp_path / "recipe").read_text())["variables"]["https_proxy"]


def test_a_missing_image_is_known_by_the_exit_status(image, engine, launch):
    podman = engine("""if [ "$1 $2" = "image inspect" ]; then
    $real "$@" 2>/dev/null || { echo "Error: image not known" >&2; exit 125; }; exit
fi""")
    agent = launch("--container-tag", "takeback:never-built", python=None, environment=podman)
    assert "run `takeback build`" in agent.fail("1")


def test_an_engine_that_is_down_is_not_taken_for_a_missing_image(image, engine, launch):
    down = engine("echo 'the daemon is not running' >&2; exit 1")
    text = launch("--sandbox", "docker", python=None, environment=down).fail("1")
    assert "the daemon is not running" in text and "takeback build" not in text


@pytest.mark.parametrize(
    "info",
    [{"SecurityOptions": ["name=rootless"]}, {"host": {"security": {"rootless": True}}}],
    ids=["docker", "podman"],
)
def test_a_rootless_engine_runs_cells_as_the_id_that_stands_for_its_user(
    info, image, engine, launch, workspace
):
    # This engine maps no ids, so its user 0 can write only where anyone can.
    backends.open_to_all(workspace)
    rootless = engine(f"[ $1 = info ] && echo '{json.dumps(info)}' && exit")
    agent = launch("--container-tag", image, python=None, environment=rootless)
    assert agent.run("!touch made; id -u; grep CapEff /proc/self/status").split() == [
        *("0", "CapEff:", "0" * 16)
    ]
    assert (workspace / "made").exists()


def test_files_of_another_owner_are_named_as_such(image, launch, workspace, tmp_path):
    backends.open_to_all(workspace)
    making = "mkdir /w/roots; echo kept > /w/table.csv"
    docker(
        "run",
        "--rm",
        "--user=0",
        f"--volume={workspace}:/w",
        "--entrypoint=sh",
        image,
        "-c",
        making,
    )
    agent = launch("--container-tag", image, "--allowed-dir", tmp_path, python=None)
    user = agent.run("!id -u")

    (tmp_path / "given").write_text("x")
    text = agent.error("upload_file", relpath="roots/given", local_path=str(tmp_path / "given"))
    assert "owner is user 0" in text and "/proc" not in text

    agent.run("!rm -f table.csv")
    text = agent.ok("undo", files=True).text
    assert f"Now owned by user {user}, as whom cells run: table.csv" in text
    assert (workspace / "table.csv").read_text() == "kept\n"
