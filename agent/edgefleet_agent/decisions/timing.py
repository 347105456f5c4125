"""Decides what a device times and for how long, and makes figures of the runs.

Each contender takes turns with the worker that serves, and only the ratio of the two is kept. So a
processor that heats up or slows down meanwhile favours neither.
"""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from edgefleet_agent.decisions.lifecycle import ModelState
from edgefleet_ota.assignment import TimingRequest
from edgefleet_ota.messages import Installed
from edgefleet_ota.timing import Figure

FEWEST_PAIRS, MOST_PAIRS, ENOUGH_MS = 9, 40, 1500
HOPELESS, PAIRS_IF_HOPELESS = 3, 3  # Times as slow as what serves.
MOST_INTERRUPTIONS = 2  # By power cuts, or by trouble in serving. A contender may be their cause.


class Pair(NamedTuple):
    serving_ms: float
    contender_ms: float


class Runs(NamedTuple):
    """One artifact on some threads."""

    target: str
    threads: int
    memory_bytes: int
    pairs: Sequence[Pair]


def asked(model: ModelState, request: TimingRequest | None) -> ModelState:
    """Interruptions count against one request, and not against the next."""
    if request == model.timing:
        return model
    return replace(model, timing=request, timing_interruptions=0)


def is_due(model: ModelState) -> bool:
    request, current = model.timing, model.current
    if request is None or current is None or model.is_updating:
        return False
    return request.number != model.timed and request.version == current.version


def contenders(model: ModelState) -> list[Installed]:
    if (request := model.timing) is None:
        return []
    return [Installed(request.version, it.target, it.manifest) for it in request.choices]


def thread_counts(cores: int, setting: int) -> list[int]:
    """The runtime's choice, all cores, half, which may be the fast ones, and one."""
    if setting or cores == 1:
        return [setting]
    return list(dict.fromkeys([0, cores, cores // 2, 1]))


def has_enough(pairs: Sequence[Pair]) -> bool:
    if len(pairs) >= PAIRS_IF_HOPELESS and all(b > HOPELESS * a for a, b in pairs):
        return True
    is_long = sum(map(sum, pairs)) >= ENOUGH_MS
    return len(pairs) >= (FEWEST_PAIRS if is_long else MOST_PAIRS)


def figures(serving: Runs, others: Sequence[Runs]) -> list[Figure]:
    """The worker that serves comes first. Its own pairs are two runs of itself."""
    usual = statistics.median(it.serving_ms for runs in (serving, *others) for it in runs.pairs)

    def figure(runs: Runs) -> Figure:
        ratios = [it.contender_ms / it.serving_ms for it in runs.pairs]
        quartiles = statistics.quantiles(ratios, method="inclusive")
        scale = usual / quartiles[1] if runs is serving else usual
        low, median, high = (max(round(scale * it, 3), 0.001) for it in quartiles)
        return Figure(runs.target, runs.threads, median, low, high, len(ratios), runs.memory_bytes)

    return list(map(figure, (serving, *others)))


def ended(model: ModelState, number: int, found: Sequence[Figure]) -> ModelState:
    """The request is answered. The files of what was faster stay, as an order may follow."""
    faster = {it.target for it in found if it.beats(found[0])}
    kept = tuple(it for it in contenders(model) if it.target in faster)
    return replace(model, timed=number, timing_interruptions=0, faster=kept)
