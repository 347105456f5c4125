"""Builds an ONNX graph from pretrained ResNet-18 weights, so that the demo needs no PyTorch.

The model takes RGB, resized bicubically with a crop fraction of 0.95 and normalised with
ImageNet's mean and deviation. It gives 1,000 logits.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from edgefleet_targets.privacy import silence_vendors

REPOSITORY = "timm/resnet18.a1_in1k"
BATCH_NORM_EPSILON = 1e-5


def write_resnet18(path: Path) -> None:
    silence_vendors()
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    net = _Network(load_file(hf_hub_download(REPOSITORY, "model.safetensors")))
    x = net.add("Relu", "relu", net.conv("conv1", "bn1", "image", stride=2))
    x = net.add("MaxPool", "maxpool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage in (1, 2, 3, 4):
        x = net.block(f"layer{stage}.0", x, stride=1 if stage == 1 else 2)
        x = net.block(f"layer{stage}.1", x, stride=1)
    x = net.add("Flatten", "flatten", net.add("GlobalAveragePool", "pool", x))
    net.add("Gemm", "logits", x, net.constant("fc.weight"), net.constant("fc.bias"), transB=1)

    image = helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", 3, 224, 224])
    logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", 1000])
    graph = helper.make_graph(net.nodes, "resnet18", [image], [logits], net.constants)
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)


class _Network:
    """Collects the graph. Each method adds nodes and returns the name of their output."""

    def __init__(self, weights: dict[str, NDArray[Any]]) -> None:
        self.weights = weights
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []

    def add(self, operator: str, name: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def constant(self, name: str, value: NDArray[Any] | None = None) -> str:
        value = self.weights[name] if value is None else value
        self.constants.append(numpy_helper.from_array(value.astype(np.float32), name))
        return name

    def conv(self, name: str, norm: str, x: str, stride: int = 1) -> str:
        """Adds a convolution with its batch normalisation folded in."""
        gamma, beta, mean, variance = (
            self.weights[f"{norm}.{part}"]
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        gain = gamma / np.sqrt(variance + BATCH_NORM_EPSILON)
        kernel = self.weights[f"{name}.weight"] * gain[:, None, None, None]
        weight = self.constant(f"{name}.weight", kernel)
        bias = self.constant(f"{name}.bias", beta - mean * gain)
        pads = [kernel.shape[-1] // 2] * 4
        return self.add("Conv", name, x, weight, bias, strides=[stride] * 2, pads=pads)

    def block(self, name: str, x: str, stride: int) -> str:
        y = self.add("Relu", f"{name}.act1", self.conv(f"{name}.conv1", f"{name}.bn1", x, stride))
        y = self.conv(f"{name}.conv2", f"{name}.bn2", y)
        if stride > 1:
            x = self.conv(f"{name}.downsample.0", f"{name}.downsample.1", x, stride)
        return self.add("Relu", f"{name}.act2", self.add("Add", f"{name}.add", y, x))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("Usage: python -m edgefleet.demo.resnet18 OUT.onnx")
    write_resnet18(Path(sys.argv[1]))
