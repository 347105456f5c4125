"""A webhook's receiver, on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Receiver(ThreadingHTTPServer):
    """`answer(message)` gives the status. With None, the answer drips and never ends."""

    def __init__(self, answer=lambda message: 204):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer, self.closing = answer, threading.Event()
        self.tries, self.taken = [], []  # Bodies with their headers; messages.
        self.url = f"http://127.0.0.1:{self.server_port}/hunter2"
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def said(self):
        return [(it["type"].removeprefix("alert."), it["data"]["subject"]) for it in self.taken]

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        status = self.server.answer(message := json.loads(body))
        self.server.tries.append((body, dict(self.headers)))
        if status is None:
            self._drip()
            return
        if status < 300:
            self.server.taken.append(message)
        self.send_response(status)
        self.end_headers()

    def _drip(self):
        try:
            self.wfile.write(b"HTTP/1.1 200 OK\r\nSlow: ")
            while not self.server.closing.wait(0.1):
                self.wfile.write(b"x")
        except OSError:
            return

    def log_message(self, *_):
        """Nothing is logged."""
