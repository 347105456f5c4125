"""What `init` writes: a family's settings, those that samples show, and nothing else."""

import json

import onnx
import pytest
from PIL import Image

from edgefleet_builder.spec import read_spec
from edgefleet_builder.spec.draft import write_draft
from edgefleet_common.errors import InputError
from tests.builder.data.projects import colour_graph, model_of
from tests.builder.detectors import BOX, checked, found_in_green, save_photos, ssd, yolo
from tests.builder.models import classifier_project, write_spec

CENTRED = {"resize": "letterbox", "anchor": "center", "color": "rgb", "range": [0, 1]}
YOLOX = {"resize": "letterbox", "anchor": "top-left", "color": "bgr", "range": [0, 255]}
YOLOV5_METADATA = {"stride": "32", "names": "{0: 'red', 1: 'green', 2: 'blue'}"}


def drafted(folder, model, **options):
    onnx.save(model, folder / "model.onnx")
    unset = write_draft(folder / "model.onnx", folder / "draft.toml", **options).unset
    return read_spec(folder / "draft.toml"), unset


@pytest.mark.parametrize(
    ("model", "decoder", "picture"),
    [
        (yolo("raw", top=255), "yolox", YOLOX),
        (yolo("exp", top=255), "yolov5", YOLOX),
        (yolo("v6"), "yolov5", CENTRED),
        (yolo("anchors", side_outputs=[[1, 3, 8, 8, 8]]), "yolov5", CENTRED),
        (yolo("columns"), "yolov8", CENTRED),
    ],
)
def test_a_family_gets_its_own_settings(tmp_path, model, decoder, picture):
    spec, unset = drafted(tmp_path, model)
    assert (spec.task, spec.output.decoder, unset) == ("detection", decoder, ())
    assert picture.items() <= spec.input.items()
    save_photos(tmp_path / "calibration")
    path = tmp_path / "draft.toml"
    path.write_text(path.read_text().replace("# calibration", "calibration"))
    assert found_in_green(checked(path)) == [(1, BOX)]


@pytest.mark.parametrize(
    ("model", "decoder", "wanted"),
    [(yolo("pixels"), "yolov5", ("resize", "color", "range")), (ssd("sbnc"), "ssd", ("range",))],
)
def test_what_cannot_be_told_is_left_for_the_build_to_ask(tmp_path, model, decoder, wanted):
    spec, unset = drafted(tmp_path, model)
    assert (spec.output.decoder, unset) == (decoder, wanted)
    with pytest.raises(InputError, match=rf"leaves {', '.join(wanted)} under \[input\] unset"):
        checked(tmp_path / "draft.toml")


def test_metadata_gives_a_bare_spec_its_letterbox_and_decoder(tmp_path):
    onnx.save(yolo("anchors", metadata=YOLOV5_METADATA), tmp_path / "model.onnx")
    save_photos(tmp_path / "photos", size=(128, 120))
    spec = write_spec(tmp_path / "a.toml", task="detection", data={"calibration": "photos"})
    assert found_in_green(checked(spec)) == [(1, (24, 28, 72, 60))]


def test_samples_show_a_detectors_range_but_not_its_colour_order(tmp_path):
    spec, unset = drafted(tmp_path, yolo("pixels", top=255), data=save_photos(tmp_path / "photos"))
    assert (spec.input["range"], unset) == ([0, 255], ("color",))
    assert (spec.data.calibration, spec.data.evaluation) == ("photos", None)


def test_samples_overrule_a_family(tmp_path):
    spec, _ = drafted(tmp_path, yolo("raw", top=1), data=save_photos(tmp_path / "photos"))
    assert (spec.input["range"], spec.input["anchor"]) == ([0, 1], "top-left")


def test_labels_settle_every_setting(tmp_path):
    classifier_project(tmp_path)
    for file in tmp_path.glob("evaluation/*/*"):
        Image.merge("RGB", Image.open(file).split()[::-1]).save(file)
    options = {"data": tmp_path / "evaluation", "labels": tmp_path / "labels.txt"}
    path = tmp_path / "elsewhere/draft.toml"
    assert write_draft(tmp_path / "model.onnx", path, **options).unset == ()
    spec = read_spec(path)
    assert (spec.input["color"], spec.data.evaluation) == ("bgr", "../evaluation")
    job = checked(path)
    answers = [job.reference.predict(it.read())[0].label for it in job.evaluation.samples]
    assert answers == [it.label for it in job.evaluation.samples]


def test_without_labels_a_few_classes_show_nothing(tmp_path):
    classifier_project(tmp_path)
    draft = write_draft(tmp_path / "model.onnx", tmp_path / "a.toml", data=tmp_path / "calibration")
    assert draft.unset == ("resize", "color", "range")
    assert "only labels can tell them apart" in (tmp_path / "a.toml").read_text()


def test_data_that_does_not_suit_writes_no_spec(tmp_path):
    classifier_project(tmp_path)
    (tmp_path / "other.txt").write_text("a\nb\nc\nd")
    options = {"data": tmp_path / "evaluation", "labels": tmp_path / "other.txt"}
    with pytest.raises(InputError, match="No spec was written"):
        write_draft(tmp_path / "model.onnx", tmp_path / "a.toml", **options)
    assert not (tmp_path / "a.toml").exists()


def test_the_labels_of_an_earlier_model_are_not_taken_for_this_ones(tmp_path):
    classifier_project(tmp_path)
    config = {"model_type": "a", "architectures": ["AForImageClassification"]}
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"id2label": dict(enumerate("abcd"))})
    )
    (earlier := tmp_path / "model-labels.txt").write_text("d\nc\nb\na\n")
    write_draft(tmp_path / "model.onnx", tmp_path / "a.toml")
    assert (tmp_path / read_spec(tmp_path / "a.toml").labels).read_text().split() == [*"abcd"]
    assert earlier.read_text().split() == [*"dcba"]


@pytest.mark.parametrize(
    ("outputs", "metadata", "task"),
    [
        (["mean", "logits"], {}, "classification"),
        (["logits", "shares"], {}, "classification"),
        (["cracked"], {}, "classification"),
        (["logits"], YOLOV5_METADATA, "classification"),
        (["shares", "age"], {}, "tensor"),
        (["age"], {}, "tensor"),
    ],
)
def test_a_classifier_is_one_whatever_else_it_shows(tmp_path, outputs, metadata, task):
    g = colour_graph()
    g.add("Softmax", "shares", "logits")
    g.add("Sigmoid", "cracked", g.add("MatMul", "age", "mean", [[1.0], [2.0], [3.0]]))
    onnx.helper.set_model_props(model := model_of(g, outputs), metadata)
    assert drafted(tmp_path, model)[0].task == task


@pytest.mark.parametrize(("stated", "size"), [("32", [32, 32]), ("[32]", [32, 32]), ("'a'", "?")])
def test_a_size_in_the_metadata_may_have_one_side(tmp_path, stated, size):
    model = colour_graph().model({"image": [1, 3, "height", "width"]}, {"logits": [1, 3]})
    onnx.helper.set_model_props(model, {"imgsz": stated})
    assert drafted(tmp_path, model)[0].input["size"] == size
