"""A real RTSP server, MediaMTX, on loopback, and cameras that publish to it."""

import json
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from fractions import Fraction
from pathlib import Path

import av

from tests.support.engines import free_ports
from tests.support.waiting import eventually

FPS = 10


def find_mediamtx():
    return shutil.which("mediamtx") or shutil.which("mediamtx", path=Path(sys.prefix, "side/bin"))


class RtspServer:
    def __init__(self, program, folder):
        (self.port,), self._command = free_ports(1), [program, Path(folder) / "mediamtx.yml"]
        settings = dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False) | {
            "rtspAddress": f"127.0.0.1:{self.port}",
            "rtspTransports": ["tcp"],
            "readTimeout": "60s",
            "logLevel": "error",
            "paths": {"all_others": {}},
        }
        self._command[1].write_text(json.dumps(settings))
        self.start()

    def url(self, name):
        return f"rtsp://127.0.0.1:{self.port}/{name}"

    def start(self):
        self.process = subprocess.Popen(self._command, cwd=self._command[1].parent)
        eventually(self._listens)

    def close(self):
        self.process.kill()
        self.process.wait()

    def _listens(self):
        assert self.process.poll() is None
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True


class Publisher:
    """Encodes what `draw()` gives, and connects again whenever it must.

    A change of size stays in the same stream, as when a camera is set anew.
    """

    def __init__(self, url, draw):
        self._url, self._draw, self._stop = url, draw, threading.Event()
        self.is_stalled = False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def close(self):
        self._stop.set()
        self._thread.join()

    def _run(self):
        while not self._stop.wait(0.1):
            options = {"rtsp_transport": "tcp", "timeout": "5000000"}
            with suppress(av.FFmpegError), av.open(self._url, "w", "rtsp", options) as out:
                self._send(out)

    def _send(self, out):
        first, start, encoder = self._draw(), time.monotonic(), None
        stream = out.add_stream("libx264", FPS, width=first.width, height=first.height)
        stream.options = {"preset": "ultrafast"}
        while not self._stop.wait(1 / FPS):
            if self.is_stalled:
                continue
            frame = self._draw()
            if encoder is None or (encoder.width, encoder.height) != (frame.width, frame.height):
                encoder = av.CodecContext.create("libx264", "w")
                encoder.width, encoder.height, encoder.pix_fmt = (
                    frame.width,
                    frame.height,
                    "yuv420p",
                )
                encoder.time_base, encoder.framerate = Fraction(1, 1000), FPS
                encoder.options = {"preset": "ultrafast", "tune": "zerolatency", "g": "5"}
            frame.pts = round((time.monotonic() - start) * 1000)
            for packet in encoder.encode(frame):
                packet.stream = stream
                out.mux(packet)
