"""Sets one artifact's tolerances between its honest distances and those of the faults to stop.

Another processor rounds a few values the other way, and in a quantised model that grows into
noise as large as the quantisation's own. So the limits leave a multiple of what was measured.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import msgspec

from builder.errors import RefusedError
from builder.known_answers.cases import Case, answer_with_swapped_channels
from device_targets.pipeline import Pipeline
from device_targets.tasks import Prediction

Answers = Sequence[Sequence[Prediction]]

MISSED = 0.7  # A case that the artifact misses by this much could not tell it from a faulty one.
ROOMY, TIGHT = 2.5, 1.5  # Multiples of the honest distance.
MEAN_SLACK = {True: 0.04, False: 0.08}  # On a CPU, and on an accelerator with its own arithmetic.
LEAST_SLACK = 0.01
CASE_SLACK = 0.25
MAX_TOLERANCE = 0.95


@dataclass(frozen=True)
class Tolerances:
    cases: list[Case]
    max_distance: float
    max_mean_distance: float
    undetected: list[str]  # Faults that would pass.


def fit_tolerances(cases: Sequence[Case], artifact: Pipeline, *, on_cpu: bool) -> Tolerances:
    distance = artifact.task.distance
    answered = [(case, artifact.predict(case.content)) for case in cases]
    answered = [pair for pair in answered if distance(pair[0].expected, pair[1]) < MISSED]
    if not answered:
        raise RefusedError("The artifact gives none of the source model's known answers.")
    kept, answers = [case for case, _ in answered], [answer for _, answer in answered]

    def distances(given: Answers) -> list[float]:
        return [distance(case.expected, answer) for case, answer in zip(kept, given, strict=True)]

    honest = distances(answers)
    faults = [(name, distances(given)) for name, given in _faults(kept, answers, artifact)]
    floor = TIGHT * fmean(honest) + LEAST_SLACK
    midpoints = [(floor + fmean(seen)) / 2 for _, seen in faults if fmean(seen) > floor]
    mean_limit = min(ROOMY * fmean(honest) + MEAN_SLACK[on_cpu], *midpoints, MAX_TOLERANCE)
    case_limit = min(ROOMY * max(honest) + CASE_SLACK, MAX_TOLERANCE)
    mean_limit, case_limit = round(mean_limit, 3), round(case_limit, 3)
    passing = [n for n, seen in faults if fmean(seen) <= mean_limit and max(seen) <= case_limit]
    return Tolerances(kept, case_limit, mean_limit, list(dict.fromkeys(passing)))


def _faults(
    cases: Sequence[Case], answers: Answers, artifact: Pipeline
) -> Iterator[tuple[str, Answers]]:
    """What a broken device would answer. NaN needs no tolerance: decoding refuses it."""
    swapped = [answer_with_swapped_channels(artifact, case.content) for case in cases]
    if None not in swapped:
        yield "swapped colour channels", [answer or [] for answer in swapped]
    if artifact.task.has_classes:
        shifted = [[msgspec.structs.replace(p, index=p.index + 1) for p in a] for a in answers]
        yield "shifted labels", shifted
    for constant in (*answers, []):
        yield "a constant output", [constant] * len(cases)
