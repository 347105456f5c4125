"""Rewrites an ONNX model for older runtimes, without changing what it computes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
from onnx import helper, numpy_helper

from edgefleet_builder.errors import RefusedError, refuse_on_error
from edgefleet_builder.formats.onnx_file import (
    STANDARD_DOMAINS,
    all_nodes,
    opset_of,
    real_inputs,
    shape_of,
    value_infos,
)
from edgefleet_targets.pipeline_spec import PipelineSpec
from edgefleet_targets.profiles import Limits

# The opset at which an operator's meaning changed, beyond gaining types, inputs or attributes.
REDEFINED = {"DFT": 20, "GridSample": 20, "GroupNormalization": 21, "RoiAlign": 16}
AXES_BECAME_AN_INPUT = 18


def load_with_weights(path: Path) -> onnx.ModelProto:
    """Loads an ONNX model with its external weights, and inlines its local functions."""
    with refuse_on_error(f"ONNX cannot read {path.name}"):
        # A model hub's cache links to its files, and ONNX's own loader refuses links.
        model = onnx.load(path, "protobuf", load_external_data=False)
        constants = [a.t for node in all_nodes(model.graph) for a in node.attribute]
        for tensor in (*model.graph.initializer, *constants):
            if tensor.external_data:
                _load_external_data(tensor, path.parent)
        return onnx.inliner.inline_local_functions(model) if model.functions else model


def fix_inputs(model: onnx.ModelProto, spec: PipelineSpec, *, one_sample: bool) -> None:
    """Sets open input dimensions to the spec's sizes. `one_sample` fixes the batch too."""
    shapes = spec.static_shapes if one_sample else {info.name: info.shape for info in spec.inputs}
    changed = False
    for value in real_inputs(model):
        dimensions = value.type.tensor_type.shape.dim
        for dimension, size in zip(dimensions, shapes[value.name], strict=False):
            if size > 0 and dimension.dim_value != size:
                dimension.dim_value, changed = size, True
    if changed:
        del model.graph.value_info[:]


def make_portable(model: onnx.ModelProto, limits: Limits) -> onnx.ModelProto:
    """Lowers the opset and IR version to the target's limits. It may change `model`.

    Raises RefusedError, which names the node that cannot be lowered.
    """
    if limits.opset and opset_of(model) > limits.opset:
        model = _inline_newer_operators(model, limits.opset)
        _lower_opset(model, limits.opset)
    model.ir_version = min(model.ir_version, limits.ir_version or model.ir_version)
    domains = {*STANDARD_DOMAINS, *(node.domain for node in all_nodes(model.graph))}
    for unused in [entry for entry in model.opset_import if entry.domain not in domains]:
        model.opset_import.remove(unused)
    return model


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def _load_external_data(tensor: onnx.TensorProto, folder: Path) -> None:
    place = onnx.external_data_helper.ExternalDataInfo(tensor)
    with (folder / place.location).open("rb") as file:
        file.seek(place.offset or 0)
        tensor.raw_data = file.read(place.length or -1)
    del tensor.external_data[:]
    tensor.ClearField("data_location")


def _inline_newer_operators(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    """Replaces newer operators, such as Gelu and Mish, by ONNX's definitions in older ones."""
    used = {node.op_type for node in all_nodes(model.graph) if node.domain in STANDARD_DOMAINS}
    newer = [("", kind) for kind in sorted(used) if not onnx.defs.has(kind, opset)]
    if not newer:
        return model
    with refuse_on_error(f"ONNX cannot restate {newer[0][1]} for opset {opset}"):
        typed = onnx.shape_inference.infer_shapes(model)
        model = onnx.inliner.inline_selected_functions(typed, newer, inline_schema_functions=True)
    del model.graph.value_info[:]
    return model


def _lower_opset(model: onnx.ModelProto, opset: int) -> None:
    """Rewrites the nodes for an older opset.

    ONNX's own converter cannot lower Split and Resize, which most detectors have.
    """
    nodes = [node for node in all_nodes(model.graph) if node.domain in STANDARD_DOMAINS]
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    constants |= {n.output[0]: n.attribute[0].t for n in nodes if n.op_type == "Constant"}
    shapes, current = value_infos(model), opset_of(model)
    for node in nodes:
        if opset < AXES_BECAME_AN_INPUT <= current:
            _undo_opset_18(node, model.graph, constants, shapes)
        if not _lower_node(node, current, opset):
            raise RefusedError(
                f"The operator {node.op_type}, at the node {node.name or node.output[0]!r}, needs "
                f"a later opset than {opset}. Export the model with opset {opset}."
            )
    for entry in model.opset_import:
        if entry.domain in STANDARD_DOMAINS:
            entry.version = opset


def _undo_opset_18(
    node: onnx.NodeProto,
    graph: onnx.GraphProto,
    constants: Mapping[str, onnx.TensorProto],
    shapes: Mapping[str, onnx.ValueInfoProto],
) -> None:
    attributes = attributes_of(node)
    reduces = node.op_type.startswith("Reduce") and node.op_type != "ReduceSum"
    if reduces and len(node.input) == 2 and node.input[1] in constants:
        axes = numpy_helper.to_array(constants[node.input.pop()]).ravel().tolist()
        node.attribute.append(helper.make_attribute("axes", axes))
    elif "num_outputs" in attributes and node.input[0] in shapes:
        shape = shape_of(shapes[node.input[0]])
        length, parts = shape[attributes.get("axis", 0)] if shape else -1, len(node.output)
        if length > 0 and length % parts:  # Older opsets split evenly, or as they are told.
            step = -(-length // parts)
            sizes = [step] * (parts - 1) + [length - step * (parts - 1)]
            name = f"{node.output[0]}.sizes"
            graph.initializer.append(
                helper.make_tensor(name, onnx.TensorProto.INT64, [parts], sizes)
            )
            node.input[1:] = [name]
    if "num_outputs" in attributes:
        node.attribute.remove(next(a for a in node.attribute if a.name == "num_outputs"))


def _lower_node(node: onnx.NodeProto, current: int, opset: int) -> bool:
    """Drops newer attributes that hold their defaults. False if the node needs the newer opset."""
    if not onnx.defs.has(node.op_type, opset) or opset < REDEFINED.get(node.op_type, 0) <= current:
        return False
    older, newer = (onnx.defs.get_schema(node.op_type, version) for version in (opset, current))
    for attribute in [a for a in node.attribute if a.name not in older.attributes]:
        default = newer.attributes[attribute.name].default_value
        if (
            not default.type
            or helper.get_attribute_value(default) != attributes_of(node)[attribute.name]
        ):
            return False
        node.attribute.remove(attribute)
    while node.input and not node.input[-1]:
        node.input.pop()
    return len(node.input) <= older.max_input
