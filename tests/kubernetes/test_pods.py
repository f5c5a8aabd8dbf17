"""The pod that a sandbox runs in, and what happens when something is wrong with it."""

import json
import subprocess
import sys
import uuid

import psutil
import pytest
from conftest import BINARY, eventually

from .cells import ENDLESS, FIND_ATTACHED


def test_a_pod_is_confined_and_limited(launch_pod, pods):
    agent = launch_pod("--memory", "512M", "--kubernetes-cpus", "1500m", "--kubernetes-disk", "1G")
    status = agent.run("print(open('/proc/self/status').read())")
    for line in ["Uid:\t60999", "CapBnd:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2"]:
        assert line in status
    assert agent.run("import os; os.path.exists('/var/run/secrets')") == "False"
    assert agent.run("[n for n in os.environ if 'KUBERNETES' in n or 'RESIDENCY' in n]") == "[]"
    [pod] = pods.running()
    limits = pod["spec"]["containers"][0]["resources"]["limits"]
    assert limits == {"cpu": "1500m", "memory": "1073741824", "ephemeral-storage": "1073741824"}


def test_the_network_policy_selects_every_sandbox_and_allows_nothing(pods):
    [policy] = json.loads(pods.kubectl("get", "networkpolicies", "--output=json"))["items"]
    assert policy["spec"] == {"podSelector": {}, "policyTypes": ["Ingress", "Egress"]}


@pytest.mark.parametrize(
    "question",
    [
        "get secrets --namespace=takeback-sandboxes",
        "patch pods --namespace=takeback-sandboxes",
        "delete networkpolicies --namespace=takeback-sandboxes",
        "create pods --namespace=takeback",
        "list pods --all-namespaces",
    ],
)
def test_the_server_has_no_other_rights(cluster, question):
    with pytest.raises(RuntimeError, match=": no"):
        cluster.kubectl(
            "auth", "can-i", *question.split(), "--as=system:serviceaccount:takeback:takeback"
        )


def test_a_cell_cannot_attach_to_its_supervisor(launch_pod):
    agent = launch_pod()
    knock = """
import socket
door = socket.socket(socket.AF_UNIX)
door.connect("\\0takeback-supervisor")
door.sendall(b"not the key\\n")
door.recv(1)"""
    assert agent.run(knock) == "b''"
    agent.run(FIND_ATTACHED)
    assert "PermissionError" in agent.fail("os.listdir(f'/proc/{attached[0]}/fd')")


def test_a_deleted_pod_is_reported_and_replaced(launch_pod, pods):
    agent = launch_pod()
    agent.run("x = 1")
    running = agent.start("execute_ipython_cell", code=ENDLESS)
    eventually(lambda: "began" in pods.run("ls", "/tmp"))
    pods.kubectl("delete", "pods", "--all", "--wait=false")
    assert "state is lost" in running.result(timeout=60).text
    assert "NameError" in agent.fail("x")


def test_a_killed_container_is_reported_and_replaced(launch_pod, pods):
    agent = launch_pod()
    mark = f"600.{uuid.uuid4().int % 10**9}"
    running = agent.start("execute_ipython_cell", code=f"!sleep {mark}")
    [sleeper] = eventually(
        lambda: [
            p for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"] == ["sleep", mark]
        ]
    )
    next(p for p in sleeper.parents() if p.cmdline()[1:] == ["supervisor"]).kill()
    assert "state is lost" in running.result(timeout=60).text
    assert agent.run("1 + 1") == "2"


def test_pods_end_with_a_server_on_stdio(launch_pod, pods):
    agent = launch_pod()
    agent.run("1")
    agent.processes()[0].terminate()
    eventually(lambda: not pods.all())


def test_cleanup_removes_what_a_killed_server_left(launch_pod, pods):
    survivor, victim = launch_pod(), launch_pod()
    survivor.run("x = 1")
    victim.run("1")
    victim.processes()[0].kill()
    [ended] = eventually(lambda: [p for p in pods.all() if p["status"]["phase"] == "Succeeded"])
    command = [BINARY, "cleanup", "--kubernetes-namespace", "takeback-sandboxes"]
    # Docker is pointed at nothing, so that the developer's own leftovers stay.
    done = subprocess.run(
        ["env", "DOCKER_HOST=unix:///nonexistent", *command], capture_output=True, text=True
    )
    assert f"Removed pod/{ended['metadata']['name']}" in done.stdout, done
    assert len(pods.all()) == 1
    assert survivor.run("x") == "1"


def test_a_runtime_class_and_a_patch_reach_the_pod(launch_pod, cluster, pods, tmp_path):
    runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "runc"}
    cluster.kubectl("apply", "-f-", input=json.dumps({**runtime, "metadata": {"name": "plain"}}))
    patch = tmp_path / "patch.yaml"
    patch.write_text(
        "\ufeffspec:\r\n  containers:\r\n  - name: sandbox\r\n    env: [{name: TEAM, value: red}]\r\n"
    )
    agent = launch_pod("--kubernetes-runtime-class", "plain", "--kubernetes-pod-patch", patch)
    assert agent.run("import os; os.environ['TEAM']") == "'red'"
    assert pods.running()[0]["spec"]["runtimeClassName"] == "plain"


@pytest.mark.parametrize(
    ("flags", "fault"),
    [
        (["--kubernetes-runtime-class", "missing"], 'RuntimeClass "missing" not found'),
        (["--kubernetes-namespace", "default"], "rbac.yaml"),
    ],
)
def test_a_refusal_by_the_cluster_names_its_cause(launch_pod, flags, fault):
    assert fault in launch_pod(*flags).fail("1")


@pytest.mark.parametrize(
    ("container", "fault"),
    [
        ({"image": "localhost/missing", "imagePullPolicy": "Never"}, "ErrImageNeverPull"),
        ({"image": "localhost/pause:test"}, "/opt/takeback/bin/takeback"),
        ({"imagee": "a typing error"}, "unknown field"),
    ],
)
def test_a_pod_that_cannot_start_says_why_and_goes(launch_pod, pods, tmp_path, container, fault):
    patch = tmp_path / "patch.json"
    patch.write_text(json.dumps({"spec": {"containers": [{"name": "sandbox", **container}]}}))
    assert fault in launch_pod("--kubernetes-pod-patch", patch).fail("1")
    eventually(lambda: not pods.all())


def test_a_client_certificate_works(launch_pod, cluster):
    environment = {"KUBECONFIG": str(cluster.kubeconfig)}
    agent = launch_pod("--kubernetes-namespace", "takeback-sandboxes", environment=environment)
    assert agent.run("1 + 1") == "2"


def test_an_exec_plugin_works(launch_pod, kubeconfig_for, token):
    answer = json.dumps({"kind": "ExecCredential", "status": {"token": token}})
    plugin = {"command": sys.executable, "args": ["-c", f"print({answer!r})"]}
    assert launch_pod(environment=kubeconfig_for({"exec": plugin})).run("1 + 1") == "2"


def test_a_wrong_token_is_named_as_the_cause(launch_pod, kubeconfig_for):
    agent = launch_pod(environment=kubeconfig_for({"token": "wrong"}))
    assert "credentials are wrong" in agent.fail("1")


def test_the_kubeconfig_cannot_be_uploaded(launch_pod, kubeconfig_for, token):
    environment = kubeconfig_for({"token": token})
    agent = launch_pod(environment=environment)
    agent.error("upload_file", relpath="stolen", local_path=environment["KUBECONFIG"])
    assert agent.run("import os; os.path.exists('stolen')") == "False"
