"""Old against new at each site, from counts of how right each was on that site's samples. No I/O.

Among many sites, one will look worse by chance. So the sites are tested together, by Holm's method:
a release that is no worse anywhere is called worse somewhere at most one time in 40.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated

import msgspec
from msgspec.structs import replace

from edgefleet_ota.comparison import FEWEST_SAMPLES, Check, Comparison, Ids, SiteResult, SiteVerdict
from edgefleet_ota.comparison.scores import (
    FEWEST_GAINED,
    MOST_LOST,
    NO_SCORE,
    NOISE,
    SIGNIFICANT,
    Rights,
)
from edgefleet_ota.formats import Count

CHANCE = 0.025
MOST_SITES = 1000
MOST_EXACT = 500  # Changed samples. Beyond them, the normal curve is as good.
ROUNDING = 0.01


class Tally(msgspec.Struct, frozen=True):
    """Sums over labelled samples, on each of which a release is right from 0 to 1."""

    samples: Count = 0
    old_right: float = 0
    new_right: float = 0
    squares: float = 0  # Of the differences.
    better: Count = 0
    worse: Count = 0

    @classmethod
    def of(cls, rights: Sequence[Rights]) -> "Tally":
        gains = [new - old for old, new in rights]
        old, new = (math.fsum(it[side] for it in rights) for side in (0, 1))
        changed = sum(it > 0 for it in gains), sum(it < 0 for it in gains)
        return cls(len(rights), old, new, math.fsum(it * it for it in gains), *changed)

    @property
    def is_possible(self) -> bool:
        sums, changed = (self.old_right, self.new_right), self.better + self.worse
        return (
            self.samples >= max(changed, 1)
            and all(0 <= it <= self.samples + ROUNDING for it in sums)
            and 0 <= self.squares <= changed + ROUNDING
        )

    @property
    def gain(self) -> float:
        return (self.new_right - self.old_right) / self.samples

    @property
    def interval(self) -> tuple[float, float]:
        """The gain's 95% interval, by Agresti and Min. It is wide even if few samples all agree."""
        count, total = self.samples + 2, self.new_right - self.old_right
        half = SIGNIFICANT * math.sqrt(max(self.squares + 1 - total**2 / count, 0))
        return max((total - half) / count, -1), min((total + half) / count, 1)

    @property
    def is_no_worse(self) -> bool:
        is_small = self.gain >= -NOISE or self.interval[0] > -MOST_LOST
        return self.samples >= FEWEST_SAMPLES and is_small

    def chance_of(self, direction: int) -> float:
        """How often two equal releases would differ so far, upwards for 1 or downwards for -1."""
        changed = self.better + self.worse
        if changed <= MOST_EXACT and self.squares > changed - ROUNDING:  # Each is right or wrong.
            least = self.better if direction > 0 else self.worse
            return sum(math.comb(changed, it) for it in range(least, changed + 1)) / (1 << changed)
        total = direction * (self.new_right - self.old_right)
        normal = math.erfc(total / math.sqrt(2 * max(self.squares, 1e-9))) / 2
        return max(normal, 0.5**changed)


class SiteScores(msgspec.Struct, frozen=True):
    site: Annotated[str, msgspec.Meta(max_length=256)]
    tally: Tally
    gained: Ids = ()  # The samples that changed most, by id.
    lost: Ids = ()
    hidden: Count = 0  # Samples of which the device hid parts.


class FieldScores(msgspec.Struct, frozen=True):
    """What running two releases on the server's labelled samples showed. It holds no answer."""

    digest: Annotated[str, msgspec.Meta(max_length=64)]  # Of the samples and their labels.
    overall: Check
    vouches: bool  # The samples are a fair test, and the release passed it.
    sites: Annotated[tuple[SiteScores, ...], msgspec.Meta(max_length=MOST_SITES)]


def summed(tallies: Iterable[Tally]) -> Tally:
    return Tally(*map(sum, zip(*map(msgspec.structs.astuple, tallies), strict=True)))


def verdicts(tallies: Mapping[str, Tally], least: float = NOISE) -> dict[str, SiteVerdict]:
    """Judges each site. A change of under `least` is none, however sure."""
    found: dict[str, SiteVerdict] = {
        site: "no worse" if it.is_no_worse else "unclear" for site, it in tallies.items()
    }
    found |= dict.fromkeys(_significant(tallies, 1, least), "better")
    return found | dict.fromkeys(_significant(tallies, -1, least), "worse")


def result(scores: SiteScores, verdict: SiteVerdict, *, on_devices: bool = False) -> SiteResult:
    tally = scores.tally
    low, high = tally.interval
    return SiteResult(
        site=scores.site,
        on_devices=on_devices,
        verdict=verdict,
        samples=tally.samples,
        old=round(tally.old_right / tally.samples, 4),
        new=round(tally.new_right / tally.samples, 4),
        interval=(round(min(low, tally.gain), 4), round(max(high, tally.gain), 4)),
        better=tally.better,
        worse=tally.worse,
        gained=scores.gained,
        lost=scores.lost,
        hidden=scores.hidden,
    )


def with_field(found: Comparison, field: FieldScores | None) -> Comparison:
    """Adds what the samples from the field show. They can refuse a release, or vouch for it."""
    if field is None:
        return found
    judged = verdicts({it.site: it.tally for it in field.sites})
    said_nothing = [it for it in found.checks if it.subject == "score" and it.sentence == NO_SCORE]
    checks = [it for it in found.checks if it not in said_nothing]
    whole = summed(it.tally for it in field.sites)
    if field.vouches and whole.new_right - whole.old_right >= FEWEST_GAINED:
        checks = list(map(_overruled, checks))
    found = replace(found, checks=(*checks[:63], field.overall))
    return replace(
        found,
        settled_by_labels=(found.settled_by_labels or field.vouches) and not found.faults,
        sites=tuple(result(it, judged[it.site]) for it in field.sites),
        field_digest=field.digest,
    )


def _overruled(check: Check) -> Check:
    """Labels that show a release to be better outweigh its disagreement with the old one."""
    if (check.subject, check.outcome) != ("answers", "fail"):
        return check
    said = "It answers otherwise than the old release, and the labels show it to be better."
    return Check("answers", "not judged", said)


def _significant(tallies: Mapping[str, Tally], direction: int, least: float) -> list[str]:
    """Sites where too few samples changed to ever count do not raise the bar for the others."""
    testable = {site: it for site, it in tallies.items() if 0.5 ** (it.better + it.worse) <= CHANCE}
    ranked = sorted((it.chance_of(direction), site) for site, it in testable.items())
    found = []
    for place, (chance, site) in enumerate(ranked):
        if chance > CHANCE / (len(ranked) - place):
            break
        found.append(site)
    return [site for site in found if direction * tallies[site].gain > least]
