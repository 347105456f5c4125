"""Reads from a model's last operations what kind of scores each output holds."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Any


class Kind(Enum):
    """The kind of scores in an output. Each value completes "The output holds ..."."""

    LOGITS = "logits"
    PROBABILITIES = "probabilities from a Softmax or its like"
    LOG_PROBABILITIES = "the logarithms of probabilities"
    INDEPENDENT = "scores from a Sigmoid or its like"
    CHOICE = "only the best classes"
    UNKNOWN = "the result of an operation that Edgefleet does not know"


# Operations are spelt in lower case without underscores, which makes most the same in both formats.
KINDS = {
    **dict.fromkeys(("softmax", "qlinearsoftmax", "hardmax"), Kind.PROBABILITIES),
    **dict.fromkeys(("sigmoid", "logistic", "hardsigmoid", "qlinearsigmoid"), Kind.INDEPENDENT),
    **dict.fromkeys(("argmax", "argmin", "topk", "topkv2"), Kind.CHOICE),
    **dict.fromkeys(("custom", "loop", "scan", "while"), Kind.UNKNOWN),
    **dict.fromkeys(("erf", "softsign", "atan", "sign", "equal"), Kind.UNKNOWN),
    **dict.fromkeys(("greater", "greaterequal", "greaterorequal"), Kind.UNKNOWN),
    **dict.fromkeys(("less", "lessequal", "lessorequal"), Kind.UNKNOWN),
    "logsoftmax": Kind.LOG_PROBABILITIES,
}
MOVING = {
    *("identity", "dropout", "cast", "castlike", "reshape", "flatten", "transpose", "expand"),
    *("squeeze", "unsqueeze", "expanddims", "quantize", "dequantize", "fakequant"),
    *("quantizelinear", "dequantizelinear"),
}
SELECTING = {"gather", "gathernd", "slice", "stridedslice", "unpack", "arrayfeatureextractor"}
POOLING = {
    *("reducemean", "reducemax", "reducesum", "globalaveragepool", "globalmaxpool"),
    *("averagepool", "maxpool", "averagepool2d", "maxpool2d", "relu", "split"),
}
MIXING = {
    *("add", "addn", "sum", "mean", "sub", "mul", "div", "max", "min", "maximum", "minimum"),
    *("if", "where", "select", "selectv2"),
}
LIMITING = {"clip", "relu0to1", "relu6", "tanh"}
JOINING = {"concat", "concatenation", "pack"}
WEIGHTED = ("gemm", "matmul", "conv", "fullyconnected", "einsum")  # Parts of their names.
BOUNDED = {Kind.PROBABILITIES, Kind.INDEPENDENT}
SUMS = {"reducesum", "sum", "reducel1"}
TRANSFORMS = {  # The `post_transform` of ONNX's classical models, by its name or its number.
    **dict.fromkeys((b"SOFTMAX", b"SOFTMAX_ZERO", 1, 3), Kind.PROBABILITIES),
    **dict.fromkeys((b"LOGISTIC", 2), Kind.INDEPENDENT),
}
MAX_DEPTH = 100  # Operations between an activation and the output.


@dataclass(frozen=True)
class Operation:
    name: str
    inputs: tuple[str, ...]  # In order. A constant is an empty string.
    attributes: dict[str, Any] = field(default_factory=dict)


START = Operation("input", ())


class ScoreGraph:
    """The operations of an ONNX or TFLite model, for following an output back through them."""

    def __init__(self, path: Path) -> None:
        read = _tflite_operations if path.suffix.lower() == ".tflite" else _onnx_operations
        self._producers = dict(read(path))
        self._kind = cache(self._find_kind)

    def kind(self, output: str) -> Kind:
        return self._kind(output, 0)

    def sources(self, output: str, *, through_weights: bool) -> set[str]:
        """Returns the `origin` of each tensor that an output is computed from."""
        found, waiting = set[str](), [output]
        while waiting:
            producer = self._producers.get(waiting.pop(), START)
            if through_weights or not any(part in producer.name for part in WEIGHTED):
                waiting += (new := set(filter(None, producer.inputs)) - found)
                found |= new
        return set(map(self.origin, found)) - {self.origin(output)}

    def origin(self, tensor: str) -> str:
        """Returns the tensor that first held these values, before any reshape or conversion."""
        for _ in range(MAX_DEPTH):
            producer = self._producers.get(tensor, START)
            if producer.name not in MOVING:
                break
            tensor = producer.inputs[0]
        return tensor

    def _producer(self, tensor: str) -> Operation:
        return self._producers.get(self.origin(tensor), START)

    def _find_kind(self, tensor: str, depth: int) -> Kind:
        producer = self._producer(tensor)
        if depth > MAX_DEPTH:
            return Kind.LOGITS
        if (
            kind := KINDS.get(producer.name)
            or _kind_of_classical_model(producer)
            or self._kind_of_formula(producer)
        ):
            return kind
        if producer.name not in {*SELECTING, *POOLING, *MIXING, *JOINING, *LIMITING, "log", "exp"}:
            return self._after_other_operation(producer, depth)
        followed = producer.inputs if producer.name in MIXING | JOINING else producer.inputs[:1]
        kinds = {self._kind(it, depth + 1) for it in followed if it}
        if producer.name in LIMITING and not kinds <= BOUNDED:
            return Kind.UNKNOWN
        if producer.name == "log":
            return Kind.LOG_PROBABILITIES if kinds == {Kind.PROBABILITIES} else Kind.LOGITS
        if producer.name == "exp":
            return Kind.PROBABILITIES if kinds == {Kind.LOG_PROBABILITIES} else Kind.UNKNOWN
        if producer.name in JOINING and len(followed) > 1 and kinds and kinds <= BOUNDED:
            return (
                Kind.PROBABILITIES
                if self._are_complements(followed)
                else self._kind_of_concatenation(producer)
            )
        if len(kinds) == 1:
            return kinds.pop()
        # A gate, as in x * sigmoid(x), leaves logits.
        return Kind.LOGITS if Kind.LOGITS in kinds else Kind.UNKNOWN

    def _after_other_operation(self, producer: Operation, depth: int) -> Kind:
        """Returns the kind after an operation that has no rule of its own.

        A layer makes logits, unless it works on probabilities, such as to merge classes. Any other
        operation gives logits only if it was given logits.
        """
        before = [self._kind(it, depth + 1) for it in producer.inputs if it]
        if any(part in producer.name for part in WEIGHTED):
            mixes_scores = len(before) > 1 and {*before} <= BOUNDED
            are_logits = before != [Kind.PROBABILITIES] and not mixes_scores
        else:
            are_logits = not before or before[0] is Kind.LOGITS
        return Kind.LOGITS if are_logits else Kind.UNKNOWN

    def _kind_of_concatenation(self, producer: Operation) -> Kind:
        """Returns the kind of several bounded scores that were joined.

        Heads side by side are independent. Stacked heads are the members of an ensemble.
        """
        producers = [self._producers.get(it, START).name for it in producer.inputs]
        stacked = producer.name == "pack" or set(producers) <= {"unsqueeze", "expanddims"}
        return self.kind(producer.inputs[0]) if stacked else Kind.INDEPENDENT

    def _are_complements(self, tensors: tuple[str, ...]) -> bool:
        """Whether the tensors are p and 1 - p."""
        producers = [self._producer(it) for it in tensors]
        return len(producers) == 2 and any(
            it.name == "sub" and not it.inputs[0] for it in producers
        )

    def _kind_of_formula(self, producer: Operation) -> Kind | None:
        """Recognises an activation that is written as arithmetic.

        The forms are x - logsumexp(x), x / sum(x) with or without a margin, and 1 / (1 + exp(x)).
        """
        if producer.name == "sub" and self._producer(producer.inputs[-1]).name == "reducelogsumexp":
            return Kind.LOG_PROBABILITIES
        if producer.name == "lpnormalization" and producer.attributes.get("p") == 1:
            return Kind.PROBABILITIES
        if (
            producer.name == "mul"
            and all(producer.inputs)
            and any(map(self._inverts_sum, producer.inputs))
        ):
            return Kind.PROBABILITIES if self._has_exp_factor(producer) else None
        if producer.name not in ("div", "reciprocal"):
            return None
        divisor = self._producer(producer.inputs[-1])
        terms = [self._producer(it).name for it in divisor.inputs if it and divisor.name == "add"]
        if producer.name == "div" and producer.inputs[0]:
            return Kind.PROBABILITIES if {divisor.name, *terms} & SUMS else None
        return Kind.INDEPENDENT if terms == ["exp"] else None

    def _inverts_sum(self, tensor: str) -> bool:
        producer = self._producer(tensor)
        inverts = producer.name == "reciprocal" or (
            producer.name == "div" and not producer.inputs[0]
        )
        return inverts and self._producer(producer.inputs[-1]).name in SUMS

    def _has_exp_factor(self, producer: Operation) -> bool:
        return any(self._producer(it).name == "exp" for it in producer.inputs)


def _kind_of_classical_model(producer: Operation) -> Kind | None:
    """Returns the kind for the operations that scikit-learn, XGBoost and LightGBM export to."""
    given = producer.attributes
    if producer.name == "normalizer":
        return Kind.PROBABILITIES if given.get("norm") == b"L1" else Kind.LOGITS
    if producer.name.endswith(("regressor", "treeensemble")):  # It may have learnt probabilities.
        return TRANSFORMS.get(given.get("post_transform"), Kind.UNKNOWN)
    if not producer.name.endswith("classifier"):
        return None
    votes = min(given.get("class_weights", [-1])) >= 0
    transformed = given.get("post_transform", b"NONE") != b"NONE"
    return Kind.PROBABILITIES if transformed or votes or given.get("prob_a") else Kind.LOGITS


def _onnx_operations(path: Path) -> Iterator[tuple[str, Operation]]:
    import onnx
    import onnx.inliner

    from edgefleet_builder.formats.onnx_file import STANDARD_DOMAINS, all_nodes, real_inputs

    model = onnx.load(path, "protobuf", load_external_data=False)
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    varying = {value.name for value in real_inputs(model)}
    nodes = list(all_nodes(model.graph))
    for node in nodes:
        branches = [it.g for it in node.attribute if it.HasField("g")]
        if node.op_type != "Shape" and (branches or varying.intersection(node.input)):
            varying.update(node.output, (it.name for graph in branches for it in graph.output))
    for node in nodes:
        name, attributes = node.op_type.lower(), {}
        if node.domain == "ai.onnx.ml" or name == "lpnormalization":
            attributes = {it.name: onnx.helper.get_attribute_value(it) for it in node.attribute}
        elif node.domain not in (*STANDARD_DOMAINS, "com.microsoft"):
            name = "custom"
        for place, output in enumerate(node.output):
            inputs = list(node.input[name == "where" :])
            if name == "if":
                inputs = [branch.g.output[place].name for branch in node.attribute]
            yield output, Operation(name, _or_constant(inputs, varying), attributes)


def _tflite_operations(path: Path) -> Iterator[tuple[str, Operation]]:
    from edgefleet_builder.formats.tflite_file import name_of, operator_name, read_model

    model = read_model(path)
    graph = model.subgraphs[0]
    names = {int(i): name_of(graph.tensors[i]) for i in graph.outputs}  # Others may repeat.
    varying = {names.get(i, f"#{i}") for i in graph.inputs}
    for operator in graph.operators:
        family, _, name = operator_name(model, operator).lower().replace("_", "").partition(".")
        inputs, outputs = (
            [names.get(i, f"#{i}") for i in side] for side in (operator.inputs, operator.outputs)
        )
        if name != "shape" and varying.intersection(inputs):
            varying.update(outputs)
        name = "custom" if family == "custom" or name == "if" else name
        operation = Operation(name, _or_constant(inputs[name.startswith("select") :], varying))
        yield from ((output, operation) for output in outputs)


def _or_constant(tensors: list[str], varying: set[str]) -> tuple[str, ...]:
    return tuple(name if name in varying else "" for name in tensors)
