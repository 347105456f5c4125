"""DETR's and NanoDet's forms of ONNX: what `init` makes of them, and what devices need."""

import json

import cv2
import numpy as np
import pytest
from onnx import TensorProto, helper
from scipy.special import softmax
from skimage.data import astronaut

import edgefleet
from edgefleet_builder import build
from edgefleet_builder.spec.draft import write_draft
from edgefleet_common.errors import InputError
from edgefleet_ota.formats import FEATURES
from edgefleet_targets.tasks.decoders import grid_cells, nanodet
from tests.builder.detectors import (
    BOX,
    SIDE,
    checked,
    colour_scores,
    detector_project,
    found_in_green,
)
from tests.builder.models import Graph

QUERIES = 12
FIRST = np.eye(QUERIES)[0, :, None][None]
CENTRED = np.tile([24, 24, 24, 16], (1, QUERIES, 1)) / SIDE
ULTRALYTICS = {"task": "detect", "stride": "32", "head": "RTDETRDecoder"}


def detr(form):
    """Its first query finds BOX, as the class of the picture's colour."""
    g, inputs = Graph(), {"image": [1, 3, SIDE, SIDE]}
    scores = g.add("Mul", "found", colour_scores(g, 1.0), FIRST)
    logits = g.add("Sub", "raw", g.add("Mul", "spread", scores, 12.0), 6.0)
    best = g.add("ArgMax", "best", scores, axis=2, keepdims=0)
    most = g.add("ReduceMax", "most", scores, axes=[2], keepdims=0)
    if form == "softmax":  # As Optimum exports it, with a mask and further outputs.
        inputs["pixel_mask"] = [None, None, 64]
        mask = g.add("Cast", "mask", "pixel_mask", to=TensorProto.FLOAT)
        g.add("Mul", "pred_boxes", CENTRED, g.add("ReduceMean", "kept", mask))
        g.add("Concat", "logits", logits, np.full((1, QUERIES, 1), 2.0), axis=2)
        g.add("Identity", "last_hidden_state", logits)
        outputs = {"last_hidden_state": 3, "logits": 4, "pred_boxes": 4}
    elif form == "sigmoid":  # As RF-DETR does.
        g.add("Identity", "dets", CENTRED)
        g.add("Identity", "labels", logits)
        outputs = {"dets": 4, "labels": 3}
    elif form == "sized":  # As RT-DETR's own repository does.
        inputs["orig_target_sizes"] = [None, 2]
        sizes = g.add("Cast", "sizes", "orig_target_sizes", to=TensorProto.FLOAT)
        corners = np.tile(BOX, (1, QUERIES, 1)) / SIDE
        g.add("Mul", "boxes", corners, g.add("Tile", "twice", sizes, [1, 2]))
        g.add("Identity", "labels", best)
        g.add("Identity", "scores", most)
        outputs = {"labels": None, "boxes": 4, "scores": None}
    else:
        chosen = [most, g.add("Cast", "class", best, to=TensorProto.FLOAT)]
        last = [g.add("Unsqueeze", f"{it}.column", it, [2]) for it in chosen]
        g.add("Concat", "output0", CENTRED, *(last if form == "final" else [scores]), axis=2)
        outputs = {"output0": 6 if form == "final" else 7}
    model = g.model(inputs, {name: [1, QUERIES, n][: 3 if n else 2] for name, n in outputs.items()})
    for value in (*model.graph.input[1:], *model.graph.output[: form == "sized"]):
        value.type.tensor_type.elem_type = TensorProto.INT64
    helper.set_model_props(model, ULTRALYTICS if "output0" in outputs else {})
    return model


@pytest.mark.parametrize("form", ["softmax", "sigmoid", "sized", "table", "final"])
def test_each_form_of_detr_is_recognised_and_read(form, tmp_path):
    detector_project(tmp_path, detr(form))
    draft = write_draft(tmp_path / "model.onnx", spec := tmp_path / "draft.toml")
    assert draft.task == "detection"
    text = spec.read_text().replace('range = "?"', "range = [0, 1]")
    spec.write_text(text.replace('# calibration = "calibration/"', 'calibration = "photos"'))
    assert found_in_green(checked(spec)) == [(1, BOX)]


@pytest.mark.slow
def test_a_detr_needs_an_agent_that_knows_it(tmp_path):
    assert build(
        detector_project(tmp_path, detr("softmax"), "detr"), ["cpu"], tmp_path / "out"
    ).passed
    manifest = edgefleet.Pipeline.open(tmp_path / "out").manifest
    assert "output:detr" in FEATURES & set(manifest.requires)
    assert [it.name for it in manifest.pipeline.inputs] == ["image"]
    assert "decoder:nanodet" in FEATURES  # What a release of the earlier example plugin requires.


@pytest.mark.parametrize(
    ("form", "output", "message"),
    [
        ("softmax", {"decoder": "detr", "softmax": False}, "Set softmax = true"),
        ("sigmoid", {"decoder": "detr", "softmax": True}, "Set softmax = false"),
        ("final", {"decoder": "yolov8"}, 'Set decoder = "detr"'),
    ],
)
def test_a_spec_that_would_misread_a_detr_is_refused(form, output, message, tmp_path):
    with pytest.raises(InputError, match=message):
        checked(detector_project(tmp_path, detr(form), output=output))


def test_a_detr_keeps_its_inputs_for_plain_tensors(tmp_path):
    spec = detector_project(tmp_path, detr("sized"), task="tensor", data={})
    assert len(checked(spec).source.inputs) == 2


def test_nanodet_plus_measures_from_the_corner_of_its_cell():
    table = np.zeros((1, 85, 3 + 32), np.float32)
    assert grid_cells((SIDE, SIDE), 85)[69].tolist() == [1, 1, 16]
    table[0, 69, 2], table[0, 69, 3:] = 0.9, 40 * np.eye(8)[[1, 0, 2, 3]].ravel()
    found = nanodet({"output": table}, (SIDE, SIDE), 0.5)
    assert found.boxes.round(3).tolist() == [[0, 16, 48, 64]]
    assert (found.classes.tolist(), found.class_count) == ([2], 3)


@pytest.mark.slow
def test_init_gives_nanodet_a_spec_that_finds_what_opencv_does(test_data, tmp_path):
    write_draft(test_data / "models/nanodet_m_320.onnx", spec := tmp_path / "model.toml")
    photo = cv2.resize(astronaut(), (320, 320), interpolation=cv2.INTER_AREA)
    pipeline = checked(spec).reference
    pixels = (photo[..., ::-1] - [103.53, 116.28, 123.675]) / [57.375, 57.12, 58.395]
    outputs = pipeline.runtime.infer({"input.1": np.float32(pixels.transpose(2, 0, 1)[None])})
    boxes, scores = [], []
    for stride in (8, 16, 32):  # Every cell, as the model's own repository decodes it.
        centres = np.indices([320 // stride] * 2)[::-1].reshape(2, -1).T * stride + stride / 2
        bins = outputs[f"dis_pred_stride_{stride}"].reshape(-1, 4, 8)
        sides = softmax(bins, axis=2) @ np.arange(8) * stride
        boxes += np.hstack([centres - sides[:, :2], sides[:, :2] + sides[:, 2:]]).tolist()
        scores += outputs[f"cls_pred_stride_{stride}"][0].tolist()
    best, classes = np.max(scores, axis=1), np.argmax(scores, axis=1)
    kept = cv2.dnn.NMSBoxesBatched(boxes, best.tolist(), classes.tolist(), 0.25, 0.45)
    answer = pipeline.predict(photo)
    assert [it.index for it in answer] == classes[kept].tolist()
    assert (answer[0].index, answer[0].score > 0.5) == (0, True)
    for found, (x, y, width, height) in zip(answer, np.array(boxes)[kept], strict=True):
        assert found.box == pytest.approx(np.clip([x, y, x + width, y + height], 0, 320), abs=0.1)


def test_transformers_names_for_unused_classes_may_repeat(tmp_path):
    names = {"0": "N/A", "1": "green", "2": "N/A"}
    config = {"model_type": "detr", "architectures": ["DetrForObjectDetection"], "id2label": names}
    (tmp_path / "config.json").write_text(json.dumps(config))
    detector_project(tmp_path, detr("softmax"))
    (tmp_path / "photos/1.txt").write_text("0 0.375 0.375 0.375 0.25")
    (tmp_path / "photos/classes.txt").write_text("green")
    job = checked(detector_project(tmp_path, detr("softmax"), data={"evaluation": "photos"}))
    assert job.labels == ["N/A", "green", "N/A"]
    assert job.truths.boxes[1][:, 5].tolist() == [1]
