"""Writes IR that is small, and the same from one build to the next."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import openvino as ov

from edgefleet_builder.errors import refuse_on_error
from edgefleet_targets.pipeline import PipelineSpec


def save(model: Any, spec: PipelineSpec, folder: Path, *, fp16: bool) -> tuple[Path, Path]:
    """Writes the .xml and .bin files. With `fp16`, float weights are stored as FP16."""
    _give_stable_names(model)
    for node in model.get_ops():
        for output in node.outputs():
            output.get_tensor().set_names(set())
    for ports, infos in ((model.inputs, spec.inputs), (model.outputs, spec.outputs)):
        for port, info in zip(ports, infos, strict=True):
            port.get_tensor().set_names({info.name})
    path = folder / "model.xml"
    with refuse_on_error("OpenVINO cannot save the model"):
        ov.save_model(model, path, compress_to_fp16=fp16)
    _shrink(path)
    return path, path.with_suffix(".bin")


def origins(model: Any) -> Iterator[tuple[Any, str]]:
    """Yields each node, last first, with the nearest named tensor that it leads to.

    OpenVINO makes several nodes of one ONNX operator, but keeps the name of its output.
    """
    inherited: dict[str, str] = {}
    for node in reversed(model.get_ordered_ops()):
        own = sorted(name for output in node.outputs() for name in output.get_names())
        unnamed = node.get_type_name() in ("Constant", "Convert") and node.get_name() in inherited
        tensor = inherited.get(node.get_name(), "") if unnamed or not own else own[0]
        for value in node.input_values():
            inherited[value.get_node().get_name()] = tensor
        yield node, tensor


def _give_stable_names(model: Any) -> None:
    """Names each node after its tensor, so that two builds give the same file.

    OpenVINO numbers new nodes with a counter that the whole process shares.
    """
    seen: Counter[str] = Counter()
    for node, tensor in list(origins(model)):
        seen[tensor] += 1
        node.set_friendly_name(f"{tensor}/{seen[tensor]}")
        for key in list(node.get_rt_info()):
            del node.get_rt_info()[key]
    model.set_friendly_name("model")
    if model.has_rt_info("nncf"):
        del model.get_rt_info()["nncf"]


def _shrink(path: Path) -> None:
    """Removes indentation and repeated shapes, which are half of the XML file."""
    tree = ElementTree.parse(path)
    for port in tree.iterfind("layers/layer/input/port"):
        port[:], port.attrib = [], {"id": port.attrib["id"]}
    for element in tree.iter():
        element.text, element.tail = (element.text or "").strip(), None
    tree.write(path, "utf-8", xml_declaration=True)
