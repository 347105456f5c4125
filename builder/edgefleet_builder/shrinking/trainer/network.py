"""Turns an ONNX model into a PyTorch module, and puts that module's weights back into the graph.

Nothing is exported, so the graph keeps its names, its operators and its metadata.
"""

import sys
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
import torch
from onnx import numpy_helper

TOLERANCE = 1e-2  # Of the deviation of the outputs.


class Network:
    def __init__(self, model: onnx.ModelProto, outputs: list[str]) -> None:
        self._model = model
        self.module = _converter()(_for_any_batch(model), attach_onnx_mapping=True).eval()
        names = [it.name for it in model.graph.output]
        self._order = [names.index(it) for it in outputs]

    def __call__(self, inputs: Any) -> list[Any]:
        outputs = self.module(inputs)
        outputs = outputs if isinstance(outputs, list | tuple) else [outputs]
        return [outputs[at] for at in self._order]

    @property
    def layers(self) -> dict[str, Any]:
        """The modules with weights, by the name of their output in the graph."""
        return {
            it.onnx_mapping.outputs[0]: layer
            for it in self.module.children()
            for layer in it.modules()
            if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear)
        }

    def check(self, inputs: Any, expected: Any) -> None:
        """Stops unless a batch gets the outputs that ONNX Runtime gave for its first input."""
        with torch.no_grad():
            got = torch.cat([it[0].flatten() for it in self(inputs)]).cpu().numpy()
        if got.shape != expected.shape or (got - expected).std() > TOLERANCE * expected.std():
            sys.exit("onnx2torch changes its answers.")

    def to_onnx(self) -> onnx.ModelProto:
        model, layers = onnx.ModelProto(), self.layers
        model.CopyFrom(self._model)
        weights = {it.name: it for it in model.graph.initializer}
        for node in (it for it in model.graph.node if it.output[0] in layers):
            layer = layers[node.output[0]]
            for name, value in zip(node.input[1:], (layer.weight, layer.bias), strict=False):
                array = np.ascontiguousarray(value.detach().cpu().numpy())
                weights[name].CopyFrom(numpy_helper.from_array(array, name))
            for attribute in (it for it in node.attribute if it.name == "group"):
                attribute.i = layer.groups
        return model


class _SpaceToDepth(torch.nn.Module):  # type: ignore[misc]
    """ONNX Runtime makes this of YOLOX's first slices, and onnx2torch lacks it."""

    def __init__(self, block: int) -> None:
        super().__init__()
        self._block = block

    def forward(self, x: Any) -> Any:
        blocks = x.unflatten(3, (-1, self._block)).unflatten(2, (-1, self._block))
        return blocks.permute(0, 3, 5, 1, 2, 4).flatten(1, 3)


@cache
def _converter() -> Any:
    # onnx2torch imports torchvision for NonMaxSuppression and RoiAlign alone.
    stand_in: Any = SimpleNamespace(roi_align=None)
    sys.modules["torchvision"] = sys.modules["torchvision.ops"] = stand_in
    from onnx2torch import convert
    from onnx2torch.node_converters.registry import add_converter
    from onnx2torch.utils.common import onnx_mapping_from_node

    add_converter("SpaceToDepth", 13)(
        lambda node, _: (_SpaceToDepth(node.attributes["blocksize"]), onnx_mapping_from_node(node))
    )
    return convert


def _for_any_batch(source: onnx.ModelProto) -> onnx.ModelProto:
    """Lets each Reshape copy the batch from its input, where the exporter wrote a 1."""
    model = onnx.ModelProto()
    model.CopyFrom(source)
    constants = {it.name: it for it in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type == "Reshape" and node.input[1] in constants:
            shape = numpy_helper.to_array(constants[node.input[1]]).copy()
            shape[0] *= shape[0] != 1
            node.input[1] = f"{node.output[0]}.any_batch"
            model.graph.initializer.append(numpy_helper.from_array(shape, node.input[1]))
            del node.attribute[:]
    return model
