"""A package index on this machine, with wheels that are made on the spot."""

import base64
import functools
import zipfile
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler

from servers import threaded_server


def write_wheel(folder, name, version):
    """Its module holds `VERSION`, and its command of the same name prints that."""
    about = f"{name}-{version}.dist-info"
    files = {
        f"{name}.py": f"VERSION = {version!r}\ndef main():\n    print(VERSION)\n",
        f"{about}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{about}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{about}/entry_points.txt": f"[console_scripts]\n{name} = {name}:main\n",
    }
    files[f"{about}/RECORD"] = "".join(f"{path},,\n" for path in [*files, f"{about}/RECORD"])
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for member, text in files.items():
            wheel.writestr(member, text)
    return path


@contextmanager
def serve_index(folder, packages, login=None):
    """Serves `packages`, each a name and a version, and gives the index's address."""
    for name, version in packages:
        write_wheel(folder / name, name, version)
    handler = functools.partial(_Handler, directory=folder)
    with threaded_server(handler, login=login) as server:
        yield f"http://{login + '@' if login else ''}{server.host}/"


class _Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        login = self.server.login
        expected = login and "Basic " + base64.b64encode(login.encode()).decode()
        if expected and self.headers["Authorization"] != expected:
            self.send_error(401)
        else:
            super().do_GET()

    def log_message(self, *arguments):
        pass
