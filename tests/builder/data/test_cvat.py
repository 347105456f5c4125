"""Data as CVAT exports it."""

import pytest

from tests.builder.data.exports import (
    SORTED,
    YOLO_BOX,
    check_boxes,
    check_classes,
    check_part,
    check_several_labels,
    coco,
    cvat,
    pair,
    voc,
)
from tests.builder.data.projects import (
    RED,
)

BOXES = {
    "CVAT": pair("images")
    | {"annotations.xml": cvat('<box label="blue" xtl="10" ytl="5" xbr="30" ybr="15"/>')},
    "CVAT project, turned": pair("images/Validation")
    | {"images/Train/a.png": RED}
    | {
        "annotations.xml": cvat(
            '<box label="blue" xtl="15" ytl="0" xbr="25" ybr="20" rotation="90"/>',
            subset='subset="Validation"',
        )
    },
    "CVAT polygon": pair("images")
    | {"annotations.xml": cvat('<polygon label="blue" points="10,5;30,5;20,15"/>')},
    "CVAT COCO": pair("images/default") | {"annotations/instances_default.json": coco()},
    "CVAT YOLO": pair("obj_train_data")
    | {
        "obj_train_data/a.txt": YOLO_BOX,
        "obj.names": SORTED,
        "train.txt": "data/obj_train_data/a.png\ndata/obj_train_data/b.png",
    },
    "CVAT VOC": pair("JPEGImages/day1")
    | {"Annotations/day1/a.xml": voc(), "ImageSets/Main/default.txt": "day1/a\nday1/b\n"}
    | {"labelmap.txt": "# label:color_rgb:parts:actions\nbackground:0,0,0::\nblue:1,2,3::"},
}
CLASSES = {
    "CVAT": pair("images") | {"annotations.xml": cvat('<tag label="blue"/>', '<tag label="red"/>')},
    "CVAT VOC": pair("JPEGImages")
    | {
        f"ImageSets/Main/{name}default.txt": text
        for name, text in {"": "a\nb", "blue_": "a  1\nb -1", "red_": "a -1\nb  1"}.items()
    },
}
SEVERAL = {
    "CVAT": {"annotations.xml": cvat('<tag label="red"/><tag label="green"/>')},
}


@pytest.mark.parametrize("export", BOXES)
def test_the_root_of_an_export_gives_its_boxes(tmp_path, export):
    check_boxes(tmp_path, BOXES[export])


@pytest.mark.parametrize(
    ("export", "inner"),
    [
        ("CVAT", "images"),
        ("CVAT COCO", "images/default"),
        ("CVAT COCO", "annotations/instances_default.json"),
        ("CVAT YOLO", "train.txt"),
    ],
)
def test_a_part_of_an_export_gives_its_boxes(tmp_path, export, inner):
    check_part(tmp_path, BOXES[export], inner)


@pytest.mark.parametrize("export", CLASSES)
def test_the_root_of_an_export_gives_its_classes(tmp_path, export):
    check_classes(tmp_path, CLASSES[export])


@pytest.mark.parametrize("export", SEVERAL)
def test_a_sample_may_have_several_labels_or_none(tmp_path, export):
    check_several_labels(tmp_path, SEVERAL[export])
