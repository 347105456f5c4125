"""Small segmentation models that really work, with scenes of coloured discs for them."""

import numpy as np
import onnx
from onnx import TensorProto
from PIL import Image

from tests.builder.models import Graph, write_spec

SIDE = 32
LABELS = ["background", "red", "blue"]
COLOURS = np.array([(110, 110, 110), (200, 60, 50), (50, 60, 200)])
CELLS = sum((SIDE // it) ** 2 for it in (8, 16, 32))


def scene(index, size=(48, 64)):
    """A picture with a red disc on its left and a blue one on its right, and each pixel's class."""
    random, (rows, columns) = np.random.RandomState(index), np.indices(size)
    classes = np.zeros(size, np.uint8)
    for number in (1, 2):
        y, x = random.uniform(0.35, 0.65) * size[0], (number / 2 - 0.25) * size[1]
        classes[np.hypot(rows - y, columns - x) < random.uniform(0.15, 0.22) * size[1]] = number
    pixels = COLOURS[classes] + random.normal(0, 6, (*size, 3))
    return pixels.clip(0, 255).astype(np.uint8), classes


def _nearness(g, stride):
    """Logits of the nearest colour, for each cell."""
    colours = COLOURS / 255
    weight, bias = 80 * colours[:, :, None, None], -40 * (colours**2).sum(axis=1)
    pooled = g.add("AveragePool", "cells", "image", kernel_shape=[stride] * 2, strides=[stride] * 2)
    return g.add("Conv", "near", pooled, weight - weight[0], bias - bias[0])


def semantic(form="nchw", stride=2):
    """`form` is nchw, nhwc, softmax, sigmoid, classes, or lone for one logit of red."""
    g, side = Graph(), SIDE // stride
    near, shape = _nearness(g, stride), [1, 3, side, side]
    if form == "nhwc":
        g.add("Transpose", "map", near, perm=[0, 2, 3, 1])
        shape = [1, side, side, 3]
    elif form == "classes":
        g.add("ArgMax", "map", near, axis=1, keepdims=0)
        shape = [1, side, side]
    elif form == "lone":
        g.add("Gather", "map", near, np.array([1]), axis=1)
        shape = [1, 1, side, side]
    else:
        operator = {"nchw": "Identity", "softmax": "Softmax", "sigmoid": "Sigmoid"}[form]
        g.add(operator, "map", near, **({"axis": 1} if form == "softmax" else {}))
    model = g.model({"image": [1, 3, SIDE, SIDE]}, {"map": shape})
    if form == "classes":
        model.graph.output[0].type.tensor_type.elem_type = TensorProto.INT64
    return model


def instances(sign=1):
    """Has Ultralytics' outputs. It finds red in the left half, and blue in the right."""
    g = Graph()
    near = _nearness(g, 2)
    g.add("Identity", "prototypes", near)
    best = g.add("Sigmoid", "seen", g.add("GlobalMaxPool", "peak", near))
    fixed, scores = np.zeros((1, 9, CELLS)), np.zeros((3, 9 * CELLS))
    for at in (0, 1):
        fixed[0, :4, at] = SIDE * (0.25 + at / 2), SIDE / 2, SIDE / 2 - 0.5, SIDE - 0.5
        fixed[0, 7 + at, at] = sign
        scores[1 + at, (4 + at) * CELLS + at] = 1
    spread = g.add("MatMul", "spread", g.add("Flatten", "flat", best), scores)
    g.add("Add", "table", g.add("Reshape", "rows", spread, np.array([1, 9, CELLS])), fixed)
    outputs = {"prototypes": [1, 3, SIDE // 2, SIDE // 2], "table": [1, 9, CELLS]}
    return g.model({"image": [1, 3, SIDE, SIDE]}, outputs)


def save_scenes(folder, indices, *, masks="masks", images="images", paint=Image.fromarray):
    for index in indices:
        pixels, classes = scene(index)
        for name, image in ((images, Image.fromarray(pixels)), (masks, paint(classes))):
            (folder / name).mkdir(parents=True, exist_ok=True)
            image.save(folder / name / f"{index}.png")


def project(folder, model, labels=LABELS, **changes):
    folder.mkdir(exist_ok=True)
    onnx.save(model, folder / "model.onnx")
    (folder / "labels.txt").write_text("\n".join(labels))
    table = {"task": "segmentation", "labels": "labels.txt", "input": {"range": [0, 1]}}
    return write_spec(folder / "model.toml", **table | changes)
