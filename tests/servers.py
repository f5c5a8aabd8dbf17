"""Servers of the tests' own, each on a thread."""

import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer


@contextmanager
def threaded_server(handler, address="127.0.0.1", tls=None, **attributes):
    """Listens on a free port. The handler finds `attributes` on `self.server`."""
    with ThreadingHTTPServer((address, 0), handler) as server:
        port = server.server_port
        vars(server).update(attributes, port=port, host=f"{address}:{port}")
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield server
        finally:
            server.shutdown()
