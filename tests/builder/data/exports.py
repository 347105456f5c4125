"""Makes files as labelling tools export them, and checks that each gives the same truth."""

import csv
import io
import json

import pytest

from edgefleet_builder.data import read_dataset
from edgefleet_builder.data.truths import read_truths
from edgefleet_builder.spec import Data, Spec
from edgefleet_common.errors import InputError
from tests.builder.data.projects import (
    BLACK,
    BLUE,
    NAMES,
    RED,
    YELLOW,
    lay,
)

YOLO_BOX = "0 0.5 0.5 0.5 0.5\n"
SORTED = "blue\ngreen\nred\n"
STAMPS = {"annotator": 1, "annotation_id": 5, "lead_time": 2.5}
UPLOAD = "/data/upload/3/0a1b2c3d-"


def voc(name="blue", more=""):
    corners = "<xmin>10</xmin><ymin>5</ymin><xmax>30.0</xmax><ymax>15</ymax>"
    item = f"<name>{name}</name>{more}<bndbox>{corners}</bndbox>"
    return f"<annotation><object>{item}</object></annotation>"


def coco(prefix="", names=("blue", "green", "red"), first=1):
    return {
        "images": [{"id": i, "file_name": f"{prefix}{it}.png"} for i, it in enumerate("ab")],
        "categories": [
            {"id": i, "name": it, "supercategory": "paint"} for i, it in enumerate(names, first)
        ],
        "annotations": [{"image_id": 0, "category_id": 1, "bbox": [10, 5, 20, 10]}],
    }


def cvat(a, b="", subset=""):
    images = (
        f'<image name="{n}.png" width="40" height="20" {subset}>{it}</image>'
        for n, it in zip("ab", (a, b), strict=True)
    )
    return f"<annotations><version>1.1</version>{''.join(images)}</annotations>"


def studio(*values):
    """With a skipped task, whose picture is absent."""
    made = [[{"result": [{"value": it}] if it else []}] for it in values]
    made.append([{"result": [], "was_cancelled": True}])
    return [
        {"id": i, "data": {"image": f"{UPLOAD}{'abc'[i]}.png"}, "annotations": it}
        for i, it in enumerate(made)
    ]


def studio_min(key, *values):
    return [
        {"image": f"{UPLOAD}{'ab'[i]}.png", "id": i, key: it} | STAMPS
        for i, it in enumerate(values)
    ]


def as_csv(records):
    writer = csv.writer(text := io.StringIO())
    writer.writerow(records[0])
    writer.writerows(
        [v if isinstance(v, str) else json.dumps(v) for v in it.values()] for it in records
    )
    return text.getvalue()


def pair(folder, a=BLUE, b=RED):
    return {f"{folder}/a.png": a, f"{folder}/b.png": b}


def truths_of(folder, task, evaluation=".", multi_label=False):
    spec = Spec(name="a", version="1", source="", task=task, data=Data(evaluation=evaluation))
    data = read_dataset(spec, folder, "evaluation", folder / "scratch")
    return read_truths(data, spec, NAMES, 3, multi_label=multi_label)


def check_boxes(folder, files):
    """Picture a has one blue box in its middle, and b has none."""
    lay(folder, files)
    truths = truths_of(folder, "detection")
    assert [it.round().tolist() for it in truths.boxes] == [[[250, 250, 750, 750, 0, 2]], []]
    assert truths.by_name


def check_part(folder, files, inner):
    """A file or folder inside the export gives the same box."""
    lay(folder, files)
    assert [it[:, 5].tolist() for it in truths_of(folder, "detection", inner).boxes] == [[2], []]


def check_classes(folder, files):
    """Picture a is blue, and b is red."""
    lay(folder, files)
    assert truths_of(folder, "classification").classes == [2, 0]


def check_several_labels(folder, files):
    """Picture a is red and green, and b has no label."""
    lay(folder, pair(".", YELLOW, BLACK) | files)
    assert truths_of(folder, "classification", multi_label=True).label_sets == [{0, 1}, set()]
    with pytest.raises(InputError, match="set multi_label = true"):
        truths_of(folder, "classification")
