"""Data as Roboflow exports it."""

import pytest

from tests.builder.data.exports import (
    YOLO_BOX,
    check_boxes,
    check_classes,
    check_part,
    check_several_labels,
    coco,
    pair,
    voc,
)
from tests.builder.data.projects import (
    BLUE,
    GREEN,
    RED,
)

BOXES = {
    "Roboflow COCO": pair("valid")
    | pair("train")
    | {
        "valid/_annotations.coco.json": coco(names=("paint", "blue", "green", "red"), first=0),
        "train/_annotations.coco.json": coco(first=0),
    },
    "Roboflow YOLO": pair("valid/images")
    | {
        "train/images/c.png": RED,
        "valid/labels/a.txt": YOLO_BOX,
        "data.yaml": "val: ../valid/images\nnames: [blue, green, red]",
    },
    "Roboflow VOC": pair("test")
    | {"train/c.png": RED, "test/a.xml": voc(), "README.roboflow.txt": "Made."},
}
CLASSES = {
    "Roboflow folders": {
        "train/green/c.png": GREEN,
        "valid/blue/a.png": BLUE,
        "valid/red/b.png": RED,
        "test/red/d.png": RED,
    },
}
SEVERAL = {
    "Roboflow": {
        "_classes.csv": "filename, Unlabeled, blue, green, red\n"
        "a.png, 0, 0, 1, 1\nb.png, 1, 0, 0, 0"
    },
}


@pytest.mark.parametrize("export", BOXES)
def test_the_root_of_an_export_gives_its_boxes(tmp_path, export):
    check_boxes(tmp_path, BOXES[export])


@pytest.mark.parametrize(
    ("export", "inner"), [("Roboflow YOLO", "valid"), ("Roboflow YOLO", "valid/images")]
)
def test_a_part_of_an_export_gives_its_boxes(tmp_path, export, inner):
    check_part(tmp_path, BOXES[export], inner)


@pytest.mark.parametrize("export", CLASSES)
def test_the_root_of_an_export_gives_its_classes(tmp_path, export):
    check_classes(tmp_path, CLASSES[export])


@pytest.mark.parametrize("export", SEVERAL)
def test_a_sample_may_have_several_labels_or_none(tmp_path, export):
    check_several_labels(tmp_path, SEVERAL[export])
