"""Outlines, masks, keypoints and rotated boxes, as labelling tools export them."""

from dataclasses import replace

import numpy as np
import pytest

from edgefleet_builder.data import read_dataset
from edgefleet_builder.data.shapes import RunLengths, Shape
from edgefleet_builder.data.truths import read_truths
from edgefleet_builder.spec import Data, Spec
from edgefleet_common.errors import InputError
from tests.builder.data.exports import YOLO_BOX, coco, cvat, pair, studio
from tests.builder.data.projects import NAMES, lay

SPEC = Spec(name="a", version="1", source="", task="detection", data=Data(evaluation="."))
AROUND = [(0.25, 0.25), (0.75, 0.25), (0.75, 0.75), (0.25, 0.75)]
YOLO_AROUND = "0 " + " ".join(f"{x} {y}" for x, y in AROUND)
YOLO_POSE = f"{YOLO_BOX.strip()} 0.25 0.5 2 0 0 0"
YAML = "val: .\nnames: [blue]\n"
RECTANGLE = {"x": 25, "y": 25, "width": 50, "height": 50, "rectanglelabels": ["blue"]}


def coco_with(**fields):
    document = coco()
    document["annotations"][0] |= fields
    return {"c.json": document}


def read(folder, files, kind):
    lay(folder, pair(".") | files)
    return replace(read_dataset(SPEC, folder, "evaluation", folder), used_shape=kind)


def shape_of(folder, files, kind):
    truths = read_truths(read(folder, files, kind), SPEC, NAMES, 3)
    assert truths.boxes[0][0, :4].round().tolist() == [250, 250, 750, 750]
    (shape,), nothing = truths.shapes
    assert (nothing, truths.part([1, 0]).shapes) == ([], [[], [shape]])
    return shape


@pytest.mark.parametrize(
    "files",
    [
        {"a.txt": YOLO_AROUND},
        coco_with(segmentation=[[10, 5, 30, 5, 30, 15, 10, 15], [1, 1]]),
        {"c.xml": cvat('<polygon label="blue" points="10,5;30,5;30,15;10,15"/>')},
    ],
)
def test_an_outline_is_kept(tmp_path, files):
    assert np.allclose(shape_of(tmp_path, files, "mask").polygons, [AROUND])


@pytest.mark.parametrize("counts", ["abc", (3, 797)])
def test_cocos_run_lengths_are_kept(tmp_path, counts):
    files = coco_with(segmentation={"size": [20, 40], "counts": counts}, area=200)
    assert shape_of(tmp_path, files, "mask") == Shape(runs=RunLengths((20, 40), counts), area=0.25)


@pytest.mark.parametrize(
    "files",
    [
        {"a.txt": YOLO_AROUND},
        {"c.xml": cvat('<box label="blue" xtl="10" ytl="5" xbr="30" ybr="15"/>')},
        {"c.json": studio(RECTANGLE, None)},
    ],
)
def test_corners_go_around_their_box(tmp_path, files):
    assert np.allclose(shape_of(tmp_path, files, "corners").corners, AROUND)


@pytest.mark.parametrize(
    "files",
    [
        coco_with(keypoints=[10, 10, 2, 0, 0, 0]),
        {"a.txt": YOLO_POSE},
        {"a.txt": YOLO_POSE, "data.yaml": f"{YAML}kpt_shape: [2, 3]"},
        {"a.txt": f"{YOLO_BOX.strip()} 0.25 0.5 -1 -1", "data.yaml": f"{YAML}kpt_shape: [2, 2]"},
    ],
)
def test_keypoints_are_kept_and_not_taken_for_an_outline(tmp_path, files):
    seen, unlabelled = shape_of(tmp_path, files, "keypoints").keypoints
    assert (seen[:2], seen[2] > 0, unlabelled[2]) == ((0.25, 0.5), True, 0)


def test_an_outline_that_touches_the_edges_is_not_taken_for_keypoints(tmp_path):
    data = read(tmp_path, {"a.txt": "0 0.2 0.2 0.5 0.1 0.8 0.2 1 0.5 0.5 1"}, "mask")
    assert data.samples[0].boxes[0].corners == (0.2, 0.1, 1, 1)


@pytest.mark.parametrize(
    ("files", "kind", "message"),
    [
        ({"a.txt": YOLO_BOX}, "mask", r"no mask .* 1 of its 1 objects, .*a\.png"),
        ({"a.txt": f"{YOLO_AROUND}\n{YOLO_BOX}"}, "corners", "no corners .* 1 of its 2"),
        ({"a.txt": YOLO_AROUND}, "keypoints", "no keypoints .* kpt_shape"),
        (coco_with(segmentation=[["a"] * 6]), "mask", "no mask"),
        (coco_with(keypoints=[1, 2]), "keypoints", "no keypoints"),
        ({"a.txt": YOLO_POSE, "data.yaml": f"{YAML}kpt_shape: [3, 3]"}, None, "then 3 keypoints"),
        ({"a.txt": YOLO_POSE, "data.yaml": f"{YAML}kpt_shape: 17"}, None, r"like \[17, 3\]"),
    ],
)
def test_shapes_that_are_missing_or_faulty_are_named(tmp_path, files, kind, message):
    with pytest.raises(InputError, match=message):
        shape_of(tmp_path, files, kind)


def test_shapes_count_in_the_digest_only_where_they_are_scored(tmp_path):
    forms = [{}, {"keypoints": [10, 10, 2]}, {"keypoints": [11, 10, 2]}, {"segmentation": "?"}]
    assert len({read(tmp_path, coco_with(**it), None).digest for it in forms}) == 1
    assert len({read(tmp_path, coco_with(**it), "keypoints").digest for it in forms[:3]}) == 3


def test_a_tile_moves_a_shape_and_forgets_the_keypoints_outside_it():
    points = ((0.75, 0.25, 2), (0.25, 0.25, 2))
    whole = Shape((((0.5, 0.5),),), RunLengths((2, 2), "4"), ((1, 0),), points, 0.125)
    runs, moved = RunLengths((2, 2), "4", (0.5, 0, 1, 0.5)), ((0.5, 0.5, 2), (-0.5, 0.5, 0))
    assert whole.within((0.5, 0, 1, 0.5)) == Shape((((0, 1),),), runs, ((1, 0),), moved, 0.5)


@pytest.mark.parametrize("bbox", [None, [], [0, 0, 0, 0]])
@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("mask", {"segmentation": [10, 5, 30, 5, 30, 15, 10, 15]}),
        ("mask", {"segmentation": {"size": [4, 8], "counts": [9, 2, 2, 2, 2, 2, 2, 2, 9]}}),
        ("keypoints", {"keypoints": [10, 5, 2, 0, 0, 0, 30, 15, 1]}),
    ],
)
def test_an_object_with_no_box_gets_that_around_its_shape(tmp_path, kind, fields, bbox):
    assert shape_of(tmp_path, coco_with(bbox=bbox, **fields), kind).has(kind)


def test_run_lengths_with_width_and_height_exchanged_are_refused(tmp_path):
    files = coco_with(segmentation={"size": [40, 20], "counts": [3, 797]})
    with pytest.raises(InputError, match="no mask that can be read"):
        shape_of(tmp_path, files, "mask")
