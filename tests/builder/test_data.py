"""Each form of data, as people really save it."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from edgefleet_builder import build
from edgefleet_builder.data import read_dataset
from edgefleet_builder.data.matching import class_numbers
from edgefleet_builder.data.samples import Dataset
from edgefleet_builder.spec import Data, Spec
from edgefleet_common.errors import InputError
from tests.builder import models
from tests.support.marks import slow

TABLES = {
    "plain": "path,label\na b.png,cat\nsub/c.PNG,dog\n",
    "no header": "a b.png,cat\nsub/c.PNG,dog",
    "spreadsheet": "\ufeffMy photos;;\r\n;;\r\nLabel;Note;File\r\n"
    'cat;x;"a b.png"\r\n;;\r\ndog;;sub\\c.PNG\r\n',
    "tabs": "file\tclass\n\na b.png\t cat \nsub/c.PNG\tdog\n",
    "pandas": ",path,label\n0,a b.png,cat\n1,sub/c.PNG,dog\n",
    "spaces": '"a b.png" cat\nsub/c.PNG dog\n',
    "comment": "# made by a script\npath, label\na b.png, cat\n# later\nsub/c.PNG, dog\n",
}
COCO = {
    "images": [
        {"id": 7, "file_name": "a.png"},
        {"id": 9, "file_name": "b.png", "width": 40, "height": 20},
    ],
    "annotations": [{"image_id": 7, "category_id": 90, "bbox": [10, 5, 20, 10], "area": 200}],
    "categories": [{"id": 90, "name": "dog"}, {"id": 3, "name": "cat"}],
}


def lay(folder, files):
    for name, text in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (40, 20)).save(path, "PNG") if text is None else path.write_bytes(
            text.encode()
        )


def read(folder, name, task="classification", **data):
    spec = Spec(name="a", version="1", source="", task=task, data=Data(evaluation=name, **data))
    return read_dataset(spec, folder, "evaluation", folder / "scratch")


def rows(dataset, folder):
    return [(sample.name.removeprefix(f"{folder}/"), sample.label) for sample in dataset.samples]


@pytest.mark.parametrize("form", TABLES)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, form):
    lay(tmp_path, {"a b.png": None, "sub/c.PNG": None, "data.csv": TABLES[form]})
    assert rows(read(tmp_path, "data.csv"), tmp_path) == [("a b.png", "cat"), ("sub/c.PNG", "dog")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.png,cat\ngone.png,dog", "line 2 names 'gone.png'"),
        ("path,label\na.png,cat, tabby", "line 2 has extra cells"),
        ("a.png,cat,3\n", "several columns"),
        ("path,label\n", "names no picture"),
    ],
)
def test_a_doubtful_table_gets_a_message(tmp_path, text, message):
    lay(tmp_path, {"a.png": None, "data.csv": text})
    with pytest.raises(InputError, match=message):
        read(tmp_path, "data.csv")


@given(
    text=st.lists(st.sampled_from(["a.png", "cat", "label", "x" * 300 + ".png", *',;\t "\r\n#\\/']))
)
def test_any_table_is_read_or_refused_with_a_message(tmp_path_factory, text):
    lay(folder := tmp_path_factory.mktemp("table"), {"a.png": None, "data.csv": "".join(text)})
    try:
        said = read(folder, "data.csv").samples[0].name
    except InputError as error:
        said = str(error)
    assert str(folder) in said


def test_class_folders_skip_what_operating_systems_leave(tmp_path):
    clutter = [
        "d/.DS_Store",
        "d/cat/._a.png",
        "d/cat/Thumbs.db",
        "d/__MACOSX/cat/a.png",
        "d/read.me",
    ]
    lay(tmp_path, {"d/cat/a.png": None, "d/dog/2024/b.JPG": None} | dict.fromkeys(clutter, "x"))
    expected = [("d/cat/a.png", "cat"), ("d/dog/2024/b.JPG", "dog")]
    assert rows(read(tmp_path, "d"), tmp_path) == expected


BOX = "1 0.5 0.5 0.5 0.5\r\n\r\n"
DETECTION_FORMS = {
    "data.json": {"data.json": json.dumps(COCO), "images/a.png": None, "images/b.png": None},
    "set": {"set/images/a.png": None, "set/images/b.png": None, "set/labels/a.txt": BOX}
    | {"set/classes.txt": "cat\ndog"},
    "data.yaml": {"data.yaml": "path: .\nval: images/val\nnames:\n  0: cat\n  1: dog"}
    | {"images/val/a.png": None, "images/val/b.png": None, "labels/val/a.txt": BOX},
    "flow/data.yaml": {"flow/data.yaml": "val: ../valid/images\nnames: ['cat', 'dog']"}
    | {"flow/valid/images/a.png": None, "flow/valid/images/b.png": None}
    | {"flow/valid/labels/a.txt": "1 0.25 0.25 0.75 0.25 0.5 0.75"},
    "beside": {"beside/a.png": None, "beside/b.png": None, "beside/a.txt": BOX}
    | {"beside/classes.txt": "cat\ndog"},
}


@pytest.mark.parametrize("name", DETECTION_FORMS)
def test_boxes_read_the_same_from_coco_and_yolo(tmp_path, name):
    lay(tmp_path, DETECTION_FORMS[name])
    dataset = read(tmp_path, name, "detection")
    (box,), nothing = (sample.boxes for sample in dataset.samples)
    assert (box.corners, nothing) == ((0.25, 0.25, 0.75, 0.75), ())
    for labels, number in ((["cat", "dog"], 1), (["dog", "bird", "cat"], 0), ([], 1)):
        found = class_numbers([box.label], dataset, labels, None)
        assert found == ({box.label: number}, bool(labels))


def test_a_coco_box_that_is_no_number_is_refused_by_place(tmp_path):
    lay(
        tmp_path,
        DETECTION_FORMS["data.json"] | {"data.json": json.dumps(COCO).replace("10,", "NaN,")},
    )
    with pytest.raises(InputError, match=r"annotations\[0\]\.bbox\[0\]"):
        read(tmp_path, "data.json", "detection")


def test_yolo_boxes_in_pixels_are_refused_by_line(tmp_path):
    lay(tmp_path, {"d/a.png": None, "d/a.txt": BOX + "0 20 10 8 8"})
    with pytest.raises(InputError, match=r"a\.txt, line 3"):
        read(tmp_path, "d", "detection")


def test_classes_are_found_by_name_however_spelt_and_never_guessed(tmp_path):
    labels = ["n01440764 tench, Tinca tinca", "Tabby cat", "crane", "crane"]
    data = Dataset(tmp_path, [])
    found = class_numbers(["n01440764", "tabby_cat"], data, labels, 4)
    assert found == ({"n01440764": 0, "tabby_cat": 1}, True)
    numbers = {"3": 3, "1.0": 1, "1.200e+01": 12}
    assert class_numbers(numbers, data, labels, 4) == (numbers, False)
    for name, message in (("crane", "several"), ("dog", "not among")):
        with pytest.raises(InputError, match=message):
            class_numbers([name], data, labels, 4)


@pytest.mark.parametrize("pictures", [None, slow({"range": [0, 1]})])
@pytest.mark.slow
def test_labelled_arrays_are_scored_whether_or_not_devices_take_pictures(tmp_path, pictures):
    data = {"calibration": "data.npz", "evaluation": "data.npz"}
    spec = models.classifier_project(tmp_path, data=data, input=pictures)
    labels = np.eye(4)[np.arange(40) % 4]
    labels[:4] = np.roll(labels[:4], 1, axis=1)
    np.savez(tmp_path / "data.npz", inputs=models.as_input(range(40)), labels=labels)
    report = build(spec, ["arm-litert"], tmp_path / "out")
    assert (report.reference.metric, report.artifacts[0].score) == ("top-1", 90)


def test_arrays_of_unequal_length_are_refused(tmp_path):
    np.savez(tmp_path / "data.npz", inputs=np.zeros((5, 2)), labels=np.zeros(4))
    with pytest.raises(InputError, match="a row for each"):
        read(tmp_path, "data.npz")


@pytest.mark.slow
def test_a_folder_without_labels_is_judged_by_agreement(tmp_path):
    spec = models.classifier_project(
        tmp_path, data={"evaluation": None}, budget={"min_agreement": 0.9}
    )
    reference = build(spec, ["arm-cpu"], tmp_path / "out").reference
    assert (reference.metric, reference.score, reference.budget) == ("agreement", 100, 10)
