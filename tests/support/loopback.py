"""An HTTP server on a free loopback port, for the length of a `with` block."""

import threading
from http.server import ThreadingHTTPServer


class LoopbackServer:
    """Its handler finds it at `self.server.owner`."""

    def __init__(self, handler):
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
        self.server.owner = self
        self.url = f"http://127.0.0.1:{self.server.server_port}"

    def __enter__(self):
        threading.Thread(target=self.server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.server.shutdown()
        self.server.server_close()
