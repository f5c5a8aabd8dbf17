"""These tests need root and a cluster, so only `scripts/test-kubernetes` runs them."""

import json
import subprocess
import tempfile
import uuid
from pathlib import Path

import backends
import pytest
from conftest import eventually

from bench.client import ROOT

from . import cluster as clusters
from .cluster.credentials import write_kubeconfig

SANDBOXES = "takeback-sandboxes"
IMAGE = "localhost/takeback-kubernetes:test"


@pytest.fixture(scope="session")
def archive(tmp_path_factory):
    """The image is made before the cluster starts, and Docker has no part in what follows."""
    path = tmp_path_factory.mktemp("image") / "image.tar"
    subprocess.run(["docker", "tag", backends.image(tmp_path_factory), IMAGE], check=True)
    subprocess.run(["docker", "save", "--output", path, IMAGE], check=True)
    subprocess.run(["docker", "rmi", IMAGE], check=True, capture_output=True)
    yield path
    path.unlink()


@pytest.fixture(scope="session")
def cluster(archive):
    """Has the manifests applied, with the server's Deployment at no replicas."""
    with tempfile.TemporaryDirectory() as folder, clusters.start(Path(folder)) as cluster:
        cluster.load_image(archive)
        manifests = cluster.kubectl("kustomize", ROOT / "deploy/kubernetes")
        manifests = manifests.replace("registry.example/takeback:1", IMAGE)
        cluster.kubectl("apply", "-f-", input=manifests.replace("replicas: 2", "replicas: 0"))
        cluster.kubectl("wait", "--for=create", f"--namespace={SANDBOXES}", "sa/default")
        quota = [f"--namespace={SANDBOXES}", "resourcequota/sandboxes"]
        cluster.kubectl("wait", "--for=jsonpath={.status.hard.pods}", *quota)
        yield cluster


@pytest.fixture(scope="session")
def image(cluster):
    return IMAGE


@pytest.fixture(scope="session")
def token(cluster):
    """The server's service account, so that every test shows its Role to be enough."""
    return cluster.kubectl("create", "token", "takeback", "-n=takeback", "--duration=6h").strip()


@pytest.fixture
def kubeconfig_for(cluster):
    def write(user):
        path = cluster.folder / f"{uuid.uuid4()}.json"
        return {"KUBECONFIG": str(write_kubeconfig(path, cluster.port, user, namespace=SANDBOXES))}

    return write


@pytest.fixture(autouse=True)
def pods(cluster, kubeconfig_for, token, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", kubeconfig_for({"token": token})["KUBECONFIG"])
    pods = Pods(cluster)
    yield pods
    pods.kubectl("delete", "pods", "--all", "--force")


@pytest.fixture
def launch_pod(launch, image):
    def start(*flags, **options):
        flags = ["--sandbox=kubernetes", f"--container-tag={image}", *flags]
        return launch(*flags, python=None, workspace=None, **options)

    return start


class Pods:
    """The sandboxes' namespace, as its administrator sees it."""

    def __init__(self, cluster):
        self.cluster = cluster

    def kubectl(self, *arguments):
        return self.cluster.kubectl(f"--namespace={SANDBOXES}", *arguments)

    def all(self):
        return json.loads(self.kubectl("get", "pods", "--output=json"))["items"]

    def running(self):
        return [pod for pod in self.all() if pod["status"]["phase"] == "Running"]

    def run(self, *command):
        [pod] = eventually(self.running)
        return self.kubectl("exec", pod["metadata"]["name"], "--", *command)
