"""A camera's process: decodes without a pause, and hands over only the newest frame.

Any failure ends it, and the agent starts another.
"""

import socket
import struct
import threading
import time
from collections.abc import Iterator
from typing import Any

from edgefleet_agent.cameras import libcamera
from edgefleet_agent.serving.children import run_as_child
from edgefleet_agent.serving.wire import Captured, NextFrame, RawFrame, Refusal, receive, send

TIMEOUT_SECONDS = 10
_BT709, _FULL_RANGE = 1, 2  # FFmpeg's AVCOL_SPC_BT709 and AVCOL_RANGE_JPEG.
_AS_THEY_ARE = {"yuv420p": "i420", "yuvj420p": "i420", "nv12": "nv12", "yuyv422": "yuyv"}
_UPRIGHT = (False, 1, 1)


class _NewestFrame:
    def __init__(self, request: NextFrame) -> None:
        self._arrived = threading.Condition()
        self._frame: Any = None
        self._ending: str | None = None
        threading.Thread(target=self._decode, args=(request,), daemon=True).start()

    def take(self) -> Any:
        """A new frame with its times, or as text why there will be none."""
        with self._arrived:
            self._arrived.wait_for(lambda: self._frame or self._ending)
            frame, self._frame = self._frame, None
            return frame or self._ending

    def _decode(self, request: NextFrame) -> None:
        try:
            for frame in _frames(request):
                with self._arrived:
                    self._frame = frame, time.time(), time.monotonic()
                    self._arrived.notify()
            ending = "The stream ended."
        except ImportError:
            ending = "PyAV is not installed. Install Edgefleet's camera extra."
        except Exception as error:  # noqa: BLE001 - The agent must hear of it.
            # FFmpeg's own text alone, because the rest holds the URL and so its password.
            ending = f"{getattr(error, 'strerror', None) or type(error).__name__}."
            ending += libcamera.advice(request.source)
        with self._arrived:
            self._ending = ending
            self._arrived.notify()


def serve(link: socket.socket) -> None:
    request, _ = receive(link)
    assert isinstance(request, NextFrame)
    newest = _NewestFrame(request)
    while not isinstance(taken := newest.take(), str):
        frame, data = as_raw(taken[0])
        send(link, Captured(frame, *taken[1:]), data)
        receive(link)
    send(link, Refusal("camera", taken))


def _frames(request: NextFrame) -> Iterator[Any]:
    """Yields decoded frames. A file plays at its own speed, in a loop, like a camera."""
    import av

    if request.source.startswith(libcamera.SCHEME):
        yield from libcamera.frames(request.source, request.options)
        return
    device = request.source.startswith("/dev/")
    live = device or "://" in request.source
    # TCP, because over UDP a lost packet smears the picture. A short look, to start quickly.
    options = (
        {"rtsp_transport": "tcp", "analyzeduration": "500000"} if live else {}
    ) | request.options
    while True:
        start, count = time.monotonic(), 0
        form = "v4l2" if device else None
        with av.open(request.source, "r", form, options, timeout=TIMEOUT_SECONDS) as container:
            if not container.streams.video:
                raise OSError(0, "It holds no video")
            rate = float(container.streams.video[0].guessed_rate or 25)
            for count, frame in enumerate(container.decode(video=0), start=1):
                if not live:
                    time.sleep(max(0, start + count / rate - time.monotonic()))
                yield frame
        if live or not count:
            return


def _turn(frame: Any) -> tuple[bool, int, int]:
    """Whether showing a frame swaps its axes, and then the steps down and across it.

    A display matrix shows the point (x, y) at (ax + cy, bx + dy). Odd angles are rounded.
    """
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return _UPRIGHT
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    swap = abs(b) > abs(a)
    down, across = (b, c) if swap else (d, a)
    return swap, -1 if down < 0 else 1, -1 if across < 0 else 1


def as_raw(frame: Any) -> tuple[RawFrame, memoryview]:
    pixel_format, (swap, down, across) = _AS_THEY_ARE.get(frame.format.name), _turn(frame)
    if pixel_format is None or (frame.width | frame.height) % 2 or (swap, down, across) != _UPRIGHT:
        pixels = frame.to_ndarray(format="rgb24")
        pixels = (pixels.swapaxes(0, 1) if swap else pixels)[::down, ::across]
        return RawFrame("rgb", pixels.shape[1], pixels.shape[0]), memoryview(pixels.tobytes())
    full = frame.color_range == _FULL_RANGE or frame.format.name == "yuvj420p"
    yuv = ("bt709" if frame.colorspace == _BT709 else "bt601") + "-full" * full
    described = RawFrame(pixel_format, frame.width, frame.height, yuv=yuv)
    return described, memoryview(frame.to_ndarray().tobytes())


if __name__ == "__main__":
    run_as_child(serve)
