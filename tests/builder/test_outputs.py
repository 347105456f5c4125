"""Which output is which, and whether the decoder suits them."""

from itertools import permutations

import numpy as np
import onnx
import pytest

import edgefleet
from edgefleet_builder import build
from edgefleet_builder.spec import read_spec
from edgefleet_builder.spec.draft import write_draft
from edgefleet_common.errors import InputError
from edgefleet_targets.tasks.decoders import grid_cells
from tests.builder.detectors import (
    BOX,
    checked,
    detector_project,
    fixed_table,
    found_in_green,
    ssd,
    with_side_outputs,
    yolo,
)
from tests.builder.models import Graph, write_spec

GREEN = [(1, BOX)]
QUIET = {"checks": {"accept": ["no-detections", "constant-outputs"]}}


def test_the_four_outputs_of_an_ssd_are_read_in_any_order(tmp_path):
    for order in permutations("bcsn"):
        assert found_in_green(checked(detector_project(tmp_path, ssd(order), "ssd"))) == GREEN


@pytest.mark.parametrize(
    "clue",
    [
        {"names": {"b": "dets", "s": "class_scores", "c": "labels", "n": "num"}},
        {"whole_classes": True},
    ],
)
def test_names_or_types_tell_classes_from_scores_where_values_do_not(tmp_path, clue):
    model = ssd("bscn", gain=0.0, **clue)
    job = checked(detector_project(tmp_path, model, "ssd", **QUIET))
    assert job.reference.spec.outputs[1].name == model.graph.output[2].name


def test_outputs_that_nothing_tells_apart_must_be_named(tmp_path):
    model = ssd("bscn", gain=0.0)
    with pytest.raises(InputError, match="Nothing shows which of 'out1' and 'out2'"):
        checked(detector_project(tmp_path, model, "ssd", **QUIET))
    order = ["out0", "out2", "out1", "out3"]
    job = checked(detector_project(tmp_path, model, "ssd", output={"tensors": order}, **QUIET))
    assert [info.name for info in job.reference.spec.outputs] == order


@pytest.mark.parametrize(
    ("model", "decoder", "tensors", "message"),
    [
        (yolo("pixels"), "yolox", None, 'already decoded. Set decoder = "yolov5"'),
        (yolo("shares"), "yolox", None, 'already decoded. Set decoder = "yolov5"'),
        (yolo("raw"), "yolov5", None, 'not yet decoded. Set decoder = "yolox"'),
        (yolo("anchors"), "yolov8", None, 'Set decoder = "yolov5"'),
        (yolo("columns"), "yolox", None, 'Set decoder = "yolov8"'),
        (yolo("raw", side_outputs=[[1, 84, 8]]), "yolox", None, "'side0', 'table' could be"),
        (yolo("raw"), "yolox", ["tabel"], "no output 'tabel'. Did you mean table"),
        (ssd("bcsn", unit=64), "ssd", None, "boxes are in pixels"),
        (ssd("bscn"), "ssd", ["out0", "out1", "out2", "out3"], "are not whole numbers"),
    ],
)
def test_a_decoder_that_would_misread_is_refused(tmp_path, model, decoder, tensors, message):
    with pytest.raises(InputError, match=message):
        checked(detector_project(tmp_path, model, decoder, output={"tensors": tensors}))


@pytest.mark.parametrize(
    ("form", "decoder"),
    [("raw", "yolox"), ("shares", "yolov5"), ("anchors", "yolov5"), ("columns", "yolov8")],
)
def test_a_table_is_found_behind_other_outputs(tmp_path, form, decoder):
    model = yolo(form, side_outputs=[[1, 3, 8, 8, 8], [1, 64, 8]])
    assert found_in_green(checked(detector_project(tmp_path, model, decoder))) == GREEN


@pytest.mark.slow
def test_an_artifact_that_renames_its_outputs_keeps_their_meaning(tmp_path):
    spec = detector_project(tmp_path, yolo("raw", side_outputs=[[1, 64, 8]]), "yolox")
    profile = tmp_path / "float.toml"
    profile.write_text('extends = "intel-cpu"\nname = "float"\nprecisions = ["fp32"]\n')
    assert build(spec, [str(profile)], tmp_path / "out").passed
    (found,) = edgefleet.Pipeline.open(tmp_path / "out").predict(
        (tmp_path / "photos/1.png").read_bytes()
    )
    assert (found.index, found.box) == (1, pytest.approx(BOX, abs=0.5))


def embedder(folder, names, **output):
    g = Graph()
    level = g.add("Flatten", "level", g.add("GlobalAveragePool", "pool", "image"))
    for size, name in enumerate(names, 4):
        g.add("MatMul", name, level, g.weights(3, size))
    shapes = {name: [1, size] for size, name in enumerate(names, 4)}
    onnx.save(g.model({"image": [1, 3, 8, 8]}, shapes), folder / "model.onnx")
    return checked(write_spec(folder / "model.toml", task="embedding", output=output))


@pytest.mark.parametrize(
    ("names", "tensors", "size"),
    [
        (["logits", "out"], None, 5),
        (["pooler_output", "logits", "image_embeds"], None, 6),
        (["last_hidden_state", "pooler_output"], None, 4),
        (["a", "b"], ["b"], 5),
    ],
)
def test_an_embedding_is_found_by_name(tmp_path, names, tensors, size):
    pipeline = embedder(tmp_path, names, tensors=tensors).reference
    assert pipeline.predict(np.full((8, 8, 3), 9, np.uint8))[0].shape == (size,)


def test_two_possible_embeddings_are_refused(tmp_path):
    with pytest.raises(InputError, match="not clear which of 'a'"):
        embedder(tmp_path, ["a", "b"])


def test_an_ssd_of_tensorflow_2_is_released_with_four_of_its_eight_outputs(tmp_path):
    names = {
        "b": "detection_boxes",
        "c": "detection_classes",
        "s": "detection_scores",
        "n": "num_detections",
    }
    sides = {
        "detection_anchor_indices": [1, 2],
        "detection_multiclass_scores": [1, 2, 4],
        "raw_detection_boxes": [1, 9, 4],
        "raw_detection_scores": [1, 9, 4],
    }
    spec = detector_project(tmp_path, with_side_outputs(ssd("bcsn", names), sides), "ssd")
    job = checked(spec)
    assert found_in_green(job) == GREEN
    assert [it.name for it in job.reference.spec.outputs] == list(names.values())
    write_draft(tmp_path / "model.onnx", tmp_path / "draft.toml")
    assert read_spec(tmp_path / "draft.toml").output.decoder == "ssd"


def test_an_ssds_further_outputs_need_names_where_their_shapes_are_alike(tmp_path):
    model = with_side_outputs(ssd("bcsn"), {"other": [1, 2]})
    with pytest.raises(InputError, match="reads four of the outputs"):
        checked(detector_project(tmp_path, model, "ssd"))
    output = {"tensors": ["out0", "out1", "out2", "out3"]}
    assert found_in_green(checked(detector_project(tmp_path, model, "ssd", output=output))) == GREEN


def test_an_ssd_with_a_class_past_its_labels_is_refused(tmp_path):
    (tmp_path / "two.txt").write_text("green\nblue")
    with pytest.raises(InputError, match=r"class 2 for .*, but its 2 labels end at class 1"):
        checked(detector_project(tmp_path, ssd("bcsn"), "ssd", labels="two.txt"))
    checks = {"accept": ["unnamed-class"]}
    assert checked(detector_project(tmp_path, ssd("bcsn"), "ssd", labels="two.txt", checks=checks))


def test_other_columns_in_a_table_of_yolos_shape_are_refused(tmp_path):
    cells = grid_cells((64, 64), 84)
    corners = np.hstack([cells[:, :2], cells[:, :2] + 1]) * cells[:, 2:]
    rows = np.hstack([corners, np.full((84, 3), 0.9)])
    for table, decoder in ((rows, "yolov5"), (rows.T, "yolov8")):
        with pytest.raises(InputError, match="two corners, not a centre"):
            checked(detector_project(tmp_path, fixed_table(table), decoder))
    class_first = np.array([[*BOX, 0, 0.9], [*BOX, 2, 0.6]])
    with pytest.raises(InputError, match="its class before its score"):
        checked(detector_project(tmp_path, fixed_table(class_first), "yolov8"))
