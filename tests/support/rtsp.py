"""A camera on loopback: real H.264 of one colour at a time, over RTSP with interleaved RTP."""

import itertools
import re
import socket
import socketserver
import struct
import threading
import time
from contextlib import suppress
from fractions import Fraction

import av
import numpy as np

FPS = 25
_SDP = (
    "v=0\r\no=- 0 0 IN IP4 127.0.0.1\r\ns=-\r\nt=0 0\r\n"
    "m=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:0\r\n"
)


def frame_of(colour):
    return av.VideoFrame.from_ndarray(np.full((120, 160, 3), colour, np.uint8), "rgb24")


class Camera(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, colour):
        super().__init__(("127.0.0.1", 0), _Session)
        self.colour, self.sent, self.plugged_in, self.links = colour, 0, True, []
        self.url = f"rtsp://admin:hunter2@127.0.0.1:{self.server_address[1]}/stream"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def unplug(self):
        self.plugged_in = False
        for link in self.links:
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

    def __exit__(self, *_):
        self.unplug()
        self.shutdown()
        self.server_close()


class _Session(socketserver.StreamRequestHandler):
    def handle(self):
        self.server.links.append(self.connection)
        with suppress(OSError):
            while self.server.plugged_in and (request := self._read_request()):
                verb, number = request.split()[0], re.search(r"CSeq: (\d+)", request)[1]
                body = _SDP * (verb == "DESCRIBE")
                headers = f"CSeq: {number}\r\nSession: 1\r\nContent-Length: {len(body)}\r\n"
                headers += "Transport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n" * (verb == "SETUP")
                self.wfile.write(f"RTSP/1.0 200 OK\r\n{headers}\r\n{body}".encode())
                if verb == "PLAY":
                    self._play()

    def _read_request(self):
        return "".join(iter(lambda: self.rfile.readline().decode().strip(), ""))

    def _play(self):
        encoder = av.CodecContext.create("libx264", "w")
        encoder.width, encoder.height, encoder.pix_fmt = 160, 120, "yuv420p"
        encoder.time_base, encoder.options = Fraction(1, FPS), {"tune": "zerolatency", "g": "10"}
        sequence = itertools.count()
        for number in itertools.count():
            (frame := frame_of(self.server.colour)).pts = number
            for packet in encoder.encode(frame):
                for unit in re.split(b"\0?\0\0\1", bytes(packet))[1:]:
                    header = struct.pack(
                        "!BBHII", 0x80, 96, next(sequence) % 2**16, number * 90_000 // FPS, 1
                    )
                    self.wfile.write(
                        struct.pack("!cBH", b"$", 0, len(header + unit)) + header + unit
                    )
            self.server.sent += 1
            time.sleep(1 / FPS)
