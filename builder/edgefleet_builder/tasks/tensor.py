"""Models whose outputs are served as they are, in the builder.

With labelled data, the first output is judged as a classifier's, if it clearly holds the scores.
"""

from collections.abc import Sequence

from edgefleet_builder.data.truths import Truths
from edgefleet_builder.graph.scores import ScoreGraph
from edgefleet_builder.metrics import Metric
from edgefleet_builder.metrics.tensors import Cosine
from edgefleet_builder.source import Source
from edgefleet_builder.spec import Budget, Spec
from edgefleet_builder.tasks import BuildTask
from edgefleet_builder.tasks.classification import ClassificationTask, read_as_scores, score_outputs
from edgefleet_targets.pipeline import Pipeline
from edgefleet_targets.tasks import OutputSpec
from edgefleet_targets.tensors import Tensors


class TensorTask(BuildTask):
    truth = "class"
    is_raw = True

    def resolve_output(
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
