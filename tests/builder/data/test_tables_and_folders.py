"""Labels in tables, class folders and arrays, which no labelling tool wrote."""

import json

import numpy as np
import pytest

from edgefleet_builder.data.texts import read_texts
from edgefleet_common.errors import InputError
from tests.builder.data.exports import (
    STAMPS,
    as_csv,
    check_classes,
    check_several_labels,
    pair,
    studio,
    truths_of,
)
from tests.builder.data.projects import (
    BLACK,
    BLUE,
    GREEN,
    RED,
    YELLOW,
    lay,
    opened,
)

CLASSES = {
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


@pytest.mark.parametrize("export", CLASSES)
def test_the_root_of_an_export_gives_its_classes(tmp_path, export):
    check_classes(tmp_path, CLASSES[export])


@pytest.mark.parametrize("export", SEVERAL)
def test_a_sample_may_have_several_labels_or_none(tmp_path, export):
    check_several_labels(tmp_path, SEVERAL[export])


def test_a_picture_in_two_class_folders_has_both_labels(tmp_path):
    lay(tmp_path, {"green/a.png": YELLOW, "no_label/b.png": BLACK, "red/a.png": YELLOW})
    found = truths_of(tmp_path, "classification", multi_label=True).label_sets
    assert found == [{0, 1}, set(), {0, 1}]


def test_multi_hot_arrays_give_sets(tmp_path):
    np.savez(tmp_path / "a.npz", inputs=np.eye(3), labels=[[1, 0, 1], [0, 0, 0], [0, 1, 0]])
    assert truths_of(tmp_path, "tensor", "a.npz", True).label_sets == [{0, 2}, set(), {1}]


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


@pytest.mark.parametrize("names", [["car", "train", "van"], ["invalid", "unsure", "valid"]])
def test_a_class_may_be_called_like_a_split(tmp_path, names):
    lay(tmp_path, {f"d/{name}/a.png": RED for name in names})
    assert opened(tmp_path, labels=None, evaluation="d").labels == names
