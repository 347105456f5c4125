"""Reads a video file, or a span of one, as pictures without labels."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
from PIL import Image

from edgefleet_builder.data.samples import Dataset, Sample, file_sample
from edgefleet_builder.spec import locate
from edgefleet_common.errors import InputError
from edgefleet_targets.preprocess.frames import MAX_PIXELS
from edgefleet_targets.preprocess.video import upright_rgb

SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".ts", ".mts")
MOST_A_SECOND, MOST_FRAMES = 5, 2000
# Left to itself, FFmpeg would follow a playlist to other files and addresses.
OPTIONS = {"format_whitelist": "mov,matroska,avi,mpegts", "protocol_whitelist": "none"}
SPAN = re.compile(r"t=(\d{1,9}(?:\.\d+)?)?(?:, ?(\d{1,9}(?:\.\d+)?))?")  # As in a media fragment.


def read_video(written: str, folder: Path, role: str, scratch: Path) -> Dataset | None:
    """Reads `door.mp4`, or `door.mp4#t=10,70` in seconds. None if that names no video."""
    name, span = written.strip(), "t="
    if not name.lower().endswith(SUFFIXES):
        name, _, span = name.rpartition("#")
    if not name.lower().endswith(SUFFIXES):
        return None
    if (path := locate(name, folder, f"the {role} data")).is_dir():
        return None
    found = SPAN.fullmatch(span)
    if not found or (start := float(found[1] or 0)) >= (end := float(found[2] or math.inf)):
        raise InputError(f"{written!r} is no span of a video. Give seconds, as in {name}#t=10,70.")
    (kept := scratch / f"{role}-frames").mkdir()
    samples = []
    for number, (seconds, frame) in enumerate(_frames(path, start, end)):
        file = kept / f"{number}.jpg"
        Image.fromarray(upright_rgb(frame)).save(file, quality=95, subsampling=0)
        samples.append(Sample(f"{path}#t={seconds:.2f}", file_sample(file).read))
    if not samples:
        raise InputError(f"{path} has no frame from {start:g} s on. Is it shorter than that?")
    return Dataset(path, samples)


def _frames(path: Path, start: float, end: float) -> Iterator[tuple[float, Any]]:
    """Yields frames that are spread evenly over the span, each with its time."""
    try:
        with path.open("rb") as file, av.open(file, "r", options=OPTIONS) as container:
            if not container.streams.video:
                raise InputError(f"{path} holds no video.")
            stream = container.streams.video[0]
            stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
            length = min(end, (container.duration or 0) / av.time_base) - start
            gap, rate = max(1 / MOST_A_SECOND, length / MOST_FRAMES), stream.guessed_rate or 25
            seconds, due, before, count = 0.0, start, None, 0
            for frame in container.decode(stream):
                if before is not None:  # In joined recordings, the stamps begin again.
                    step = (frame.time or 0) - before
                    seconds = round(seconds + (step if step > 0 else float(1 / rate)), 6)
                before = frame.time or 0
                if seconds >= end or count == MOST_FRAMES:
                    return
                if seconds >= due - 1e-3:
                    due, count = max(due + gap, seconds), count + 1
                    yield seconds, frame
    except (OSError, av.FFmpegError) as error:
        raise InputError(f"Cannot read {path} as a video: {error.strerror}.") from error
