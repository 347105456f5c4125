"""Folders whose annotations or classes are easy to miss, or to take for something else."""

import numpy as np
import pytest

from edgefleet_builder.data import read_dataset
from edgefleet_builder.data.arrays import read_arrays
from edgefleet_builder.opening import open_job
from edgefleet_builder.progress import Progress
from edgefleet_builder.spec import Data, Spec
from edgefleet_common.errors import InputError
from edgefleet_ota.formats import digest_of
from tests.builder.data.exports import YOLO_BOX, coco, voc
from tests.builder.data.projects import BLUE, GREEN, RED, lay, opened, project

PICTURES = {"set/images/a.png": RED, "set/images/b.png": GREEN}
YOLO = PICTURES | {"set/labels/a.txt": YOLO_BOX}
YAML = "val: images\nnames: [blue, green, red]"


def boxes_data(folder, files, evaluation):
    lay(folder, files)
    data = Data(evaluation=evaluation)
    spec = Spec(name="a", version="1", source="a.onnx", task="detection", data=data)
    return read_dataset(spec, folder, "evaluation", folder / "scratch")


def class_folders(names):
    return {f"set/{it}/a.png": colour for it, colour in zip(names, (RED, GREEN, BLUE), strict=True)}


@pytest.mark.parametrize("evaluation", ["set", "set/images"])
@pytest.mark.parametrize(
    "files",
    [
        {"set/labels/a.TXT": YOLO_BOX, "set/labels/b.txt": YOLO_BOX},
        {"set/Labels/a.txt": YOLO_BOX, "set/Labels/b.txt": YOLO_BOX},
        {"set/ANNOTATIONS/a.XML": voc(), "set/ANNOTATIONS/b.xml": voc()},
    ],
)
def test_capitals_hide_no_annotation(tmp_path, files, evaluation):
    data = boxes_data(tmp_path, PICTURES | files, evaluation)
    assert [it.boxes[0].corners for it in data.samples] == [(0.25, 0.25, 0.75, 0.75)] * 2


@pytest.mark.parametrize(
    ("file", "evaluation"),
    [
        ("annotations/a.json", "set/images"),
        ("annotations/a.txt", "set/images"),
        ("labels/a.xml", "set/data.yaml"),
        ("ann/a.png.json", "set"),
        ("images/a.png.txt", "set"),
        ("annotations.xml", "set"),
        ("gt/gt.txt", "set"),
        ("labels.xlsx", "set"),
        ("metadata.parquet", "set"),
    ],
)
def test_annotations_that_cannot_be_read_are_named(tmp_path, file, evaluation):
    files = PICTURES | {"set/data.yaml": YAML, f"set/{file}": "1"}
    with pytest.raises(InputError, match=f"{file} seems to annotate"):
        boxes_data(tmp_path, files, evaluation)


def test_another_splits_annotations_are_not_these_pictures(tmp_path):
    files = {"set/images/val/a.png": RED, "set/labels/train/a.txt": YOLO_BOX}
    assert not boxes_data(tmp_path, files, "set/images/val").labelled


@pytest.mark.parametrize(
    "files", [{"set/paint.yaml": YAML}, {"set/paint.names": "blue\ngreen\nred"}]
)
def test_yolos_names_are_found_under_any_name(tmp_path, files):
    others = {"set/data.yaml": "val: images\nnc: 3", "set/args.yaml": "names: [me]"}
    data = boxes_data(tmp_path, YOLO | others | files, "set")
    assert list(data.class_names.values()) == ["blue", "green", "red"]


def test_two_lists_of_names_are_not_guessed_between(tmp_path):
    with pytest.raises(InputError, match="list different classes"):
        boxes_data(tmp_path, YOLO | {"set/a.yaml": YAML, "set/b.names": "red"}, "set")


@pytest.mark.parametrize(
    "names", [["dev", "test", "ops"], ["train", "bus", "test"], ["label", "no_label", "torn"]]
)
def test_classes_may_have_names_that_tools_use_too(tmp_path, names):
    lay(tmp_path, class_folders(names))
    job = opened(tmp_path, labels=names, evaluation="set")
    assert [names[it] for it in job.truths.classes] == sorted(names)


def test_imagenets_folders_are_matched_through_its_class_index(tmp_path):
    index = {"0": ["n03", "crane"], "1": ["n01", "tench"], "2": ["n02", "crane"]}
    lay(tmp_path, class_folders(["n03", "n01", "n02"]) | {"index.json": index})
    path = project(tmp_path, evaluation="set")
    path.write_text(path.read_text().replace("names.txt", "index.json"))
    job = open_job(path, tmp_path / "scratch", Progress())
    assert (job.labels, job.truths.classes) == (["crane", "tench", "crane"], [1, 2, 0])


@pytest.mark.parametrize(
    "files", [{"set/credits.csv": "file,author\na.png,x\nb.png,y"}, {"set/md5.txt": "0f  a.png"}]
)
def test_credits_and_checksums_are_no_labels(tmp_path, files):
    lay(tmp_path, {"set/a.png": RED, "set/b.png": GREEN} | files)
    assert not opened(tmp_path, evaluation="set").truths.labelled


@pytest.mark.parametrize(
    ("files", "evaluation", "names"),
    [
        (YOLO | {"set/data.yaml": YAML}, "set", {"0": "blue", "1": "green", "2": "red"}),
        (YOLO | {"set/paint.yaml": YAML}, "set", {}),
        (
            PICTURES | {"set/all.json": coco(names=("paint", "blue"), first=0)},
            "set/all.json",
            {"0": "paint", "1": "blue"},
        ),
    ],
)
def test_a_digest_stays_what_stored_releases_hold(tmp_path, files, evaluation, names):
    data = boxes_data(tmp_path, files, evaluation)
    truths = [(None, it.boxes) for it in data.samples]
    assert data.digest == digest_of(repr((data.digests, truths, names)).encode())


def test_labels_in_an_array_of_bytes_are_utf_8(tmp_path):
    np.savez(tmp_path / "a.npz", inputs=np.ones((1, 3)), labels=np.array(["grün".encode()]))
    assert read_arrays(tmp_path / "a.npz", tmp_path / "scratch").samples[0].label == "grün"
