"""Top-1 accuracy or, without labels, how often the top class is the source's."""

from collections.abc import Sequence

import numpy as np

from builder.metrics import Observation, Pairs, Score, paired_interval
from builder.spec import Budget
from device_targets.preprocess import Geometry
from device_targets.tasks import OutputSpec
from device_targets.tasks.classification import Classification
from device_targets.tensors import Tensors

FLOOR = 1e-3  # Keeps a probability that was rounded to zero from counting without limit.


class TopClass:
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
        """The Kullback-Leibler divergence, in points."""
        both_ways = [((p - q) * np.log((p + FLOOR) / (q + FLOOR))).sum() for p, q in pairs]
        return 50 * float(np.mean(both_ways))

    def forecast(self, pairs: Pairs) -> float:
        """Small noise changes the top class about as often as it moves probability.

        Most such changes swap one doubtful answer for another. Where probabilities are honest,
        the accuracy that is lost comes to the divergence.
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
