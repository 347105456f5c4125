"""A camera's process: decodes without a pause, and hands over only the newest frame.

Windows of sound wait their turn, for a few seconds.
Any failure ends it, and the agent starts another.
"""

import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from edgefleet_agent.cameras import libcamera, microphone, pixels
from edgefleet_agent.cameras.motion import Motion
from edgefleet_agent.cameras.stream_clock import StreamClock
from edgefleet_agent.serving.children import run_as_child
from edgefleet_agent.serving.wire import (
    Answer,
    Captured,
    File,
    NextFrame,
    OpenCamera,
    Picture,
    Refusal,
    SharedMemory,
    receive,
    send,
)
from edgefleet_common.errors import InputError
from edgefleet_ota.settings.values import MICROPHONE

TIMEOUT_SECONDS = 10


class _Decoded(NamedTuple):
    frame: Any
    time: float
    monotonic: float
    decoder: str


class _NewestFrame:
    def __init__(self, camera: OpenCamera) -> None:
        self._arrived = threading.Condition()
        room = microphone.backlog(camera.listening) if camera.listening else 1
        self._newest: deque[_Decoded] = deque(maxlen=room)
        self._ending: str | None = None
        self._demand = 0.0, 0.0
        threading.Thread(target=self._decode, args=(camera,), daemon=True).start()

    def take(self, period: float) -> _Decoded | str:
        """A new frame, or as text why there will be none. The next is taken after `period`."""
        with self._arrived:
            self._arrived.wait_for(lambda: self._newest or self._ending)
            if not self._newest:
                return str(self._ending)
            newest = self._newest.popleft()
        self._demand = period, time.monotonic() + period
        return newest

    def _decode(self, camera: OpenCamera) -> None:
        try:
            clock = StreamClock()
            for frame, stamp, decoder in self._stamped(camera):
                moment = clock.time_of(stamp, arrived := time.monotonic())
                wall = time.time() - max(0, arrived - moment)
                with self._arrived:
                    self._newest.append(_Decoded(frame, wall, moment, decoder))
                    self._arrived.notify()
            ending = "The stream ended."
        except ImportError:
            ending = "PyAV is not installed. Install Edgefleet's camera extra."
        except InputError as error:
            ending = str(error)
        except Exception as error:  # noqa: BLE001 - The agent must hear of it.
            # FFmpeg's own text alone, because the rest holds the URL and so its password.
            ending = f"{getattr(error, 'strerror', None) or type(error).__name__}."
            ending += libcamera.advice(camera.source)
        with self._arrived:
            self._ending = ending
            self._arrived.notify()

    def _stamped(self, camera: OpenCamera) -> Iterator[tuple[Any, float | None, str]]:
        if camera.listening:
            return microphone.windows(camera, camera.listening, open_source)
        return ((it, it.time, decoder) for it, decoder in frames(camera, lambda: self._demand))


def serve(link: socket.socket) -> None:
    camera, _ = receive(link)
    assert isinstance(camera, OpenCamera)
    newest, motion, buffer, frame = _NewestFrame(camera), Motion(), memoryview(b""), None
    while True:
        request, _ = receive(link)
        if isinstance(request, Picture):
            from edgefleet_agent.cameras.pictures import as_jpeg, drawn

            assert frame is not None
            send(link, Answer(0, 0), as_jpeg(drawn(frame, request.overlay)))
            continue
        assert isinstance(request, NextFrame)
        if isinstance(taken := newest.take(request.period), str):
            send(link, Refusal("camera", taken))
            return
        if camera.listening:
            send(link, Captured(File(), *taken[1:], has_moved=True), taken.frame)
            continue
        raw, planes = pixels.planes_of(taken.frame)
        if len(buffer) != (size := sum(it.size for it in planes)) or not request.may_overwrite:
            buffer = memoryview(SharedMemory.create(size))
        frame = pixels.pack(raw, planes, buffer)
        has_moved = motion.has_moved(frame, request.tracked, fine=request.fine)
        send(link, Captured(raw, *taken[1:], has_moved), buffer if has_moved else b"")


def open_source(camera: OpenCamera) -> Any:
    import av

    source = camera.source.removeprefix(MICROPHONE)
    form = "alsa" if source != camera.source else "v4l2" if source.startswith("/dev/") else None
    # TCP, because over UDP a lost packet smears the picture. A short look, to start quickly.
    options = (
        {"rtsp_transport": "tcp", "analyzeduration": "500000"} if _is_live(camera.source) else {}
    )
    if camera.listening:
        options["allowed_media_types"] = "audio"  # An RTSP camera then sends no video.
    return av.open(source, "r", form, options | camera.options, timeout=TIMEOUT_SECONDS)


def _is_live(source: str) -> bool:
    return source.startswith("/dev/") or "://" in source


def frames(
    camera: OpenCamera, demand: Callable[[], tuple[float, float]]
) -> Iterator[tuple[Any, str]]:
    """Yields frames, each with its decoder. A file plays at its own speed, in a loop."""
    from edgefleet_agent.cameras.decoder import SOFTWARE, Decoder

    if camera.source.startswith(libcamera.SCHEME):
        yield from ((it, SOFTWARE) for it in libcamera.frames(camera.source, camera.options))
        return
    live = _is_live(camera.source)
    while True:
        start, has_frames = time.monotonic(), False
        with open_source(camera) as container:
            if not container.streams.video:
                raise OSError(
                    0,
                    "It holds no video. For its sound, set listen = true"
                    if container.streams.audio
                    else "It holds no video",
                )
            stream = container.streams.video[0]
            rate, decoder = (
                float(stream.guessed_rate or 25),
                Decoder(stream, camera.decoders, demand),
            )
            for count, packet in enumerate(container.demux(stream), start=1):
                has_frames = has_frames or packet.size > 0
                if not live:
                    time.sleep(max(0, start + count / rate - time.monotonic()))
                yield from ((it, decoder.name) for it in decoder.decode(packet))
        if live or not has_frames:
            return


if __name__ == "__main__":
    run_as_child(serve)
