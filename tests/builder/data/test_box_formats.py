"""Boxes as COCO, Darknet and Pascal VOC lay them out, and annotations that cannot be used."""

import pytest

from edgefleet_builder.data import read_dataset
from edgefleet_builder.spec import Data, Spec
from edgefleet_common.errors import InputError
from tests.builder.data.exports import (
    SORTED,
    YOLO_BOX,
    check_boxes,
    check_part,
    coco,
    cvat,
    pair,
    truths_of,
    voc,
)
from tests.builder.data.projects import (
    BLACK,
    BLUE,
    RED,
    lay,
)

BOXES = {
    "COCO": pair("val2017")
    | {
        "train2017/c.png": RED,
        "annotations/instances_val2017.json": coco(),
        "annotations/captions_val2017.json": {"images": ["a.png"]},
    },
    "Darknet": pair("images")
    | {
        "images/c.png": RED,
        "labels/a.txt": YOLO_BOX,
        "obj.names": SORTED,
        "train.txt": "images/c.png",
        "valid.txt": "images/a.png\nimages/b.png",
    },
    "Pascal VOC": pair("VOCdevkit/VOC2012/JPEGImages")
    | {
        "VOCdevkit/VOC2012/JPEGImages/c.png": RED,
        "VOCdevkit/VOC2012/SegmentationClass/a.png": BLACK,
        "VOCdevkit/VOC2012/Annotations/a.xml": voc(more="<part><name>lid</name><bndbox/></part>"),
        "VOCdevkit/VOC2012/ImageSets/Main/val.txt": "a\nb\n",
        "VOCdevkit/VOC2012/ImageSets/Main/train.txt": "c\n",
    },
}


@pytest.mark.parametrize("export", BOXES)
def test_the_root_of_an_export_gives_its_boxes(tmp_path, export):
    check_boxes(tmp_path, BOXES[export])


@pytest.mark.parametrize(
    ("export", "inner"),
    [
        ("COCO", "val2017"),
        ("Pascal VOC", "VOCdevkit/VOC2012/JPEGImages"),
        ("Pascal VOC", "VOCdevkit/VOC2012/ImageSets/Main/val.txt"),
    ],
)
def test_a_part_of_an_export_gives_its_boxes(tmp_path, export, inner):
    check_part(tmp_path, BOXES[export], inner)


def test_a_difficult_object_does_not_count(tmp_path):
    lay(tmp_path, {"a.png": BLUE, "a.xml": voc(more="<difficult>1</difficult>")})
    assert truths_of(tmp_path, "detection").boxes[0][0, 4] == 1


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.json": {"shapes": []}}, r"a\.json seems to annotate"),
        ({"boxes.csv": "filename,class,xmin\na.png,red,1"}, r"boxes\.csv is a table of boxes"),
        ({"result.json": ""}, r"result\.json is empty"),
        ({"t.csv": "path,label\na.png,\nb.png,"}, "no label in its column"),
        ({"via.json": {"a.png": {}}}, r"via\.json is not a COCO file"),
        ({"train.csv": "id,label\na,red\nb,blue"}, r"train\.csv names no picture"),
        ({"one.json": coco(), "two.json": coco()}, r"one\.json and .*two\.json"),
        ({"a.xml": voc().replace("30.0", "wide")}, r"a\.xml should give"),
        ({"a.xml": '<!DOCTYPE a [<!ENTITY b "c">]><annotation/>'}, "defines XML entities"),
        ({"c.xml": cvat('<points label="red" points="1,2"/>')}, "holds only points"),
        ({"c.json": coco(names=("bleu", "green", "red"))}, "'bleu'.*The model has 'blue'"),
    ],
)
def test_annotations_that_cannot_be_used_are_named_unless_they_only_calibrate(
    tmp_path, files, message
):
    lay(tmp_path, pair(".") | files)
    with pytest.raises(InputError, match=message):
        truths_of(tmp_path, "detection")
    spec = Spec(name="a", version="1", source="", task="detection", data=Data(calibration="."))
    assert len(read_dataset(spec, tmp_path, "calibration", tmp_path).samples) == 2


def test_boxes_refuse_a_classifier_by_name_and_leave_raw_outputs_alone(tmp_path):
    lay(tmp_path, pair("images") | {"labels/a.txt": YOLO_BOX})
    with pytest.raises(InputError, match=r"a\.txt holds boxes"):
        truths_of(tmp_path, "classification")
    lay(tmp_path, {"labels/b.txt": "0 0.5 0.5 0.5 0.5 0.1 0.1 2"})
    assert not truths_of(tmp_path, "tensor").labelled
