"""How a device reports the speed of a release's artifacts, and when one counts as faster."""

from typing import Annotated

import msgspec

from edgefleet_ota.assignment import Threads
from edgefleet_ota.formats import Count, Name
from edgefleet_ota.messages import Word

# A gain under either of these is not worth a download or a new worker.
MARGIN, MARGIN_MS = 0.1, 0.5
MAX_FIGURES = 32

Milliseconds = Annotated[float, msgspec.Meta(gt=0, le=10**7)]


class Figure(msgspec.Struct, frozen=True):
    """The time for one input, with its preparation, of one artifact on some threads."""

    target: Word
    threads: Threads  # 0 is the device's setting, or else the runtime's choice.
    ms: Milliseconds  # The median,
    low_ms: Milliseconds  # and the quartiles.
    high_ms: Milliseconds
    runs: Count
    memory_bytes: Count

    def beats(self, other: "Figure") -> bool:
        """Whether it is faster by the margins, and by more than the runs of both varied."""
        gain = other.ms - self.ms
        return gain >= max(MARGIN * other.ms, MARGIN_MS) and self.high_ms < other.low_ms


class Timing(msgspec.Struct, frozen=True, tag="timing", kw_only=True):
    """A device's answer to a request for one."""

    model: Name
    version: Name
    number: Count  # Of the request.
    figures: Annotated[tuple[Figure, ...], msgspec.Meta(max_length=MAX_FIGURES)] = ()
    # By target: why it was not timed.
    problems: Annotated[
        dict[Word, Annotated[str, msgspec.Meta(max_length=200)]], msgspec.Meta(max_length=8)
    ] = {}
    # The share of the processor that other work took meanwhile.
    busy: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0
