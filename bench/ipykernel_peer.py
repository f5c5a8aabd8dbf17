"""A bare ipykernel, driven by jupyter_client: no MCP, no sandbox, no snapshots."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from jupyter_client.manager import KernelManager


class Ipykernel:
    def __init__(self) -> None:
        self.manager = KernelManager(kernel_name="python3")
        self.manager.start_kernel(stderr=subprocess.DEVNULL)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(timeout=60)

    def run(self, code: str, timeout: float = 600) -> str:
        """Returns when the kernel is idle again, which is when all of the output is known."""
        request = self.client.execute(code)
        texts: list[str] = []
        while True:
            message = self.client.get_iopub_msg(timeout=timeout)
            kind, content = message["msg_type"], message["content"]
            if message["parent_header"].get("msg_id") != request:
                continue
            if kind == "status" and content["execution_state"] == "idle":
                self.client.get_shell_msg(timeout=timeout)
                return "".join(texts).rstrip()
            if kind == "error":
                raise RuntimeError(f"{content['ename']}: {content['evalue']}")
            texts.append(content.get("text") or content.get("data", {}).get("text/plain", ""))

    def restart(self) -> None:
        self.manager.restart_kernel(now=True)
        self.client.wait_for_ready(timeout=60)

    def close(self) -> None:
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)


@contextmanager
def ipykernel() -> Iterator[Ipykernel]:
    kernel = Ipykernel()
    try:
        yield kernel
    finally:
        kernel.close()
