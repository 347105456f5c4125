"""Real Ultralytics exports, against that package's own preprocessing and decoding."""

import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from skimage import data

from edgefleet_builder import build
from edgefleet_builder.spec.draft import write_draft
from edgefleet_common.errors import InputError
from edgefleet_ota.release import read_release
from tests.builder.environments import framework, run
from tests.builder.models import write_spec

pytestmark = pytest.mark.heavy

DETECTORS = {"yolov5n": "yolov5", "yolov8n": "yolov8", "yolo11n": None, "yolo26n-free": None}
OTHERS = {"yolov8n-seg": "segmentation"}


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    python, folder = framework("ultralytics"), tmp_path_factory.mktemp("yolo")
    Image.fromarray(data.coffee()[:300]).save(folder / "picture.png")
    offline = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(folder)}
    script = Path(__file__).with_name("ultralytics_exports.py")
    run(python, "-I", script, folder, *DETECTORS, *OTHERS, cwd=folder, env=os.environ | offline)
    return folder


@pytest.mark.parametrize("name", DETECTORS)
def test_a_bare_spec_gives_the_packages_own_boxes_and_names(exports, tmp_path, name):
    source, output = str(exports / f"{name}.onnx"), {"decoder": DETECTORS[name]}
    spec = write_spec(tmp_path / "model.toml", source=source, task="detection", output=output)
    assert build(spec, ["cpu"], tmp_path / "out").passed
    pipeline, _ = read_release(tmp_path / "out")["cpu"].open(on_cpu=True)
    theirs, ours = (
        np.load(exports / f"{name}.npz"),
        pipeline.prepare((exports / "picture.png").read_bytes()),
    )
    assert np.abs(ours.tensors["images"] - theirs["input"]).max() < 2 / 255
    found = pipeline.answer(pipeline.input.adopt({"images": theirs["input"]}, ours.geometry))
    assert len(found) == len(theirs["found"]) >= 5
    rows = np.array([(*p.box, p.score, p.index) for p in found])
    errors = np.abs(rows[:, None] - theirs["found"]) / [0.1, 0.1, 0.1, 0.1, 0.001, 0.5]
    assert errors.max(axis=2).min(axis=0).max() < 1
    assert found[0].label == f"thing {found[0].index}"


def test_a_checkpoint_is_exported_once_its_pickle_is_allowed(exports, tmp_path):
    table = {"source": str(exports / "yolo11n.pt"), "input": {"size": [128, 160]}}
    spec = write_spec(tmp_path / "model.toml", task="detection", **table)
    report = build(spec, ["cpu"], tmp_path / "out", allow_pickle=True)
    assert (report.passed, report.reference.warnings) == (True, ())  # Its predictor was asked.
    pipeline, _ = read_release(tmp_path / "out")["cpu"].open(on_cpu=True)
    theirs = np.load(exports / "yolo11n.npz")
    geometry = pipeline.prepare((exports / "picture.png").read_bytes()).geometry
    best = pipeline.answer(pipeline.input.adopt({"images": theirs["input"]}, geometry))[0]
    assert (*best.box, best.score, best.index) == pytest.approx(theirs["found"][0], abs=0.1)
    with pytest.raises(InputError, match="--allow-pickle"):  # Although its export is cached.
        build(spec, ["cpu"], tmp_path / "out")


@pytest.mark.parametrize("name", OTHERS)
def test_another_task_is_named(exports, tmp_path, name):
    spec = write_spec(tmp_path / "a.toml", source=str(exports / f"{name}.onnx"), task="detection")
    with pytest.raises(InputError, match=f"is a model for {OTHERS[name]}"):
        build(spec, ["cpu"], tmp_path / "out")
    assert write_draft(exports / f"{name}.onnx", tmp_path / "draft.toml").task == OTHERS[name]


def draft_with_data(exports, folder, name, count):
    """What `init` writes, with a data.yaml whose boxes are the model's own."""
    write_draft(exports / f"{name}.onnx", spec := folder / "model.toml")
    build(spec, ["cpu"], folder / "first")
    pipeline, _ = read_release(folder / "first")["cpu"].open(on_cpu=True)
    for index in range(count):
        (place := folder / ("train" if index % 2 else "val")).mkdir(exist_ok=True)
        pixels = np.roll(data.coffee()[:300], 7 * index, axis=1)
        Image.fromarray(pixels).save(place / f"{index}.bmp")
        boxes = [(p.index, *np.divide(p.box, [600, 300] * 2)) for p in pipeline.predict(pixels)]
        lines = [
            f"{n} {(a + c) / 2} {(b + d) / 2} {max(c - a, 0)} {max(d - b, 0)}\n"
            for n, a, b, c, d in boxes
        ]
        (place / f"{index}.txt").write_text("".join(lines))
    (folder / "data.yaml").write_text("train: train\nval: val\n")
    text = spec.read_text().replace("# evaluation", "evaluation").replace("= 1.0 ", "= 60.0 ")
    spec.write_text(text.replace('# calibration = "calibration/"', 'calibration = "data.yaml"'))
    return spec


def check_targets(exports, folder, name, targets):
    report = build(draft_with_data(exports, folder, name, 8), targets, folder / "out")
    assert report.reference.metric == "mAP"
    # Random weights give the NMS-free head many boxes of no area, which match nothing.
    assert report.reference.score > (30 if name.endswith("-free") else 90)
    assert [a.reason for a in report.artifacts] == [None] * len(targets)
    return [a.precision for a in report.artifacts]


def test_a_detector_is_quantised_and_scored_from_its_data_yaml(exports, tmp_path):
    targets = ["arm-cpu", "ethos-u65", "nvidia-gpu"]
    assert check_targets(exports, tmp_path, "yolov8n", targets) == ["int8", "int8", "fp16"]


@pytest.mark.parametrize("name", ["yolov8n", "yolo11n", "yolo26n-free"])
def test_a_detector_is_quantised_by_every_back_end(exports, tmp_path, name):
    targets = ["x86-cpu", "jetson", "intel-npu", "arm-litert", "ethos-u65"]
    assert set(check_targets(exports, tmp_path, name, targets)) <= {"int8", "mixed"}
