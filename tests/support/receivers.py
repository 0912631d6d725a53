"""A web server on loopback that keeps what it is asked, and answers as a test tells it."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Asked(NamedTuple):
    path: str
    headers: dict
    body: object


class Receiver:
    """`answer` gives a status, JSON and any headers for a path. It may block until `closing` is set."""

    def __init__(self, answer=lambda path: (200, {})):
        self.asked, self.answer, self.closing = [], answer, threading.Event()
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                body = self.rfile.read(int(self.headers["Content-Length"] or 0))
                receiver.asked.append(Asked(self.path, dict(self.headers), json.loads(body or "null")))
                status, content, *headers = receiver.answer(self.path.partition("?")[0])
                with contextlib.suppress(OSError):
                    self.send_response_only(status)
                    for header in headers:
                        self.send_header(*header)
                    self.end_headers()
                    self.wfile.write(json.dumps(content).encode())

            do_POST = do_HEAD = do_GET

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()

    @property
    def bodies(self):
        return [each.body for each in self.asked]

    def never(self, path):
        self.closing.wait()
        return 500, {}
