"""Sets an artifact's tolerances above its normal distances, and below those of faults.

Another processor rounds a few values the other way, and in a quantised model that grows into
noise as large as the quantisation's own. So the artifact also runs on faintly disturbed inputs,
and the limits leave a multiple of what was measured.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

import msgspec

from edgefleet_builder.errors import RefusedError
from edgefleet_builder.known_answers.cases import ALIKE, Case, shorten_answer, sketches
from edgefleet_builder.known_answers.faults import faulty_inputs, misreadings, noisy_input
from edgefleet_common.errors import ModelError
from edgefleet_ota.known_answers import KnownAnswer, KnownAnswers, output_distance
from edgefleet_targets.inputs import Prepared
from edgefleet_targets.pipeline import Pipeline
from edgefleet_targets.tasks import Predictions

MISSED = 0.7  # A case that the artifact misses by this much could not tell it from a faulty one.
WIDE_FACTOR, NARROW_FACTOR = 2.5, 1.5  # Multiples of a healthy device's distance.
MEAN_SLACK = {True: 0.04, False: 0.08}  # On a CPU, and on an accelerator with its own arithmetic.
LEAST_SLACK = 0.01
CASE_SLACK = 0.25
OUTPUT_SLACK = 0.15
MAX_TOLERANCE = 0.95
MAX_OUTPUTS = 4
DISTURBED_RUNS, DISTURBED_LEVELS = 3, 0.3
NEAR = 0.1  # The distance up to which a case is reproduced well.
FAR = 0.25  # The mean distance from which an artifact is no longer like its source.


@dataclass(frozen=True)
class Tolerances:
    cases: list[Case]
    max_distance: float
    max_mean_distance: float
    undetected: list[str]  # Faults that would pass.
    max_output_distances: dict[str, float] = field(default_factory=dict)

    def known_answers(self, files: Sequence[str]) -> KnownAnswers:
        """Returns the manifest's known answers, given the path of each case's file."""
        limits = self.max_output_distances
        cases = tuple(
            KnownAnswer(file, case.expected, {name: case.outputs[name] for name in limits})
            for file, case in zip(files, self.cases, strict=True)
        )
        synthetic = all(case.synthetic for case in self.cases)
        return KnownAnswers(cases, self.max_distance, self.max_mean_distance, synthetic, limits)


@dataclass(frozen=True)
class _Reply:
    answer: Predictions
    outputs: dict[str, tuple[float, ...]]


@dataclass(frozen=True)
class _Trial:
    """The artifact's replies to one case."""

    case: Case
    healthy: list[_Reply]  # To the input as it is, then to noisy ones, and from any simulator.
    faulty: dict[str, _Reply]


def fit_tolerances(
    cases: Sequence[Case], artifact: Pipeline, *, on_cpu: bool, simulated: Pipeline | None = None
) -> Tolerances:
    """With `simulated`, the same artifact on its accelerator's simulator, both must pass."""
    trials = _reproduced(_with_spares(cases, artifact, simulated), artifact)
    if not trials:
        raise RefusedError("The artifact gives none of the source model's known answers.")
    kept = [trial.case for trial in trials]

    def distances(replies: Sequence[_Reply]) -> list[float]:
        pairs = zip(kept, replies, strict=True)
        return [artifact.task.distance(case.expected, reply.answer) for case, reply in pairs]

    runs = list(zip(*(trial.healthy for trial in trials), strict=True))
    healthy = list(map(distances, runs))
    usual, worst = max(map(fmean, healthy)), max(map(max, healthy))
    faults = [(name, replies, distances(replies)) for name, replies in _faults(trials, artifact)]
    floor = NARROW_FACTOR * usual + LEAST_SLACK
    midpoints = [(floor + fmean(seen)) / 2 for *_, seen in faults if fmean(seen) > floor]
    mean_limit = round(min(WIDE_FACTOR * usual + MEAN_SLACK[on_cpu], *midpoints, MAX_TOLERANCE), 3)
    case_limit = round(min(WIDE_FACTOR * worst + CASE_SLACK, MAX_TOLERANCE), 3)
    passing = [
        (name, replies)
        for name, replies, seen in faults
        if fmean(seen) <= mean_limit and max(seen) <= case_limit
    ]
    # Where the answers hide a fault, as when a detector finds nothing, the outputs may show it.
    limits = _output_limits(kept, runs) if passing else {}
    undetected = [
        name
        for name, replies in passing
        if all(_output_distance(kept, replies, it) <= limit for it, limit in limits.items())
    ]
    return Tolerances(kept, case_limit, mean_limit, list(dict.fromkeys(undetected)), limits)


def _with_spares(
    cases: Sequence[Case], artifact: Pipeline, simulated: Pipeline | None
) -> list[_Trial]:
    """Runs the cases, and replaces each one that is reproduced badly by a spare.

    The spare must keep the answers about as varied.
    """
    distance = artifact.task.distance

    def tried(*, spare: bool) -> list[_Trial]:
        trials = []
        for case in (it for it in cases if it.spare == spare):
            with contextlib.suppress(ModelError):
                trials.append(_try(case, artifact, simulated))
        return trials

    def mean_distance(trial: _Trial) -> float:
        """Averages two runs only, so that the others measure the chosen cases without bias."""
        return fmean(distance(trial.case.expected, it.answer) for it in trial.healthy[:2])

    def repeats(trial: _Trial, others: Sequence[_Trial]) -> int:
        return sum(distance(it.case.expected, trial.case.expected) <= ALIKE for it in others)

    trials = tried(spare=False)
    bad = sorted((it for it in trials if mean_distance(it) > NEAR), key=mean_distance, reverse=True)
    spares = tried(spare=True) if bad else []
    for trial in bad:
        others = [it for it in trials if it is not trial]
        most = repeats(trial, others) + 1
        fit = [
            it
            for it in spares
            if mean_distance(it) < mean_distance(trial) / 2 and repeats(it, others) <= most
        ]
        if fit:
            spares.remove(fit[0])
            trials[trials.index(trial)] = fit[0]
    return trials


def _try(case: Case, artifact: Pipeline, simulated: Pipeline | None) -> _Trial:
    def reply(prepared: Prepared, pipeline: Pipeline = artifact) -> _Reply:
        outputs = pipeline.outputs(prepared)
        return _Reply(artifact.task.decode(outputs, prepared.geometry), sketches(outputs))

    healthy = [reply(artifact.prepare(case.content))]
    for seed in range(DISTURBED_RUNS):
        healthy.append(
            reply(noisy_input(artifact, case.content, seed=seed, levels=DISTURBED_LEVELS))
        )
    if simulated:
        healthy.append(reply(simulated.prepare(case.content), simulated))
    faulty = {}
    for name, prepared in faulty_inputs(artifact, case.content).items():
        with contextlib.suppress(ModelError):  # On a device, too, that would fail the check.
            faulty[name] = reply(prepared)
    return _Trial(case, healthy, faulty)


def _reproduced(trials: Sequence[_Trial], artifact: Pipeline) -> list[_Trial]:
    """Keeps the cases that the artifact reproduces.

    Synthetic inputs may lie outside the ranges that an artifact was calibrated for. If it then
    answers them unlike the source, its own answers are recorded, because it kept the budget on the
    user's data.
    """
    distance = artifact.task.distance
    gaps = [distance(it.case.expected, it.healthy[0].answer) for it in trials]
    if trials and trials[0].case.synthetic and fmean(gaps) > FAR:
        own = [(it, it.healthy[0]) for it in trials]
        trials = [
            replace(
                it,
                case=replace(it.case, expected=shorten_answer(reply.answer), outputs=reply.outputs),
            )
            for it, reply in own
        ]
    return [
        it
        for it in trials
        if all(distance(it.case.expected, reply.answer) < MISSED for reply in it.healthy)
    ]


def _faults(trials: Sequence[_Trial], artifact: Pipeline) -> Iterator[tuple[str, list[_Reply]]]:
    """Yields what a broken device would answer. NaN needs no tolerance: decoding refuses it."""
    replies = [trial.healthy[0] for trial in trials]
    for name in trials[0].faulty:
        if all(name in trial.faulty for trial in trials):
            yield name, [trial.faulty[name] for trial in trials]
    if artifact.task.has_classes:
        moved = [
            [msgspec.structs.replace(p, index=p.index + 1) for p in it.answer] for it in replies
        ]
        yield (
            "shifted labels",
            [_Reply(a, it.outputs) for a, it in zip(moved, replies, strict=True)],
        )
    for name, misread in misreadings([it.answer for it in replies]).items():
        yield name, [_Reply(list(map(misread, it.answer)), it.outputs) for it in replies]
    for constant in (*replies, _Reply([], {})):
        yield "a constant output", [constant] * len(trials)


def _output_limits(cases: Sequence[Case], runs: Sequence[Sequence[_Reply]]) -> dict[str, float]:
    """Returns a limit for each output that is steady enough. One whose size varies is not."""
    limits = {
        name: round(
            WIDE_FACTOR * max(_output_distance(cases, it, name) for it in runs) + OUTPUT_SLACK, 3
        )
        for name in cases[0].outputs
    }
    steadiest = sorted(limits, key=limits.__getitem__)[:MAX_OUTPUTS]
    return {name: limits[name] for name in steadiest if limits[name] <= MAX_TOLERANCE}


def _output_distance(cases: Sequence[Case], replies: Sequence[_Reply], name: str) -> float:
    expected = [case.outputs[name] for case in cases]
    return output_distance(expected, [reply.outputs.get(name, ()) for reply in replies])
