"""Poses and oriented boxes, from `init` to a comparison with the last release."""

import json

import numpy as np
import onnx
import pytest

import edgefleet
from edgefleet.samples.annotations import read_annotations
from edgefleet.samples.model import Model
from edgefleet_builder.spec.draft import write_draft
from edgefleet_common.errors import InputError
from edgefleet_ota.errors import UnsupportedError
from edgefleet_ota.formats import FEATURES
from edgefleet_ota.manifest import parse_manifest
from edgefleet_ota.release import read_release
from edgefleet_targets.tasks import OutputSpec
from edgefleet_targets.tasks.pose import Pose
from tests.builder.detectors import checked, yolo
from tests.builder.faults import MISREADINGS, check_misreadings
from tests.builder.models import Graph, write_spec
from tests.builder.poses import (
    ANGLE,
    CORNERS,
    KEYPOINTS,
    NAMES,
    dot_finder,
    dots_project,
    ultralytics,
    ultralytics_project,
    write_figures,
)
from tests.support.chains import chain_project, skip_timing, with_steps

UNLABELLED = {"calibration": "calibration"}


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    skip_timing(monkeypatch)
    monkeypatch.setattr("edgefleet_builder.known_answers.cases.CANDIDATES", {True: 24, False: 12})


def built(spec, target="cpu"):
    report = edgefleet.build(spec, target, out := spec.with_name("out"))
    assert report.passed, report.remarks
    return report, out


def objections(spec, old):
    (found,) = edgefleet.compare_releases(spec, built(spec)[1], [old])
    return " ".join(found.objections)


@pytest.mark.parametrize(
    ("kind", "task", "metric", "feature", "field", "points"),
    [
        ("pose", "pose", "OKS mAP", "task:pose", "keypoints", KEYPOINTS),
        ("obb", "detection", "oriented mAP", "output:oriented", "corners", CORNERS),
    ],
)
def test_an_ultralytics_export_goes_from_init_to_a_proved_release(
    tmp_path, monkeypatch, kind, task, metric, feature, field, points
):
    model = ultralytics_project(tmp_path, kind)
    draft = write_draft(model, spec := tmp_path / "model.toml", data=tmp_path / "data.yaml")
    assert (draft.task, draft.unset) == (task, ())
    report, out = built(spec)
    assert (report.reference.metric, report.reference.score) == (metric, 100)
    (found,) = edgefleet.Pipeline.open(out).predict((tmp_path / "photos/1.png").read_bytes())
    assert (found.label, getattr(found, field)) == ("g", points)
    check_misreadings(read_release(out)["cpu"], MISREADINGS[field])
    monkeypatch.setattr("edgefleet_ota.formats.FEATURES", FEATURES - {feature})  # As in 0.1.0.
    with pytest.raises(UnsupportedError, match=f"requires {feature}"):
        parse_manifest((out / "cpu/manifest.json").read_bytes())


@pytest.mark.parametrize(
    ("kind", "model", "table", "message"),
    [
        ("pose", None, {"task": "detection"}, 'Set task = "pose"'),
        ("obb", None, {"task": "pose"}, 'Set task = "detection"'),
        ("obb", None, {"output": {"decoder": "yolov8"}}, 'Set decoder = "yolov8-obb"'),
        ("pose", None, {"output": {"decoder": "movenet"}}, 'Set decoder = "yolov8"'),
        ("pose", None, {"output": {"decoder": "yolox"}}, "no decoder 'yolox' of poses"),
        ("pose", None, {"output.options": {"keypoints": 4}}, "It has 3 keypoints of 3"),
        ("pose", None, {"output.options": {"sigmas": [0.1]}}, "give as many sigmas"),
        ("pose", None, {"output.options": {"sigmas": [1, 1, 0]}}, "a number above 0"),
        ("pose", None, {"output.options": {"keypoint_names": ["a"]}}, "as many different"),
        (
            "pose",
            ultralytics("pose", KEYPOINTS[:2], kpt_shape=[2, 3]),
            {},
            "has 3 keypoints .* gives 2",
        ),
        ("pose", ultralytics("pose", np.full(9, 60), kpt_shape=[3, 3]), {}, "lies between 0 and 1"),
        ("pose", ultralytics("pose", KEYPOINTS), {}, r"as 17 keypoints .* \[output.options\]"),
        ("obb", ultralytics("obb", -ANGLE), {}, "oriented mAP is 0.0, which is near chance"),
    ],
)
def test_a_spec_or_a_model_that_would_be_misread_is_refused(tmp_path, kind, model, table, message):
    ultralytics_project(tmp_path, kind, model)
    usual = {"task": "pose" if kind == "pose" else "detection", "data": {"evaluation": "data.yaml"}}
    with pytest.raises(InputError, match=message):
        checked(write_spec(tmp_path / "model.toml", **usual | table))


def test_heatmaps_are_recognised_and_logits_are_not(tmp_path):
    dots_project(tmp_path)
    draft = write_draft(tmp_path / "model.onnx", tmp_path / "a.toml")
    assert (draft.task, draft.unset) == ("pose", ("color", "range"))
    spec = dots_project(tmp_path, dot_finder(gain=30))
    assert write_draft(tmp_path / "model.onnx", tmp_path / "b.toml").task != "pose"
    with pytest.raises(InputError, match="neither logits nor pixels"):
        checked(spec)


@pytest.mark.slow
def test_vitposes_configuration_gives_its_decoder_and_its_scaling(tmp_path):
    dots_project(tmp_path)
    config = {"model_type": "vitpose", "architectures": ["VitPoseForPoseEstimation"]}
    processor = {"image_processor_type": "VitPoseImageProcessor", "do_affine_transform": True}
    processor |= {"normalize_factor": 200.0, "size": {"height": 64, "width": 64}}
    processor |= {"image_mean": [0.01] * 3, "image_std": [1.0] * 3}
    for name, document in (("config", config), ("preprocessor_config", processor)):
        (tmp_path / f"{name}.json").write_text(json.dumps(document))
    write_draft(tmp_path / "model.onnx", spec := tmp_path / "a.toml")
    made = checked(spec).reference.spec
    assert (made.output.decoder, made.image.resize, made.image.mean) == (
        "vitpose",
        "letterbox",
        (0.01,) * 3,
    )


def test_multipose_takes_whole_numbers_and_finds_each_person(tmp_path):
    g, rows = Graph(), np.zeros((1, 6, 56))
    rows[0, :2] = [[*[0.5, x, 1] * 17, 0.25, x - 0.125, 0.75, x + 0.125, 1] for x in (0.25, 0.75)]
    pixels = g.add("Cast", "pixels", "image", to=onnx.TensorProto.FLOAT)
    white = g.add("Div", "white", g.add("ReduceMax", "most", pixels, keepdims=0), 255.0)
    g.add("Mul", "people", white, rows)
    model = g.model({"image": [1, 64, 64, 3]}, {"people": [1, 6, 56]})
    model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.INT32
    onnx.save(model, tmp_path / "model.onnx")
    write_draft(tmp_path / "model.onnx", spec := tmp_path / "model.toml")
    found = checked(spec).reference.predict(np.full((64, 128, 3), 255, np.uint8))
    assert [(it.label, it.box, it.keypoints[16]) for it in found] == [
        ("person", (x - 16, 0, x + 16, 64), (x, 32, 1)) for x in (32, 96)
    ]


def test_a_folder_with_cocos_instances_and_keypoints_gives_a_pose_model_the_keypoints(tmp_path):
    spec = dots_project(tmp_path)
    listing = json.loads((tmp_path / "evaluation/keypoints.json").read_text())
    listing["annotations"] = [it | {"keypoints": None} for it in listing["annotations"]]
    (tmp_path / "evaluation/instances.json").write_text(json.dumps(listing))
    assert checked(spec).metric.name == "OKS mAP"
    (tmp_path / "evaluation/keypoints.json").unlink()
    with pytest.raises(InputError, match="gives no keypoints"):
        checked(spec)


@pytest.mark.parametrize(
    ("changes", "metric"), [({}, "OKS mAP"), ({"data": UNLABELLED}, "pose F1")]
)
@pytest.mark.slow
def test_heatmaps_are_quantised_within_the_budget(tmp_path, changes, metric):
    report, out = built(dots_project(tmp_path, budget={"min_agreement": 0.9}, **changes), "arm-cpu")
    assert (report.reference.metric, report.artifacts[0].precision) == (metric, "int8")
    assert report.artifacts[0].score > 90
    check_misreadings(read_release(out)["arm-cpu"], MISREADINGS["keypoints"])


@pytest.mark.slow
def test_a_release_with_other_keypoints_may_not_replace_the_last(tmp_path):
    def said(name, model):
        spec = dots_project(tmp_path / name, model, version=name, data=UNLABELLED)
        return objections(spec, old)

    _, old = built(dots_project(tmp_path / "1", data=UNLABELLED))
    assert said("fainter", dot_finder(gain=0.95)) == ""
    assert "It agrees 0%" in said("swapped", dot_finder([0, 2, 1, 4, 3]))
    assert "Its answers have 4 keypoints, and had 5 keypoints." in said(
        "fewer", dot_finder(range(4))
    )


@pytest.mark.slow
def test_a_model_that_learnt_its_keypoints_in_another_order_breaks_the_contract(tmp_path):
    """Its own labels would show it to be far better than the old one."""
    _, old = built(dots_project(tmp_path / "1"))
    spec = dots_project(tmp_path / "2", dot_finder(order := [0, 2, 1, 4, 3]), version="2")
    write_figures(tmp_path / "2/evaluation", range(32), order=order)
    assert "another order: 'left_hand' is no longer at 1" in objections(spec, old)


def test_cocos_keypoints_are_taken_by_name(tmp_path):
    spec = dots_project(tmp_path, **{"output.options": {"keypoint_names": NAMES}})
    right = checked(spec).truths.shapes
    write_figures(tmp_path / "evaluation", range(32), order=[1, 2, 0, 4, 3])
    assert checked(spec).truths.shapes == right
    listing = tmp_path / "evaluation/keypoints.json"
    listing.write_text(listing.read_text().replace("head", "nose"))
    with pytest.raises(InputError, match=r"'left_hand' in another place .* none named 'head'"):
        checked(spec)


@pytest.mark.parametrize("written", ["{0: [R_Arm, tail, L_Arm]}", "[right arm, Tail, leftArm]"])
def test_yolos_keypoints_are_taken_by_the_names_in_the_model(tmp_path, written):
    names = {0: ["left_arm", "right_arm", "tail"]}
    points = [KEYPOINTS[it] for it in (2, 0, 1)]
    ultralytics_project(
        tmp_path, "pose", ultralytics("pose", points, kpt_shape=[3, 3], kpt_names=names)
    )
    with (tmp_path / "data.yaml").open("a") as file:
        file.write(f"kpt_names: {written}\n")
    spec = write_spec(tmp_path / "model.toml", task="pose", data={"evaluation": "data.yaml"})
    job = checked(spec)
    assert [64 * x for x, _, _ in job.truths.shapes[0][0].keypoints] == [14, 24, 34]


@pytest.mark.slow
def test_a_release_with_a_wrong_angle_or_none_may_not_replace_the_last(tmp_path):
    def project(name, model=None, **changes):
        ultralytics_project(tmp_path / name, "obb", model)
        table = {"version": name, "task": "detection", "data": {"calibration": "photos"}}
        return write_spec(tmp_path / name / "model.toml", **table | changes)

    _, old = built(project("1"))
    assert objections(project("2", ultralytics("obb", ANGLE + 0.02)), old) == ""
    assert "It agrees 0%" in objections(project("3", ultralytics("obb", -ANGLE)), old)
    plain = project("4", yolo("columns"), output={"decoder": "yolov8"})
    assert "Its answers have only boxes, and had corners." in objections(plain, old)


@pytest.mark.slow
def test_a_pose_model_after_a_detector_gets_wider_crops_and_is_scored_on_keypoints(tmp_path):
    write_figures(tmp_path / "calibration", range(100, 112), (96, 80))
    write_figures(tmp_path / "figures", range(8), (96, 80))
    step = {"kind": "crop", "part": "joints.toml", "evaluation": "figures"}
    spec = chain_project(tmp_path, step, data={"calibration": "calibration"})
    onnx.save(dot_finder(), tmp_path / "dots.onnx")
    part = {
        "name": "joints",
        "source": "dots.onnx",
        "task": "pose",
        "output": {"decoder": "heatmaps"},
    }
    write_spec(tmp_path / "joints.toml", labels="figure.txt", **part)
    (tmp_path / "figure.txt").write_text("figure")
    report, out = built(spec)
    scores = {it.metric: it.score for it in report.artifacts[0].measures}
    assert 80 < scores["end-to-end accuracy of joints"] < 100
    options = read_release(out)["cpu"].manifest.steps[1].options
    assert (options["margin"], options["aspect"]) == (0.125, 1)
    (found,) = edgefleet.Pipeline.open(out).predict((tmp_path / "figures/0.png").read_bytes())
    true = json.loads((tmp_path / "figures/keypoints.json").read_text())["annotations"][0]
    gaps = np.array(found.extra["joints"][0]["keypoints"]) - np.reshape(true["keypoints"], (5, 3))
    assert np.abs(gaps[:, :2]).max() < 2.5


def test_a_tiled_pose_model_is_scored_on_the_keypoints_of_its_tiles(tmp_path):
    spec = dots_project(tmp_path, data={"calibration": "calibration", "evaluation": "wide"})
    write_figures(tmp_path / "wide", range(6), (76, 64))
    report, _ = built(with_steps(spec, {"kind": "tile", "whole": False}))
    assert report.parts["main"].reference.score > 90
    assert report.artifacts[0].measures[0].score > 80


def test_imported_keypoints_are_put_into_the_order_of_the_fleets_model(tmp_path):
    task = Pose(OutputSpec(options={"keypoints": 5, "keypoint_names": NAMES}), ["figure"])
    model = Model(None, "dots", "pose", "pictures", task)
    (right,), (turned,) = (
        read_annotations(write_figures(tmp_path / name, [0], order=order), model, tmp_path)
        for name, order in (("a", range(5)), ("b", [1, 2, 0, 4, 3]))
    )
    assert turned.sample.boxes[0].shape.keypoints == right.sample.boxes[0].shape.keypoints != ()
