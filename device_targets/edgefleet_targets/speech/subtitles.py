"""A transcript as a file of subtitles."""

import html
import re
from collections.abc import Sequence

from edgefleet_targets.speech.spec import Segment


def as_srt(segments: Sequence[Segment]) -> str:
    cues = enumerate(segments, 1)
    return "".join(f"{number}\n{_times(it, ',')}\n{_line(it)}\n\n" for number, it in cues)


def as_vtt(segments: Sequence[Segment]) -> str:
    cues = (f"{_times(it, '.')}\n{html.escape(_line(it), quote=False)}\n\n" for it in segments)
    return "WEBVTT\n\n" + "".join(cues)


def _line(segment: Segment) -> str:
    """A blank line or an arrow would begin another cue."""
    return re.sub("-{2,}>", "->", " ".join(segment.text.split()))


def _times(segment: Segment, point: str) -> str:
    ends = (round(1000 * it) for it in (segment.start, segment.end))
    return " --> ".join(
        f"{it // 3_600_000:02}:{it // 60_000 % 60:02}:{it // 1000 % 60:02}{point}{it % 1000:03}"
        for it in ends
    )
