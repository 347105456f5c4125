"""Classifiers, in the builder: which output holds the scores, and what they mean."""

import math
import re
from collections.abc import Callable, Iterable, Sequence

import msgspec
import numpy as np

from edgefleet_builder.data.truths import Truths
from edgefleet_builder.graph.scores import BOUNDED, Kind, ScoreGraph
from edgefleet_builder.metrics import Metric
from edgefleet_builder.metrics.classes import LabelSets, TopClass
from edgefleet_builder.source import Source
from edgefleet_builder.spec import Budget, Spec
from edgefleet_builder.tasks import BuildTask, Certainty, Size
from edgefleet_common.errors import InputError, ModelError
from edgefleet_targets.pipeline import Pipeline, PipelineSpec
from edgefleet_targets.tasks import MULTI_LABEL, OutputSpec, Prediction, label_of
from edgefleet_targets.tensors import TensorInfo, Tensors

LABEL_THRESHOLD = 0.5
SCORE_NAMES = re.compile(r"logit|prob|score|softmax|sigmoid|predict", re.IGNORECASE)
OTHER_NAMES = re.compile(r"feature|embed|pool|hidden|aux", re.IGNORECASE)


class ClassificationTask(BuildTask):
    truth = "class"

    def recognise(self, source: Source, size: Size | None) -> Certainty:
        if re.search("For(Image|Sequence)Classification", source.config.architecture):
            return Certainty.STATED
        vectors = [it for it in source.outputs if _length(it)]
        if len(source.outputs) == 1 and _length(source.outputs[0]) > 1:
            return Certainty.SHAPE
        graph = ScoreGraph(source.path) if len(vectors) == len(source.outputs) else None
        is_head = graph and any(_is_only_head(it, vectors, graph) for it in vectors)
        return Certainty.SHAPE if is_head else Certainty.NONE

    def outputs_to_read(
        self, source: Source, pipeline: PipelineSpec, seen: Iterable[Tensors], labels: int
    ) -> Sequence[str]:
        found = score_outputs(source, next(iter(seen)), labels)
        if len(found) > 1:
            raise ModelError(
                f"Its scores could be {' or '.join(map(str, found))}. "
                f'Name the right one under [output], such as tensors = ["{found[0].name}"].'
            )
        if not found:
            raise ModelError(
                f"It gives {', '.join(map(str, source.outputs))}, which is not one score for each "
                'class. Export it with its scores, or use task = "detection" or "tensor".'
            )
        return [found[0].name]

    def resolve_output(
        self, spec: Spec, source: Source, trial: Pipeline, seen: Sequence[Tensors]
    ) -> tuple[OutputSpec, int | None]:
        name, scores = next(iter(seen[0].items()))
        if scores.squeeze().ndim > 1:
            raise InputError(
                f"The output {name!r} has the shape {list(scores.shape)}, which is not one score "
                'for each class. Use task = "detection" or "tensor".'
            )
        kind = ScoreGraph(source.path).kind(name)
        if kind is Kind.UNKNOWN and spec.output.softmax is None:
            _require_logits(name, seen)
        return read_as_scores(spec, source, trial.spec.output, kind, scores.size)

    def requires(self, output: OutputSpec) -> tuple[str, ...]:
        return (MULTI_LABEL,) if output.multi_label else ()

    def metric(self, output: OutputSpec, budget: Budget, truths: Truths) -> Metric:
        if output.multi_label:
            return LabelSets(output, budget, truths.label_sets)
        return TopClass(output, budget, truths.classes)

    def true_answer(
        self, truths: Truths, sample: int, labels: Sequence[str], size: tuple[int, int]
    ) -> list[Prediction] | None:
        if truths.label_sets is not None:
            classes = sorted(truths.label_sets[sample])
        elif truths.classes is not None:
            classes = [truths.classes[sample]]
        else:
            return None
        return [Prediction(index, label_of(index, labels), 1.0) for index in classes]


def score_outputs(source: Source, sample: Tensors, labels: int) -> list[TensorInfo]:
    """The outputs that could be the scores, given one sample's, and how many labels there are."""
    graph = ScoreGraph(source.path)
    shaped = [msgspec.structs.replace(it, shape=sample[it.name].shape) for it in source.outputs]
    found = [it for it in shaped if _may_be_scores(it, graph.kind(it.name))]
    tests: list[Callable[[TensorInfo], object]] = [
        lambda it: it.dtype.startswith("float") or it.quantisation,
        lambda it: max(2, _size(it)) == labels,
        lambda it: not OTHER_NAMES.search(it.name) or graph.kind(it.name) in BOUNDED,
        lambda it: not any(_is_superseded(it, other, shaped, graph) for other in found),
        lambda it: SCORE_NAMES.search(it.name) or graph.kind(it.name) is Kind.PROBABILITIES,
    ]
    for test in tests:
        if len(found) > 1:
            found = list(filter(test, found)) or found
    return found


def read_as_scores(
    spec: Spec, source: Source, output: OutputSpec, kind: Kind, size: int
) -> tuple[OutputSpec, int]:
    """How to read `size` scores of that kind, and how many classes they stand for."""
    given, configured = spec.output, source.config.multi_label
    if size == 1:  # The score of the second of two classes, unless there is but one label.
        configured = bool(configured) and len(source.config.labels) == 1
    said = (given.multi_label, configured, kind is Kind.INDEPENDENT)
    multi_label = next(it for it in said if it is not None)
    holds = f"but the model's output holds {kind.value}"
    if multi_label and size > 1 and kind in (Kind.PROBABILITIES, Kind.LOG_PROBABILITIES):
        who = "The spec" if given.multi_label else "The model's configuration"
        raise InputError(
            f"{who} says that the model is multi-label, {holds}, so its classes exclude each "
            "other. Export it without the Softmax, or set multi_label = false under [output]."
        )
    softmax = kind not in BOUNDED
    if given.softmax not in (None, softmax) and kind not in (Kind.LOGITS, Kind.UNKNOWN):
        raise InputError(
            f"The spec says softmax = {str(given.softmax).lower()}, {holds}. Remove that line."
        )
    if multi_label and given.score_threshold is None:
        output = msgspec.structs.replace(output, score_threshold=LABEL_THRESHOLD)
    softmax = softmax if given.softmax is None else given.softmax
    output = msgspec.structs.replace(output, softmax=softmax, multi_label=multi_label)
    return output, size if multi_label else max(2, size)


def _require_logits(name: str, seen: Sequence[Tensors]) -> None:
    """Refuses scores that could be logits or probabilities. Only a value outside 0 to 1 tells."""
    scores = np.concatenate([outputs[name].ravel() for outputs in seen])
    if ((scores >= 0) & (scores <= 1.001)).all():
        raise InputError(
            f"The output {name!r} holds {Kind.UNKNOWN.value}. Under [output], set softmax = true "
            "if these are logits, or softmax = false if they are probabilities."
        )


def _length(info: TensorInfo) -> int:
    """The length of an output that has one vector for each sample. 0 for any other."""
    sizes = info.shape[1:] or tuple(map(abs, info.shape))
    return math.prod(sizes) if sizes and math.prod(sizes) == max(sizes) > 0 else 0


def _is_only_head(info: TensorInfo, outputs: Sequence[TensorInfo], graph: ScoreGraph) -> bool:
    """Whether it holds scores, and the others are class numbers or steps on the way to it."""
    is_named = _length(info) > 1 and re.search("logit|prob", info.name, re.IGNORECASE)
    if not is_named and graph.kind(info.name) not in BOUNDED:
        return False
    steps = graph.sources(info.name, through_weights=True) | {graph.origin(info.name)}
    return all(graph.origin(it.name) in steps or it.dtype == "int64" for it in outputs)


def _may_be_scores(info: TensorInfo, kind: Kind) -> bool:
    is_real = info.dtype.startswith("float") or info.quantisation is not None
    is_vector = sum(size > 1 for size in info.shape) <= 1
    is_class_number = not is_real and _size(info) == 1
    return is_vector and not is_class_number and kind is not Kind.CHOICE


def _size(info: TensorInfo) -> int:
    return math.prod(info.shape)


def _is_superseded(
    info: TensorInfo, other: TensorInfo, outputs: list[TensorInfo], graph: ScoreGraph
) -> bool:
    """Whether the graph shows that, of two outputs, the other is the better one to read."""
    mine, theirs = graph.origin(info.name), graph.origin(other.name)
    if mine == theirs:
        return outputs.index(other) < outputs.index(info)
    if theirs in graph.sources(info.name, through_weights=False):
        return not _activates(info, other, graph)
    if mine in graph.sources(other.name, through_weights=False):
        return _activates(other, info, graph)
    return mine in graph.sources(other.name, through_weights=True)  # Features, before a layer.


def _activates(later: TensorInfo, earlier: TensorInfo, graph: ScoreGraph) -> bool:
    """Whether `later` is the activation of `earlier`, and not a summary such as its best score."""
    return _size(later) == _size(earlier) and graph.kind(later.name) in BOUNDED
