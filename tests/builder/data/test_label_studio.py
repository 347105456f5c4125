"""Data as Label Studio exports it."""

import pytest

from tests.builder.data.exports import (
    SORTED,
    YOLO_BOX,
    as_csv,
    check_boxes,
    check_classes,
    check_several_labels,
    coco,
    pair,
    studio,
    studio_min,
    voc,
)

RECTANGLE = {"x": 25, "y": 25, "width": 50, "height": 50, "rectanglelabels": ["blue"]}
BOXES = {
    "Label Studio": pair("images") | {"project-3.json": studio(RECTANGLE, None)},
    "Label Studio, turned": pair("images")
    | {"a-b.json": studio(RECTANGLE | {"x": 75, "rotation": 90}, None)},
    "Label Studio MIN": pair(".") | {"export.json": studio_min("label", [RECTANGLE], "")},
    "Label Studio CSV": pair("images")
    | {"export.csv": as_csv(studio_min("label", [RECTANGLE], ""))},
    "Label Studio COCO": pair("images") | {"result.json": coco("..\\..\\media\\upload\\3\\")},
    "Label Studio YOLO": pair("images") | {"labels/a.txt": YOLO_BOX, "classes.txt": SORTED},
    "Label Studio VOC": pair("images") | {"Annotations/a.xml": voc()},
}
CLASSES = {
    "Label Studio": pair("images")
    | {"export.json": studio({"choices": ["blue"]}, {"choices": ["red"]})},
    "Label Studio MIN": pair("images") | {"export.json": studio_min("colour", "blue", "red")},
    "Label Studio CSV": pair(".") | {"export.csv": as_csv(studio_min("choice", "blue", "red"))},
}
SEVERAL = {
    "Label Studio": {"export.json": studio({"choices": ["red", "green"]}, None)},
    "Label Studio CSV": {
        "export.csv": as_csv(studio_min("choice", {"choices": ["red", "green"]}, ""))
    },
}


@pytest.mark.parametrize("export", BOXES)
def test_the_root_of_an_export_gives_its_boxes(tmp_path, export):
    check_boxes(tmp_path, BOXES[export])


@pytest.mark.parametrize("export", CLASSES)
def test_the_root_of_an_export_gives_its_classes(tmp_path, export):
    check_classes(tmp_path, CLASSES[export])


@pytest.mark.parametrize("export", SEVERAL)
def test_a_sample_may_have_several_labels_or_none(tmp_path, export):
    check_several_labels(tmp_path, SEVERAL[export])
