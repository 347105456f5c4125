"""The task `ocr` in the builder: how to recognise such a model, and how to score an artifact."""

import numpy as np

from edgefleet.plugins import BuildTask, Certainty, Metric, Score, agreement_score
from edgefleet_example.ocr import Ocr


class OcrTask(BuildTask):
    needs_pictures = True

    def recognise(self, source, size) -> Certainty:
        """A wide picture goes in, and a sequence comes out."""
        is_line = size and size[1] >= 3 * size[0]
        return Certainty.SHAPE if is_line and len(source.outputs[0].shape) == 3 else Certainty.NONE

    def resolve_output(self, spec, source, trial, seen):
        trial.task.decode(seen[0], None)  # Refuses an alphabet of the wrong length.
        return trial.spec.output, None

    def metric(self, output, budget, truths) -> Metric:
        return SameText(Ocr(output, ()), 100 * (1 - budget.min_agreement))


class SameText:
    """The share of characters on which an artifact agrees with its source."""

    name, labelled = "character agreement", False

    def __init__(self, task: Ocr, budget: float) -> None:
        self._task, self.budget = task, budget

    def observe(self, outputs, geometry) -> np.ndarray:
        return self._task.probabilities(outputs)

    trace = observe

    def error(self, pairs) -> float:
        return 100 * float(np.mean([np.abs(a - b).sum(axis=1).mean() / 2 for a, b in pairs]))

    def forecast(self, pairs) -> float:
        return self.score(pairs).drop

    def score(self, pairs) -> Score:
        read, distance = self._task.read, self._task.distance
        return agreement_score([1 - distance(read(a), read(b)) for a, b in pairs])
