"""What scikit-learn's export to ONNX needs before a runtime can serve it, and what it shows."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from edgefleet_builder.formats.onnx_file import all_nodes, real_inputs
from edgefleet_builder.graph.portable import attributes_of
from edgefleet_common.errors import InputError

PRODUCERS = ("skl2onnx", "OnnxMLTools")
_REAL = (TensorProto.FLOAT, TensorProto.DOUBLE)


def has_label_outputs(model: onnx.ModelProto) -> bool:
    """Whether it gives its scores as maps, or its class as text."""
    mapped = any(node.op_type == "ZipMap" for node in model.graph.node)
    return mapped or (model.producer_name in PRODUCERS and any(map(_is_text, model.graph.output)))


def has_doubles(model: onnx.ModelProto) -> bool:
    types = (it.type.tensor_type.elem_type for it in real_inputs(model))
    return model.producer_name in PRODUCERS and TensorProto.DOUBLE in types


def keep_only_scores(model: onnx.ModelProto) -> None:
    """Leaves the scores as the only output, and puts the classes' names into the metadata."""
    graph, names = model.graph, _class_names(model.graph)
    for node in graph.node:
        given = attributes_of(node)
        if node.op_type == "SVMClassifier" and "support_vectors" in given and "prob_a" not in given:
            raise InputError(
                "This SVC gives margins, which are not a score for each class. Fit it with "
                "probabilities, such as by CalibratedClassifierCV, and export it again."
            )
    kept = [it for it in graph.output if it.type.tensor_type.elem_type in _REAL]
    for node in (it for it in graph.node if it.op_type == "ZipMap"):
        node.CopyFrom(helper.make_node("Cast", node.input, node.output, to=TensorProto.FLOAT))
        shape = (None, len(names) or None)
        kept.append(helper.make_tensor_value_info(node.output[0], TensorProto.FLOAT, shape))
    del graph.output[:], graph.value_info[:]
    graph.output.extend(kept)
    _remove_unused(graph)
    model.metadata_props.add(key="names", value=repr(names))


def spell_out_scalers(graph: onnx.GraphProto) -> None:
    """Replaces each Scaler by standard operators. ONNX infers no types past one."""
    nodes = []
    for node in graph.node:
        if (node.domain, node.op_type) != ("ai.onnx.ml", "Scaler"):
            nodes.append(node)
            continue
        given, name = {"offset": [0], "scale": [1]} | attributes_of(node), node.output[0]
        for key in ("offset", "scale"):
            values = np.array(given[key], np.float32)
            graph.initializer.append(numpy_helper.from_array(values, f"{name}.{key}"))
        nodes += [
            helper.make_node("Cast", node.input, [f"{name}.real"], to=TensorProto.FLOAT),
            helper.make_node("Sub", [f"{name}.real", f"{name}.offset"], [f"{name}.centred"]),
            helper.make_node("Mul", [f"{name}.centred", f"{name}.scale"], [name]),
        ]
    if len(nodes) > len(graph.node):
        del graph.node[:]
        graph.node.extend(nodes)


def input_scaling(path: Path) -> tuple[NDArray[Any], NDArray[Any]] | None:
    """The mean and the deviation of the training data, if the model begins by standardising it."""
    model = onnx.load(path, "protobuf", load_external_data=False)
    if model.producer_name not in PRODUCERS or len(inputs := real_inputs(model)) != 1:
        return None
    constants = {it.name: it for it in model.graph.initializer if not it.external_data}
    readers = {it.input[0]: it for it in model.graph.node if it.input}
    first = readers.get(inputs[0].name)
    second = first and readers.get(first.output[0])
    if first and first.op_type == "Scaler":
        mean, scale = (np.array(attributes_of(first).get(it, [1.0])) for it in ("offset", "scale"))
        std = 1 / np.where(scale, scale, 1)
    elif first and second and (first.op_type, second.op_type) == ("Sub", "Div"):
        if not {first.input[1], second.input[1]} <= constants.keys():
            return None
        mean, std = (
            numpy_helper.to_array(constants[it.input[1]]).ravel() for it in (first, second)
        )
    else:
        return None
    return (mean, std) if mean.any() and (std != 1).any() and mean.shape == std.shape else None


def split_points(path: Path) -> dict[int, set[float]]:
    """The values at which the model's trees split each column, if they read the input itself."""
    model = onnx.load(path, "protobuf", load_external_data=False)
    inputs, found = [it.name for it in real_inputs(model)], defaultdict[int, set[float]](set)
    for node in model.graph.node:
        if node.op_type.startswith("TreeEnsemble") and list(node.input) == inputs:
            given = attributes_of(node)
            keys = ("nodes_featureids", "nodes_values", "nodes_modes")
            for column, value, mode in zip(*(given.get(it, ()) for it in keys), strict=False):
                if mode in (b"BRANCH_LEQ", b"BRANCH_LT"):
                    found[column].add(value)
    return found


def _is_text(value: onnx.ValueInfoProto) -> bool:
    return bool(value.type.tensor_type.elem_type == TensorProto.STRING)


def _class_names(graph: onnx.GraphProto) -> list[str]:
    """The last list of classes in the graph. Those before it may be an ensemble's members'."""
    constants = {it.name: it for it in graph.initializer}
    for node in reversed(graph.node):
        listed = [it for key, it in attributes_of(node).items() if key.startswith("classlabels_")]
        if node.op_type == "ArrayFeatureExtractor" and node.input[0].startswith("classes"):
            listed = [numpy_helper.to_array(constants[node.input[0]]).tolist()]
        if listed:
            names = (
                it.decode(errors="replace") if isinstance(it, bytes) else it for it in listed[0]
            )
            return [" ".join(str(it).split()) for it in names]
    return []


def _remove_unused(graph: onnx.GraphProto) -> None:
    needed, kept = {it.name for it in graph.output}, []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            kept.append(node)
            inner = (it for a in node.attribute if a.HasField("g") for it in all_nodes(a.g))
            needed.update(node.input, *(it.input for it in inner))
    constants = [it for it in graph.initializer if it.name in needed]
    del graph.node[:], graph.initializer[:]
    graph.node.extend(reversed(kept))
    graph.initializer.extend(constants)
