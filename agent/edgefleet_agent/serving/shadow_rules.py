"""Judges a candidate by how it has compared with the release that answers. No I/O."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import msgspec

from edgefleet_agent.serving.wire import Answer
from edgefleet_ota.assignment import Order
from edgefleet_ota.comparison import ACCEPT, FEWEST_SAMPLES, FLOOR, is_under
from edgefleet_ota.comparison.scores import (
    FEWEST_GAINED,
    Rights,
    check_at_thresholds,
    check_rightness,
)
from edgefleet_ota.messages import Agreement, Problem, SiteScore

MOST_WHILE_LABELS_COME = 1000
# Labels that are posted only for the old release's mistakes would flatter any other. So they must
# cover the first share of the inputs, or the old release must be right on the second share of them.
COVERED, SOME_RIGHT = 0.8, 0.25
MOST_ALIKE = (
    0.9  # Samples that nearly all have one truth cannot vouch: a collapsed model fits them.
)


class SiteResult(NamedTuple):
    """What the device's own labelled samples show."""

    score: SiteScore | None = None
    fault: Problem | None = None
    vouches: bool = False
    explains: bool = False  # They also show it right where the old release is wrong.


@dataclass(frozen=True)
class ShadowRules:
    floor: float | None  # None if callers' inputs play no part.
    needed: int  # Inputs to wait for.
    strict: bool  # The operator named the floor, so labels do not overrule it.
    judge: bool  # Whether the worker looks for faults besides.
    vouched: bool = False  # The builder's labels overrule agreement.
    on_site: SiteResult = field(default_factory=SiteResult)
    tests_samples: bool = False  # The device's own labelled ones.
    accept_size: bool = False
    has_truths: bool = True  # A generator's next tokens have none.

    def after(self, on_site: SiteResult) -> "ShadowRules":
        """Samples that vouch for a release stand in for live inputs, so it waits for none.

        They excuse its disagreeing only if they show some of that. Samples on which both releases
        are alike say nothing of the inputs on which they differ.
        """
        if not on_site.vouches or self.strict:
            return replace(self, on_site=on_site)
        return replace(self, on_site=on_site, vouched=self.vouched or on_site.explains, needed=0)


# For another artifact of the release that serves. No rollout waits for it, so it waits for nothing.
FOR_A_MOVE = ShadowRules(FLOOR, needed=0, strict=False, judge=True, tests_samples=True)


def shadow_rules(order: Order, serving: str) -> ShadowRules | None:
    """How an order says to compare its release with `serving`. None if it says not to."""
    compare = order.compare if order.compare and serving not in order.compare.exempt else None
    vouched = compare is not None and serving in compare.vouched
    judge, tests = compare is not None and serving not in compare.mended, compare is not None
    accept_size = compare is not None and compare.accept_size
    rules = ShadowRules(
        None, 0, False, judge, vouched, tests_samples=tests, accept_size=accept_size
    )
    if shadow := order.shadow:
        return replace(rules, floor=shadow.min_agreement, needed=shadow.samples, strict=True)
    if compare and judge:
        return replace(rules, floor=compare.floor, needed=compare.samples)
    return rules if tests else None


@dataclass(frozen=True)
class Evidence:
    offered: int = 0
    compared: int = 0  # Inputs that were evidence,
    total: float = 0.0  # and the sum of their agreement.
    fault: Problem | None = None  # That the worker has found in the answers.
    in_doubt: bool = False
    labels: Mapping[str, tuple[str, str]] = field(default_factory=dict)  # Old and new, by id.

    @property
    def mean(self) -> float:
        return self.total / max(self.compared, 1)

    def adding(self, prediction: str, found: Answer) -> "Evidence":
        if found.agreement is None:
            return replace(self, offered=self.offered + 1)
        return Evidence(
            self.offered + 1,
            self.compared + 1,
            self.total + found.agreement,
            self.fault or found.fault,
            found.in_doubt,
            {**self.labels, prediction: found.labels} if found.labels else self.labels,
        )


@dataclass(frozen=True)
class Verdict:
    agreement: Agreement
    passed: bool = False
    fault: Problem | None = None  # With neither, more inputs must settle it.


def judge_candidate(rules: ShadowRules, seen: Evidence, true_labels: Mapping[str, str]) -> Verdict:
    """Passes or fails a candidate, or waits. `true_labels` are by prediction id."""
    verdict, on_site = _judge_on_inputs(rules, seen, true_labels), rules.on_site
    is_vouched = on_site.vouches and not (rules.strict or verdict.fault)
    settled = verdict.agreement.settled_by_labels or is_vouched
    agreement = msgspec.structs.replace(
        verdict.agreement, settled_by_labels=settled, on_site=on_site.score
    )
    return replace(verdict, agreement=agreement)


def judge_on_site(
    old_version: str,
    thresholds: tuple[float, float],
    served: Sequence[Rights],
    at_stricter: Sequence[Rights],
    truths: Sequence[Hashable],
) -> SiteResult:
    check, rights = check_at_thresholds(
        thresholds, lambda least: at_stricter if least else served, "samples of this device's"
    )
    old, new = (sum(side) for side in zip(*rights, strict=True))
    gains = [b - a for a, b in rights]
    score = SiteScore(
        old_version,
        len(rights),
        round(old, 3),
        round(new, 3),
        squares=round(sum(it * it for it in gains), 3),
        better=sum(it > 0 for it in gains),
        worse=sum(it < 0 for it in gains),
    )
    if check.outcome == "fail":
        return SiteResult(score, Problem("worse", f"{check.sentence} {ACCEPT}"))
    is_varied = max(Counter(truths).values()) <= MOST_ALIKE * len(truths)
    is_fair = min(old, new) >= SOME_RIGHT * len(rights)
    vouches = check.outcome == "pass" and is_varied and is_fair
    explains = vouches and sum(it for it in gains if it > 0) >= FEWEST_GAINED
    return SiteResult(score, vouches=vouches, explains=explains)


def _judge_on_inputs(rules: ShadowRules, seen: Evidence, true_labels: Mapping[str, str]) -> Verdict:
    excused = rules.vouched and not rules.strict
    fault = seen.fault or (None if excused else _disagreement(rules, seen))
    enough = (seen.offered if excused else seen.compared) >= rules.needed
    needed = min(rules.needed, seen.compared) if enough else rules.needed
    if enough and rules.needed and seen.in_doubt and not (rules.strict or fault):
        enough, needed = False, seen.compared + 1
    agreement = Agreement(seen.compared, needed, round(seen.mean, 4))
    if true_labels and seen.labels and not rules.strict:
        rights = [
            [float(label.casefold() == true_labels[key].casefold()) for label in labels]
            for key, labels in seen.labels.items()
            if key in true_labels
        ]
        old, new = ([it[side] for it in rights] for side in (0, 1))
        check = check_rightness(old, new, "inputs") if rights else None
        if check and check.outcome == "fail":
            return Verdict(agreement, fault=Problem("worse", f"{check.sentence} {ACCEPT}"))
        is_fair = len(rights) >= COVERED * seen.compared or sum(old) >= SOME_RIGHT * len(rights)
        is_right = sum(new) >= SOME_RIGHT * len(rights)
        if check and check.outcome == "pass" and enough and is_fair and is_right:
            return Verdict(Agreement(seen.compared, needed, agreement.mean, True), True)
        if fault and rules.needed and 0 < seen.compared < MOST_WHILE_LABELS_COME:
            return Verdict(Agreement(seen.compared, MOST_WHILE_LABELS_COME, agreement.mean))
    return Verdict(agreement, enough and not fault, fault)


def _disagreement(rules: ShadowRules, seen: Evidence) -> Problem | None:
    """Reports low agreement, as soon as the remaining inputs could no longer save it."""
    if rules.floor is None or not seen.compared:
        return None
    inputs = max(rules.needed, seen.compared)
    at_best = (seen.total + inputs - seen.compared) / inputs + 1e-9
    if rules.strict:
        is_low = at_best < rules.floor
    else:
        is_low = is_under(rules.floor, at_best, inputs, surely=rules.needed < FEWEST_SAMPLES)
    said = (
        f"Its agreement with the old release was {seen.mean:.0%} over {seen.compared} live "
        f"inputs, and {rules.floor:.0%} is needed."
    )
    labels = " Labels would settle it." if rules.has_truths else ""
    advice = "" if rules.strict else f"{labels} {ACCEPT}"
    return Problem("disagrees", said + advice) if is_low else None
