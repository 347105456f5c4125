"""An HTTP proxy on loopback that allows CONNECT to some loopback ports, given a password."""

import base64
import select
import socket
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote


class Proxy(ThreadingHTTPServer):
    def __init__(self, ports, login):
        super().__init__(("127.0.0.1", 0), _Tunnel)
        self.ports, self.refused, self.bytes = ports, [], 0
        self.bytes_per_second = None
        self.credentials = f"basic {base64.b64encode(login.encode()).decode()}"
        self.url = f"http://{quote(login, safe=':')}@127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Tunnel(BaseHTTPRequestHandler):
    def do_CONNECT(self):
        port = int(self.path.rpartition(":")[2])
        shown = self.headers.get("Proxy-Authorization", "").replace("Basic", "basic")
        if port not in self.server.ports or shown != self.server.credentials:
            self.server.refused.append(port)
            self.send_error(403)
            return
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)) as far:
            self.send_response(200)
            self.end_headers()
            other = {far: self.connection, self.connection: far}
            while data := (source := select.select(list(other), [], [])[0][0]).recv(2048):
                self.server.bytes += len(data)
                if rate := self.server.bytes_per_second:
                    time.sleep(len(data) / rate)
                other[source].sendall(data)

    def log_message(self, *_):
        pass
