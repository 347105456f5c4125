"""Reads a microphone, a stream or a file as sound, and cuts it into a model's windows."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from edgefleet_agent.serving.wire import Listening, OpenCamera
from edgefleet_ota.settings.values import MICROPHONE
from edgefleet_targets.sound.decoding import Sound, as_sound, audio_frames, encode_wav, resampled
from edgefleet_targets.sound.windows import sliding

BACKLOG_SECONDS, BACKLOG_BYTES = 10, 8 * 2**20


def backlog(listening: Listening) -> int:
    """How many windows may wait. A network delivers in bursts, and a sound may be in only one."""
    by_time = BACKLOG_SECONDS * listening.rate // listening.step
    return max(2, min(by_time, BACKLOG_BYTES // (4 * listening.length)))


def windows(
    camera: OpenCamera, listening: Listening, open_source: Callable[[OpenCamera], Any]
) -> Iterator[tuple[bytes, float, str]]:
    """Yields each window as a WAV file, with the seconds up to its end and what the source is."""
    decoder, (rate, length, step) = "", listening

    def pieces() -> Iterator[Sound]:
        nonlocal decoder
        for frame, decoder in _frames(camera, open_source):  # noqa: B007 - The caller reads it.
            yield as_sound(frame)

    for end, samples in sliding(resampled(pieces(), rate), length, step):
        yield encode_wav(Sound(samples, rate), exact=True), end / rate, decoder


def _frames(
    camera: OpenCamera, open_source: Callable[[OpenCamera], Any]
) -> Iterator[tuple[Any, str]]:
    """A file plays at its own speed, in a loop."""
    live, due = "://" in camera.source, time.monotonic()
    while True:
        has_sound = False
        with open_source(camera) as container:
            if not container.streams.audio:
                raise OSError(0, "It holds no sound")
            codec = "ALSA" if camera.source.startswith(MICROPHONE) else None
            codec = codec or container.streams.audio[0].codec.canonical_name
            for frame in audio_frames(container):
                has_sound = True
                if not live:
                    due += frame.samples / frame.sample_rate
                    time.sleep(max(0, due - time.monotonic()))
                count = frame.layout.nb_channels
                yield frame, f"{codec}, {frame.sample_rate} Hz, {count} channel{'s' * (count > 1)}"
        if live or not has_sound:
            return
