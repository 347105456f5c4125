"""Segmentation from `init` to a release, with small models."""

import json

import numpy as np
import onnx
import pytest
from PIL import Image
from pycocotools import mask as coco
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from sklearn.metrics import jaccard_score

import edgefleet
from edgefleet_builder import build
from edgefleet_builder.opening import open_job
from edgefleet_builder.progress import Progress
from edgefleet_builder.search.evaluator import Evaluator
from edgefleet_builder.spec import read_spec
from edgefleet_builder.spec.draft import write_draft
from edgefleet_common.errors import InputError
from edgefleet_ota.release import read_release
from tests.builder.faults import FAULTS, check_faults
from tests.builder.segmenters import LABELS, instances, project, save_scenes, scene, semantic
from tests.device_targets.tasks.test_segmentation import classes_of, pixels_of

SCENES = range(12)
UNLABELLED = {"data": {"calibration": "data"}}
QUICK = {"known_answers": {"count": 2}}


def job_of(spec):
    return open_job(spec, spec.parent, Progress())


def write_coco(folder, names=LABELS[1:], more=()):
    """Red is a polygon, and blue a mask. One blue is a crowd, and one red is not annotated."""
    save_scenes(folder, SCENES, masks="unused")
    annotations = []
    for index in SCENES:
        for number in (1, 2)[index == 5 :]:
            pixels = scene(index)[1] == number
            rows, columns = np.nonzero(pixels)
            left, top, right, bottom = map(int, (min(columns), min(rows), max(columns), max(rows)))
            encoded = coco.encode(np.asfortranarray(pixels, np.uint8))
            outline = [[left, top + 3, right, top, right + 1, bottom, left + index / 3, bottom]]
            runs = {"size": [48, 64], "counts": encoded["counts"].decode()}
            annotations.append(
                {"id": len(annotations) + 1, "image_id": index, "category_id": number}
                | {"bbox": [left, top, right - left, bottom - top], "area": len(rows)}
                | {"iscrowd": int((index, number) == (3, 2))}
                | {"segmentation": outline if number == 1 else runs}
            )
    document = {
        "info": {},
        "images": [{"id": n, "file_name": f"{n}.png", "width": 64, "height": 48} for n in SCENES],
        "categories": [{"id": n, "name": it} for n, it in enumerate([*names, *more], 1)],
        "annotations": annotations,
    }
    (folder / "coco.json").write_text(json.dumps(document))


@pytest.mark.parametrize(
    ("form", "decoder", "softmax"),
    [
        ("nchw", "nchw", True),
        ("nhwc", "nhwc", True),
        ("softmax", "nchw", False),
        ("classes", "classes", True),
        ("lone", "nchw", True),
    ],
)
def test_each_form_is_recognised_and_scored_as_scikit_learn_does(tmp_path, form, decoder, softmax):
    table = np.array([0, 1, 255 if form == "lone" else 2], np.uint8)
    save_scenes(tmp_path / "data", SCENES, paint=lambda it: Image.fromarray(table[it]))
    labels = LABELS[: 2 if form == "lone" else 3]
    job = job_of(project(tmp_path, semantic(form), labels, data={"evaluation": "data"}))
    assert write_draft(tmp_path / "model.onnx", tmp_path / "draft.toml").task == "segmentation"
    output = job.reference.spec.output
    assert (output.decoder, output.softmax) == (decoder, softmax)
    true = table[np.array([scene(it)[1] for it in SCENES])]
    found = np.array([classes_of(job.reference.predict(scene(it)[0])) for it in SCENES])
    wanted = 100 * jaccard_score(true[true < 255], found[true < 255], average="macro")
    assert 80 < Evaluator(job).reference.score == pytest.approx(wanted)


def test_mask_map_is_cocos(tmp_path):
    write_coco(tmp_path)
    job = job_of(project(tmp_path, instances(), LABELS[1:], data={"evaluation": "coco.json"}))
    found = [
        {"image_id": index, "category_id": it.index + 1, "score": it.score}
        | {"segmentation": {"size": list(it.mask.size), "counts": it.mask.counts}}
        for index in SCENES
        for it in job.reference.predict(scene(index)[0])
    ]
    truth = COCO(tmp_path / "coco.json")
    evaluation = COCOeval(truth, truth.loadRes(found), "segm")
    for stage in (evaluation.evaluate, evaluation.accumulate, evaluation.summarize):
        stage()
    assert job.metric.name == "mask mAP"
    assert 30 < Evaluator(job).reference.score == pytest.approx(100 * evaluation.stats[0])


def test_init_finds_the_settings_and_the_names_from_coco(tmp_path):
    write_coco(tmp_path)
    onnx.save(semantic(), tmp_path / "model.onnx")
    spec = tmp_path / "model.toml"
    assert write_draft(tmp_path / "model.onnx", spec, data=tmp_path / "coco.json").unset == ()
    assert read_spec(spec).input == {"resize": "stretch", "color": "rgb", "range": [0, 1]}
    assert job_of(spec).labels == LABELS


def test_classes_that_the_model_lacks_are_left_out_only_of_a_larger_set(tmp_path):
    write_coco(tmp_path, ["red", "navy"])
    labels, data = ["background", "red"], {"evaluation": "coco.json"}
    with pytest.raises(InputError, match="'navy', which is not among"):
        job_of(project(tmp_path, semantic("lone"), labels, data=data))
    write_coco(tmp_path, ["red", "navy"], ["green"])
    job = job_of(tmp_path / "model.toml")
    assert "such as navy" in job.evaluation.warnings[0]
    assert Evaluator(job).reference.score > 75


@pytest.mark.parametrize(
    ("model", "changes", "message"),
    [
        (semantic("sigmoid"), {}, "several classes or none"),
        (semantic("softmax"), {"output": {"softmax": True}}, "already probabilities"),
        (semantic(), {"output": {"softmax": False}}, "not probabilities"),
        (semantic(), {"output": {"decoder": "nhwc"}}, 'Use "nchw"'),
        (semantic(), {"output": {"decoder": "yolov8"}}, "not a table of boxes"),
        (semantic(), {"labels": LABELS[1:]}, "add a first line"),
        (semantic("classes"), UNLABELLED | {"labels": LABELS[:2]}, "class 2"),
        (semantic(), {"input": {"color": "bgr"}}, 'color = "rgb"'),
        (
            semantic(),
            UNLABELLED | {"input": {"range": [0.43, 0.44]}},
            "finds nothing",
        ),
        (semantic(), {"steps": "tile"}, "needs boxes"),
        (instances(), {"labels": LABELS[1:]}, "do not tell one object from another"),
    ],
)
def test_a_mistake_stops_the_build(tmp_path, model, changes, message):
    save_scenes(tmp_path / "data", SCENES)
    step = changes.pop("steps", None)
    spec = project(tmp_path, model, **{"data": {"evaluation": "data"}} | changes)
    spec.write_text(spec.read_text() + f'[[steps]]\nkind = "{step}"\n' * bool(step))
    with pytest.raises(InputError, match=message):
        build(spec, ["cpu"], tmp_path / "out")


@pytest.mark.parametrize(
    ("model", "labels"),
    [(semantic(), LABELS), pytest.param(instances(), LABELS[1:], marks=pytest.mark.slow)],
)
@pytest.mark.slow
def test_a_quantised_release_is_proved_and_answers_an_upright_picture(tmp_path, model, labels):
    save_scenes(tmp_path / "data", range(20, 40))
    spec = project(tmp_path, model, labels, data={"calibration": "data"})
    report = build(spec, ["arm-cpu"], out := tmp_path / "out")
    assert (report.passed, report.artifacts[0].precision) in ((True, "int8"), (True, "mixed"))
    artifact = read_release(out)["arm-cpu"]
    assert "task:segmentation" in artifact.manifest.requires
    check_faults(artifact, FAULTS)
    pixels, classes = scene(0, (300, 400))
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(pixels)).save(file := tmp_path / "turned.jpg", exif=exif, quality=95)
    answer = edgefleet.Pipeline.open(out).predict(file.read_bytes())
    (red,) = (pixels_of(it.mask) for it in answer if it.label == "red")
    assert jaccard_score(classes.ravel() == 1, red.ravel()) > 0.8


@pytest.mark.slow
def test_the_same_boxes_with_other_masks_do_not_replace_a_release(tmp_path):
    save_scenes(tmp_path / "data", range(24))
    for version, model in (("1", instances()), ("2", instances(sign=-1))):
        table = QUICK | {"version": version, "data": {"calibration": "data"}}
        build(spec := project(tmp_path, model, LABELS[1:], **table), ["cpu"], tmp_path / version)
    (found,) = edgefleet.compare_releases(spec, tmp_path / "2", [tmp_path / "1"])
    (objection,) = found.objections
    assert "agrees 0%" in objection
    recorded = json.loads((tmp_path / "1/cpu/answers.json").read_bytes())["samples"].values()
    assert {tuple(it["mask"]["size"]) for answer, _ in recorded for it in answer} == {(8, 8)}


@pytest.mark.slow
def test_tiles_and_crops_give_masks_of_the_whole_picture(tmp_path):
    project(tmp_path / "part", semantic(), **QUICK)
    spec = project(tmp_path, instances(), LABELS[1:], **QUICK)
    steps = '[[steps]]\nkind = "tile"\nsize = [48, 64]\nwhole = false\n'
    steps += '[[steps]]\nkind = "crop"\nname = "parts"\npart = "part/model.toml"\n'
    spec.write_text(spec.read_text() + steps)
    assert build(spec, ["cpu"], tmp_path / "out").passed
    pixels, classes = np.full((200, 64, 3), 110, np.uint8), np.zeros((200, 64))
    pixels[60:150, 5:25], classes[60:150, 5:25] = (200, 60, 50), 1  # Longer than a tile.
    (found,) = edgefleet.Pipeline.open(tmp_path / "out").predict(pixels)
    (inner,) = (it for it in found.extra["parts"] if it["label"] == "red")
    for mask in (found.mask, type(found.mask)(**inner["mask"])):
        assert jaccard_score(classes.ravel(), pixels_of(mask).ravel()) > 0.8
