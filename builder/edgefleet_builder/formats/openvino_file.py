"""Reads OpenVINO IR as the builder writes it: a graph in .xml, and its weights in .bin."""

import math
from pathlib import Path
from xml.etree import ElementTree

from edgefleet_builder.formats import Contents
from edgefleet_ota.manifest import TensorSpan

DTYPES = {"f32": "float32", "f16": "float16", "i8": "int8", "u8": "uint8", "i32": "int32"}


def describe(path: Path) -> Contents:
    operators: dict[str, str] = {}
    open_inputs, working_bytes = [], 0
    for layer in ElementTree.parse(path).iter("layer"):
        kind, name = layer.attrib["type"], layer.attrib["name"]
        operators.setdefault(f"openvino.{kind}", name)
        shapes = [
            [int(d.text or 0) for d in port.iter("dim")] for port in layer.iterfind("output/port")
        ]
        if kind == "Parameter" and -1 in shapes[0]:
            open_inputs.append(name)
        # Four bytes a value, and as much again for the layer's input.
        working_bytes = max(working_bytes, 8 * sum(abs(math.prod(shape)) for shape in shapes))
    return Contents(operators, open_inputs=tuple(open_inputs), working_bytes=working_bytes)


def tensor_spans(path: Path) -> list[TensorSpan]:
    if path.suffix != ".bin":
        return []
    spans = []
    for layer in ElementTree.parse(path.with_suffix(".xml")).iter("layer"):
        data = layer.find("data")
        if layer.get("type") == "Const" and data is not None and data.get("element_type") in DTYPES:
            facts = data.attrib
            shape = tuple(int(size) for size in facts["shape"].split(",") if size)
            place = int(facts["offset"]), int(facts["size"])
            spans.append(
                TensorSpan(layer.attrib["name"], *place, DTYPES[facts["element_type"]], shape)
            )
    return spans
