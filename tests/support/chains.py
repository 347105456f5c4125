"""Specs with steps, around a tiny detector that really finds where a coloured patch lies."""

import io
import json

import numpy as np
import onnx
from PIL import Image

import edgefleet
from tests.builder.models import COLOURS, LABELS, Graph, classifier, write_spec

SIDE = 64
CROP = {"kind": "crop", "part": "colour.toml", "margin": 0.17}


def patch_detector():
    """Gives one box, around all that is not grey. It misses a patch of under 4 by 4 pixels."""
    g = Graph()
    most, least = (g.add(f"Reduce{it}", it, "image", axes=[1], keepdims=0) for it in ("Max", "Min"))
    vivid = g.add("Sub", "vivid", g.add("Sub", "spread", most, least), 0.25)
    mask = g.add("Clip", "mask", g.add("Mul", "steep", vivid, 50.0), 0.0, 1.0)
    ends, starts = np.arange(1, SIDE + 1) / SIDE, 1 - np.arange(SIDE) / SIDE
    sides = {}
    for name, axis in (("y", 2), ("x", 1)):
        seen = g.add("ReduceMax", name, mask, axes=[axis], keepdims=0)
        far = g.add("ReduceMax", f"{name}.far", g.add("Mul", f"{name}.a", seen, starts), axes=[1])
        sides[f"{name}1"] = g.add("Sub", f"{name}1", 1.0, far)
        ending = g.add("Mul", f"{name}.b", seen, ends)
        sides[f"{name}2"] = g.add("ReduceMax", f"{name}2", ending, axes=[1])
    box = g.add("Concat", "box", *(sides[it] for it in ("y1", "x1", "y2", "x2")), axis=1)
    g.add("Mul", "boxes", box, [[[1.0], [0.0]]])
    pixels = g.add("ReduceSum", "pixels", mask, keepdims=0)
    score = g.add("Sigmoid", "score", g.add("Sub", "enough", pixels, 16.0))
    g.add("Mul", "scores", score, [[0.9, 0.0]])
    g.add("Identity", "classes", [[0.0, 0.0]])
    g.add("Identity", "count", [1.0])
    outputs = {"boxes": [1, 2, 4], "classes": [1, 2], "scores": [1, 2], "count": [1]}
    return g.model({"image": [1, 3, SIDE, SIDE]}, outputs)


def scene(*patches, size=(2 * SIDE, 2 * SIDE), grey=120):
    """A PNG. Each patch is a colour's name and a box."""
    picture = Image.new("RGB", size, (grey, grey, grey))
    for colour, box in patches:
        picture.paste(COLOURS[colour], box)
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_scenes(folder, numbers, *, size=2 * SIDE, patch=40, classes=None):
    """Pictures of one patch each. With `classes`, which names a colour's, also a COCO file."""
    folder.mkdir(exist_ok=True)
    names = sorted({*map(classes, LABELS)}) if classes else []
    images, boxes = [], []
    for n in numbers:
        x, y = (2 * np.random.RandomState(n).randint(5, (size - patch) // 2 - 4, 2)).tolist()
        colour, box = LABELS[n % 4], (x, y, x + patch, y + patch)
        picture = scene((colour, box), size=(size, size), grey=100 + n % 41)
        (folder / f"{n}.png").write_bytes(picture)
        if classes:
            images.append({"id": n, "file_name": f"{n}.png", "width": size, "height": size})
            kind = names.index(classes(colour))
            boxes.append(
                {"id": n, "image_id": n, "category_id": kind, "bbox": [x, y, patch, patch]}
            )
    if classes:
        kinds = [{"id": n, "name": it} for n, it in enumerate(names)]
        listing = {"images": images, "annotations": boxes, "categories": kinds}
        (folder / "instances.json").write_text(json.dumps(listing))
    return folder


def chain_project(folder, *steps, part=None, code="", flaw=None, labels=LABELS, **changes):
    """The detector's spec with these steps. `colour.toml` and `steps.py` lie beside it."""
    folder.mkdir(exist_ok=True)
    onnx.save(patch_detector(), folder / "model.onnx")
    onnx.save(classifier(flaw), folder / "colour.onnx")
    (folder / "things.txt").write_text("patch\nother")
    (folder / "colours.txt").write_text("\n".join(labels))
    (folder / "steps.py").write_text(code)
    write_scenes(folder / "photos", range(24))
    few = {"known_answers": {"count": 4}}
    own = {
        "name": "colour",
        "task": "classification",
        "source": "colour.onnx",
        "labels": "colours.txt",
    } | few
    write_spec(folder / "colour.toml", **own | (part or {}))
    table = {
        "labels": "things.txt",
        "output": {"decoder": "ssd"},
        "data": {"calibration": "photos"},
    }
    spec = write_spec(folder / "model.toml", task="detection", **table | few | changes)
    return with_steps(spec, *steps)


def with_steps(spec, *steps):
    lines = (["[[steps]]", *(f"{k} = {json.dumps(v)}" for k, v in it.items())] for it in steps)
    spec.write_text(spec.read_text() + "".join(f"{line}\n" for it in lines for line in it))
    return spec


def build_chain(folder, version, *steps, targets=("cpu",), **options):
    """Returns the release's folder."""
    spec = chain_project(folder, *steps, version=version, **options)
    report = edgefleet.build(spec, targets, folder / version)
    assert report.passed, report.remarks
    return folder / version


def skip_timing(monkeypatch):
    """Timing takes a process and a second for each model."""
    for module in ("artifact", "chains.building"):
        monkeypatch.setattr(f"edgefleet_builder.{module}.measure", lambda request: None)
