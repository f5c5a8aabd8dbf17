"""The Kubernetes client, against a stand-in for the API server. `tests/kubernetes` has a real one."""

import base64
import hashlib
import json
import ssl
import struct
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler
from itertools import cycle

import pytest
from conftest import eventually

WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
BINARY_FRAME, CLOSE_FRAME = 2, 8
RUNNING = {"containerStatuses": [{"name": "sandbox", "state": {"running": {}}}]}


class ApiServer(BaseHTTPRequestHandler):
    """Keeps one pod, whose supervisor speaks version 999 of the wire."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        server = self.server
        server.logins.add(self.headers["Authorization"])
        if "/exec?" in self.path:
            self.attach()
        elif "watch=" in self.path:
            server.ended.wait()
        elif "/pods?" in self.path:
            self.answer(200, {"metadata": {"resourceVersion": "1"}, "items": server.pods})
        elif server.pods:
            self.answer(200, server.pods[0])
        else:
            self.answer(404, {"code": 404, "message": "no such pod"})

    def do_POST(self):
        pod = self.body()
        self.server.creations.append(time.monotonic())
        if self.server.busy_answers:
            self.server.busy_answers -= 1
            return self.answer(429, {"code": 429, "message": "too many requests"})
        pod["metadata"] |= {"uid": "1", "resourceVersion": "1"}
        self.server.pods.append({**pod, "status": RUNNING})
        self.answer(201, self.server.pods[0])

    def do_DELETE(self):
        self.body()
        self.server.deleted.set()
        self.answer(200, {})

    def attach(self):
        self.close_connection = True
        proof = hashlib.sha1((self.headers["Sec-WebSocket-Key"] + WEBSOCKET_GUID).encode())
        self.send_response(101)
        self.send_header("Connection", "Upgrade")
        self.send_header("Upgrade", "websocket")
        self.send_header("Sec-WebSocket-Accept", base64.b64encode(proof.digest()).decode())
        self.send_header("Sec-WebSocket-Protocol", "v4.channel.k8s.io")
        self.end_headers()
        if not self.server.is_quiet:
            self.write(b'{"variables": {}}\n')
        # The key comes first, and then the request on the link's first stream.
        hello = json.dumps({"version": 999}).encode()
        hello = struct.pack("<II", len(hello), 0) + hello
        answers = [b"\n", struct.pack(">BBHII", 0, 0, 2, 1, len(hello)) + hello]
        cues = [b'"key"', b'"version"']
        received = b""
        for data in self.messages():
            self.server.messages.append(data)
            received += data[1:]
            if cues and cues[0] in received:
                del cues[0]
                self.write(answers.pop(0))

    def messages(self):
        while (head := self.rfile.read(2)) and head[0] & 15 != CLOSE_FRAME:
            length = head[1] & 127
            if length > 125:
                length = int.from_bytes(self.rfile.read(2 if length == 126 else 8), "big")
            mask = cycle(self.rfile.read(4))
            data = bytes(byte ^ next(mask) for byte in self.rfile.read(length))
            if head[0] & 15 == BINARY_FRAME:
                yield data

    def write(self, data):
        self.wfile.write(bytes([128 | BINARY_FRAME, 1 + len(data), 1]) + data)

    def body(self):
        return json.loads(self.rfile.read(int(self.headers["Content-Length"])))

    def answer(self, status, document):
        body = json.dumps(document).encode()
        self.send_response(status)
        if status == 429:
            self.send_header("Retry-After", 1)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def api(listen):
    server = listen(ApiServer, pods=[], messages=[], logins=set(), creations=[])
    server.ended, server.deleted = threading.Event(), threading.Event()
    server.is_quiet, server.busy_answers = False, 0
    yield server
    server.ended.set()


@pytest.fixture
def launch_pod(launch, api, tmp_path):
    def start(user, *flags, scheme="http"):
        cluster = {"server": f"{scheme}://127.0.0.1:{api.server_port}"}
        kubeconfig = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": user}],
        }
        (tmp_path / "kubeconfig").write_text("\ufeff" + json.dumps(kubeconfig))
        environment = {"KUBECONFIG": f"{tmp_path / 'missing'}:{tmp_path / 'kubeconfig'}"}
        flags = ["--sandbox=kubernetes", "--container-tag=image", *flags]
        return launch(*flags, python=None, workspace=None, environment=environment)

    return start


def test_a_pod_of_another_wire_version_is_refused_and_removed(launch_pod, api):
    text = launch_pod({"token": "right"}).fail("1")
    assert "version 999" in text and "version 2" in text
    assert api.logins == {"Bearer right"}
    eventually(api.deleted.is_set)


def test_a_busy_api_server_is_asked_again_after_the_time_that_it_names(launch_pod, api):
    api.busy_answers = 2
    assert "version 999" in launch_pod({}).fail("1")
    first, _, last = api.creations
    assert last - first >= 2


def test_an_attached_pod_that_is_quiet_is_sent_empty_data_frames(launch_pod, api):
    api.is_quiet = True
    call = launch_pod({}).start("execute_ipython_cell", code="1")
    assert eventually(lambda: api.messages)[0] == b"\0"
    call.cancel()


def test_a_patch_is_read_as_yaml_1_2(launch_pod, api, tmp_path):
    (tmp_path / "patch").write_text("spec:\n  nodeSelector: {gpu: yes}\n  hostUsers: false\n")
    launch_pod({}, "--kubernetes-pod-patch", tmp_path / "patch").fail("1")
    assert api.pods[0]["spec"]["nodeSelector"] == {"gpu": "yes"}
    assert api.pods[0]["spec"]["hostUsers"] is False


def test_a_plugin_gives_the_token_without_reading_the_mcp_stream(launch_pod, api):
    answer = json.dumps({"kind": "ExecCredential", "status": {"token": "fresh"}})
    plugin = {"command": sys.executable, "args": ["-c", f"open(0).read(); print({answer!r})"]}
    assert "version 999" in launch_pod({"exec": plugin}).fail("1")
    assert api.logins == {"Bearer fresh"}


def test_a_plugin_that_fails_is_quoted(launch_pod):
    plugin = {"command": "sh", "args": ["-c", "echo hush; echo log in first >&2; exit 1"]}
    assert launch_pod({"exec": plugin}).fail("1").endswith("'sh' gave no token: log in first")


def test_an_x509_v1_client_certificate_is_named_with_the_remedy(launch_pod, tmp_path):
    def element(tag, content):
        return bytes([tag, 0x82]) + len(content).to_bytes(2, "big") + content

    openssl = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=a -keyout key -outform der"
    made = subprocess.run(openssl.split(), cwd=tmp_path, check=True, capture_output=True).stdout
    # Recent releases of OpenSSL make only v3. A v1 certificate lacks the field for the version.
    end = 8 + int.from_bytes(made[6:8], "big")
    fields = made[8:end].removeprefix(bytes.fromhex("a003020102"))
    certificate = element(0x30, element(0x30, fields) + made[end:])
    (tmp_path / "certificate").write_text(ssl.DER_cert_to_PEM_cert(certificate))
    user = {"client-certificate": "certificate", "client-key": "key"}
    text = launch_pod(user, scheme="https").fail("1")
    assert "X.509 v3" in text and "kubectl create token" in text
