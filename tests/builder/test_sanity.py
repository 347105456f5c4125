"""A source that does not work is refused, with and without labels."""

import numpy as np
import pytest

from edgefleet_builder import build
from edgefleet_common.errors import InputError
from tests.builder.detectors import BOX, checked, detector_project, found_in_green, ssd, yolo
from tests.builder.models import LABELS, Graph, classifier_project

UNLABELLED = {"evaluation": None}


def test_a_detector_that_finds_nothing_is_told_the_setting_that_mends_it(tmp_path):
    model = yolo("columns", top=255)
    with pytest.raises(InputError, match=r"any of the 6 samples. With range = \[0, 255\] under"):
        checked(detector_project(tmp_path, model, "yolov8"))
    spec = detector_project(tmp_path, model, "yolov8", input={"range": [0, 255]})
    assert found_in_green(checked(spec)) == [(1, BOX)]


@pytest.mark.slow
def test_an_accepted_fault_builds_and_is_refused_again_without_the_key(tmp_path):
    model, checks = yolo("columns", top=255), {"accept": ["no-detections"]}
    assert build(detector_project(tmp_path, model, "yolov8", checks=checks), "cpu", tmp_path / "a")
    with pytest.raises(InputError, match=r'accept = \["no-detections"\] under \[checks\]'):
        build(detector_project(tmp_path, model, "yolov8"), "cpu", tmp_path / "b")


@pytest.mark.slow
def test_drawn_inputs_need_hold_nothing_to_find(tmp_path):
    spec = detector_project(tmp_path, ssd("bcsn", gain=0.1), "ssd", data=None)
    assert build(spec, "cpu", tmp_path / "out").passed


def test_without_data_a_familys_own_settings_show_that_the_spec_is_wrong(tmp_path):
    with pytest.raises(InputError, match=r'synthetic inputs.*color = "bgr" and range = \[0, 255\]'):
        checked(detector_project(tmp_path, yolo("raw", top=255), "yolox", data=None))


def test_a_detectors_scores_must_lie_between_0_and_1(tmp_path):
    with pytest.raises(InputError, match=r"run from 8\d.* to .*ends with the model's sigmoid"):
        checked(detector_project(tmp_path, ssd("bcsn", gain=100.0), "ssd"))


def test_logits_are_no_scores(tmp_path):
    with pytest.raises(InputError, match="softmax"):
        checked(classifier_project(tmp_path, data=UNLABELLED, output={"softmax": False}))


def brightness_model(weights, ceiling=1e9):
    g = Graph()
    level = g.add("GlobalAveragePool", "pool", g.add("Min", "clipped", "image", ceiling))
    g.add("Gemm", "logits", g.add("Flatten", "level", level), weights, [9.0, 0, 0, 0])
    return g.model({"image": [1, 3, 24, 24]}, {"logits": [1, 4]})


def test_outputs_that_never_vary_are_refused(tmp_path):
    spec = classifier_project(tmp_path, brightness_model(np.zeros((3, 4))), data=UNLABELLED)
    with pytest.raises(InputError, match=r"same outputs for all 40 samples\. Check"):
        checked(spec)
    saturated = brightness_model(np.eye(3, 4), ceiling=1.0)
    classifier_project(tmp_path, saturated, data=UNLABELLED, input={"range": [1, 255]})
    with pytest.raises(InputError, match=r"With range = \[0, 1\] under \[input\], they vary"):
        checked(spec)


def test_one_class_throughout_is_no_fault(tmp_path):
    job = checked(classifier_project(tmp_path, brightness_model(np.eye(3, 4)), data=UNLABELLED))
    assert {job.reference.predict(it.read())[0].label for it in job.evaluation.samples} == {"red"}


def test_copies_of_one_sample_need_not_give_different_outputs(tmp_path):
    spec = classifier_project(tmp_path, data={"calibration": "copies", "evaluation": None})
    (tmp_path / "copies").mkdir()
    for name in ("a.png", "b.png"):
        (tmp_path / "copies" / name).hardlink_to(tmp_path / "evaluation/red/0.png")
    assert len(checked(spec).evaluation.samples) == 2


def test_a_source_near_chance_is_refused_though_nothing_mends_it(tmp_path):
    model = brightness_model(np.eye(3, 4) / 1000)
    with pytest.raises(InputError, match=r"25.0, which is near chance. Check the labels"):
        checked(classifier_project(tmp_path, model))
    assert checked(classifier_project(tmp_path, model, checks={"accept": ["low-score"]}))


def test_a_setting_that_clearly_improves_a_fair_score_is_named(tmp_path):
    spec = classifier_project(tmp_path, input={"color": "bgr"})
    for name in ("blue", "yellow"):  # Green looks the same in either order.
        for file in (tmp_path / "evaluation" / name).iterdir():
            file.unlink()
    with pytest.raises(InputError, match=r'With color = "rgb", it scores 100 .* against 50 now'):
        checked(spec)


def test_shifted_names_are_not_blamed_on_the_offset(tmp_path):
    spec = classifier_project(tmp_path)
    (tmp_path / "labels.txt").write_text("\n".join(LABELS[1:] + LABELS[:1]))
    with pytest.raises(InputError, match="With each label one line later"):
        checked(spec)
