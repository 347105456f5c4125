"""Models that give quantities, in the builder."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

import msgspec
import numpy as np

from edgefleet_builder.data.samples import Dataset, names_of
from edgefleet_builder.data.truths import Truths
from edgefleet_builder.graph.scores import BOUNDED, ScoreGraph
from edgefleet_builder.job import Job, prepare
from edgefleet_builder.metrics import Metric
from edgefleet_builder.metrics.values import AbsoluteError, usual_of
from edgefleet_builder.source import Source
from edgefleet_builder.spec import Budget, Spec
from edgefleet_builder.spec.text import takes_tokens
from edgefleet_builder.tasks import BuildTask, Certainty, Size
from edgefleet_common.errors import InputError, ModelError
from edgefleet_targets.pipeline import Pipeline, PipelineSpec
from edgefleet_targets.tasks import OutputSpec, Prediction
from edgefleet_targets.tasks.regression import BANDS, Regression
from edgefleet_targets.tensors import Tensors

MEASURED_SAMPLES = 1000
SCORE_NAMES = r"logit|prob|class"


class RegressionTask(BuildTask):
    reads_values = True
    labelled_metric = "MAE skill"

    def recognise(self, source: Source, size: Size | None) -> Certainty:
        if size or takes_tokens(source) or len(source.outputs) > 1:
            return Certainty.NONE
        (output,) = source.outputs
        if output.name == "variable":  # As skl2onnx and onnxmltools name a regressor's.
            return Certainty.FAMILY
        is_named = re.search(SCORE_NAMES, output.name, re.IGNORECASE)
        is_score = bool(is_named) or ScoreGraph(source.path).kind(output.name) in BOUNDED
        is_one = output.shape and math.prod(output.shape[1:]) == 1 >= output.shape[0]
        return Certainty.SHAPE if is_one and not is_score else Certainty.NONE

    def outputs_to_read(
        self, source: Source, pipeline: PipelineSpec, seen: Iterable[Tensors], labels: int
    ) -> Sequence[str]:
        if len(source.outputs) > 1:
            raise ModelError(
                f"It gives {', '.join(map(str, source.outputs))}. Name the one with its values "
                'under [output], as tensors = ["NAME"].'
            )
        return ()

    def resolve_output(
        self, spec: Spec, source: Source, trial: Pipeline, seen: Sequence[Tensors]
    ) -> tuple[OutputSpec, int | None]:
        try:
            msgspec.convert(trial.spec.output.options, dict[str, list[float]])
        except msgspec.ValidationError as error:
            raise ModelError(f"scale and offset are lists of numbers: {error}.") from error
        trial.task.decode(seen[0], None)
        return trial.spec.output, None

    def usual_labels(self, output: OutputSpec, classes: int | None) -> list[str]:
        return list(BANDS)

    def fitted(self, job: Job) -> Job:
        """Notes the usual answers, and reads the true ones."""
        task, data = Regression(job.reference.spec.output, ()), job.calibration or job.evaluation
        samples = data.samples[:: -(-len(data.samples) // MEASURED_SAMPLES)]
        values = np.array(
            [task.values(job.reference.outputs(prepare(job.reference, it))) for it in samples]
        )
        usual = msgspec.to_builtins([usual_of(it) for it in values.T]) if job.has_data else []
        truths = _truths(job.evaluation, values.shape[1]) if job.spec.data.evaluation else Truths()
        return replace(job.with_options(usual=usual), truths=truths)

    def metric(self, output: OutputSpec, budget: Budget, truths: Truths) -> Metric:
        return AbsoluteError(output, budget, truths.values)

    def true_answer(
        self, truths: Truths, sample: int, labels: Sequence[str], size: tuple[int, int]
    ) -> list[Prediction] | None:
        if truths.values is None:
            return None
        return Regression(OutputSpec(), ()).read_reply(truths.values[sample].tolist())


def _truths(data: Dataset, count: int) -> Truths:
    if not data.labelled:
        return Truths()
    rows = []
    for sample in data.samples:
        try:
            rows.append(np.array(names_of(sample.label), float))
        except ValueError:
            rows.append(np.zeros(0))
        if rows[-1].size != count or not np.isfinite(rows[-1]).all():
            raise InputError(
                f"The model gives {count} values, but the label of {sample.name} is not {count} "
                "finite numbers. Correct it, or target under [data]."
            )
    return Truths(values=rows)
