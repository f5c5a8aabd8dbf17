"""The first process in the cluster's namespaces. It starts every part, and ends with its input."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from . import control_groups, credentials, images
from .credentials import NODE_ADDRESS, SERVICE_ADDRESS

API_PORT = 443

# The kubelet would set these for the whole machine. It is shown files that already agree.
KERNEL_SETTINGS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}


def main(folder: Path, door: socket.socket) -> None:
    if os.getpid() != 1:
        sys.exit("this must run in namespaces of its own")
    os.chdir(folder)
    isolate(folder)
    configure(folder)
    signal.signal(signal.SIGCHLD, reap)
    threading.Thread(target=admit, args=[door], daemon=True).start()
    threading.Thread(target=start_parts, args=[folder], daemon=True).start()
    sys.stdin.read()


def reap(*_: object) -> None:
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def isolate(folder: Path) -> None:
    def run(line: str, *more: object) -> None:
        subprocess.run([*line.split(), *map(str, more)], check=True)

    for hidden in ["/run", "/var/lib", "/var/log"]:
        run("mount -t tmpfs tmpfs", hidden)
    control_groups.mount_as_root()
    for name, value in KERNEL_SETTINGS.items():
        stand_in = folder / name.replace("/", ".")
        stand_in.write_text(f"{value}\n")
        run("mount --bind", stand_in, f"/proc/sys/{name}")
    socket.sethostname("node")
    run("ip link set lo up")
    run("ip link add pods up type bridge")
    run(f"ip address add {NODE_ADDRESS}/24 dev pods")
    # With no kube-proxy, this is the one Service that works: the API server's own.
    run(f"ip address add {SERVICE_ADDRESS}/32 dev pods")


def configure(folder: Path) -> None:
    credentials.write_kubeconfig(folder / "node.json", API_PORT, credentials.administrator(folder))
    addresses = {"type": "host-local", "subnet": "10.99.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}
    bridge = {"type": "bridge", "bridge": "pods", "ipam": addresses}
    network = {"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]}
    (folder / "cni").mkdir()
    (folder / "cni/pods.conflist").write_text(json.dumps(network))
    (folder / "containerd.toml").write_text(f"""
        version = 2
        root = "{folder}/containerd"
        disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
        grpc.address = "{folder}/containerd.sock"
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{images.PAUSE}"
        restrict_oom_score_adj = true
        disable_apparmor = true
        cni.bin_dir = "/usr/lib/cni"
        cni.conf_dir = "{folder}/cni"
    """)
    kubelet = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": f"unix://{folder}/containerd.sock",
        "authentication": {"x509": {"clientCAFile": f"{folder}/ca.crt"}},
        "volumePluginDir": f"{folder}/volume-plugins",
        "resolvConf": "",
        "failSwapOn": False,
        "makeIPTablesUtilChains": False,
        "oomScoreAdj": 0,
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"memory.available": "100Mi"},
    }
    (folder / "kubelet.json").write_text(json.dumps(kubelet))


def start_parts(folder: Path) -> None:
    def start(line: str) -> None:
        program, *arguments = line.split()
        with open(f"{program}.log", "wb") as log:
            command = [shutil.which(program) or program, *arguments]
            subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    start("etcd --data-dir=/run/etcd")
    start("containerd --config=containerd.toml")
    start(f"""kube-apiserver --etcd-servers=http://127.0.0.1:2379 --secure-port={API_PORT}
        --advertise-address={NODE_ADDRESS} --service-cluster-ip-range=10.98.0.0/24
        --tls-cert-file=server.crt --tls-private-key-file=server.key --client-ca-file=ca.crt
        --authorization-mode=RBAC --service-account-issuer=https://{NODE_ADDRESS}
        --service-account-key-file=server.crt --service-account-signing-key-file=server.key
        --kubelet-client-certificate=admin.crt --kubelet-client-key=admin.key
        --kubelet-preferred-address-types=InternalIP""")
    ready = ["kubectl", "--kubeconfig=node.json", "--cache-dir=cache", "get", "--raw=/readyz"]
    while subprocess.run(ready, capture_output=True).stdout != b"ok":
        time.sleep(1)
    alone = "--kubeconfig=node.json --leader-elect=false --secure-port=0"
    start(f"kube-scheduler {alone}")
    start(f"""kube-controller-manager {alone} --root-ca-file=ca.crt
        --flex-volume-plugin-dir={folder}/volume-plugins""")
    start(f"""kubelet --config=kubelet.json --kubeconfig=node.json --node-ip={NODE_ADDRESS}
        --root-dir={folder}/kubelet --cert-dir={folder}/kubelet""")


def admit(door: socket.socket) -> None:
    """Carries connections from the machine's loopback port to the API server."""
    while True:
        outer, _ = door.accept()
        threading.Thread(target=carry, args=[outer], daemon=True).start()


def carry(outer: socket.socket) -> None:
    def copy(source: socket.socket, sink: socket.socket) -> None:
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 18):
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    with outer, suppress(OSError), socket.create_connection(("127.0.0.1", API_PORT)) as inner:
        back = threading.Thread(target=copy, args=[inner, outer], daemon=True)
        back.start()
        copy(outer, inner)
        back.join()


if __name__ == "__main__":
    main(Path(sys.argv[1]), socket.socket(fileno=int(sys.argv[2])))
