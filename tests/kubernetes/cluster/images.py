"""The image that holds a pod's namespaces open, made here so that no registry is needed."""

import hashlib
import json
import platform
import subprocess
import tarfile
from pathlib import Path

PAUSE = "localhost/pause:test"


def pause(folder: Path) -> Path:
    parts = folder / "pause"
    parts.mkdir()
    source = b"#include <unistd.h>\nint main(void) { for (;;) pause(); }"
    subprocess.run(["cc", "-static", "-xc", "-", "-o", parts / "pause"], input=source, check=True)
    with tarfile.open(parts / "layer.tar", "w") as layer:
        layer.add(parts / "pause", "pause")
    digest = hashlib.sha256((parts / "layer.tar").read_bytes()).hexdigest()
    configuration = {
        "os": "linux",
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "config": {"Entrypoint": ["/pause"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [PAUSE], "Layers": ["layer.tar"]}]
    (parts / "config.json").write_text(json.dumps(configuration))
    (parts / "manifest.json").write_text(json.dumps(manifest))
    with tarfile.open(folder / "pause.tar", "w") as archive:
        for name in ["manifest.json", "config.json", "layer.tar"]:
            archive.add(parts / name, name)
    return folder / "pause.tar"
