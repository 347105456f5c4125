"""One target's devices in a rollout, and the arithmetic that the gates share."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from edgefleet_common.wording import name_some
from edgefleet_ota.comparison import Comparison
from edgefleet_ota.comparison.sites import summed
from edgefleet_ota.summary import FEWEST_IN_A_SUMMARY
from edgefleet_server.domain.doors import Door
from edgefleet_server.domain.plan import Compared, Finding, Outcome, Plan
from edgefleet_server.domain.site_tests import DeviceTest, SiteTests
from edgefleet_server.domain.states import Step
from edgefleet_server.domain.stats import Stats, merged

# The gates look again after every report. A likelihood ratio stays valid however often one looks:
# for a good release, it ever passes this with a chance of at most one in 2,000.
CONVINCING = math.log(2000)
MIN_CONTROLS = 2
ENOUGH_FOR_ANY_SIGNAL = 400  # Answers on one device: a summary even if 16 cameras share them.


@dataclass(frozen=True)
class Observed:
    """What the gates know of one device in a rollout."""

    name: str
    target: str
    wave: int
    step: str
    online: bool
    reason: str = ""
    silent: bool = False  # It spoke during this wave, and has been away for some minutes.
    spoke: bool = True  # During this wave.
    excused: bool = False  # An operator has accepted its failure.
    compared: Compared | None = None
    replaces: str | None = None  # The version that it had before.
    past: Stats = field(default_factory=Stats)  # On the old release, before the rollout,
    old: Stats = field(default_factory=Stats)  # and since it began.
    new: Stats = field(default_factory=Stats)
    was_on: str | None = None  # The target of the release that it had before.

    @property
    def is_compared(self) -> bool:
        """Whether it switched after it had compared enough of its callers' inputs."""
        return self.step == Step.UPDATED and self.compared is not None and self.compared.is_enough

    @property
    def is_stopped_by_samples(self) -> bool:
        return self.step == Step.FAILED and self.compared is not None and self.compared.by_samples

    @cached_property
    def before(self) -> Stats:
        return (
            merged([self.past, self.old]) if self.old.requests or self.old.labelled else self.past
        )


@dataclass(frozen=True)
class ReleaseFacts:
    """What the server knows of the release, before any device has run it."""

    labels: Sequence[str] = ()
    comparisons: Sequence[Comparison] = ()
    # By old version and target: how many times as large its files are, at the same precision.
    growth: Mapping[tuple[str, str], float] = field(default_factory=dict)
    timed: frozenset[str] = frozenset()  # The targets that a timing may have chosen.


@dataclass(frozen=True)
class Doors:
    """What the lines and zones of a rollout's devices have counted lately."""

    now: float
    updated: Sequence[Door]
    waiting: Sequence[Door]


NOTHING_KNOWN, NO_DOORS, NO_TESTS = ReleaseFacts(), Doors(0, (), ()), SiteTests()


@dataclass(frozen=True)
class Cohort:
    plan: Plan
    wave: int
    target: str
    members: Sequence[Observed]
    release: ReleaseFacts
    doors: Doors = NO_DOORS
    sites: SiteTests = NO_TESTS

    @cached_property
    def passed_tests(self) -> list[DeviceTest]:
        """The devices' tests on their own samples, at the sites where it is not worse."""
        ours = (it for it in self.sites.tests if it.target == self.target)
        return [it for it in ours if not it.refused and it.site not in self.sites.worse]

    @cached_property
    def is_vouched(self) -> bool:
        """Whether the devices' own samples stand in for traffic."""
        tests = self.passed_tests
        return any(it.vouches for it in tests) and summed(it.tally for it in tests).is_no_worse

    @property
    def min_samples(self) -> int:
        return 0 if self.is_vouched else self.plan.min_samples

    def is_excused(self, device: Observed) -> bool:
        """Whether its failure was accepted, or is one that the `accuracy` gate judges by site."""
        by_site = self.plan.gates.accuracy is not None and bool(self.sites.tests)
        return device.excused or (by_site and device.is_stopped_by_samples)

    @cached_property
    def comparison(self) -> Comparison | None:
        """The comparison with the release that most of these devices had."""
        replaced = Counter(it.replaces for it in self.members if it.replaces).most_common(1)
        found = (it for it in self.release.comparisons for old, _ in replaced if it.old == old)
        return next(found, None)

    @property
    def growth(self) -> float:
        """The factor by which a larger model may cost more, if labels show that it is no worse."""
        found = self.comparison
        if not (found and found.settled_by_labels):
            return 1
        return max(1, self.release.growth.get((found.old, self.target), 1))

    def not_judged(self, gate: str, why: str) -> Finding:
        return Finding(gate, self.target, "not judged", why)

    def lacking(self, gate: str, signal: str, has: Callable[[Stats], object]) -> Finding:
        """Answers for a gate whose signal no device has both before and after the switch."""
        earlier = [it for it in self.updated if has(it.before)]
        if not earlier:
            return self.not_judged(gate, f"There are no {signal} from before to compare with.")
        most = max(it.new.requests - it.new.errors for it in earlier)
        if most >= ENOUGH_FOR_ANY_SIGNAL:
            said = f"On {self.target} it gives no {signal}, and the old release did."
            return Finding(gate, self.target, "fail", said, samples=most)
        if self.min_samples < FEWEST_IN_A_SUMMARY:  # No more waiting is wanted.
            return self.not_judged(gate, f"It has had too few requests to give {signal}.")
        return Finding(gate, self.target, "wait", f"Waiting for {signal} on {self.target}.")

    @cached_property
    def updated(self) -> list[Observed]:
        return [it for it in self.members if it.step == Step.UPDATED]

    @cached_property
    def controls(self) -> list[Observed]:
        return [it for it in self.members if it.step == Step.PENDING]

    @cached_property
    def new(self) -> Stats:
        return merged(it.new for it in self.updated)

    def pairs(self, enough: Callable[[Stats], object]) -> list[tuple[Stats, Stats]]:
        """Returns the stats before and after, for each updated device that has enough of both."""
        return [(it.before, it.new) for it in self.updated if enough(it.before) and enough(it.new)]

    def trend(
        self, enough: Callable[[Stats], object], change: Callable[[Stats, Stats], float]
    ) -> float | None:
        """Returns the median change among the devices that are still on the old release."""
        changes = [
            change(it.past, it.old) for it in self.controls if enough(it.past) and enough(it.old)
        ]
        return statistics.median(changes) if len(changes) >= MIN_CONTROLS else None


def weigh(hits: float, trials: float, usual: float, bad: float) -> Outcome:
    """Runs Wald's sequential test of a rate. It passes while `usual` explains the hits better."""
    usual = min(max(usual, 1e-6), 0.99)
    bad = min(max(bad, usual * 1.001), 0.999)
    ratio = hits * math.log(bad / usual) + (trials - hits) * math.log((1 - bad) / (1 - usual))
    return "fail" if ratio > CONVINCING else "wait" if ratio > 0 else "pass"


def verdict(sentence: str, outcome: Outcome) -> str:
    return f"{sentence} More requests must settle it." if outcome == "wait" else sentence


def names(devices: Sequence[Observed]) -> str:
    """Names a few of the devices, and counts the rest. Those read as one row share two names."""
    some = list(dict.fromkeys(it.name for it in devices[:100]))
    return name_some(some, 3, total=len(devices))
