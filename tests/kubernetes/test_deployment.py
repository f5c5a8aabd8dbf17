"""The manifests' own server, running in the cluster as its service account."""

import re
import subprocess
from contextlib import contextmanager

import httpx2
from conftest import eventually
from mcp.client.streamable_http import streamable_http_client

from bench.client import connect
from bench.server import bearer

TOKEN = "ann-" * 8


def test_the_deployed_replicas_share_a_session_across_a_rollout(cluster, image, pods):
    def kubectl(*arguments):
        return cluster.kubectl("--namespace=takeback", *arguments)

    def replicas():
        kubectl("rollout", "status", "deployment/takeback", "--timeout=180s")
        found = cluster.get("--namespace=takeback", "pods")["items"]
        return [p["metadata"]["name"] for p in found if "deletionTimestamp" not in p["metadata"]]

    kubectl("create", "secret", "generic", "takeback-tokens", f"--from-literal=tokens=ann:{TOKEN}")
    kubectl("scale", "deployment/takeback", "--replicas=2")
    try:
        eventually(lambda: len(replicas()) == 2)
        first, second = replicas()
        with agent_of(cluster, first) as agent:
            agent.run("x = 20")
        with agent_of(cluster, second) as agent:
            agent.run("x += 1")
        kubectl("rollout", "restart", "deployment/takeback")
        third = eventually(lambda: set(replicas()) - {first, second}).pop()
        with agent_of(cluster, third) as agent:
            assert agent.run("x * 2") == "42"
    finally:
        kubectl("scale", "deployment/takeback", "--replicas=0")


@contextmanager
def agent_of(cluster, pod):
    command = ["kubectl", "--kubeconfig", cluster.kubeconfig, "--namespace=takeback"]
    command += ["--cache-dir", cluster.folder / "cache"]
    command += ["port-forward", "--address=127.0.0.1", pod, ":8000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as forward:
        try:
            address = re.search(r"127\.0\.0\.1:\d+", forward.stdout.readline())[0]
            client = httpx2.AsyncClient(headers=bearer(TOKEN), timeout=300, trust_env=False)
            transport = streamable_http_client(f"http://{address}/mcp", http_client=client)
            with connect(transport) as agent:
                yield agent
        finally:
            forward.terminate()
