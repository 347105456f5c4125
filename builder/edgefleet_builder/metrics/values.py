"""The metrics of regression and of anomaly scores.

Without labels, both give the share of the source's variation that an artifact reproduces.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from edgefleet_builder.metrics import Z95, Observation, Pairs, Score, agreement_score
from edgefleet_builder.spec import Budget
from edgefleet_common.errors import ModelError
from edgefleet_targets.preprocess import Geometry
from edgefleet_targets.rows.spec import Usual
from edgefleet_targets.tasks import OutputSpec
from edgefleet_targets.tasks.anomaly import Anomaly
from edgefleet_targets.tasks.regression import Regression
from edgefleet_targets.tensors import Tensors

# A point of the budget is a hundredth of the error of a constant guess. For an exact model that is
# much, so its own error may also grow by only so many percent for each point.
GROWTH_FOR_A_POINT = 5
ROUNDING = 1e-4  # Of the error of a constant guess.

Array = NDArray[Any]


def usual_of(values: Array) -> Usual:
    """Rounded to a tenth of the deviation or so. A far outlier counts as a near one."""
    values = values.clip(*np.quantile(values, (0.01, 0.99)))
    if (spread := float(values.std())) <= 1e-12 * float(np.abs(values).max()):
        return Usual(float(f"{values[0]:.2g}"), 0)
    digits = -math.floor(math.log10(spread)) + 1
    return Usual(round(float(values.mean()), digits), round(spread, digits))


def mean_absolute_error(wanted: Array, got: Array) -> Array:
    """For each output."""
    errors: Array = np.abs(wanted - got).mean(axis=0)
    return errors


def area_under_curve(flags: ArrayLike, scores: Array) -> float:
    """The chance that an anomaly outscores a normal sample, in points. A tie counts half."""
    ranks, _ = _placements(np.asarray(flags, bool), scores)
    return 100 * float(ranks.mean()) if ranks.size else 50.0


class _Values:
    def __init__(self, budget: Budget, truths: Sequence[Observation] | None, name: str) -> None:
        self._truths, self._points = None if truths is None else np.array(truths), budget.max_drop
        self.labelled = truths is not None
        self.name = name if self.labelled else "agreement"
        self.budget = budget.max_drop if self.labelled else 100 * (1 - budget.min_agreement)

    def observe(self, outputs: Tensors, geometry: Geometry | None) -> Observation:
        raise NotImplementedError

    def trace(self, outputs: Tensors, geometry: Geometry | None) -> Observation:
        return self.observe(outputs, geometry)

    def error(self, pairs: Pairs) -> float:
        return 100 * float(_relative_errors(*_sides(pairs)).mean())

    forecast = error

    def _agreement(self, source: Array, artifact: Array) -> Score:
        score = agreement_score(1 - _relative_errors(source, artifact))
        return replace(score, score=max(0, score.score), agreement=max(0, score.agreement))


class AbsoluteError(_Values):
    """With labels, how much of the MAE of always answering their median the model removes."""

    def __init__(self, output: OutputSpec, budget: Budget, truths: Sequence[Observation] | None):
        super().__init__(budget, truths, "MAE skill")
        self._task = Regression(output, ())

    def observe(self, outputs: Tensors, geometry: Geometry | None) -> Observation:
        return self._task.values(outputs)

    def score(self, pairs: Pairs) -> Score:
        source, artifact = _sides(pairs)
        agreement = self._agreement(source, artifact)
        if (truths := self._truths) is None:
            return agreement
        before, after = (_relative_errors(truths, it) for it in (source, artifact))
        was, now = (
            " and ".join(f"{it:.4g}" for it in mean_absolute_error(truths, side)[:4])
            for side in (source, artifact)
        )
        said = f"Its MAE is {now}, and the source's is {was}."
        drop = 100 * float((after - before).mean())
        most = before.mean() * (1 + GROWTH_FOR_A_POINT * self._points / 100) + ROUNDING
        if drop <= self.budget and after.mean() > most:
            raise ModelError(f"{said} It may grow by {GROWTH_FOR_A_POINT * self._points:g}%.")
        margin = 100 * Z95 * float((after - before).std()) / len(truths) ** 0.5
        reference, score = (max(0, 100 - 100 * float(it.mean())) for it in (before, after))
        if not reference and drop > self.budget:
            raise ModelError(said)
        return Score(score, reference, agreement.score, (drop - margin, drop + margin), said)


class RankedScores(_Values):
    """With labels, the area under the ROC curve.

    That ignores the threshold, so the shares of samples that pass it must keep the budget too.
    """

    def __init__(self, output: OutputSpec, budget: Budget, truths: Sequence[Observation] | None):
        super().__init__(budget, truths, "AUC")
        self._task = Anomaly(output, ())

    def observe(self, outputs: Tensors, geometry: Geometry | None) -> Observation:
        return np.array([self._task.score(outputs)])

    def score(self, pairs: Pairs) -> Score:
        source, artifact = _sides(pairs)
        agreement, threshold = self._agreement(source, artifact), self._task.options["threshold"]
        groups = {"all": np.ones(len(source), bool)}
        if self._truths is not None:
            flags = self._truths.ravel() > 0
            groups = {"the normal": ~flags, "the anomalous": flags}
        rates = {
            name: [100 * float((it[members] > threshold).mean()) for it in (artifact, source)]
            for name, members in groups.items()
            if members.any()
        }
        parts = (
            f"{a:.1f}% of {name} samples (the source {b:.1f}%)" for name, (a, b) in rates.items()
        )
        said = f"Above {threshold:.6g}, it flags {' and '.join(parts)}."
        if any(abs(a - b) > self._points + 1e-9 for a, b in rates.values()):
            raise ModelError(f"{said} That differs by more than max_drop.")
        if self._truths is None:
            return replace(agreement, note=said)
        reference, score = (area_under_curve(flags, it.ravel()) for it in (source, artifact))
        # DeLong's paired variance.
        sides = zip(*(_placements(flags, it.ravel()) for it in (source, artifact)), strict=True)
        margin = 100 * Z95 * sum(float((a - b).var()) / a.size for a, b in sides if a.size) ** 0.5
        drop = reference - score
        return Score(score, reference, agreement.score, (drop - margin, drop + margin), said)


def _sides(pairs: Pairs) -> tuple[Array, Array]:
    source, artifact = map(np.array, zip(*pairs, strict=True))
    return source, artifact


def _relative_errors(wanted: Array, got: Array) -> Array:
    """Each sample's error, against the mean error of always answering the median."""
    guessed = mean_absolute_error(wanted, np.median(wanted, axis=0))
    units = np.where(guessed, guessed, np.maximum(np.abs(wanted).max(axis=0), 1e-30))
    errors: Array = (np.abs(wanted - got) / units).mean(axis=1)
    return errors


def _placements(flags: Array, scores: Array) -> tuple[Array, Array]:
    """For each anomaly, the share of normal samples below it. And the same the other way round."""

    def below(ours: Array, others: Array) -> Array:
        ordered = np.sort(others)
        places = np.searchsorted(ordered, ours, "left") + np.searchsorted(ordered, ours, "right")
        return places / (2 * len(others)) if len(others) else np.zeros(0)

    return below(scores[flags], scores[~flags]), below(scores[~flags], scores[flags])
