"""A file server on loopback, with ETags, ranges and injected faults."""

import hashlib
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote, urlsplit

from tests.support.loopback import LoopbackServer


class WebServer(LoopbackServer):
    """Serves `files`. Each request first takes one of `faults`: a status, or "cut" to stop half-way."""

    def __init__(self):
        self.files, self.faults, self.requests = {}, [], []
        super().__init__(_Handler)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        web = self.server.owner
        path = unquote(urlsplit(self.path).path).lstrip("/")
        fault = web.faults.pop(0) if web.faults else None
        body = web.files.get(path, b"")
        tag = f'"{hashlib.sha1(body).hexdigest()}"'
        status = fault if isinstance(fault, int) else 200 if path in web.files else 404
        if status == 200 and self.headers.get("If-None-Match") == tag:
            status = 304
        elif status == 200 and self.headers.get("If-Range") == tag:
            status, body = 206, body[int(self.headers["Range"].removeprefix("bytes=").rstrip("-")) :]
        body = body if status in (200, 206) else b""
        web.requests.append((status, self.headers))
        self.send_response(status)
        self.send_header("ETag", tag)
        self.send_header(
            "Content-Type", "text/html" if body.startswith(b"<html") else "application/octet-stream"
        )
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)
