"""Models whose outputs are served as they are, in the builder.

With labelled data, the first output is scored as a classifier's.
"""

from collections.abc import Sequence

from builder.data.truths import Truths
from builder.metrics import Metric
from builder.metrics.classes import TopClass
from builder.metrics.tensors import Cosine
from builder.source import Source
from builder.spec import Budget, Spec
from builder.tasks import BuildTask
from builder.tasks.classification import read_as_scores
from device_targets.pipeline import Pipeline
from device_targets.tasks import OutputSpec
from device_targets.tensors import Tensors


class TensorTask(BuildTask):
    truth = "class"
    is_raw = True

    def settle(
        self, spec: Spec, source: Source, trial: Pipeline, seen: Sequence[Tensors]
    ) -> tuple[OutputSpec, int | None]:
        return read_as_scores(spec, trial, seen)

    def metric(self, output: OutputSpec, budget: Budget, truths: Truths) -> Metric:
        if truths.classes is None:
            return Cosine(budget)
        return TopClass(output, budget, truths.classes)
