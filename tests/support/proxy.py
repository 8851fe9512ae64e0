"""A loopback proxy in front of a loopback server, which counts, throttles and cuts bodies."""

import http.client
import random
import threading
from contextlib import contextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer

_SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"


class Proxy(ThreadingHTTPServer):
    """`throttle` and `cut` are shares of the requests. `interfere(method, path)` may wait, or give a status to send."""

    request_queue_size = 128

    def __init__(self, endpoint, throttle=0.0, cut=0.0, interfere=lambda method, path: None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target = endpoint.removeprefix("http://")
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.throttle, self.cut, self.interfere = throttle, cut, interfere
        self.throttles, self.cuts = (
            random.Random(1),
            random.Random(2),
        )  # apart, so that threads cannot change the counts
        self.requests = []  # the method, the path, what happened, and the bytes of the answer's body

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients get killed."""

    def count(self, outcome):
        return sum(request[2] == outcome for request in self.requests)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        proxy, length = self.server, int(self.headers.get("Content-Length", 0))
        if len(sent := self.rfile.read(length)) < length:
            return
        if status := proxy.interfere(self.command, self.path) or (proxy.throttles.random() < proxy.throttle and 503):
            body = _SLOW_DOWN if status == 503 and self.command != "HEAD" else b""
            self.answer("refused", status, [("Content-Length", len(body))], body)
            return
        upstream = http.client.HTTPConnection(proxy.target)
        upstream.request(self.command, self.path, sent, {k: v for k, v in self.headers.items() if k != "Expect"})
        response = upstream.getresponse()
        body = response.read()
        upstream.close()
        dropped = ("connection", "transfer-encoding", *["content-length"] * (self.command != "HEAD"))
        headers = [(name, value) for name, value in response.getheaders() if name.lower() not in dropped]
        headers += [("Content-Length", len(body))] * (self.command != "HEAD")
        self.close_connection = is_cut = len(body) > 1 and proxy.cuts.random() < proxy.cut
        self.answer("cut" if is_cut else "served", response.status, headers, body[: len(body) // 2] if is_cut else body)

    def answer(self, outcome, status, headers, body):
        self.server.requests.append((self.command, self.path, outcome, len(body)))
        with suppress(OSError):
            self.send_response_only(status)
            for name, value in headers:
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


@contextmanager
def serve_folder(folder, ranges=True):
    """Yields the endpoint of a web server: Werkzeug's, or without `ranges` Python's own."""
    from werkzeug.serving import make_server
    from werkzeug.utils import send_from_directory
    from werkzeug.wrappers import Request

    files = Request.application(lambda request: send_from_directory(folder, request.path[1:], request.environ))
    plain = partial(SimpleHTTPRequestHandler, directory=folder)
    server = (
        make_server("127.0.0.1", 0, files, threaded=True) if ranges else ThreadingHTTPServer(("127.0.0.1", 0), plain)
    )
    with running(server) as endpoint:
        yield endpoint


@contextmanager
def running(server):
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()
