"""Models whose outputs are served as they are, in the builder.

With labelled data, the first output is judged as a classifier's, if it clearly holds the scores.
"""

from collections.abc import Sequence

from builder.data.truths import Truths
from builder.graph.scores import ScoreGraph
from builder.metrics import Metric
from builder.metrics.tensors import Cosine
from builder.source import Source
from builder.spec import Budget, Spec
from builder.tasks import BuildTask
from builder.tasks.classification import ClassificationTask, read_as_scores, score_outputs
from device_targets.pipeline import Pipeline
from device_targets.tasks import OutputSpec
from device_targets.tensors import Tensors


class TensorTask(BuildTask):
    truth = "class"
    is_raw = True

    def settle(
        self, spec: Spec, source: Source, trial: Pipeline, seen: Sequence[Tensors]
    ) -> tuple[OutputSpec, int | None]:
        output, (name, scores) = trial.spec.output, next(iter(seen[0].items()))
        named = [it.name for it in score_outputs(source, seen[0], 0)]
        if not spec.output.tensors and named != [name]:
            return output, None
        return read_as_scores(spec, source, output, ScoreGraph(source.path).kind(name), scores.size)

    def metric(self, output: OutputSpec, budget: Budget, truths: Truths) -> Metric:
        if not truths.labelled:
            return Cosine(budget)
        return ClassificationTask().metric(output, budget, truths)
