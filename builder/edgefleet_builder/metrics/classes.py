"""The metrics of classifiers: top-1 accuracy, and for multi-label models mAP.

Without labels, each measures how closely the answers match the source's.
"""

import math
from collections.abc import Sequence

import numpy as np

from edgefleet_builder.metrics import Observation, Pairs, Score, agreement_score, paired_interval
from edgefleet_builder.spec import Budget
from edgefleet_targets.preprocess import Geometry
from edgefleet_targets.tasks import OutputSpec
from edgefleet_targets.tasks.classification import Classification
from edgefleet_targets.tensors import Tensors

FLOOR = 1e-3  # Keeps a probability that was rounded to zero from counting without limit.
JACKKNIFE_GROUPS = 20
T95 = 2.093  # Student's t, for that many groups.


class TopClass:
    """Top-1 accuracy or, without labels, how often the top class is the source's."""

    def __init__(self, output: OutputSpec, budget: Budget, truths: Sequence[int] | None) -> None:
        self._task = Classification(output, ())
        self._truths = truths
        self.labelled = truths is not None
        self.name = "top-1" if self.labelled else "agreement"
        self.budget = budget.max_drop if self.labelled else 100 * (1 - budget.min_agreement)

    def observe(self, outputs: Tensors, geometry: Geometry | None) -> Observation:
        scores = np.maximum(self._task.probabilities(outputs), 0) + 1e-12
        return np.asarray(scores / scores.sum(), np.float32)

    trace = observe

    def error(self, pairs: Pairs) -> float:
        """Returns the Kullback-Leibler divergence, in points."""
        both_ways = [((p - q) * np.log((p + FLOOR) / (q + FLOOR))).sum() for p, q in pairs]
        return 50 * float(np.mean(both_ways))

    def forecast(self, pairs: Pairs) -> float:
        """Estimates the drop from how far the probabilities move.

        Small noise changes the top class about as often as it moves probability. Most such changes
        swap one doubtful answer for another. If the probabilities are well calibrated, the accuracy
        that is lost equals the divergence.
        """
        if self.labelled:
            return self.error(pairs)
        return 50 * float(np.mean([np.abs(p - q).sum() for p, q in pairs]))

    def score(self, pairs: Pairs) -> Score:
        seen = [(p.argmax(), q.argmax(), np.array_equal(p, q)) for p, q in pairs]
        source, artifact, identical = np.array(seen).T
        truths = source if self._truths is None else np.array(self._truths)
        was, now = source == truths, artifact == truths
        low, high = paired_interval(int((was & ~now).sum()), int((now & ~was).sum()), len(truths))
        interval = (
            (0.0, 0.0) if identical.all() else (low if self.labelled else max(low, 0.0), high)
        )
        score, reference, same = (100 * float(x.mean()) for x in (now, was, source == artifact))
        return Score(score, reference, same, interval)


class LabelSets:
    """The mean of each class's average precision or, without labels, the F1 of the label sets."""

    def __init__(
        self, output: OutputSpec, budget: Budget, truths: Sequence[frozenset[int]] | None
    ) -> None:
        self._task = Classification(output, ())
        self._truths = truths
        self.labelled = truths is not None
        self.name = "mAP" if self.labelled else "label F1"
        self.budget = budget.max_drop if self.labelled else 100 * (1 - budget.min_agreement)

    def observe(self, outputs: Tensors, geometry: Geometry | None) -> Observation:
        return self._task.probabilities(outputs).clip(0, 1).astype(np.float32)

    trace = observe

    def error(self, pairs: Pairs) -> float:
        """Returns the Kullback-Leibler divergence of each class's yes or no, in points a label."""
        p, q = _stacked(pairs)
        odds = np.log((p + FLOOR) * (1 - q + FLOOR) / ((q + FLOOR) * (1 - p + FLOOR)))
        return 50 * float(((p - q) * odds).sum() / max(p.sum(), len(p)))

    def forecast(self, pairs: Pairs) -> float:
        """Estimates the drop. With labels, it takes the source's scores as true probabilities."""
        p, q = _stacked(pairs)
        if self.labelled:
            return max(0.0, mean_average_precision(p, p) - mean_average_precision(q, p))
        return 100 - self._agreement(p, q).score

    def score(self, pairs: Pairs) -> Score:
        source, artifact = _stacked(pairs)
        agreement = self._agreement(source, artifact)
        if self._truths is None:
            return agreement
        truths = np.array([np.isin(range(source.shape[1]), list(it)) for it in self._truths], float)
        reference, score = (mean_average_precision(it, truths) for it in (source, artifact))
        drop, margin = reference - score, _jackknife_margin(source, artifact, truths)
        return Score(score, reference, agreement.score, (drop - margin, drop + margin))

    def _agreement(self, source: Observation, artifact: Observation) -> Score:
        before, after = source > self._task.threshold, artifact > self._task.threshold
        if not before.any() and not after.any():
            # Two empty sets are no evidence, so the class that came nearest stands in.
            before, after = (it == it.max(axis=1, keepdims=True) for it in (source, artifact))
        matched, found = 2 * (before & after).sum(axis=1), before.sum(axis=1) + after.sum(axis=1)
        f1 = matched.sum() / found.sum()
        return agreement_score(f1 + (matched - f1 * found) / found.mean())  # Each sample's part.


def mean_average_precision(scores: Observation, truths: Observation) -> float:
    """Returns the mAP over the classes that occur.

    A row is a sample, and a truth may be a probability.

    Equal scores share the precision at the last of them, so rounding gains nothing by luck.
    """
    total = weight = 0.0
    for column, truth in zip(scores.T, truths.T, strict=True):
        if (positives := float(truth.sum())) > 0:
            order = np.argsort(-column)
            falling, hits = -column[order], truth[order]
            ranks = np.searchsorted(falling, falling, side="right")
            precision = (hits.cumsum()[ranks - 1] - hits + 1) / ranks
            total += min(positives, 1) * float(precision @ hits) / positives
            weight += min(positives, 1)
    return 100 * total / weight if weight else 0.0


def _stacked(pairs: Pairs) -> tuple[Observation, Observation]:
    source, artifact = zip(*pairs, strict=True)
    return np.array(source, np.float64), np.array(artifact, np.float64)


def _jackknife_margin(source: Observation, artifact: Observation, truths: Observation) -> float:
    """Estimates the 95% margin of the drop, by leaving out each group of samples in turn.

    A standard error cannot be used, because mAP is not a mean over samples.
    """
    if np.array_equal(source, artifact):
        return 0.0
    if (groups := min(JACKKNIFE_GROUPS, len(source))) < 2:
        return 100.0
    membership = np.random.RandomState(0).permutation(len(source)) % groups
    drops = []
    for kept in (membership != group for group in range(groups)):
        before, after = (
            mean_average_precision(it[kept], truths[kept]) for it in (source, artifact)
        )
        drops.append(before - after)
    return T95 * float(np.std(drops)) * math.sqrt(groups - 1)
