"""Models that give one vector for each input, in the builder."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from builder.data.truths import Truths
from builder.metrics import Metric
from builder.metrics.tensors import EmbeddingCosine
from builder.source import Source
from builder.spec import Budget, Spec
from builder.spec.interface import usual_pooling
from builder.tasks import BuildTask
from device_targets.pipeline import Pipeline
from device_targets.tasks import OutputSpec
from device_targets.tensors import Tensors


class EmbeddingTask(BuildTask):
    def output_spec(self, spec: Spec, path: Path, source: Source) -> OutputSpec:
        pooling = spec.output.pooling or usual_pooling(source)
        return msgspec.structs.replace(super().output_spec(spec, path, source), pooling=pooling)

    def settle(
        self, spec: Spec, source: Source, trial: Pipeline, seen: Sequence[Tensors]
    ) -> tuple[OutputSpec, int | None]:
        trial.task.decode(seen[0], None)
        return trial.spec.output, None

    def metric(self, output: OutputSpec, budget: Budget, truths: Truths) -> Metric:
        return EmbeddingCosine(output, budget)
