"""`fine_tune.py IN.onnx PHOTOS.npz OUT.onnx` trains every layer of ResNet-18 for one epoch.

It needs only PyTorch, onnx and NumPy, so it can run in an environment of its own.
"""

import sys

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch.nn import functional

BATCH, LEARNING_RATE = 10, 1e-5  # AdamW, at a usual rate for fine-tuning.
OPERATORS = {
    "Conv": lambda a, x, w, b: functional.conv2d(x, w, b, a["strides"], a["pads"][:2]),
    "Relu": lambda a, x: x.relu(),
    "MaxPool": lambda a, x: functional.max_pool2d(
        x, a["kernel_shape"], a["strides"], a["pads"][:2]
    ),
    "Add": lambda a, x, y: x + y,
    "GlobalAveragePool": lambda a, x: x.mean((2, 3), keepdim=True),
    "Flatten": lambda a, x: x.flatten(1),
    "Gemm": lambda a, x, w, b: functional.linear(x, w, b),
}


def forward(graph, weights, images):
    values = weights | {graph.input[0].name: images}
    for node in graph.node:
        attributes = {it.name: helper.get_attribute_value(it) for it in node.attribute}
        values[node.output[0]] = OPERATORS[node.op_type](attributes, *map(values.get, node.input))
    return values[graph.output[0].name]


def main(source, samples, out):
    model, data = onnx.load(source), np.load(samples)
    weights = {
        it.name: torch.tensor(numpy_helper.to_array(it), requires_grad=True)
        for it in model.graph.initializer
    }
    optimiser = torch.optim.AdamW(weights.values(), LEARNING_RATE)
    batches = (torch.tensor(data[name]).split(BATCH) for name in ("images", "labels"))
    for images, labels in zip(*batches, strict=True):
        optimiser.zero_grad()
        functional.cross_entropy(forward(model.graph, weights, images), labels).backward()
        optimiser.step()
    for it in model.graph.initializer:
        it.CopyFrom(numpy_helper.from_array(weights[it.name].detach().numpy(), it.name))
    onnx.save(model, out)


if __name__ == "__main__":
    main(*sys.argv[1:])
