"""The allow-list, with real clients in the sandbox and servers on the host's loopback.

Names under `.localhost` resolve to loopback without DNS, and those under `.invalid` to nothing.
"""

import http.server
import os
import socket
import socketserver
import ssl
import subprocess
import zipfile
from functools import partial

import pytest
import trustme

CLIENTS = {
    "requests": "import requests; print(requests.get('{url}/hello', verify='ca.pem').text)",
    "httpx": "import httpx, ssl; trust = ssl.create_default_context(cafile='ca.pem')\n"
    "print(httpx.get('{url}/hello', verify=trust).text)",
    "curl": "!curl -sS --cacert ca.pem {url}/hello",
    "git": "!GIT_SSL_CAINFO=ca.pem git clone -q {url}/repository/.git c && cat c/hello; rm -rf c",
    "pip": "!pip download -q --trusted-host files.localhost --retries 0 --no-index -f {url}/simple/greeter/"
    " greeter && python -m zipfile -e greeter*.whl w && cat w/hello; rm -rf w greeter*.whl",
}
GREETING = "greetings from outside"
# The tests' requests must never leave by a proxy that the developer has set.
DIRECT = {name: "" for name in os.environ if name.lower().endswith("_proxy")}


class Files(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        self.server.seen.append(self.requestline)


class Database(socketserver.StreamRequestHandler):
    """Speaks first, and answers only at the end of its input."""

    def handle(self):
        self.wfile.write(b"ready\n")
        self.wfile.write(self.rfile.read().upper())


@pytest.fixture
def listen(listen):
    return lambda handler, tls=None: listen(handler, tls=tls, seen=[])


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A handler that serves a text file, a git repository and a package index."""
    root = tmp_path_factory.mktemp("site")
    repository, index = root / "repository", root / "simple/greeter"
    for folder in [root, repository, index]:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "hello").write_text(GREETING)
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in ["init -q", "add hello", "commit -q --no-gpg-sign -m hello", "update-server-info"]:
        subprocess.run([*git, *words.split()], check=True)
    with zipfile.ZipFile(index / "greeter-1-py3-none-any.whl", "w") as wheel:
        for name, text in {
            "hello": GREETING,
            "greeter.py": f"text = {GREETING!r}",
            "greeter-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: greeter\nVersion: 1",
            "greeter-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true",
            "greeter-1.dist-info/RECORD": "",
        }.items():
            wheel.writestr(name, text)
    return partial(Files, directory=root)


@pytest.fixture
def tls(workspace):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("files.localhost").configure_cert(context)
    authority.cert_pem.write_to_path(workspace / "ca.pem")
    return context


def allowing(*entries):
    return [word for entry in entries for word in ["--allowed-domain", entry]]


def connecting(host, port):
    return f"import socket; s = socket.create_connection(('{host}', {port}), 30); s.recv(6)"


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_common_clients_reach_what_is_listed_and_are_told_of_the_rest(
    launch, listen, site, tls, scheme
):
    listed, other = (listen(site, tls if scheme == "https" else None) for _ in range(2))
    agent = launch(*allowing(f"files.localhost:{listed.port}", "127.0.0.1"), environment=DIRECT)
    # Most clients take no_proxy's "localhost" to cover these names too.
    agent.run("import os; del os.environ['no_proxy'], os.environ['NO_PROXY']")
    for client, code in CLIENTS.items():
        url = f"{scheme}://files.localhost"
        assert agent.run(code.format(url=f"{url}:{listed.port}")).strip() == GREETING, client
        refused = agent.call("execute_ipython_cell", code=code.format(url=f"{url}:{other.port}"))
        assert f"--allowed-domain files.localhost:{other.port}" in refused.notes, client
    assert other.seen == []


@pytest.mark.parametrize("host", ["mirror.localhost", "127.0.0.1"])
def test_by_default_cells_get_packages_and_reach_nothing_else(launch, listen, site, host):
    index, other = listen(site), listen(Database)
    pip = {
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_INDEX_URL": f"http://{host}:{index.port}/simple",
        "PIP_EXTRA_INDEX_URL": "",
        "PIP_TRUSTED_HOST": host,
    }
    agent = launch(environment={**DIRECT, **pip})
    agent.run("!pip install -q greeter")
    assert agent.run("import greeter; print(greeter.text)").strip() == GREETING
    refused = agent.call("execute_ipython_cell", code=connecting(host, other.port))
    assert refused.is_error
    assert f"--allowed-domain {host}:{other.port}" in refused.notes


def test_plain_tcp_needs_no_proxy_settings(launch, listen):
    port = listen(Database).port
    agent = launch(*allowing("*.localhost", f"127.0.0.0/8:{port}"), environment=DIRECT)
    for host in ["db.localhost", "127.0.0.1", "localhost"]:
        assert agent.run(connecting(host, port)) == r"b'ready\n'"
    answer = "s.sendall(b'row' * 10**6); s.shutdown(1); s.makefile('rb').read() == b'ROW' * 10**6"
    assert agent.run(answer) == "True"

    agent.run(f"import asyncio; target = 'db.localhost', {port}")
    agent.run("address = socket.gethostbyname(target[0])")
    agent.crash()
    assert agent.run(f"socket.create_connection((address, {port})).recv(5)") == "b'ready'"
    streams = "reader, writer = await asyncio.open_connection(*target); await reader.readline()"
    assert agent.run(streams) == r"b'ready\n'"
    assert agent.run(f"!bash -c 'head -1 </dev/tcp/db.localhost/{port}'").strip() == "ready"


def test_a_server_in_the_sandbox_comes_before_the_hosts(launch, listen):
    port = listen(Database).port
    agent = launch(*allowing(f"127.0.0.1:{port}"), environment=DIRECT)
    code = (
        f"import socket; own = socket.create_server(('127.0.0.1', {port}))\n"
        f"s = socket.create_connection(('localhost', {port}), 30)\n"
        "own.settimeout(30); own.accept()[0].send(b'inside'); s.recv(6)"
    )
    reply = agent.ok("execute_ipython_cell", code=code)
    assert (reply.text, reply.notes) == ("b'inside'", "")


@pytest.mark.parametrize(
    ("flags", "why"),
    [
        (allowing("db.localhost"), "resolves to the loopback address 127.0.0.1"),
        (["--network", "open"], "resolves to the loopback address 127.0.0.1"),
        (["--network", "none", *allowing("db.localhost", "127.0.0.1")], "under --network none"),
    ],
)
def test_a_refused_name_is_an_error_that_says_why(launch, listen, flags, why):
    code = connecting("db.localhost", listen(Database).port)
    reply = launch(*flags, environment=DIRECT).call("execute_ipython_cell", code=code)
    assert reply.is_error
    assert "PermissionError" in reply.text
    assert why in reply.notes


def test_an_allowed_port_that_is_closed_is_refused_as_usual(launch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        agent = launch(*allowing("db.localhost", f"127.0.0.1:{closed.getsockname()[1]}"))
        code = connecting("db.localhost", closed.getsockname()[1])
        assert "ConnectionRefusedError" in agent.fail(code)


def test_a_program_that_avoids_the_proxy_has_no_network(launch, listen):
    port = listen(Database).port
    agent = launch(*allowing(f"127.0.0.1:{port}"), environment=DIRECT)
    output = agent.run(f"!env -i bash -c 'head -1 </dev/tcp/127.0.0.1/{port}' || echo failed")
    assert "failed" in output
    assert "ready" not in output


def test_the_hosts_own_proxy_is_used_and_its_password_stays_outside(launch, listen, site):
    proxy = listen(site)
    url = f"http://user:hush@127.0.0.1:{proxy.port}"
    environment = {**DIRECT, "HTTP_PROXY": url, "http_proxy": url}
    agent = launch(*allowing("app.invalid"), environment=environment)
    assert "hush" not in agent.run("!env; curl -sv http://app.invalid/page http://other.invalid/")
    assert set(proxy.seen) == {"GET http://app.invalid/page HTTP/1.1"}
