"""The float TFLite graph from which every TFLite artifact starts."""

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from edgefleet_builder.backends import Built
from edgefleet_builder.backends.lite_rt.convert import convert, find_bindings, moves_channels_last
from edgefleet_builder.backends.onnx_runtime.graph import simplify
from edgefleet_builder.backends.onnx_runtime.weights import graph_to_quantise
from edgefleet_builder.errors import RefusedError, refuse_on_error
from edgefleet_builder.formats import tflite_file as lite
from edgefleet_builder.graph.layers import Op, find_layers
from edgefleet_builder.graph.ranges import Statistics
from edgefleet_builder.job import Job, prepare
from edgefleet_builder.source import reference_target
from edgefleet_common.errors import ModelError
from edgefleet_targets.pipeline import Binding

# The ONNX names of the operators that the rules for layers and ranges look for.
ONNX_KINDS = {
    "CONCATENATION": "Concat",
    "HARD_SWISH": "HardSwish",
    "LOGISTIC": "Sigmoid",
    "MUL": "Mul",
    "PAD": "Pad",
    "RESHAPE": "Reshape",
    "SLICE": "Slice",
    "STRIDED_SLICE": "Slice",
    "TANH": "Tanh",
    "TRANSPOSE": "Transpose",
}


class LiteGraph:
    """A float TFLite model with its layers and calibration statistics.

    It never changes. The model is kept on disk, and `load` gives a copy to work on.
    """

    def __init__(self, job: Job, model: Any, origins: Mapping[str, str] | None = None) -> None:
        """Saves the model. For a converted one, `origins` gives each tensor's ONNX node."""
        self._job = job
        _prepare_for_quantiser(model)
        self.ops = list(read_ops(model, origins or {}))
        self.layers = find_layers(self.ops)
        lite.write_model(model, path := job.new_folder() / "model.tflite")
        self.built = Built(reference_target("tflite"), (path,))
        if origins is not None:
            self.built = self._with_bindings(self.built)

    def load(self) -> Any:
        return lite.read_model(self.built.files[0])

    @cached_property
    def statistics(self) -> dict[str, Statistics]:
        """Statistics over the calibration data, for each float tensor that a layer uses."""
        members = [op for layer in self.layers for op in (layer.core, *layer.others)]
        names = {name for op in members for name in (*op.inputs, *op.outputs)}
        by_channel = {layer.core.inputs[0] for layer in self.layers}
        pipeline, _ = self.built.open(self._job)
        with refuse_on_error("LiteRT cannot calibrate the model"):
            interpreter = Interpreter(
                str(self.built.files[0]),
                num_threads=len(os.sched_getaffinity(0)),
                experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
                experimental_preserve_all_tensors=True,
            )
            interpreter.allocate_tensors()
            details = interpreter.get_tensor_details()
            places = {detail["name"]: detail["index"] for detail in details}
            floats = names & {d["name"] for d in details if d["dtype"] == np.float32}
            found = {name: Statistics(-1 if name in by_channel else None) for name in floats}
            for inputs in self._job.calibration_inputs("calibrating", pipeline):
                for name, value in inputs.items():
                    interpreter.set_tensor(places[name], value)
                interpreter.invoke()
                for name, seen in found.items():
                    seen.add(interpreter.get_tensor(places[name]))
        return found

    def _with_bindings(self, built: Built) -> Built:
        job, spec = self._job, self._job.reference.spec
        if moves_channels_last(spec):
            name = spec.inputs[0].name
            built = replace(built, layout="nhwc", bindings={name: Binding(name, (0, 2, 3, 1))})
        sample = job.search_samples[0]
        try:
            pipeline, _ = built.open(job)
            got = pipeline.batch_outputs(prepare(pipeline, sample))
        except ModelError as error:
            raise RefusedError(f"onnx2tf's conversion does not run. {error}") from error
        expected = job.reference.batch_outputs(prepare(job.reference, sample))
        return replace(built, bindings={**built.bindings, **find_bindings(expected, got)})


def lite_graph(job: Job, equalise: bool = False) -> LiteGraph:
    def make() -> LiteGraph:
        if job.source.format == "tflite":
            return LiteGraph(job, lite.read_model(job.source.path))
        # With the batch fixed, arithmetic on shapes folds away. onnx2tf often gets it wrong.
        model = simplify(graph_to_quantise(job, equalise).load(one_sample=True), job.scratch)
        return LiteGraph(job, *convert(job, model))

    return job.shared((LiteGraph, equalise), make)


def read_ops(model: Any, origins: Mapping[str, str]) -> Iterator[Op]:
    """Lists the operators. A layer has the name of its ONNX node, or else of its output."""
    graph, taken = model.subgraphs[0], set()
    for operator in graph.operators:
        kind = lite.operator_name(model, operator).removeprefix("tflite.")
        given, made = (
            [graph.tensors[i] for i in at if i >= 0] for at in (operator.inputs, operator.outputs)
        )
        inputs = tuple(lite.name_of(t) for t in given if not lite.is_constant(model, t))
        outputs = tuple(map(lite.name_of, made))
        if not inputs or not outputs:
            continue
        name, count, macs, sizes = outputs[0], 0, 0, (0, 0)
        if kind in lite.WEIGHTED and lite.is_constant(model, given[1]):
            count = math.prod(lite.shape_of(given[1]))
            positions = given[2] if kind == "TRANSPOSE_CONV" else made[0]
            macs = count * math.prod(lite.shape_of(positions)[:-1])
            taken_by = given[2] if kind == "TRANSPOSE_CONV" else given[0]
            sizes = math.prod(lite.shape_of(taken_by)), math.prod(lite.shape_of(made[0]))
            origin = origins.get(lite.name_of(given[1]), name)
            name = name if origin in taken else origin
            taken.add(name)
        yield Op(name, ONNX_KINDS.get(kind, kind), inputs, outputs, count, macs, sizes)


def _prepare_for_quantiser(model: Any) -> None:
    """Gives the model unique names, current operator codes and FP32 weights."""
    for code in model.operatorCodes:
        code.builtinCode = max(code.builtinCode, code.deprecatedBuiltinCode)
    taken: set[bytes] = set()
    for graph in model.subgraphs:
        ends = [graph.tensors[index] for index in dict.fromkeys((*graph.inputs, *graph.outputs))]
        for tensor in dict.fromkeys((*ends, *graph.tensors)):
            while not tensor.name or tensor.name in taken:
                tensor.name = (tensor.name or b"") + b"_%d" % len(taken)
            taken.add(tensor.name)
        graph.operators = [op for op in graph.operators if not _fold_fp16_weights(model, graph, op)]


def _fold_fp16_weights(model: Any, graph: Any, operator: Any) -> bool:
    """If the operator only converts FP16 weights to FP32, stores its result and returns True."""
    if lite.operator_name(model, operator) != "tflite.DEQUANTIZE":
        return False
    half, whole = graph.tensors[operator.inputs[0]], graph.tensors[operator.outputs[0]]
    if half.type != schema.TensorType.FLOAT16 or not lite.is_constant(model, half):
        return False
    lite.store(model, whole, lite.values_of(model, half))
    return True
