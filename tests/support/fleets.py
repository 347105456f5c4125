"""Seeded make-believe fleets, on which the real judge decides whole rollouts in moments.

The noise is meant to be that of real sites. None of it was measured on one.
"""

import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from edgefleet_ota.telemetry import BUCKETS_PER_DOUBLING
from edgefleet_server.domain.plan import Plan
from edgefleet_server.domain.states import Step
from edgefleet_server.domain.stats import Stats, merged
from edgefleet_server.rollouts import waves
from edgefleet_server.rollouts.evidence import SILENT_SECONDS
from edgefleet_server.rollouts.gates.cohort import Observed
from edgefleet_server.rollouts.judge import Action, judge

FAULTS = ("slow on one target", "5% errors", "collapsed", "late crash", "silence")
TARGETS = {"arm-cpu": 60, "intel-npu": 8, "jetson": 4}  # With the usual milliseconds.
SIZES = (3, 10, 30, 100)
STEP_SECONDS, PAST_STEPS, PATIENCE_STEPS, CLASSES = 60, 30, 240, 6


@dataclass
class Box:
    """One device. Sites differ in speed, traffic, errors and what they see."""

    name: str
    target: str
    chance: np.random.Generator
    wave: int = 0
    step: Step = Step.PENDING
    switched: int = 0
    away_until: int = -1
    last_seen: int = 0
    stats: dict = field(default_factory=lambda: dict.fromkeys(("past", "old", "new"), Stats()))

    def __post_init__(self):
        chance = self.chance
        self.milliseconds = TARGETS[self.target] * chance.lognormal(0, 0.3)
        self.spread = chance.uniform(0.05, 0.25)
        self.rate = max(10, 60 * chance.lognormal(0, 0.8))  # A minute.
        self.errors = min(0.01, 0.001 * chance.lognormal(0, 1))
        self.mix = 0.9 * chance.dirichlet([0.6] * CLASSES) + 0.1 / CLASSES
        self.sureness = chance.uniform(0.65, 0.9)

    def report(self, weather, release):
        """A minute's traffic. It comes in bursts, and now and then a neighbour halves the speed."""
        chance = self.chance
        count = max(1, chance.poisson(self.rate * chance.lognormal(0, 0.3)))
        load = weather * chance.lognormal(0, 0.05) * (2 if chance.random() < 0.02 else 1)
        errors = chance.binomial(count, self.errors + release.errors)
        usual = self.milliseconds * load * release.slowdown.get(self.target, 1)
        times = usual * chance.lognormal(0, self.spread, count - errors)
        latency = Counter(
            np.rint(np.log2(times * 1000) * BUCKETS_PER_DOUBLING).astype(int).tolist()
        )
        mix = chance.dirichlet(20 * self.mix)
        classes = (
            {0: count}
            if release.collapsed
            else dict(enumerate(chance.multinomial(count, mix).tolist()))
        )
        scores = chance.normal(
            self.sureness + release.sureness + chance.normal(0, 0.03), 0.1, count
        )
        return Stats(
            periods=1,
            requests=int(count),
            errors=int(errors),
            model_latency=latency,
            memory_bytes=int(1e8 * chance.uniform(0.95, 1.1)),
            summarised=int(count),
            classes={index: int(n) for index, n in classes.items() if n},
            confidence=Counter((scores * 10).clip(0, 9).astype(int).tolist()),
        )


@dataclass
class Release:
    slowdown: dict = field(default_factory=dict)
    errors: float = 0
    collapsed: bool = False
    sureness: float = 0


def rehearse(seed, fault=None):
    """How it ended ("completed", "halted" or "waiting"), in which wave, and the last sentence."""
    chance, plan = np.random.default_rng(seed), Plan()
    kinds = list(TARGETS)[: chance.integers(1, 4)]
    fleet = [Box(str(n), kinds[n % len(kinds)], chance) for n in range(SIZES[seed % len(SIZES)])]
    placed = waves.divide(
        [waves.Candidate(it.name, it.target, True) for it in fleet], plan.waves, str(seed)
    )
    # Even a good release is a little slower or faster, and more or less sure.
    new = Release(
        {kind: chance.uniform(0.85, 1.15) for kind in kinds}, sureness=chance.normal(0, 0.03)
    )
    new.slowdown |= {kinds[-1]: 2} if fault == "slow on one target" else {}
    new.errors, new.collapsed = 0.05 * (fault == "5% errors"), fault == "collapsed"
    for box in fleet:
        box.wave = placed[box.name]
        box.stats["past"] = merged(box.report(1, Release()) for _ in range(PAST_STEPS))

    wave, began, soaking, phase = 0, 0, None, chance.uniform(0, 2 * math.pi)
    for now in range(PATIENCE_STEPS):
        weather = math.exp(0.1 * (math.sin(phase + now / 30) - math.sin(phase)))  # Heat, for all.
        seen = [_live(box, now, wave, began, weather, new, fault) for box in fleet]
        soaked = (now - (now if soaking is None else soaking)) * STEP_SECONDS
        ruling = judge(plan, seen, wave, last=wave == max(placed.values()), soaked=soaked)
        for name in ruling.brought_forward:
            fleet[int(name)].wave, soaking = wave, None
        if ruling.action is Action.HALT:
            return "halted", wave, ruling.sentence
        if ruling.action is Action.PASS and wave == max(placed.values()):
            return "completed", wave, ruling.sentence
        if ruling.action is Action.PASS:
            wave, began, soaking = wave + 1, now, None
        elif ruling.action is Action.SOAK and soaking is None:
            soaking = now
    return "waiting", wave, ruling.sentence


def _live(box, now, wave, began, weather, new, fault):
    chance = box.chance
    if now > box.away_until and chance.random() < 0.001:  # A power cut, so about 2% are away.
        box.away_until = now + chance.integers(2, 40)
    if fault == "silence" and box.step is Step.UPDATED and now > box.switched:
        box.away_until = PATIENCE_STEPS
    if online := now > box.away_until:
        box.last_seen = now
        if box.step is Step.PENDING and box.wave <= wave:
            # One install in 5,000 fails for reasons of the device's own.
            box.step, box.switched = Step.FAILED if chance.random() < 2e-4 else Step.UPDATED, now
        elif (
            fault == "late crash"
            and box.step is Step.UPDATED
            and now - box.switched >= chance.integers(3, 9)
        ):
            box.step = Step.FAILED
        side, release = ("new", new) if box.step is Step.UPDATED else ("old", Release())
        box.stats[side] = merged([box.stats[side], box.report(weather, release)])
    spoke = box.last_seen >= began
    silent = spoke and (now - box.last_seen) * STEP_SECONDS > SILENT_SECONDS
    return Observed(
        box.name, box.target, box.wave, box.step, online, "", silent, spoke, **box.stats
    )
