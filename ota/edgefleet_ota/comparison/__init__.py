"""Compares a release with the one that it replaces. The builder, server and device share it.

Known answers show only that a device reproduces the builder, because both run the same spec. A
mistake in the spec shows against the earlier release: in its contract, or in its answers.
"""

import math
from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec

from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.formats import Count, Name
from edgefleet_targets.tasks import Predictions

# Without labels, a better architecture may agree with the old one less than a mistake does. So
# only what lies under this is refused for its agreement alone.
FLOOR = 0.6
FEWEST_SAMPLES = 20  # For a share to be judged.
ACCEPT = "If the change is meant, add --accept-changes."
ACCEPT_SIZE = (
    "If no caller of /v2 needs the old size, roll it out with --accept-size. "
    "Its answers are then still compared."
)

Pair = tuple[Predictions, Predictions]  # The old answer and the new.
Outcome = Literal["pass", "fail", "not judged"]
Subject = Literal["contract", "size", "spec", "score", "answers"]
SiteVerdict = Literal["better", "no worse", "unclear", "worse"]
MOST_IDS = 100
Ids = Annotated[
    tuple[Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{16}\Z")], ...],
    msgspec.Meta(max_length=MOST_IDS),
]


class ChangesError(EdgefleetError):
    """The release would break its callers or answer worse, and nobody has accepted that."""

    code = "changes_refused"


class Check(msgspec.Struct, frozen=True):
    subject: Subject
    outcome: Outcome
    sentence: Annotated[str, msgspec.Meta(max_length=4000)]


class SiteResult(msgspec.Struct, frozen=True, kw_only=True):
    """Old against new on one site's labelled samples. Shares run from 0 to 1."""

    site: str
    on_devices: bool  # The samples stayed there, and only counts came.
    verdict: SiteVerdict
    samples: Count
    old: float
    new: float
    interval: tuple[float, float]  # Of the new share less the old, at 95%.
    better: Count  # Samples.
    worse: Count
    gained: Ids
    lost: Ids
    hidden: Count  # Samples of which the device hid parts.


class Comparison(msgspec.Struct, frozen=True, kw_only=True):
    old: Name
    new: Name
    checks: Annotated[tuple[Check, ...], msgspec.Meta(max_length=64)]
    samples: Count = 0  # Of the user's, which both releases answered.
    agreement: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    settled_by_labels: bool = False  # They show that it is no worse, which overrules agreement.
    mends_labels: bool = False  # They show that its other order of labels is the right one.
    # On those samples. The gates allow for both.
    confidence_fall: Annotated[float, msgspec.Meta(ge=-1, le=1)] = 0
    detections_factor: Annotated[float, msgspec.Meta(gt=0)] = 1
    sites: tuple[SiteResult, ...] = ()  # On the server's samples from the field,
    field_digest: str | None = None  # which this hash pins.

    @property
    def objections(self) -> list[str]:
        return [check.sentence for check in self.checks if check.outcome == "fail"]

    @property
    def faults(self) -> list[str]:
        """The objections that remain once another input size is accepted."""
        return [it.sentence for it in self.checks if it.outcome == "fail" and it.subject != "size"]


def is_under(floor: float, mean: float, inputs: int, *, surely: bool = False) -> bool:
    """Whether a mean is under the floor, allowing for chance with few inputs or `surely`."""
    chance = 2 * math.sqrt(floor * (1 - floor) / inputs)
    return mean + chance * (surely or inputs < FEWEST_SAMPLES) < floor


def refusal(
    model: str, comparisons: Sequence[Comparison], *, accept_size: bool = False
) -> str | None:
    """Why the new release may not go out, or None if it may."""
    refused = [
        f"{model}:{it.new} may not replace {it.old}. {' '.join(reasons)}"
        for it in comparisons
        if (reasons := it.faults if accept_size else it.objections)
    ]
    advice = ACCEPT if any(it.faults for it in comparisons) else ACCEPT_SIZE
    return " ".join([*refused[:3], advice]) if refused else None
