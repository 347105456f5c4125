"""Small models that really work, with data and specs for them."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

SIDE = 24
COLOURS = {
    "red": (200, 70, 50),
    "green": (70, 170, 70),
    "blue": (50, 70, 200),
    "yellow": (190, 180, 50),
}
LABELS = list(COLOURS)


class Graph:
    """Each method adds a node or a constant, and returns the name of its output."""

    def __init__(self, seed=0):
        self.random = np.random.RandomState(seed)
        self.nodes, self.constants = [], []

    def constant(self, value, name=None):
        value = np.asarray(value)
        value = value.astype(np.float32) if value.dtype.kind == "f" else value
        self.constants.append(numpy_helper.from_array(value, name or f"c{len(self.constants)}"))
        return self.constants[-1].name

    def add(self, operator, name, *inputs, **attributes):
        inputs = [given if isinstance(given, str) else self.constant(given) for given in inputs]
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def weights(self, *shape):
        return self.random.standard_normal(shape) * (2 / np.prod(shape[1:])) ** 0.5

    def conv(self, name, x, weight, bias=None, **attributes):
        bias = self.random.uniform(0, 0.1, len(weight)) if bias is None else bias
        constants = self.constant(weight, f"{name}.weight"), self.constant(bias, f"{name}.bias")
        y = self.add("Conv", name, x, *constants, pads=[weight.shape[-1] // 2] * 4, **attributes)
        return self.add("Relu", f"{name}.relu", y)

    def model(self, inputs, outputs, opset=17):
        ends = [
            [helper.make_tensor_value_info(n, TensorProto.FLOAT, shape) for n, shape in x.items()]
            for x in (inputs, outputs)
        ]
        graph = helper.make_graph(self.nodes, "test", *ends, self.constants)
        opsets = [helper.make_opsetid("", opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=8 if opset < 19 else 10)


def picture(index):
    """A noisy patch of the colour `LABELS[index % 4]`, on grey."""
    random = np.random.RandomState(index)
    pixels = np.full((SIDE, SIDE, 3), random.uniform(90, 150))
    top, left = random.randint(0, 6, 2)
    pixels[top : top + 18, left : left + 18] = COLOURS[LABELS[index % 4]] + random.normal(0, 12, 3)
    return (pixels + random.normal(0, 15, pixels.shape)).clip(0, 255).astype(np.uint8)


def as_input(indices):
    return np.stack([picture(i) for i in indices]).transpose(0, 3, 1, 2).astype(np.float32) / 255


def classifier(flaw=None, opset=17, side=SIDE, activation=None, **attributes):
    """Names the colour of a patch. A flaw changes no answer, but ruins plain INT8.

    `outlier`: one unused channel of conv2 dwarfs the others.
    `uneven`: the same before a depthwise layer, where equalisation can mend it.
    `dead`: a channel of conv2 has next to no weights, so its bias overflows 32 bits.
    """
    g = Graph()
    w1, w2, w3, w4 = (g.weights(*s) for s in ((16, 3, 3, 3), (16, 16, 1, 1), *[(48, 16, 3, 3)] * 2))
    b2, groups = g.random.uniform(0, 0.1, 16), 1
    if flaw == "outlier":
        b2[0], w3[:, 0] = 3000, 0
    elif flaw == "uneven":
        gain = np.array([400.0] + [1] * 15)
        w2, b2, groups = (w2.T * gain).T, b2 * gain + [100, *[0] * 15], 16
        w3 = (g.weights(48, 1, 3, 3).T / gain.repeat(3)).T
    elif flaw == "dead":
        w2[0], b2[0] = 1e-12, 2
    x = g.conv("conv2", g.conv("conv1", "image", w1, strides=[2, 2]), w2, b2)
    x = g.conv("conv3", x, w3, group=groups, strides=[2, 2])
    x = g.conv("conv4", x, np.tile(w4, (2, 3, 1, 1)) / 3**0.5)
    x = g.add(activation, "activation", x, **attributes) if activation else x
    x = g.add("Flatten", "features", g.add("GlobalAveragePool", "pool", x))
    inputs = {"image": ["batch", 3, side, side]}
    session = ort.InferenceSession(g.model(inputs, {x: None}, opset).SerializeToString())
    features = session.run(None, {"image": as_input(range(5000, 5200))})[0].astype(np.float64)
    centred, wanted = features - features.mean(0), 6 * np.eye(4)[np.arange(200) % 4] - 1.5
    gram = centred.T @ centred
    head = np.linalg.solve(gram + np.trace(gram) / 100 * np.eye(96), centred.T @ wanted)
    g.add("Gemm", "logits", x, head.T, -features.mean(0) @ head, transB=1)
    return g.model(inputs, {"logits": ["batch", 4]}, opset)


def sensor_model():
    """Two inputs and three outputs, none in alphabetical order, and one with axes of equal size."""
    g = Graph(1)
    wave = g.add("Conv", "wave.conv", "wave", g.weights(8, 3, 3), np.zeros(8), pads=[1, 1])
    g.add("Relu", "z/map:0", wave)
    flat = g.add("Flatten", "flat", "z/map:0")
    joined = g.add("Concat", "joined", flat, "level.1", axis=1)
    hidden = g.add("Gemm", "hidden", joined, g.weights(16, 68), np.zeros(16), transB=1)
    hidden = g.add("Relu", "hidden.relu", hidden)
    for name in ("state", "alarm"):
        g.add("Gemm", name, hidden, g.weights(5, 16), np.ones((1, 5)), transB=1)
    outputs = {"state": ["n", 5], "z/map:0": ["n", 8, 8], "alarm": ["n", 5]}
    return g.model({"wave": ["n", 3, 8], "level.1": ["n", 4]}, outputs)


def sensor_inputs(count, seed=0):
    random = np.random.RandomState(seed)
    shapes = {"wave": (count, 3, 8), "level.1": (count, 4)}
    return {name: random.standard_normal(shape).astype("f") for name, shape in shapes.items()}


def write_spec(path, **table):
    """Keys whose value is None are left out."""

    def lines(values):
        plain = {k: v for k, v in values.items() if v is not None and not isinstance(v, dict)}
        return [f"{key} = {json.dumps(value)}" for key, value in plain.items()]

    text = lines({"name": "test", "version": "1.0.0", "source": "model.onnx"} | table)
    for name, inner in table.items():
        text += [f"[{name}]", *lines(inner)] if isinstance(inner, dict) else []
    path.write_text("\n".join(text) + "\n")
    return path


def classifier_project(folder: Path, model=None, **changes):
    """The path of a spec, beside its model, 40 pictures to calibrate on and 80 in class folders."""
    for index in range(120):
        place = folder / ("calibration" if index >= 80 else f"evaluation/{LABELS[index % 4]}")
        place.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture(index)).save(place / f"{index}.png")
    onnx.save(model or classifier(), folder / "model.onnx")
    (folder / "labels.txt").write_text("\n".join(LABELS))
    data = {"calibration": "calibration", "evaluation": "evaluation"} | changes.pop("data", {})
    table = {"task": "classification", "labels": "labels.txt", "budget": {"max_drop": 5}}
    table["reserve"] = False  # It would make each build one more. None gives the default.
    return write_spec(folder / "model.toml", **table | changes, data=data)


def sensor_project(folder: Path, **changes):
    onnx.save(sensor_model(), folder / "model.onnx")
    for seed, role in enumerate(("calibration", "evaluation")):
        np.savez(folder / f"{role}.npz", **sensor_inputs(80, seed))
    data = {"calibration": "calibration.npz", "evaluation": "evaluation.npz"}
    return write_spec(folder / "model.toml", task="tensor", data=data, **changes)
