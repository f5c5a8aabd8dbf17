"""A real JupyterLab on loopback, for the tests and the benchmarks."""

import json
import os
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

TOKEN = "token-for-tests"


@dataclass
class Lab:
    port: int
    root: Path

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def api(self, route: str, method: str = "GET", body: Any = None) -> Any:
        request = urllib.request.Request(
            f"{self.url}/api/{route}",
            method=method,
            data=None if body is None else json.dumps(body).encode(),
            headers={"Authorization": f"token {TOKEN}"},
        )
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(request, timeout=60) as response:
            return json.loads(response.read() or "null")


@contextmanager
def start_lab(folder: Path, *options: str, python: str = sys.executable) -> Iterator[Lab]:
    """Serves `folder`/root, with its settings under `folder` and kernels in `folder`/data."""
    root, runtime = folder / "root", folder / "runtime"
    root.mkdir(exist_ok=True)
    settings = folder / "config/lab/user-settings/@jupyterlab/apputils-extension"
    settings.mkdir(parents=True, exist_ok=True)
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
    environment = {
        **os.environ,
        "PATH": f"{Path(python).parent}{os.pathsep}{os.environ['PATH']}",
        "JUPYTER_TOKEN": TOKEN,
        "JUPYTER_RUNTIME_DIR": str(runtime),
        "JUPYTER_CONFIG_DIR": str(folder / "config"),
        "JUPYTER_DATA_DIR": str(folder / "data"),
        "IPYTHONDIR": str(folder / "ipython"),
    }
    command = [
        *(python, "-m", "jupyterlab", "--no-browser", "--allow-root", "--expose-app-in-browser"),
        *("--ip=127.0.0.1", "--port=0", f"--ServerApp.root_dir={root}"),
        # These would each ask a server on the internet.
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--ServerApp.jpserver_extensions=jupyter_lsp=False",
        f"--BaseFileIdManager.db_path={folder / 'file-ids.db'}",
        *options,
    ]
    log = folder / "lab.log"
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, cwd=folder, env=environment, stdout=output, stderr=output
        )

    def when_ready() -> Lab:
        deadline = time.monotonic() + 180
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError, ValueError):
                announced = json.loads((runtime / f"jpserver-{process.pid}.json").read_text())
                lab = Lab(announced["port"], root)
                lab.api("status")
                return lab
            time.sleep(0.1)
        raise RuntimeError(f"JupyterLab did not start:\n{log.read_text()}")

    try:
        yield when_ready()
    finally:
        process.terminate()
        try:
            process.wait(30)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
