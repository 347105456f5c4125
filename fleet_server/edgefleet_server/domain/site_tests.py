"""What devices found on their own labelled samples, site by site, and where a release is held."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import msgspec

from edgefleet_ota.comparison import Comparison, SiteResult, SiteVerdict
from edgefleet_ota.comparison.scores import NOISE
from edgefleet_ota.comparison.sites import SiteScores, Tally, result, summed, verdicts

OVERRIDE = "To send it there anyway, start a rollout with --accept-changes."


class Hold(msgspec.Struct, frozen=True):
    """Why a rollout leaves out one site."""

    reason: str
    on_devices: bool = False  # They found it, so those that had switched go back.
    spared: tuple[str, ...] = ()  # Versions that it is no worse than there, and may replace.

    def stops(self, serving: str | None, version: str) -> bool:
        return serving not in self.spared and (self.on_devices or serving != version)


class DeviceTest(NamedTuple):
    site: str
    target: str
    old: str
    tally: Tally
    refused: bool = False
    excused: bool = False  # An operator has resumed the rollout since.
    vouches: bool = False  # It switched on the strength of its samples.


class Witness(NamedTuple):
    """A device with labelled samples that has yet to try the release."""

    name: str
    wave: int


@dataclass(frozen=True)
class SiteTests:
    tests: Sequence[DeviceTest] = ()
    least: float = NOISE  # The smallest loss that counts.
    held: Mapping[str, Hold] = field(default_factory=dict)
    # These two are looked for only once a site is worse.
    witnesses: Sequence[Witness] = ()
    has_others: bool = True  # Some device elsewhere has the release, or is to get it.

    @cached_property
    def tallies(self) -> dict[str, Tally]:
        by_site = defaultdict(list)
        for test in self.tests:
            by_site[test.site].append(test.tally)
        return {site: summed(it) for site, it in sorted(by_site.items())}

    @cached_property
    def verdicts(self) -> dict[str, SiteVerdict]:
        """A device's refusal stands for its site, unless the others there outweigh it."""
        refusing = {it.site for it in self.tests if it.refused and self.tallies[it.site].gain < 0}
        held = {site for site, it in self.held.items() if it.on_devices} & self.tallies.keys()
        return verdicts(self.tallies, self.least) | dict.fromkeys(refusing | held, "worse")

    @cached_property
    def worse(self) -> set[str]:
        return {site for site, it in self.verdicts.items() if it == "worse"}

    @property
    def no_worse(self) -> set[str]:
        return {site for site, it in self.verdicts.items() if it in ("better", "no worse")}

    @property
    def results(self) -> list[SiteResult]:
        return [
            result(SiteScores(site, tally), self.verdicts[site], on_devices=True)
            for site, tally in self.tallies.items()
        ]

    @property
    def new_holds(self) -> dict[str, Hold]:
        news = self.worse - self.held.keys()
        return {it.site: Hold(_reason(it), True) for it in self.results if it.site in news}


def hold_on(held: Mapping[str, Hold], site: str, name: str) -> Hold | None:
    """Finds a device's hold. Samples that it sent before it had a site are under its name."""
    own = held.get(name)
    return held.get(site) or (own if own and not own.on_devices else None)


def holds_from(comparisons: Sequence[Comparison]) -> dict[str, Hold]:
    """Finds the sites where the server's samples show a release to be worse."""
    reasons, spared = dict[str, str](), defaultdict[str, list[str]](list)
    for found in comparisons:
        for it in found.sites:
            if it.verdict == "worse":
                reasons.setdefault(it.site, _reason(it, f"version {found.old}"))
            else:
                spared[it.site].append(found.old)
    return {site: Hold(why, spared=tuple(spared[site])) for site, why in reasons.items()}


def _reason(found: SiteResult, old: str = "the old release") -> str:
    whose = "its devices' own" if found.on_devices else "its"
    return (
        f"It is held at {found.site}: on {found.samples} of {whose} labelled samples it is "
        f"{found.new:.1%} right, against {found.old:.1%} for {old}. {OVERRIDE}"
    )
