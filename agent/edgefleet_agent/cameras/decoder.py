"""Turns a stream's packets into frames, with as little work as the camera's settings allow.

A board's decoder takes over only once it has given the same picture as the software. Otherwise the
software skips the packets that no wanted frame depends on.
"""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import av
import numpy as np

from edgefleet_agent.cameras.pixels import as_frame, as_rgb
from edgefleet_targets.preprocess.video import is_upright

SOFTWARE = "software"
TRIAL_PACKETS = 100  # A board's decoder that gives no frame for this many has failed.
MOST_DAMAGED = 10  # Packets with no frame between them. Then the stream is opened again.
SAME_LEVELS = 4  # Of 255, by which two decoders' thumbnails may differ on average.
_THUMBNAIL = 64
_MOST_B_FRAMES = 3  # In a row, as encoders have it by default.


# The seconds between the frames that are taken, and when the next is, on the monotonic clock.
Demand = Callable[[], tuple[float, float]]


class Decoder:
    def __init__(self, stream: Any, endings: Sequence[str], demand: Demand) -> None:
        self._software, self._demand = stream.codec_context, demand
        self._rate = float(stream.guessed_rate or 25)
        self._since_key, self._longest_group = math.inf, 0.0  # In packets.
        self._needs_key = False  # The software has missed a packet.
        self._hardware: Any = None
        self._expected: dict[int, Any] | None = None  # By time stamp, while that is on trial.
        self._colours: tuple[int, int] | None = None  # Which a board's decoder may leave out.
        self._silent = self._damaged = 0
        self.name = SOFTWARE
        names = (f"{self._software.codec.canonical_name}_{it}" for it in endings)
        for name in (it for it in names if it in av.codecs_available):
            if self._hardware is None:
                self._open(name)

    def decode(self, packet: Any) -> list[Any]:
        """A damaged packet, as webcams and radio links give, costs the frames up to a key frame."""
        try:
            frames = self._decode(packet)
        except av.InvalidDataError:
            self._needs_key, self._damaged = True, self._damaged + 1
            if self._damaged > MOST_DAMAGED:
                raise
            return []
        self._damaged = 0 if frames else self._damaged
        return frames

    def _decode(self, packet: Any) -> list[Any]:
        if self._hardware is None:
            return self._in_software(packet)
        expected, frames = self._expected, []
        if expected is not None:
            frames = self._software.decode(packet)
            for frame in frames:
                expected[frame.pts] = _thumbnail(frame), is_upright(frame)
                self._colours = frame.colorspace, frame.color_range
        try:
            theirs = self._in_hardware(packet)
        except (av.FFmpegError, TimeoutError) as error:
            self._give_up(self._hardware.name, f"failed: {error.strerror}")
            return frames
        if expected is None:
            return theirs
        if first := next((it for it in theirs if it.pts in expected), None):
            self._end_trial(_thumbnail(first), *expected[first.pts])
        elif len(expected) > TRIAL_PACKETS:
            self._give_up(self._hardware.name, "gave no frame to compare")
        return frames

    def _open(self, name: str) -> None:
        try:
            hardware, like = open_decoder(name), self._software
            hardware.extradata = like.extradata
            hardware.width, hardware.height = like.width, like.height
            hardware.open()
        except av.FFmpegError as error:
            self._give_up(name, f"did not open: {error.strerror}")
        else:
            self._hardware, self._expected, self.name = hardware, {}, SOFTWARE

    def _in_hardware(self, packet: Any) -> list[Any]:
        frames: list[Any] = self._hardware.decode(packet)
        self._silent = 0 if frames else self._silent + 1
        if self._silent > TRIAL_PACKETS:
            raise TimeoutError(0, "It gave no frames")
        if self._colours:
            for frame in frames:
                frame.colorspace, frame.color_range = self._colours
        return frames

    def _end_trial(self, theirs: Any, ours: Any, was_upright: bool) -> None:
        is_alike = was_upright and theirs.shape == ours.shape
        if is_alike and np.abs(theirs - ours).mean() <= SAME_LEVELS:
            self._expected, self._needs_key, self.name = None, True, self._hardware.name
        else:
            self._give_up(self._hardware.name, "gave another picture")

    def _give_up(self, name: str, reason: str) -> None:
        self._hardware, self.name = None, f"{SOFTWARE}, because {name} {reason}"

    def _in_software(self, packet: Any) -> list[Any]:
        if packet.size and not self._is_needed(packet):
            self._needs_key = True
            return []
        if self._needs_key:
            self._needs_key = False
            self._software.flush_buffers()
        has_spare = self._demand()[0] * self._rate > _MOST_B_FRAMES
        self._software.skip_frame = "NONREF" if has_spare else "DEFAULT"
        frames: list[Any] = self._software.decode(packet)
        return frames

    def _is_needed(self, packet: Any) -> bool:
        """Where key frames come as often as frames are taken, only the last before each is needed.

        Not so with B-frames, for which the decoder would hold each key frame until the next.
        """
        self._since_key += 1
        if packet.is_keyframe:
            if self._since_key < math.inf:
                self._longest_group = max(self._longest_group, self._since_key)
            self._since_key = 0
        gap, (period, due) = self._longest_group / self._rate, self._demand()
        if 0 < gap <= period and not self._software.has_b_frames:
            return bool(packet.is_keyframe) and time.monotonic() + gap >= due
        return packet.is_keyframe or not self._needs_key


def open_decoder(name: str) -> Any:
    return av.CodecContext.create(name, "r")


def _thumbnail(decoded: Any) -> Any:
    return as_rgb(as_frame(decoded), _THUMBNAIL).astype(np.int16)
