"""Runs pip on an interpreter that may have neither pip nor ensurepip, as Debian's has not.

Its arguments are pip's. TAKEBACK_INDEX names the index to fetch pip from, if it comes to that.
"""

import base64
import glob
import hashlib
import importlib.util
import os
import re
import runpy
import ssl
import sys
import sysconfig
import tempfile
import urllib.parse
import urllib.request
import zipfile
from html.parser import HTMLParser

WHEEL = re.compile(r"pip-(\d+(?:\.\d+)*)-py3-none-any\.whl$")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        if importlib.util.find_spec("pip") is None:
            with zipfile.ZipFile(local_wheel() or download_wheel(folder)) as wheel:
                # Without its metadata, or pip would think that it is installed already.
                wheel.extractall(folder, [n for n in wheel.namelist() if n.startswith("pip/")])
            sys.path.insert(0, folder)
        runpy.run_module("pip", run_name="__main__", alter_sys=True)


def local_wheel() -> str | None:
    folders = [
        os.path.join(sysconfig.get_path("stdlib"), "ensurepip", "_bundled"),
        sysconfig.get_config_var("WHEEL_PKG_DIR"),
        *os.environ.get("PIP_FIND_LINKS", "").split(),
    ]
    for folder in filter(None, folders):
        if wheels := glob.glob(os.path.join(glob.escape(folder), "pip-*-py3-none-any.whl")):
            return max(wheels, key=wheel_version)
    return None


def download_wheel(folder: str) -> str:
    index = os.environ.get("TAKEBACK_INDEX")
    if not index:
        sys.exit("ERROR: this Python has no pip, and pip's settings name no index to get it from")
    print("Downloading pip", flush=True)
    client = Client(index)
    try:
        page, address = client.get(client.index + "/pip/")
        links = Links()
        links.feed(page.decode())
        if not links.wheels:
            sys.exit(f"ERROR: {client.index} has no pip for this Python")
        link = urllib.parse.urljoin(address, max(links.wheels, key=wheel_version))
        address, fragment = urllib.parse.urldefrag(link)
        wheel, _ = client.get(address)
    except OSError as error:
        sys.exit(f"ERROR: cannot download pip from {client.index}: {error}")
    algorithm, _, digest = fragment.partition("=")
    if digest and hashlib.new(algorithm, wheel).hexdigest() != digest:
        sys.exit(f"ERROR: {address} does not have the hash that the index gives")
    path = os.path.join(folder, "pip.whl")
    with open(path, "wb") as file:
        file.write(wheel)
    return path


def wheel_version(link: str) -> tuple[int, ...]:
    match = WHEEL.search(link.partition("#")[0])
    return numbers(match[1]) if match else ()


def numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))


class Client:
    """Fetches from the index, and sends its password to no other host."""

    def __init__(self, index: str) -> None:
        parts = urllib.parse.urlsplit(index)
        self.credentials, _, self.host = parts.netloc.rpartition("@")
        self.index = parts._replace(netloc=self.host).geturl().rstrip("/")
        self.context = ssl.create_default_context(cafile=os.environ.get("PIP_CERT"))

    def get(self, address: str) -> tuple[bytes, str]:
        request = urllib.request.Request(address, headers={"Accept": "text/html, */*"})
        if self.credentials and urllib.parse.urlsplit(address).netloc == self.host:
            user, _, password = self.credentials.partition(":")
            token = base64.b64encode(urllib.parse.unquote_to_bytes(f"{user}:{password}"))
            request.add_unredirected_header("Authorization", "Basic " + token.decode())
        with urllib.request.urlopen(request, timeout=60, context=self.context) as response:
            return response.read(), response.url


class Links(HTMLParser):
    """Collects the wheels on an index page that suit this interpreter."""

    def __init__(self) -> None:
        super().__init__()
        self.wheels: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        attributes = dict(attrs)
        link = attributes.get("href") or ""
        floor = re.search(r">=\s*(\d+(?:\.\d+)*)", attributes.get("data-requires-python") or "")
        too_new = floor is not None and numbers(floor[1]) > sys.version_info[:3]
        if wheel_version(link) and not too_new and "data-yanked" not in attributes:
            self.wheels.append(link)


if __name__ == "__main__":
    main()
