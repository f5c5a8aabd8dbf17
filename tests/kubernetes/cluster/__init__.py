"""A real one-node Kubernetes cluster for tests. Needs root.

It lives in network, mount, process and cgroup namespaces of its own, so it never meets the
machine's containerd, firewall rules or kernel settings. One loopback port leads to its API server.
"""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from . import control_groups, credentials, images

NAMESPACES = ["--net", "--mount", "--pid", "--cgroup", "--uts", "--ipc"]


class Cluster:
    def __init__(self, folder: Path, port: int) -> None:
        self.folder, self.port = folder, port
        self.kubeconfig = folder / "admin.json"
        credentials.write_kubeconfig(self.kubeconfig, port, credentials.administrator(folder))

    def kubectl(self, *arguments: object, input: str | None = None) -> str:
        command = ["kubectl", "--kubeconfig", self.kubeconfig, "--cache-dir", self.folder / "cache"]
        words = [str(word) for word in (*command, *arguments)]
        done = subprocess.run(words, input=input, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"kubectl {arguments}: {done.stdout}{done.stderr}")
        return done.stdout

    def get(self, *arguments: object) -> Any:
        return json.loads(self.kubectl("get", *arguments, "--output=json"))

    def load_image(self, archive: Path) -> None:
        """Takes what `docker save` writes."""
        address = self.folder / "containerd.sock"
        command = ["ctr", "--address", str(address), "--namespace=k8s.io", "images", "import"]
        subprocess.run([*command, str(archive)], check=True, stdout=subprocess.DEVNULL)

    def wait_until_ready(self, process: "subprocess.Popen[bytes]") -> None:
        deadline = time.monotonic() + 300
        while True:
            try:
                self.kubectl("wait", "--for=condition=Ready", "node/node", "--timeout=5s")
                self.kubectl("get", "serviceaccount/default")
                return
            except RuntimeError as error:
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"no cluster: see the logs in {self.folder}") from error
                time.sleep(2)


@contextmanager
def start(folder: Path) -> Iterator[Cluster]:
    """`folder` must be empty, and its path short enough for a socket's."""
    credentials.create(folder)
    with socket.create_server(("127.0.0.1", 0)) as door, control_groups.private() as enter:
        cluster = Cluster(folder, door.getsockname()[1])
        node = [sys.executable, "-m", "cluster.node", str(folder), str(door.fileno())]
        # The node ends when its input closes, and takes every process of the cluster with it.
        with subprocess.Popen(
            ["unshare", *NAMESPACES, "--fork", "--kill-child", "--mount-proc", *node],
            env={"PATH": os.environ["PATH"], "PYTHONPATH": str(Path(__file__).parent.parent)},
            stdin=subprocess.PIPE,
            pass_fds=[door.fileno()],
            preexec_fn=enter,
            start_new_session=True,
        ) as process:
            cluster.wait_until_ready(process)
            cluster.load_image(images.pause(folder))
            yield cluster
