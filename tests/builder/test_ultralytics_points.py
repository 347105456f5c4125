"""Ultralytics' poses and oriented boxes, against that package's own predictor and validator."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from skimage import data

from edgefleet_builder import build
from edgefleet_builder.spec.draft import write_draft
from edgefleet_ota.release import read_release
from tests.builder.detectors import checked
from tests.builder.environments import framework, run, trained_on_shapes
from tests.builder.faults import MISREADINGS, check_misreadings
from tests.builder.models import write_spec

pytestmark = pytest.mark.heavy

FIELDS = {"pose": "keypoints", "obb": "corners"}


def makers_answers(checkpoint, pictures, folder, *options):
    script = Path(__file__).with_name("ultralytics_points.py")
    run(framework("ultralytics"), "-I", script, checkpoint, folder / "a.npz", pictures, *options)
    return np.load(folder / "a.npz")


def check_answers(pipeline, theirs, pictures):
    """The maker's raw output decodes to its answer, and so does the export's. Returns the count."""
    count = 0
    for path in sorted(pictures.glob("*.png")):
        given, wanted = pipeline.prepare(path.read_bytes()), theirs[f"answer/{path.name}"]
        assert np.abs(given.tensors["images"] - theirs[f"input/{path.name}"]).max() < 2 / 255
        exported = pipeline.outputs(pipeline.input.adopt({"images": theirs[f"input/{path.name}"]}))
        for outputs, error in (({"out": theirs[f"output/{path.name}"]}, 0.011), (exported, 0.1)):
            rows = [
                (
                    it.score,
                    it.index,
                    *(np.ravel(it.corners) if it.corners else (*it.box, *np.ravel(it.keypoints))),
                )
                for it in pipeline.task.decode(outputs, given.geometry)
            ]
            assert len(rows) == len(wanted)
            if rows:
                assert (
                    np.abs(np.array(rows)[:, None] - wanted).max(axis=2).min(axis=0).max() < error
                )
        count += len(wanted)
    return count


@pytest.mark.parametrize("kind", FIELDS)
def test_a_trained_network_answers_and_scores_as_with_its_maker(tmp_path, kind):
    home = shutil.copytree(trained_on_shapes(kind), tmp_path / kind)  # Validating writes there.
    pictures, listing = home / "images/val", home / "data.yaml"
    theirs = makers_answers(
        home / "model.pt", pictures, tmp_path, "--size", 96, 96, "--validate", listing
    )
    write_draft(home / "model.pt", spec := tmp_path / "model.toml", data=listing, allow_pickle=True)
    report = build(spec, ["cpu", "x86-cpu"], tmp_path / "out", allow_pickle=True)
    release, quantised = read_release(tmp_path / "out"), report.artifacts[1]
    count = check_answers(release["cpu"].open(on_cpu=True)[0], theirs, pictures)
    print(count, "answers;", theirs["map"], "by the validator;", report.reference, quantised)
    assert count > 300
    assert report.reference.score == pytest.approx(theirs["map"], abs=1)
    assert not [it for it in report.reference.warnings if "framework" in it]
    assert (quantised.precision in ("int8", "mixed"), quantised.drop <= 1) == (True, True)
    check_misreadings(release["x86-cpu"], MISREADINGS[FIELDS[kind]])


@pytest.mark.parametrize(
    "name", ["yolo11n-pose", "yolo26n-pose-free", "yolo26n-obb", "yolo26n-obb-free"]
)
def test_other_heads_with_random_weights_answer_as_with_their_maker(tmp_path, name):
    Image.fromarray(data.coffee()[:300]).save(tmp_path / "picture.png")
    offline = {
        "YOLO_OFFLINE": "true",
        "YOLO_AUTOINSTALL": "false",
        "YOLO_CONFIG_DIR": str(tmp_path),
    }
    script = Path(__file__).with_name("ultralytics_exports.py")
    run(
        framework("ultralytics"),
        "-I",
        script,
        tmp_path,
        name,
        cwd=tmp_path,
        env=os.environ | offline,
    )
    free = ["--free"] * name.endswith("-free")
    theirs = makers_answers(tmp_path / f"{name}.pt", tmp_path, tmp_path, "--size", 128, 160, *free)
    task = "pose" if "pose" in name else "detection"
    job = checked(write_spec(tmp_path / "model.toml", source=f"{name}.onnx", task=task))
    assert check_answers(job.reference, theirs, tmp_path) >= 5
