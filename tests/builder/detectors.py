"""Tiny detectors in each family's form. Each finds BOX, as the class of the picture's colour."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper
from PIL import Image

from edgefleet_builder.checks.processing import check_processing
from edgefleet_builder.checks.sanity import check_source
from edgefleet_builder.job import prepare
from edgefleet_builder.opening import open_job
from edgefleet_builder.progress import Progress
from edgefleet_builder.search.evaluator import Evaluator
from edgefleet_targets.tasks.decoders import grid_cells
from tests.builder.models import Graph, write_spec

SIDE, CELLS = 64, 84
BOX = (12.0, 16.0, 36.0, 32.0)
ROW = 64 + 4 + 1  # The cell in row 1 and column 1 of stride 16.


def colour_scores(g, top):
    """[1, 3]: near 1 for a strong channel, where pixels reach `top`."""
    level = g.add("Flatten", "level", g.add("GlobalAveragePool", "pool", "image"))
    distance = g.add("Abs", "distance", g.add("Sub", "centred", level, 0.8 * top))
    return g.add(
        "Sigmoid", "colour", g.add("Sub", "z", 2.0, g.add("Mul", "far", distance, 16 / top))
    )


def yolo(form, top=1.0, side_outputs=(), metadata=None):
    """`form` is raw, pixels, shares, v6, exp, anchors or columns. `side_outputs` come first."""
    g, cells = Graph(), grid_cells((SIDE, SIDE), CELLS)
    boxes = np.column_stack([(cells[:, :2] + 0.5) * cells[:, 2:], cells[:, 2], cells[:, 2]])
    boxes[ROW] = 24, 24, 24, 16
    if form == "raw":
        strides = cells[:, 2:]
        boxes = np.hstack([boxes[:, :2] / strides - cells[:, :2], np.log(boxes[:, 2:] / strides)])
    objectness = np.ones(CELLS) if form == "v6" else np.eye(CELLS)[ROW]
    fixed = np.column_stack([boxes / (SIDE if form == "shares" else 1), objectness])
    chosen = np.eye(CELLS)[ROW, :, None]
    if form == "anchors":
        fixed, chosen = np.tile(fixed, (3, 1)), np.vstack([chosen, 0 * chosen, 0 * chosen])
    fixed = fixed[None, :, : 4 if form == "columns" else 5]
    fixed = g.add("Exp", "exp", np.log(fixed + 1e-9)) if form == "exp" else fixed
    scores = g.add("Mul", "scores", colour_scores(g, top), chosen[None])
    table = g.add("Concat", "rows", fixed, scores, axis=2)
    g.add("Transpose", "table", table, perm=[0, 2, 1] if form == "columns" else [0, 1, 2])
    outputs = {}
    for index, shape in enumerate(side_outputs):
        outputs[
            g.add("Mul", f"side{index}", np.ones(shape), g.add("ReduceMax", f"m{index}", "level"))
        ] = shape
    shape = [1, 7, CELLS] if form == "columns" else [1, len(chosen), 8]
    model = g.model({"image": [1, 3, SIDE, SIDE]}, outputs | {"table": shape})
    helper.set_model_props(model, metadata or {})
    return model


def ssd(order, names=None, gain=1.0, unit=1.0, whole_classes=False):
    """`order` is of b, c, s and n, for boxes, classes, scores and their number."""
    g, names = Graph(), names or {part: f"out{index}" for index, part in enumerate(order)}
    colour = colour_scores(g, 1.0)
    best = g.add("ArgMax", "best", colour, axis=1)
    to = TensorProto.INT64 if whole_classes else TensorProto.FLOAT
    g.add("Cast", names["c"], g.add("Mul", "padded", best, [[1, 0]]), to=to)
    g.add("Mul", names["s"], g.add("ReduceMax", "most", colour, axes=[1]), [[gain, 0.0]])
    g.add("Identity", names["b"], np.array([[BOX, [0] * 4]])[..., [1, 0, 3, 2]] * unit / SIDE)
    g.add("Identity", names["n"], [1.0])
    shapes = {"b": [1, 2, 4], "c": [1, 2], "s": [1, 2], "n": [1]}
    model = g.model({"image": [1, 3, SIDE, SIDE]}, {names[part]: shapes[part] for part in order})
    model.graph.output[order.index("c")].type.tensor_type.elem_type = to
    return model


def with_side_outputs(model, shapes):
    """They come first, and vary with the picture."""
    g = Graph()
    for name, shape in shapes.items():
        level = g.add("ReduceMax", f"{name}.level", "level", keepdims=0)
        g.add("Mul", name, g.constant(np.ones(shape), f"{name}.ones"), level)
    more = g.model({}, shapes).graph
    model.graph.node.extend(more.node)
    model.graph.initializer.extend(more.initializer)
    for output in more.output:
        model.graph.output.insert(0, output)
    return model


def fixed_table(rows):
    """A detector that gives those rows for any picture."""
    g = Graph()
    g.add(
        "Add",
        "table",
        rows[None],
        g.add("Mul", "nothing", g.add("ReduceMax", "m", "image", keepdims=0), 0.0),
    )
    return g.model({"image": [1, 3, SIDE, SIDE]}, {"table": [1, *rows.shape]})


def save_photos(folder, count=6, size=(SIDE, SIDE)):
    """Red, green and blue in turn."""
    folder.mkdir(exist_ok=True)
    for index in range(count):
        colour = tuple(200 + index if channel == index % 3 else 30 for channel in range(3))
        Image.new("RGB", size, colour).save(folder / f"{index}.png")
    return folder


def detector_project(folder, model, decoder=None, **changes):
    onnx.save(model, folder / "model.onnx")
    save_photos(folder / "photos")
    output = {"decoder": decoder} | changes.pop("output", {})
    table = {"task": "detection", "data": {"calibration": "photos"}, "output": output}
    return write_spec(folder / "model.toml", **table | changes)


def checked(spec):
    """The job of a spec whose source has passed the checks of a build."""
    job = open_job(spec, Path(tempfile.mkdtemp(dir=spec.parent)), Progress())
    score = Evaluator(job).reference.score
    assert list(check_processing(job, score)) == []
    check_source(job, score)
    return job


def found_in_green(job):
    """Each class and box in the second photo."""
    answer = job.reference.answer(prepare(job.reference, job.evaluation.samples[1]))
    return [(it.index, tuple(round(side) for side in it.box)) for it in answer]
