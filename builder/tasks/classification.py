"""Classifiers, in the builder."""

from collections.abc import Sequence

import msgspec
import numpy as np

from builder.data.truths import Truths
from builder.metrics import Metric
from builder.metrics.classes import TopClass
from builder.source import Source
from builder.spec import Budget, Spec
from builder.tasks import BuildTask
from device_targets.errors import InputError
from device_targets.pipeline import Pipeline
from device_targets.tasks import OutputSpec, Prediction, label_of
from device_targets.tensors import Tensors


class ClassificationTask(BuildTask):
    truth = "class"

    def settle(
        self, spec: Spec, source: Source, trial: Pipeline, seen: Sequence[Tensors]
    ) -> tuple[OutputSpec, int | None]:
        name, scores = next(iter(seen[0].items()))
        if scores.squeeze().ndim > 1:
            raise InputError(
                f"The output {name!r} has the shape {list(scores.shape)}, which is not one score "
                'for each class. Use task = "detection" or "tensor".'
            )
        return read_as_scores(spec, trial, seen)

    def metric(self, output: OutputSpec, budget: Budget, truths: Truths) -> Metric:
        return TopClass(output, budget, truths.classes)

    def true_answer(
        self, truths: Truths, sample: int, labels: Sequence[str], size: tuple[int, int]
    ) -> list[Prediction] | None:
        if truths.classes is None:
            return None
        return [Prediction(index := truths.classes[sample], label_of(index, labels), 1.0)]


def read_as_scores(spec: Spec, trial: Pipeline, seen: Sequence[Tensors]) -> tuple[OutputSpec, int]:
    firsts = [next(iter(outputs.values())).ravel() for outputs in seen]
    output, classes = trial.spec.output, max(2, firsts[0].size)
    if spec.output.softmax is not None:
        return output, classes
    scores = np.concatenate(firsts)
    bounded = bool(((scores >= 0) & (scores <= 1.001)).all())
    return msgspec.structs.replace(output, softmax=not bounded), classes
