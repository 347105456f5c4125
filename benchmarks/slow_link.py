"""A TCP relay on loopback with a fixed delay and rate. It models neither loss nor slow start."""

import queue
import socket
import threading
import time
from contextlib import suppress

SEGMENT_BYTES = 1460
WIRE_BYTES = 40  # IP and TCP headers, on each segment.


class SlowLink:
    def __init__(self, bits_per_second, round_trip_seconds):
        self._rate, self._delay = bits_per_second / 8, round_trip_seconds / 2
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.wire_bytes = 0

    def lead_to(self, port):
        def accept():
            while True:
                near, far = (
                    self._listener.accept()[0],
                    socket.create_connection(("127.0.0.1", port)),
                )
                for source, sink in ((near, far), (far, near)):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    flight = queue.Queue()
                    _spawn(self._take, source, flight)
                    _spawn(self._deliver, flight, sink)

        _spawn(accept)

    def _take(self, source, flight):
        free_at = 0
        with suppress(OSError):
            while data := source.recv(SEGMENT_BYTES):
                self.wire_bytes += len(data) + WIRE_BYTES
                free_at = max(free_at, time.monotonic()) + (len(data) + WIRE_BYTES) / self._rate
                flight.put((free_at + self._delay, data))
        flight.put(None)

    @staticmethod
    def _deliver(flight, sink):
        with suppress(OSError):
            for due, data in iter(flight.get, None):
                time.sleep(max(0, due - time.monotonic()))
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)


def _spawn(work, *arguments):
    threading.Thread(target=work, args=arguments, daemon=True).start()
