"""Decodes and resamples sound with FFmpeg, through PyAV. Channels are averaged."""

import io
import struct
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from edgefleet_common.errors import InputError, TooLargeError, UnavailableError
from edgefleet_targets.sound.features import Samples
from edgefleet_targets.sound.spec import LEAST_RATE, MOST_RATE

MAX_FILE_BYTES = 64 * 2**20
MAX_SECONDS = 600
# A small file can unpack to far more work than its length shows: by its rate and channels, or by
# tiny packets. Ten minutes of stereo at 96 kHz pass both.
MAX_DECODED_VALUES, MAX_PACKETS = 120_000_000, 100_000
LOUDEST = 1000  # A file of floats may pass 1, but not as one of unscaled integers does.
MOST_DAMAGED = 10  # Packets in a row.
# Left to itself, FFmpeg would follow a playlist to other files and addresses.
FILE_OPTIONS = {
    "format_whitelist": "wav,w64,aiff,flac,mp3,mov,aac,ogg,matroska",
    "protocol_whitelist": "none",
    "max_probe_packets": "1",  # More would triple the time of a WAV file.
    "max_pixels": "1",  # So that no cover is decoded.
}
# With FFmpeg's own filter, tones just above half the new rate fold back, and show in a log-mel.
_FILTER = "filter_size=96:cutoff=0.95:kaiser_beta=12"
_TYPES = {"u8": "u1", "s16": "i2", "s32": "i4", "s64": "i8", "flt": "f4", "dbl": "f8"}
_USAGE = "This model takes sound: a WAV, FLAC, MP3, M4A or Ogg file."


class Sound(NamedTuple):
    samples: Samples  # One channel, from -1 to 1.
    rate: int

    def at_rate(self, rate: int) -> "Sound":
        return self if rate == self.rate else _joined(resampled([self], rate), rate)


def load_av() -> Any:
    try:
        import av
    except ImportError as error:
        raise UnavailableError("A model of sound needs Edgefleet's extra `audio`.") from error
    return av


def decode_sound(data: bytes | bytearray | memoryview, rate: int | None = None) -> Sound:
    """Decodes a whole file, at `rate` or else at its own. Raises InputError."""
    av = load_av()
    if len(data) > MAX_FILE_BYTES:
        raise TooLargeError(f"The sound is past the limit of {MAX_FILE_BYTES >> 20} MiB.")
    try:
        with av.open(io.BytesIO(data), options=FILE_OPTIONS, metadata_errors="ignore") as file:
            if not file.streams.audio:
                raise InputError(f"{_USAGE} This one holds no sound.")
            rate = rate or file.streams.audio[0].rate
            pieces = map(as_sound, _within_limits(audio_frames(file, MAX_PACKETS)))
            sound = _joined(resampled(pieces, rate), rate)
    except InputError:
        raise
    except (av.FFmpegError, OSError, ValueError, OverflowError) as error:
        raise InputError(f"{_USAGE} This is not one, or it is damaged.") from error
    return checked(sound)


def checked(sound: Sound) -> Sound:
    if not sound.samples.size:
        raise InputError("The sound is empty, or too short to resample.")
    if sound.samples.size > (MAX_SECONDS + 1) * sound.rate:
        raise TooLargeError(f"The sound is past the limit of {MAX_SECONDS} s. Send it in parts.")
    if not -LOUDEST < sound.samples.min() <= sound.samples.max() < LOUDEST:
        raise InputError("The samples must be finite numbers from about -1 to 1. Scale them.")
    return sound


def audio_frames(container: Any, most_packets: int | None = None) -> Iterator[Any]:
    """Decodes the first stream of sound. A damaged packet is left out, as a player would."""
    av, damaged = load_av(), 0
    for count, packet in enumerate(container.demux(container.streams.audio[0])):
        if count == most_packets:
            raise TooLargeError(f"The sound has over {count:,} packets. Send it in parts.")
        try:
            yield from packet.decode()
            damaged = 0
        except av.InvalidDataError:
            if (damaged := damaged + 1) > MOST_DAMAGED:
                raise


def as_sound(frame: Any) -> Sound:
    """FFmpeg would mix channels by its own weights. The training libraries take their mean."""
    if not LEAST_RATE <= frame.sample_rate <= MOST_RATE:
        raise InputError(f"The sample rate must be from {LEAST_RATE:,} to {MOST_RATE:,} Hz.")
    kind, channels = np.dtype(_TYPES[frame.format.packed.name]), frame.layout.nb_channels
    if frame.format.is_planar:  # Not `planes`, which reads past the eighth in some versions.
        plane = load_av().audio.plane.AudioPlane
        rows = [np.frombuffer(plane(frame, n), kind, frame.samples) for n in range(channels)]
    else:
        packed = np.frombuffer(frame.planes[0], kind, frame.samples * channels)
        rows = list(packed.reshape(-1, channels).T)
    with np.errstate(all="ignore"):
        total = rows[0].astype(np.float32)
        for row in rows[1:]:
            total += row
        if kind.kind == "u":
            total -= 128 * channels
        total /= channels * (1.0 if kind.kind == "f" else 2.0 ** (8 * kind.itemsize - 1))
    return Sound(total, frame.sample_rate)


def resampled(pieces: Iterable[Sound], rate: int) -> Iterator[Samples]:
    """Brings pieces that follow each other to one rate. Their own may change on the way."""
    resampler: _Resampler | None = None
    for piece in pieces:
        if resampler and resampler.source != piece.rate:
            yield from resampler.push(None)
            resampler = None
        if piece.rate == rate:
            yield piece.samples
        elif piece.samples.size:
            resampler = resampler or _Resampler(piece.rate, rate)
            yield from resampler.push(piece.samples)
    yield from resampler.push(None) if resampler else ()


def encode_wav(sound: Sound, *, exact: bool = False) -> bytes:
    """A WAV file of 16 bits or, if `exact`, of floats."""
    rounded = None if exact else np.rint(sound.samples * 32768).clip(-32768, 32767).astype("<i2")
    data = sound.samples.astype("<f4") if rounded is None else rounded
    size, rate = data.itemsize, sound.rate
    form = struct.pack("<IHHIIHH", 16, 3 if exact else 1, 1, rate, rate * size, size, 8 * size)
    body = b"WAVEfmt %bdata%b%b" % (form, struct.pack("<I", data.nbytes), data.tobytes())
    return b"RIFF" + struct.pack("<I", len(body)) + body


class _Resampler:
    def __init__(self, source: int, rate: int) -> None:
        self.source, self._av = source, load_av()
        self._graph = graph = self._av.filter.Graph()
        graph.threads = 1
        graph.link_nodes(
            graph.add_abuffer(
                sample_rate=source, format="flt", layout="mono", time_base=Fraction(1, source)
            ),
            graph.add("aresample", f"{rate}:{_FILTER}"),
            graph.add("abuffersink"),
        ).configure()

    def push(self, samples: Samples | None) -> Iterator[Samples]:
        """None ends the sound, and gives what the filter still holds."""
        frame = None
        if samples is not None:
            given = np.ascontiguousarray(samples)[None]
            frame = self._av.AudioFrame.from_ndarray(given, format="flt", layout="mono")
            frame.sample_rate = self.source
        self._graph.push(frame)
        while True:
            try:
                yield self._graph.pull().to_ndarray()[0]
            except (BlockingIOError, EOFError):
                return


def _within_limits(frames: Iterable[Any]) -> Iterator[Any]:
    seconds, values = 0.0, 0
    for frame in frames:
        seconds += frame.samples / max(frame.sample_rate, 1)
        values += frame.samples * frame.layout.nb_channels
        if seconds > MAX_SECONDS + 0.5:  # An encoder adds a little.
            raise TooLargeError(
                f"The sound is past the limit of {MAX_SECONDS} s. Send it in parts."
            )
        if values > MAX_DECODED_VALUES:
            raise TooLargeError(
                f"The sound has over {MAX_DECODED_VALUES:,} samples in all its channels. "
                "Send it in parts."
            )
        yield frame


def _joined(pieces: Iterable[Samples], rate: int) -> Sound:
    whole = bytearray()  # It grows in place, where a list of arrays would be held twice.
    for piece in pieces:
        whole += piece.data
    return Sound(np.frombuffer(whole, np.float32), rate)
