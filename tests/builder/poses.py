"""Tiny models of poses and oriented boxes that really work, with labelled pictures for them."""

import json

import numpy as np
import onnx
from onnx import helper
from PIL import Image, ImageDraw

from edgefleet_targets.tasks.decoders import grid_cells
from tests.builder.detectors import CELLS, ROW, SIDE, colour_scores, save_photos
from tests.builder.models import Graph, write_spec

DOTS = np.array([(1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 0), (1, 0, 1)])  # Each keypoint's colour.
FIGURE = np.array([(0, -20), (15, -6), (-15, -6), (9, 18), (-9, 18)])
NAMES = ["head", "left_hand", "right_hand", "left_foot", "right_foot"]
KEYPOINTS = ((24, 18, 0.9), (34, 30, 0.8), (14, 30, 0.7))
BAR, ANGLE = (24, 24, 25, 10), np.arctan2(3, 4)
CORNERS = ((31, 35.5), (37, 27.5), (17, 12.5), (11, 20.5))


def dot_finder(order=range(5), gain=1.0):
    """Gives a heatmap at stride 4 for the dot of each colour."""
    g, signs = Graph(), 2.0 * DOTS[list(order)] - 1
    weights = np.zeros((len(signs), 3, 3, 3))
    weights[:, :, 1, 1] = signs * 4 / 3
    near = g.conv("near", "image", weights, -signs.sum(axis=1) * 2 / 3 - 1)
    blur = np.outer(*[np.hanning(11)[1:-1]] * 2)
    blur = np.tile(gain * blur / blur.sum(), (len(signs), 1, 1, 1))
    options = {"group": len(signs), "strides": [4, 4], "pads": [4] * 4}
    g.add("Conv", "maps", near, blur, np.full(len(signs), -0.02), **options)
    return g.model({"image": [1, 3, SIDE, SIDE]}, {"maps": [1, len(signs), SIDE // 4, SIDE // 4]})


def write_figures(folder, numbers, size=(SIDE, SIDE), order=range(5)):
    """Pictures of five dots, with COCO's keypoints."""
    folder.mkdir(exist_ok=True)
    figure = {"id": 1, "name": "figure", "keypoints": [NAMES[it] for it in order]}
    listing = {"images": [], "annotations": [], "categories": [figure]}
    for n in numbers:
        random, picture = np.random.RandomState(n), Image.new("RGB", size, (120, 120, 120))
        points = FIGURE + random.randint(-2, 3, (5, 2)) + random.randint(28, np.array(size) - 26)
        for (x, y), colour in zip(points.tolist(), DOTS.tolist(), strict=True):
            paint = tuple(255 * it for it in colour)
            ImageDraw.Draw(picture).ellipse((x - 4, y - 4, x + 4, y + 4), paint)
        picture.save(folder / f"{n}.png")
        box = [*(points.min(axis=0) - 4).tolist(), *(np.ptp(points, axis=0) + 8).tolist()]
        seen = np.column_stack([points[list(order)], [2] * 5]).ravel().tolist()
        listing["images"].append({"id": n, "file_name": f"{n}.png"})
        listing["annotations"].append(
            {"image_id": n, "category_id": 1, "bbox": box, "keypoints": seen}
        )
    (folder / "keypoints.json").write_text(json.dumps(listing))
    return folder


def dots_project(folder, model=None, **changes):
    folder.mkdir(exist_ok=True)
    onnx.save(model or dot_finder(), folder / "model.onnx")
    write_figures(folder / "calibration", range(100, 116))
    write_figures(folder / "evaluation", range(32))
    table = {
        "task": "pose",
        "output": {"decoder": "heatmaps"},
        "data": {"calibration": "calibration", "evaluation": "evaluation"},
        "known_answers": {"count": 4, "synthetic": False},
    }
    return write_spec(folder / "model.toml", **table | changes)


def ultralytics(task, more, **metadata):
    """Finds BAR, as the class of the picture's colour, and gives `more` values with it."""
    g, cells = Graph(), grid_cells((SIDE, SIDE), CELLS)
    boxes = np.column_stack([(cells[:, :2] + 0.5) * cells[:, 2:], cells[:, 2], cells[:, 2]])
    boxes[ROW] = BAR
    scores = g.add("Mul", "scores", colour_scores(g, 1.0), np.eye(CELLS)[None, ROW, :, None])
    rest = np.tile(np.ravel(more).astype(float), (1, CELLS, 1))
    g.add(
        "Transpose",
        "table",
        g.add("Concat", "rows", boxes[None], scores, rest, axis=2),
        perm=[0, 2, 1],
    )
    model = g.model({"image": [1, 3, SIDE, SIDE]}, {"table": [1, 7 + rest.shape[2], CELLS]})
    stated = {"task": task, "stride": 32, "names": dict(enumerate("rgb"))} | metadata
    helper.set_model_props(model, {key: str(it) for key, it in stated.items()})
    return model


def ultralytics_project(folder, kind, model=None):
    """A model, and YOLO data that says what it should find. Returns the model's path."""
    if kind == "pose":
        made, head = ultralytics(kind, KEYPOINTS, kpt_shape=[3, 3]), "kpt_shape: [3, 3]\n"
        values = [
            *np.divide(BAR, SIDE),
            *(it for x, y, _ in KEYPOINTS for it in (x / SIDE, y / SIDE, 2)),
        ]
    else:
        made, head, values = ultralytics(kind, ANGLE), "", np.ravel(CORNERS) / SIDE
    folder.mkdir(exist_ok=True)
    onnx.save(model or made, folder / "model.onnx")
    for picture in sorted(save_photos(folder / "photos", 24).glob("*.png")):
        picture.with_suffix(".txt").write_text(" ".join(map(str, [int(picture.stem) % 3, *values])))
    (folder / "data.yaml").write_text(f"{head}val: photos\nnames: [r, g, b]\n")
    return folder / "model.onnx"
