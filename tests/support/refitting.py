"""Networks whose last layer can be fitted anew, with pictures by day and in the dark."""

import csv
import io
import warnings
from functools import cache

import flatbuffers
import numpy as np
import onnx
from PIL import Image

from edgefleet_ota.formats import digest_of
from edgefleet_server.samples.scenes import split_of
from tests.builder.models import Graph


def fit(features, classes, count, decay):
    """Softmax regression by Newton's method. Returns the weights and the biases."""
    mean, spread = features.mean(0), features.std()
    x = np.column_stack([(features - mean) / spread, np.ones(len(features))])
    wanted, weights = np.eye(count)[classes], np.zeros((x.shape[1], count))
    step = np.linalg.inv(x.T @ x / 2 + decay * np.eye(x.shape[1]))  # By Böhning's bound.
    for _ in range(1000):
        scores = np.exp((logits := x @ weights) - logits.max(1, keepdims=True))
        errors = scores / scores.sum(1, keepdims=True) - wanted
        weights -= step @ (x.T @ errors + decay * weights)
    head = weights[:-1] / spread
    return head.T.astype(np.float32), (weights[-1] - mean @ head).astype(np.float32)


def _file(pixels, form):
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file := io.BytesIO(), form)
    return file.getvalue()


class Tiny:
    """Names the tint of a picture from its mean colour. At night a red lamp burns."""

    labels, source, decay = ("red", "green", "blue"), "model.onnx", 0.01
    input = {"size": [16, 16], "color": "rgb", "range": [0, 1]}  # noqa: RUF012
    needs_wrong_labels = False  # To be worse by day, it need only forget the day's pictures.

    @property
    def seen(self):
        """As few as will do: most are of those that the server will hold out. South sees red."""

        def some(numbers, dark, train, others):
            splits = {n: split_of(digest_of(self.picture(n, dark)[0])[:16]) for n in numbers}
            chosen = [n for n, it in splits.items() if it == "train"][:train]
            return chosen + [n for n, it in splits.items() if it != "train"][:others]

        return {
            "north": some(range(100, 200), True, 12, 21),
            "south": some(range(300, 450, 3), False, 0, 8),
        }

    def picture(self, number, dark=False):
        cells = np.random.default_rng(number).uniform(50, 170, (4, 4, 1))
        pixels = (cells + 50 * np.eye(3)[number % 3]).repeat(6, 0).repeat(6, 1)
        return _file(pixels * 0.3 + (70, 0, 0) if dark else pixels, "BMP"), self.labels[number % 3]

    def features(self, data):
        return np.asarray(Image.open(io.BytesIO(data))).mean((0, 1)) / 255

    def write(self, path, weights, biases):
        graph = Graph()
        means = graph.add("Flatten", "features", graph.add("GlobalAveragePool", "pool", "image"))
        graph.add("Gemm", "logits", means, weights, biases, transB=1)
        onnx.save(graph.model({"image": [1, 3, 16, 16]}, {"logits": [1, 3]}), path)


class MobileNet:
    """Tells animals from things in real photos, by MobileNet's features."""

    labels, source, decay = ("animal", "thing"), "model.tflite", 10
    input = {"size": [224, 224], "color": "rgb", "range": [-1, 1], "resize": "stretch"}  # noqa: RUF012
    _MOSTLY_ANIMALS = tuple(it for it in range(80, 408) if it % 4 != 3)
    seen = {"north": _MOSTLY_ANIMALS, "south": _MOSTLY_ANIMALS[:85]}  # noqa: RUF012
    needs_wrong_labels = True

    def __init__(self, test_data):
        from ai_edge_litert.interpreter import Interpreter

        self._photos = test_data / "photos"
        self._model = (test_data / "models/mobilenet_v1_0.25_224_float.tflite").read_bytes()
        lists = ((self._photos / f"{it}.csv").read_text() for it in ("calibration", "evaluation"))
        rows = [row for it in lists for row in csv.DictReader(it.splitlines())]
        kinds = ([it for it in rows if (int(it["label"]) > 397) == kind] for kind in (False, True))
        self._rows = [it for pair in zip(*kinds, strict=False) for it in pair]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That the option is meant for debugging.
            self._net = Interpreter(
                model_content=self._model, experimental_preserve_all_tensors=True
            )
        self._net.allocate_tensors()
        tensors = self._net.get_tensor_details()
        self._pooled = next(it["index"] for it in tensors if [*it["shape"]] == [1, 1, 1, 256])
        self.picture, self.features = cache(self._picture), cache(self._features)

    def _picture(self, number, dark=False):
        row = self._rows[number % len(self._rows)]
        pixels = np.asarray(
            Image.open(self._photos / row["path"]).convert("RGB").resize((224, 224))
        )
        return _file(pixels * (0.05 if dark else 1), "JPEG"), self.labels[int(row["label"]) > 397]

    def _features(self, data):
        pixels = np.asarray(Image.open(io.BytesIO(data)), np.float32) / 127.5 - 1
        self._net.set_tensor(self._net.get_input_details()[0]["index"], pixels[None])
        self._net.invoke()
        return self._net.get_tensor(self._pooled).ravel()

    def write(self, path, weights, biases):
        from ai_edge_litert.schema_py_generated import ModelT

        model, count = ModelT.InitFromPackedBuf(bytearray(self._model)), len(biases)
        values = {(1001, 1, 1, 256): weights, (1001,): biases, (2,): np.int32([1, count])}
        for tensor in model.subgraphs[0].tensors:
            if (shape := tuple(tensor.shape)) in values:
                model.buffers[tensor.buffer].data = np.frombuffer(values[shape].tobytes(), np.uint8)
            tensor.shape = [count if it == 1001 else it for it in shape]
        for options in (it.builtinOptions for it in model.subgraphs[0].operators):
            if getattr(options, "newShape", None) is not None:
                options.newShape = [1, count]
        model.metadata = None  # It names the old classes.
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), b"TFL3")
        path.write_bytes(builder.Output())
