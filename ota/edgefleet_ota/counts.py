"""What a device reports of its cameras: their state, and their rules' counts by the minute."""

from typing import Annotated

import msgspec

from edgefleet_ota.formats import Name
from edgefleet_ota.messages import Text, Word
from edgefleet_ota.settings.values import MAX_CAMERAS
from edgefleet_targets.tracking.scene import MAX_RULES

MINUTE = 60
MAX_MINUTES = 30  # In one series, so that it fits a packet with any rules.
MAX_A_MINUTE = 100_000
MAX_SERIES = 256

Moment = Annotated[float, msgspec.Meta(ge=-(10**12), le=10**12)]  # By the device's clock.
Pixels = Annotated[int, msgspec.Meta(ge=0, le=2**16)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=MINUTE)]
Tally = Annotated[int, msgspec.Meta(ge=0, le=MAX_A_MINUTE)]
Tallies = Annotated[tuple[Tally, ...], msgspec.Meta(max_length=MAX_MINUTES)]


class CameraState(msgspec.Struct, frozen=True, omit_defaults=True):
    problem: Text | None = None  # Why it gives no results.
    fps: Annotated[float, msgspec.Meta(ge=0, le=10**6)] = 0
    width: Pixels = 0
    height: Pixels = 0
    decoder: Text = ""
    warning: Text | None = None  # Why a rule has nothing to count.


class RuleCounts(msgspec.Struct, frozen=True, array_like=True):
    setup: Word  # A digest of the settings that bear on its counts. Only like compares with like.
    # By direction, or by type of event: one number a minute, without the zeros at the end.
    kinds: Annotated[dict[Name, Tallies], msgspec.Meta(max_length=4)]


class Series(msgspec.Struct, frozen=True):
    """One camera under one release, over minutes that follow each other."""

    camera: Name
    model: Name
    version: Name
    start: Moment  # Of the first minute.
    watched: Annotated[tuple[Seconds, ...], msgspec.Meta(min_length=1, max_length=MAX_MINUTES)]
    rules: Annotated[dict[Name, RuleCounts], msgspec.Meta(max_length=MAX_RULES)]

    @property
    def end(self) -> float:
        return self.start + MINUTE * len(self.watched)


class CameraReport(msgspec.Struct, frozen=True, tag="cameras", omit_defaults=True):
    """The counts since the last report. A minute may come in several, which add up."""

    clock: Moment  # When it was made.
    states: Annotated[dict[Name, CameraState], msgspec.Meta(max_length=MAX_CAMERAS)] = {}
    series: Annotated[tuple[Series, ...], msgspec.Meta(max_length=MAX_SERIES)] = ()
