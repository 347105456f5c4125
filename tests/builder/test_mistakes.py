"""What users get wrong, and what they are told."""

import pytest

from edgefleet_builder import build
from edgefleet_common.errors import InputError
from tests.builder.models import classifier_project


def built(folder, targets=("cpu",), **changes):
    return build(classifier_project(folder, **changes), targets, folder / "out")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lables": "x"}, "unknown key lables. Did you mean labels?"),
        ({"input": {"crop_fracton": 0.9}}, "input.crop_fracton. Did you mean crop_fraction?"),
        ({"max_drop": 2}, r"Move it under \[budget\]"),
        ({"version": 1.0}, "put the version in quotes"),
        ({"name": "my model"}, "the name 'my model' must be"),
        ({"task": "clasification"}, "Did you mean classification?"),
        ({"task": None}, "Missing the required field `task`"),
        ({"task": "detection"}, "needs a decoder"),
        ({"task": "detection", "output": {"decoder": "yolov8"}}, "cannot read the outputs"),
        ({"source": "gone.onnx"}, "Cannot find the source model"),
        ({"source": "labels.txt"}, "not a kind of model"),
        ({"input": {"size": [64, 64]}}, "but the model's input is 'image'"),
        ({"input": {"std": [1, 0, 1]}}, "std must be above zero"),
        ({"budget": {"min_agreement": 95}}, "budget.min_agreement"),
        ({"data": {"evaluation": "gone"}}, "Cannot find the evaluation data"),
    ],
)
def test_a_wrong_spec_names_the_cause_and_writes_nothing(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        built(tmp_path, **changes)
    assert not (tmp_path / "out").exists()


def test_quantising_without_calibration_data_is_refused(tmp_path):
    with pytest.raises(InputError, match="arm-cpu needs calibration data"):
        built(tmp_path, ["cpu", "arm-cpu"], data={"calibration": None})


@pytest.mark.slow
def test_the_source_alone_needs_no_data_but_says_that_nothing_was_shown(tmp_path):
    report = built(tmp_path, data={"calibration": None, "evaluation": None})
    assert report.passed
    assert "names no data" in report.warnings[0]


def test_labels_and_outputs_must_agree_in_number(tmp_path):
    (tmp_path / "three.txt").write_text("red\ngreen\nblue")
    with pytest.raises(InputError, match="3 labels, but the model gives 4 classes"):
        built(tmp_path, labels="three.txt")


def test_the_wrong_colour_order_is_found(tmp_path):
    with pytest.raises(InputError, match=r'near chance\. With color = "rgb", it scores 100'):
        built(tmp_path, input={"color": "bgr"})


def test_the_wrong_range_is_found(tmp_path):
    with pytest.raises(InputError, match=r"near chance\. With range = \[0, 1\]"):
        built(tmp_path, input={"range": [0, 0.01]})


@pytest.mark.slow
def test_a_label_offset_is_found_and_its_advice_works(tmp_path):
    spec = classifier_project(tmp_path, data={"evaluation": "shifted.csv"})
    files = [(f, int(f.stem) % 4 - 1) for f in tmp_path.glob("evaluation/*/*")]
    (tmp_path / "shifted.csv").write_text("".join(f"{f},{n}\n" for f, n in files if n >= 0))
    with pytest.raises(InputError, match=r"near chance\. With label_offset = 1 under \[data\]"):
        build(spec, ["cpu"], tmp_path / "out")
    assert (
        built(tmp_path, data={"evaluation": "shifted.csv", "label_offset": 1}).reference.score
        == 100
    )


@pytest.mark.slow
def test_overlap_is_found_by_content(tmp_path):
    spec = classifier_project(tmp_path)
    (tmp_path / "calibration/copy.png").write_bytes(
        (tmp_path / "evaluation/red/0.png").read_bytes()
    )
    (warning,) = build(spec, ["arm-cpu"], tmp_path / "out").warnings
    assert "overlap: 1 of 80" in warning


@pytest.mark.slow
def test_too_few_samples_for_the_budget_are_pointed_out(tmp_path):
    (warning,) = built(tmp_path, ["arm-cpu"], budget={"max_drop": 1}).warnings
    assert "80 evaluation samples are too few" in warning


def test_a_sound_spec_gets_no_warning(classifier_release):
    assert classifier_release[1].warnings == ()


@pytest.mark.parametrize("folder", ["calibration", "evaluation/red"])
def test_an_unreadable_picture_is_named(tmp_path, folder):
    spec = classifier_project(tmp_path)
    (tmp_path / folder / "broken.jpg").write_bytes(b"\xff\xd8\xff not a picture")
    with pytest.raises(InputError, match=r"broken\.jpg: "):
        build(spec, ["arm-cpu"], tmp_path / "out")
