"""Cells fetch packages through a read-only mirror, and can send the index nothing."""

import base64
import gzip
import hashlib
import json
import os
import ssl
import subprocess
import sys
import zipfile
from http.server import BaseHTTPRequestHandler

import pytest
import trustme
from package_index import write_wheel

from bench.client import ROOT

JSON = "application/vnd.pypi.simple.v1+json"
LOGIN = "me:hunter2%40"
AUTHORIZATION = "Basic " + base64.b64encode(b"me:hunter2@").decode()
WHEEL = "tinker-1.0+cpu-py3-none-any.whl"
INSTALLERS = {"pip": "pip install -q", "uv": "/tools/uv pip install -q"}
UV = ROOT / ".tools/uv/bin/uv"
PROJECT = """
[project]
name = "job"
version = "1"
requires-python = ">=3.10,<4"
dependencies = ["tinker<2"]
"""
ASK = """
import http.client, os, urllib.parse
mirror = urllib.parse.urlsplit(os.environ["PIP_INDEX_URL"])

def ask(method, path, body=None, headers={}):
    connection = http.client.HTTPConnection(mirror.netloc)
    connection.request(method, mirror.path + path, body, headers)
    response = connection.getresponse()
    return response.status, f"{response.headers}{response.read()}"
"""


class Handler(BaseHTTPRequestHandler):
    """Answers from `server.paths`, and keeps the whole of each request in `server.seen`."""

    def parse_request(self):
        is_parsed = super().parse_request()
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))) if is_parsed else b""
        self.server.seen.append(f"{self.requestline}\n{getattr(self, 'headers', '')}{body}")
        return is_parsed

    def do_GET(self):
        status, headers, body = self.server.paths.get(self.path, (self.server.missing, {}, b""))
        if self.server.is_private and self.headers["Authorization"] != AUTHORIZATION:
            status, headers, body = 401, {}, b""
        if self.headers["Accept-Encoding"] == "gzip":
            headers, body = {**headers, "Content-Encoding": "gzip"}, gzip.compress(body)
        self.send_response(status)
        # A careless server repeats what it was sent.
        for name, value in {**headers, "X-Login": self.headers["Authorization"]}.items():
            self.send_header(name, value)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def listen(listen):
    def start(address="127.0.0.1", is_private=False, tls=None):
        return listen(Handler, address, tls, paths={}, seen=[], is_private=is_private, missing=404)

    return start


@pytest.fixture
def wheel(tmp_path):
    return write_wheel(tmp_path, "tinker", "1.0+cpu")


@pytest.fixture
def certificates(tmp_path):
    """Makes a server's side of TLS, and the file of the authority that signed for it."""

    def make(address):
        authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert(address).configure_cert(tls)
        authority.cert_pem.write_to_path(path := tmp_path / f"{address}.pem")
        return tls, str(path)

    return make


@pytest.fixture
def publish(wheel):
    """Lists the wheel on `index`, and has `files` serve it."""

    def put(index, files, form="html", scheme="http", query="?signed=1&by=index"):
        content, path = wheel.read_bytes(), f"/files/{WHEEL.replace('+', '%2B')}"
        digest = hashlib.sha256(content).hexdigest()
        metadata = zipfile.Path(wheel, "tinker-1.0+cpu.dist-info/METADATA").read_bytes()
        files.paths[f"{path}{query}"] = 200, {}, content
        files.paths[f"{path}.metadata{query}"] = 200, {}, metadata
        url = f"{scheme}://{LOGIN}@{files.host}{path}{query}"
        too_new = "tinker-2.0-py3-none-any.whl"
        if form == "json":
            listed = [
                {
                    "filename": WHEEL,
                    "url": url,
                    "hashes": {"sha256": digest},
                    "core-metadata": True,
                },
                {"filename": too_new, "url": too_new, "hashes": {}, "requires-python": ">=4"},
            ]
            project = {"meta": {"api-version": "1.0", "_for": LOGIN}, "name": "tinker"}
            kind, page = JSON, json.dumps({**project, "files": listed})
        else:
            kind, page = (
                "text/html",
                f"<!-- for {LOGIN} --><A data-core-metadata=true\n"
                f"HREF='{url.replace('&', '&amp;')}#sha256={digest}'>{WHEEL}</A>"
                f'<a href="{too_new}" data-requires-python="&gt;=4">new</a><a href="/logout">out</a>',
            )
        index.paths["/simple/tinker/"] = 200, {"Content-Type": kind}, page.encode()

    return put


@pytest.fixture
def start(launch):
    def using(index, *flags, **pip):
        environment = {name: "" for name in os.environ if name.lower().endswith("_proxy")}
        environment |= {"PIP_CONFIG_FILE": os.devnull, "PIP_INDEX_URL": index}
        environment |= {"PIP_EXTRA_INDEX_URL": "", "PIP_FIND_LINKS": "", "PIP_RETRIES": "0", **pip}
        uv = f"--container-bind={UV.parent}:/tools:ro"
        return launch(uv, *flags, environment=environment)

    return using


@pytest.fixture
def private(start, listen, publish):
    """An index with a password, the second port that has its files, and an agent."""

    def make(form="html"):
        index, files = listen(is_private=True), listen()
        publish(index, files, form)
        return index, files, start(f"http://{LOGIN}@{index.host}/simple", "--index-credentials")

    return make


def install(agent, installer="pip"):
    return agent.call("execute_ipython_cell", code=f"!{INSTALLERS[installer]} tinker && tinker")


@pytest.mark.parametrize("form", ["html", "json"])
@pytest.mark.parametrize("installer", INSTALLERS)
def test_a_cell_installs_from_a_private_index_whose_files_are_on_a_second_port(
    private, installer, form
):
    _, files, agent = private(form)
    reply = install(agent, installer)
    assert (reply.text, reply.notes) == ("1.0+cpu", "")
    assert any(".whl.metadata" in request for request in files.seen)
    assert not any("authorization" in request.lower() for request in files.seen)


@pytest.mark.parametrize("form", ["html", "json"])
def test_a_cell_cannot_read_the_password(private, form):
    *_, agent = private(form)
    agent.run(ASK)
    paths = ["tinker/", f"tinker/{WHEEL}", "other/"]
    text = agent.run(f"for path in {paths}: print(*ask('GET', path, None, {{'Accept': {JSON!r}}}))")
    assert text.count("200 ") == 2 and WHEEL in text
    text += agent.run("!env; pip config list; cat /proc/*/cmdline /proc/*/environ | grep -a hunter")
    assert "hunter2" not in text and AUTHORIZATION not in text and "signed" not in text


def test_a_cell_gets_no_body_header_or_query_to_either_port(private):
    index, files, agent = private()
    agent.run(ASK)
    for path in ["tinker/", f"tinker/{WHEEL}"]:
        for method, status in {"GET": 200, "HEAD": 200, "POST": 405, "PUT": 405}.items():
            headers = dict.fromkeys(["Accept", "Cookie", "Range", "User-Agent"], "secret")
            code = f"ask('{method}', '{path}?secret', b'secret', {headers})[0]"
            assert agent.run(code) == str(status)
    for server in [index, files]:
        for way in ["--noproxy ''", "--noproxy '' --proxytunnel", "--noproxy '*'"]:
            code = f"!curl -s {way} -d secret http://{server.host}/"
            assert (
                f"--allowed-domain {server.host}"
                in agent.call("execute_ipython_cell", code=code).notes
            )
        assert server.seen
        assert all(seen.startswith("GET ") and "secret" not in seen for seen in server.seen)


def test_only_project_pages_and_the_packages_that_they_name_are_fetched(private):
    index, files, agent = private()
    agent.run(ASK)
    paths = ["", "../", "../../logout", "%2e%2e/", "a%3Fb/", "a" * 101, "tinker/logout"]
    paths += ["tinker/other-1.whl", "tinker/tinker-2.0-py3-none-any.whl.metadata", "tinker/a/b"]
    assert agent.run(f"{{ask('GET', path)[0] for path in {paths}}}") == "{404}"
    assert {seen.split()[1] for seen in index.seen} == {"/simple/tinker/"}
    assert files.seen == []


def test_a_file_is_found_without_its_page_as_from_a_lock_file(private):
    *_, agent = private("json")
    assert (
        agent.run(f"!pip install -q $(printenv PIP_INDEX_URL)tinker/{WHEEL} && tinker") == "1.0+cpu"
    )


@pytest.mark.parametrize(("scheme", "form"), [("https", "json"), ("http", "html")])
def test_a_lock_file_from_a_cell_works_outside_and_inside_and_holds_no_password(
    start, listen, publish, certificates, workspace, scheme, form
):
    tls, authority = certificates("127.0.0.2")
    index = listen("127.0.0.2", is_private=True, tls=tls if scheme == "https" else None)
    publish(index, index, form, scheme, query="")
    address = f"{scheme}://{LOGIN}@{index.host}/simple"
    flags = [address, "--index-credentials"]
    (workspace / "pyproject.toml").write_text(PROJECT)
    start(*flags, PIP_CERT=authority).run("!/tools/uv lock -q")
    lock = (workspace / "uv.lock").read_text()
    assert f'registry = "{scheme}://{index.host}/simple"' in lock
    assert f'url = "{scheme}://{index.host}/files/' in lock
    assert "hunter2" not in lock and "127.0.0.100" not in lock

    outside = {"UV_INDEX_URL": address, "SSL_CERT_FILE": authority}
    outside |= {"UV_PROJECT_ENVIRONMENT": str(workspace.parent / "outside")}
    command = [UV, "run", "--locked", "--no-cache", "--python", sys.executable, "tinker"]
    assert subprocess.check_output(command, cwd=workspace, env=outside) == b"1.0+cpu\n"

    agent = start(*flags, PIP_CERT=authority)
    assert agent.run("!env -u VIRTUAL_ENV /tools/uv run -q --frozen tinker") == "1.0+cpu"
    assert agent.run("!/tools/uv lock -q --check && echo current") == "current"


def test_under_the_indexs_own_address_a_cell_gets_no_more_than_from_the_mirror(
    start, listen, publish, certificates
):
    tls, authority = certificates("127.0.0.2")
    index = listen("127.0.0.2", is_private=True, tls=tls)
    publish(index, index, scheme="https")
    agent = start(f"https://{LOGIN}@{index.host}/simple", "--index-credentials", PIP_CERT=authority)
    curl = f"!curl -sik -A uv/1 https://{index.host}"
    page = agent.run(f"{curl}/simple/tinker/?secret")
    assert f"http://127.0.0.100/0/tinker/{WHEEL}" in page
    assert "hunter2" not in page and AUTHORIZATION not in page and "signed" not in page
    assert "405" in agent.run(f"{curl}/simple/tinker/ -d secret")
    for path in ["/logout", "/other/tinker/", f"/secret/{WHEEL}"]:
        assert "404" in agent.run(f"{curl}{path}")
    assert {seen.split("\n")[0] for seen in index.seen} == {"GET /simple/tinker/ HTTP/1.1"}
    reply = agent.call("execute_ipython_cell", code=f"!curl -sk https://{index.host}/simple/")
    assert f"--allowed-domain {index.host}" in reply.notes
    assert install(agent, "uv").text == "1.0+cpu"


@pytest.mark.parametrize(
    ("login", "flags", "remedy"),
    [
        (LOGIN, [], "needs its password. To allow it, start takeback with --index-credentials"),
        ("me:wrong", ["--index-credentials"], "denies access. Check the user and password"),
        (LOGIN, ["--index-credentials", "--network=none"], "out of reach under --network none"),
    ],
)
def test_an_index_that_cannot_be_used_is_named_with_the_remedy(
    start, listen, publish, login, flags, remedy
):
    index = listen(is_private=True)
    publish(index, index)
    assert remedy in install(start(f"http://{login}@{index.host}/simple", *flags), "uv").notes
    assert not any(AUTHORIZATION in request for request in index.seen)


def test_a_redirect_to_another_private_address_must_be_listed(start, listen, wheel):
    index, files = listen(is_private=True), listen("127.0.0.2")
    index.paths["/tinker/"] = 200, {}, f"<base href=/files/><a href={WHEEL}>".encode()
    index.paths[f"/files/{WHEEL}"] = 302, {"Location": f"http://{files.host}/blob"}, b""
    files.paths["/blob"] = 200, {}, wheel.read_bytes()
    flags = [f"http://{LOGIN}@{index.host}", "--index-credentials"]
    assert f"--allowed-domain {files.host}" in install(start(*flags), "uv").notes
    assert files.seen == []
    assert install(start(*flags, "--allowed-domain", files.host), "uv").text == "1.0+cpu"
    assert not any("authorization" in request.lower() for request in files.seen)


def test_an_index_with_tls_is_trusted_as_the_hosts_pip_trusts_it(
    start, listen, publish, certificates
):
    tls, authority = certificates("127.0.0.1")
    index = listen(tls=tls)
    publish(index, index, scheme="https")
    url, other = f"https://{index.host}/simple/", {"PIP_CERT": certificates("other")[1]}
    assert "set pip's `cert`" in install(start(url, **other)).notes
    for pip in [{"PIP_CERT": authority}, {**other, "PIP_TRUSTED_HOST": "127.0.0.1"}]:
        assert install(start(url, **pip), "uv").text == "1.0+cpu"


def test_an_extra_index_in_a_public_bucket_does_not_hide_the_main_one(start, listen, publish):
    index, bucket = listen(), listen()
    publish(index, index)
    bucket.missing = 403
    agent = start(f"http://{index.host}/simple", PIP_EXTRA_INDEX_URL=f"http://{bucket.host}/whl")
    reply = install(agent, "uv")
    assert (reply.text, reply.notes) == ("1.0+cpu", "")
    assert bucket.seen[0].startswith("GET /whl/tinker/ ")


@pytest.mark.parametrize("path", ["/simple/tinker/", f"/{WHEEL}"])
def test_find_links_goes_through_the_mirror_too(start, listen, publish, wheel, path):
    site = listen()
    publish(site, site)
    site.paths[f"/{WHEEL}"] = 200, {}, wheel.read_bytes()
    agent = start("", PIP_NO_INDEX="1", PIP_FIND_LINKS=f"http://{site.host}{path}")
    assert install(agent).text == "1.0+cpu"


def test_the_mirror_uses_the_hosts_own_proxy(start, listen, wheel):
    proxy = listen()
    proxy.paths["http://index.invalid/tinker/"] = 200, {}, f"<a href=/{WHEEL}>".encode()
    proxy.paths[f"http://index.invalid/{WHEEL}"] = 200, {}, wheel.read_bytes()
    variables = dict.fromkeys(["HTTP_PROXY", "http_proxy"], f"http://{proxy.host}")
    assert install(start("http://index.invalid", **variables), "uv").text == "1.0+cpu"
