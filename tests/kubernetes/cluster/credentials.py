"""The cluster's throw-away certificates, and kubeconfig files."""

import base64
import json
import subprocess
from pathlib import Path

NODE_ADDRESS = "10.99.0.1"
SERVICE_ADDRESS = "10.98.0.1"


def create(folder: Path) -> None:
    def certificate(name: str, subject: str, *more: str) -> None:
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
        files = ["-keyout", f"{name}.key", "-out", f"{name}.crt"]
        command = ["openssl", "req", "-x509", *key, *files, "-subj", subject, *more]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)

    signed = ["-CA", "ca.crt", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
    names = f"subjectAltName=IP:127.0.0.1,IP:{NODE_ADDRESS},IP:{SERVICE_ADDRESS}"
    certificate("ca", "/CN=ca")
    certificate("server", "/CN=server", *signed, "-addext", names)
    certificate("admin", "/CN=admin/O=system:masters", *signed)


def administrator(folder: Path) -> dict[str, object]:
    return {
        "client-certificate-data": encoded(folder / "admin.crt"),
        "client-key-data": encoded(folder / "admin.key"),
    }


def write_kubeconfig(path: Path, port: int, user: dict[str, object], **context: str) -> Path:
    """`path` lies in the cluster's folder."""
    authority = encoded(path.parent / "ca.crt")
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority-data": authority}
    document = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "test",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": user}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", **context}}],
    }
    path.write_text(json.dumps(document))
    return path


def encoded(path: Path) -> str:
    return base64.b64encode(path.read_bytes()).decode()
