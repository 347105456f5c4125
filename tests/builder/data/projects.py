"""Tiny classifiers whose scores are the mean colour of a picture, and files for them."""

import json

import numpy as np
import onnx
from PIL import Image

from edgefleet_builder.opening import open_job
from edgefleet_builder.progress import Progress
from tests.builder.models import Graph, write_spec

NAMES = ["red", "green", "blue"]
RED, GREEN, BLUE, YELLOW, BLACK = (230, 9, 9), (9, 230, 9), (9, 9, 230), (230, 230, 9), (9, 9, 9)


def lay(folder, files):
    """A colour makes a picture 40 wide and 20 high. A list or a dict makes JSON."""
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, tuple):
            Image.new("RGB", (40, 20), content).save(path, "PNG")
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content))


def colour_graph(weights=None, bias=None):
    """It ends in `logits`: by default one for each channel, and above 0 if that is bright."""
    weights = 10 * np.eye(3) if weights is None else weights
    g = Graph()
    g.add("Flatten", "mean", g.add("GlobalAveragePool", "pooled", "image"))
    g.add(
        "Gemm", "logits", "mean", weights, np.full(weights.shape[1], -5.0) if bias is None else bias
    )
    return g


def model_of(graph, outputs):
    """The outputs' types and shapes are inferred."""
    model = graph.model({"image": [1, 3, 8, 8]}, {})
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 1))
    found = {it.name: it for it in onnx.shape_inference.infer_shapes(model).graph.value_info}
    model.graph.output.extend(found[name] for name in outputs)
    return model


def project(folder, graph=None, outputs=("logits",), labels=NAMES, evaluation=None, **table):
    onnx.save(model_of(graph or colour_graph(), outputs), folder / "model.onnx")
    if labels:
        (folder / "names.txt").write_text("\n".join(labels))
    data = {"evaluation": evaluation} | table.pop("data", {})
    given = {"task": "classification", "labels": "names.txt" if labels else None, "data": data}
    return write_spec(folder / "model.toml", **given | table)


def opened(folder, *given, **named):
    return open_job(project(folder, *given, **named), folder / "scratch", Progress())


def scores(job, colour):
    answer = job.reference.predict(np.full((8, 8, 3), colour, np.uint8))
    return {it.label: it.score for it in answer}
