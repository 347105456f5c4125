"""Converts ONNX to float TFLite with onnx2tf, which runs in its own virtual environment.

onnx2tf renames tensors and moves their axes, so its result is checked against the source model.
"""

import re
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from onnx.helper import make_node
from onnx.numpy_helper import from_array

from edgefleet_builder.errors import RefusedError, refuse_on_error
from edgefleet_builder.formats.onnx_file import all_nodes, shape_of, value_infos
from edgefleet_builder.formats.tflite_file import encode_model, name_of, read_model
from edgefleet_builder.graph.portable import attributes_of
from edgefleet_builder.job import Job
from edgefleet_builder.tool_environment import ONNX2TF, run_tool, tool_environment
from edgefleet_targets.pipeline import Binding, PipelineSpec
from edgefleet_targets.tensors import Tensors, relative_error

# It asks for Python 3.12 and pins 18 packages. Its direct path to TFLite runs on 3.10 with these.
INSTALLS = (
    (
        *("numpy==2.2.6", "onnx==1.20.1", "onnxruntime<=1.26.0", "ai-edge-litert==2.1.2"),
        *("sne4onnx==2.0.1", "sng4onnx==2.0.1", "flatbuffers==25.12.19", "tqdm==4.67.1", "psutil"),
    ),
    ("--no-deps", "--ignore-requires-python", f"onnx2tf=={ONNX2TF}"),
)
MAX_RELATIVE_ERROR = 0.01
MAX_MOVED_RANK = 6
_NODE = re.compile(r"node(\d+)x")


def converter() -> Path:
    return tool_environment("onnx2tf", INSTALLS)


def moves_channels_last(spec: PipelineSpec) -> bool:
    """Whether the converted model takes a batch of pictures in another layout than the source."""
    return spec.image is not None and spec.layout == "nchw" and spec.batch > 0


def convert(job: Job, model: onnx.ModelProto) -> tuple[Any, dict[str, str]]:
    """Returns the TFLite model, and the name of the ONNX node for each tensor of weights.

    `model` is changed.
    """
    job.progress.say("converting to TFLite (the first time installs onnx2tf)")
    spec, folder = job.reference.spec, job.new_folder()
    _splits_to_slices(model)
    nodes = [node.name for node in model.graph.node]
    inputs = {info.name: f"input{i}x" for i, info in enumerate(spec.inputs)}
    outputs = {info.name: f"output{i}x" for i, info in enumerate(spec.outputs)}
    _rename(model, inputs | outputs)
    onnx.save(model, folder / "model.onnx")
    command: list[str | Path] = [converter(), "-Im", "onnx2tf", "-i", "model.onnx", "-o", "."]
    command += ["-tb", "flatbuffer_direct", "--not_use_onnxsim", "--not_use_opname_auto_generate"]
    if not moves_channels_last(spec):
        command += ["--keep_shape_absolutely_input_names", *inputs.values()]
    try:
        run_tool(command, "onnx2tf cannot convert the model", folder)
    except RefusedError as error:
        raise RefusedError(_NODE.sub(lambda at: nodes[int(at[1])], str(error))) from error
    lite = read_model(folder / "model_float32.tflite")
    for file in folder.glob("model*"):
        file.unlink()
    graph = lite.subgraphs[0]
    graph.inputs = _restore_names(graph, graph.inputs, inputs)
    graph.outputs = _restore_names(graph, graph.outputs, outputs)
    lite.signatureDefs = lite.metadata = None
    _fix_shapes(lite)
    found = ((name_of(tensor), _NODE.match(name_of(tensor))) for tensor in graph.tensors)
    return lite, {name: nodes[int(at[1])] for name, at in found if at}


def find_bindings(expected: Tensors, got: Tensors) -> dict[str, Binding]:
    """Finds how each output's axes were moved, from both models' outputs for one sample."""
    bindings = {}
    for name, wanted in expected.items():
        unmoved = tuple(range(wanted.ndim))
        orders = permutations(unmoved) if wanted.ndim <= MAX_MOVED_RANK else [unmoved]
        errors = {
            axes: relative_error(wanted.transpose(axes), got[name])
            for axes in orders
            if wanted.transpose(axes).shape == got[name].shape
        }
        axes = min(errors, key=errors.__getitem__, default=None)
        if axes is None or not errors[axes] <= MAX_RELATIVE_ERROR:
            raise RefusedError(
                f"onnx2tf's conversion changes the output {name!r}. "
                "Export the model to TFLite yourself, and give that file as the source."
            )
        if axes != unmoved:
            bindings[name] = Binding(name, axes)
    return bindings


def _splits_to_slices(model: onnx.ModelProto) -> None:
    """Replaces each Split by Slice nodes.

    onnx2tf transposes the channels before and after each Split, but not around a Slice.
    """
    values, nodes = value_infos(model), []
    for node in model.graph.node:
        axis = attributes_of(node).get("axis", 0) if node.op_type == "Split" else None
        shapes = [shape_of(values[name]) if name in values else () for name in node.output]
        if axis is None or not all(shape and shape[axis] > 0 for shape in shapes):
            nodes.append(node)
            continue
        start = 0
        for output, shape in zip(node.output, shapes, strict=True):
            bounds = {
                f"{output}.start": start,
                f"{output}.end": start + shape[axis],
                f"{output}.axis": axis,
            }
            model.graph.initializer.extend(from_array(np.array([n]), k) for k, n in bounds.items())
            nodes.append(make_node("Slice", [node.input[0], *bounds], [output], node.name))
            start += shape[axis]
    del model.graph.node[:]
    model.graph.node.extend(nodes)


def _fix_shapes(model: Any) -> None:
    """Gives each tensor a fixed shape.

    onnx2tf marks some fixed sizes as open, and an NPU does not take such tensors.
    """
    with refuse_on_error("onnx2tf's conversion does not load"):
        plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        interpreter = Interpreter(None, encode_model(model), experimental_op_resolver_type=plain)
        interpreter.allocate_tensors()
    for detail in interpreter.get_tensor_details():
        if detail["index"] < len(tensors := model.subgraphs[0].tensors):
            tensors[detail["index"]].shape = detail["shape"]
            tensors[detail["index"]].shapeSignature = None


def _rename(model: onnx.ModelProto, names: dict[str, str]) -> None:
    """Gives nodes, inputs and outputs simple names, which onnx2tf does not change."""
    for index, node in enumerate(model.graph.node):
        node.name = f"node{index}x"
    for node in all_nodes(model.graph):
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    for value in (*model.graph.input, *model.graph.output):
        value.name = names[value.name]


def _restore_names(graph: Any, indices: Any, names: dict[str, str]) -> list[int]:
    """Gives tensors their own names again, and returns them in the source's order."""
    by_name = {name_of(graph.tensors[index]): int(index) for index in indices}
    for name, plain in names.items():
        if plain not in by_name:
            raise RefusedError(f"onnx2tf's conversion loses the tensor {name!r}.")
        graph.tensors[by_name[plain]].name = name.encode()
    return [by_name[plain] for plain in names.values()]
