"""Data as labelling tools export it. Each export holds the same truth."""

import csv
import io
import json

import numpy as np
import pytest

from edgefleet_builder.data import read_dataset
from edgefleet_builder.data.texts import read_texts
from edgefleet_builder.data.truths import read_truths
from edgefleet_builder.spec import Data, Spec
from edgefleet_common.errors import InputError
from tests.builder.data.projects import (
    BLACK,
    BLUE,
    GREEN,
    NAMES,
    RED,
    YELLOW,
    colour_graph,
    lay,
    opened,
)

YOLO_BOX = "0 0.5 0.5 0.5 0.5\n"
SORTED = "blue\ngreen\nred\n"
STAMPS = {"annotator": 1, "annotation_id": 5, "lead_time": 2.5}
RECTANGLE = {"x": 25, "y": 25, "width": 50, "height": 50, "rectanglelabels": ["blue"]}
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
    "Label Studio": pair("images") | {"project-3.json": studio(RECTANGLE, None)},
    "Label Studio, turned": pair("images")
    | {"a-b.json": studio(RECTANGLE | {"x": 75, "rotation": 90}, None)},
    "Label Studio MIN": pair(".") | {"export.json": studio_min("label", [RECTANGLE], "")},
    "Label Studio CSV": pair("images")
    | {"export.csv": as_csv(studio_min("label", [RECTANGLE], ""))},
    "Label Studio COCO": pair("images") | {"result.json": coco("..\\..\\media\\upload\\3\\")},
    "Label Studio YOLO": pair("images") | {"labels/a.txt": YOLO_BOX, "classes.txt": SORTED},
    "Label Studio VOC": pair("images") | {"Annotations/a.xml": voc()},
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
    "Pascal VOC": pair("VOCdevkit/VOC2012/JPEGImages")
    | {
        "VOCdevkit/VOC2012/JPEGImages/c.png": RED,
        "VOCdevkit/VOC2012/SegmentationClass/a.png": BLACK,
        "VOCdevkit/VOC2012/Annotations/a.xml": voc(more="<part><name>lid</name><bndbox/></part>"),
        "VOCdevkit/VOC2012/ImageSets/Main/val.txt": "a\nb\n",
        "VOCdevkit/VOC2012/ImageSets/Main/train.txt": "c\n",
    },
}
CLASSES = {
    "CVAT": pair("images") | {"annotations.xml": cvat('<tag label="blue"/>', '<tag label="red"/>')},
    "CVAT VOC": pair("JPEGImages")
    | {
        f"ImageSets/Main/{name}default.txt": text
        for name, text in {"": "a\nb", "blue_": "a  1\nb -1", "red_": "a -1\nb  1"}.items()
    },
    "Label Studio": pair("images")
    | {"export.json": studio({"choices": ["blue"]}, {"choices": ["red"]})},
    "Label Studio MIN": pair("images") | {"export.json": studio_min("colour", "blue", "red")},
    "Label Studio CSV": pair(".") | {"export.csv": as_csv(studio_min("choice", "blue", "red"))},
    "Roboflow folders": {
        "train/green/c.png": GREEN,
        "valid/blue/a.png": BLUE,
        "valid/red/b.png": RED,
        "test/red/d.png": RED,
    },
    "a folder around class folders": {"set/blue/a.png": BLUE, "set/red/b.png": RED},
    "a table for each split": pair("evaluation")
    | {
        "calibration/c.png": GREEN,
        "calibration.csv": "calibration/c.png,green",
        "evaluation.csv": "evaluation/a.png,blue\nevaluation/b.png,red",
    },
    "a table beside": pair(".") | {"truth.csv": "file,label\na.png,blue\nb.png,red"},
    "a table beside folders of days": {
        "mon/a.png": BLUE,
        "mon/b.png": RED,
        "tue/c.png": RED,
        "truth.csv": "file,label\nmon/a.png,blue\nmon/b.png,red",
    },
    "credits beside class folders": {
        "blue/a.png": BLUE,
        "red/b.png": RED,
        "credits.csv": "file,author\nblue/a.png,x\nred/b.png,x",
    },
    "JSON lines": pair(".")
    | {
        "metadata.jsonl": '{"file_name": "a.png", "label": "blue"}\n'
        '{"file_name": "b.png", "label": "red"}'
    },
}
SEVERAL = {
    "CVAT": {"annotations.xml": cvat('<tag label="red"/><tag label="green"/>')},
    "Label Studio": {"export.json": studio({"choices": ["red", "green"]}, None)},
    "Label Studio CSV": {
        "export.csv": as_csv(studio_min("choice", {"choices": ["red", "green"]}, ""))
    },
    "Roboflow": {
        "_classes.csv": "filename, Unlabeled, blue, green, red\n"
        "a.png, 0, 0, 1, 1\nb.png, 1, 0, 0, 0"
    },
    "columns": {"t.csv": ",path,green,red\n0,a.png,TRUE,1.0e+00\n1,b.png,FALSE,0"},
    "commas": {"t.csv": 'path,labels\na.png,"red, green"\nb.png,'},
    "bars": {"t.csv": "path,labels\na.png,red|green\nb.png,"},
    "spaces": {"t.csv": "path,tags\na.png,red green\nb.png,"},
    "pandas": {"t.csv": "path,labels\na.png,\"['red', 'green']\"\nb.png,[]"},
    "multi-hot": {
        "t.jsonl": '{"image": "a.png", "labels": [1, 1, 0]}\n'
        '{"image": "b.png", "labels": [0, 0, 0]}'
    },
}


@pytest.mark.parametrize("export", BOXES)
def test_the_root_of_an_export_gives_its_boxes(tmp_path, export):
    lay(tmp_path, BOXES[export])
    truths = truths_of(tmp_path, "detection")
    assert [it.round().tolist() for it in truths.boxes] == [[[250, 250, 750, 750, 0, 2]], []]
    assert truths.by_name


@pytest.mark.parametrize(
    ("export", "inner"),
    [
        ("CVAT", "images"),
        ("CVAT COCO", "images/default"),
        ("CVAT COCO", "annotations/instances_default.json"),
        ("CVAT YOLO", "train.txt"),
        ("COCO", "val2017"),
        ("Roboflow YOLO", "valid"),
        ("Roboflow YOLO", "valid/images"),
        ("Pascal VOC", "VOCdevkit/VOC2012/JPEGImages"),
        ("Pascal VOC", "VOCdevkit/VOC2012/ImageSets/Main/val.txt"),
    ],
)
def test_so_does_a_part_of_it(tmp_path, export, inner):
    lay(tmp_path, BOXES[export])
    assert [it[:, 5].tolist() for it in truths_of(tmp_path, "detection", inner).boxes] == [[2], []]


@pytest.mark.parametrize("export", CLASSES)
def test_the_root_of_an_export_gives_its_classes(tmp_path, export):
    lay(tmp_path, CLASSES[export])
    assert truths_of(tmp_path, "classification").classes == [2, 0]


@pytest.mark.parametrize("export", SEVERAL)
def test_a_sample_may_have_several_labels_or_none(tmp_path, export):
    lay(tmp_path, pair(".", YELLOW, BLACK) | SEVERAL[export])
    assert truths_of(tmp_path, "classification", multi_label=True).label_sets == [{0, 1}, set()]
    with pytest.raises(InputError, match="set multi_label = true"):
        truths_of(tmp_path, "classification")


def test_a_picture_in_two_class_folders_has_both_labels(tmp_path):
    lay(tmp_path, {"green/a.png": YELLOW, "no_label/b.png": BLACK, "red/a.png": YELLOW})
    found = truths_of(tmp_path, "classification", multi_label=True).label_sets
    assert found == [{0, 1}, set(), {0, 1}]


def test_multi_hot_arrays_give_sets(tmp_path):
    np.savez(tmp_path / "a.npz", inputs=np.eye(3), labels=[[1, 0, 1], [0, 0, 0], [0, 1, 0]])
    assert truths_of(tmp_path, "tensor", "a.npz", True).label_sets == [{0, 2}, set(), {1}]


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


@pytest.mark.parametrize(("names", "classes"), [("01", [0, 1]), (["2023", "2024"], None)])
def test_deeper_folders_are_classes_only_if_the_model_has_them(tmp_path, names, classes):
    lay(tmp_path, {f"set/{name}/a.png": RED for name in names})
    assert truths_of(tmp_path, "classification").classes == classes


@pytest.mark.parametrize(
    "files",
    [
        {"a.csv": "id,text,red,blue\n7,hot,1,1\n8,calm,0,0"},
        {"a.jsonl": '{"text": "hot", "labels": ["red", "blue"]}\n{"text": "calm", "labels": []}'},
        {
            "a.csv": as_csv(
                [
                    {"id": 1, "mood": {"choices": ["red", "blue"]}, "text": "hot"} | STAMPS,
                    {"id": 2, "mood": "", "text": "calm"} | STAMPS,
                ]
            )
        },
        {
            "a.json": [
                it | {"data": {"text": text}}
                for it, text in zip(
                    studio({"choices": ["red", "blue"]}, None),
                    ("hot", "calm", "skipped"),
                    strict=True,
                )
            ]
        },
    ],
)
def test_texts_may_have_several_labels(tmp_path, files):
    lay(tmp_path, files)
    samples = read_texts(tmp_path / min(files), labelled=True).samples
    found = [(json.loads(it.read())["text"], it.label) for it in samples]
    assert found == [("hot", ("red", "blue")), ("calm", ())]


def test_two_paths_never_lead_to_one_picture(tmp_path):
    lay(tmp_path, {"1.png": RED, "t.csv": "/old/red/1.png,red\n/old/blue/1.png,blue"})
    with pytest.raises(InputError, match="one of them is missing"):
        truths_of(tmp_path, "classification", "t.csv")


def test_a_difficult_object_does_not_count(tmp_path):
    lay(tmp_path, {"a.png": BLUE, "a.xml": voc(more="<difficult>1</difficult>")})
    assert truths_of(tmp_path, "detection").boxes[0][0, 4] == 1


@pytest.mark.parametrize("names", [["car", "train", "van"], ["invalid", "unsure", "valid"]])
def test_a_class_may_be_called_like_a_split(tmp_path, names):
    lay(tmp_path, {f"d/{name}/a.png": RED for name in names})
    assert opened(tmp_path, labels=None, evaluation="d").labels == names


def test_numbers_do_not_vouch_for_the_labels_and_names_take_no_offset(tmp_path):
    lay(tmp_path, pair(".") | {"n.csv": "a.png,1\nb.png,0", "w.csv": "a.png,blue\nb.png,red"})
    numbers, words = (
        opened(tmp_path, evaluation=it, data={"label_offset": 1}).truths
        for it in ("n.csv", "w.csv")
    )
    assert (numbers.classes, numbers.by_name) == ([2, 1], False)
    assert (words.classes, words.by_name) == ([2, 0], True)
    with pytest.raises(InputError, match="classes run from 0 to 2"):
        opened(tmp_path, evaluation="n.csv", data={"label_offset": 2})
    lay(tmp_path, {"n.csv": "a.png,1\nb.png,"})
    with pytest.raises(InputError, match=r"b\.png has no label"):
        opened(tmp_path, evaluation="n.csv")


def test_labels_from_the_data_are_in_the_order_that_the_model_shows(tmp_path):
    rows = "file,red,green,blue\na.png,0,0,1\nb.png,1,0,0\nc.png,0,1,0"
    lay(tmp_path, pair(".") | {"c.png": GREEN, "t.csv": rows})
    assert opened(tmp_path, labels=None, evaluation="t.csv").labels == NAMES
    alphabetical = colour_graph(10 * np.eye(3)[::-1])
    assert opened(tmp_path, alphabetical, labels=None, evaluation="t.csv").labels == NAMES[::-1]


def test_calibration_data_alone_can_name_the_classes(tmp_path):
    lay(tmp_path, pair(".") | {"c.png": GREEN, "t.csv": "b.png,a\nc.png,b\na.png,c"})
    assert opened(tmp_path, labels=None, data={"calibration": "t.csv"}).labels == ["a", "b", "c"]


def grader(folder, order):
    """Output i is highest where the red channel is at 20 times `order[i]`."""
    lay(folder, {f"d/{n}/a.png": (20 * n, 0, 0) for n in range(12)})
    levels = np.array([20 * int(it) / 255 for it in order])
    return colour_graph(np.outer([2000, 0, 0], levels), -1000 * levels**2)


def test_numbered_folders_are_ordered_by_the_models_answers(tmp_path):
    by_number = [str(n) for n in range(12)]
    job = opened(
        tmp_path, grader(tmp_path, by_text := sorted(by_number)), labels=None, evaluation="d"
    )
    assert (job.labels, job.truths.classes) == (by_text, list(range(12)))
    job = opened(tmp_path, grader(tmp_path, by_number), labels=None, evaluation="d")
    assert (job.labels, job.truths.classes) == ([], list(map(int, by_text)))
    with pytest.raises(InputError, match=r"as if the class folders .* were sorted as text"):
        opened(tmp_path, grader(tmp_path, by_text), labels=by_number, evaluation="d")
    with pytest.raises(InputError, match="answers fit neither"):
        opened(tmp_path, grader(tmp_path, ["0"] * 12), labels=None, evaluation="d")
