"""Masks against the post-processing of Transformers and of Ultralytics."""

import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from skimage import data

from edgefleet_builder import build
from edgefleet_builder.importing.frameworks import predict_with_framework
from edgefleet_builder.opening import open_job
from edgefleet_builder.progress import Progress
from edgefleet_builder.spec.draft import write_draft
from edgefleet_targets.tasks import masks
from tests.builder.environments import framework, run, trained_on_shapes
from tests.builder.models import write_spec
from tests.device_targets.tasks.test_segmentation import classes_of, pixels_of

pytestmark = pytest.mark.heavy


def test_segformer_gives_its_processors_classes(tmp_path):
    Image.fromarray(data.coffee()).save(picture := tmp_path / "picture.png")
    script = Path(__file__).with_name("segformer_export.py")
    run(framework("pytorch"), "-I", script, tmp_path, picture)
    drafted = write_draft(tmp_path / "segformer", spec := tmp_path / "model.toml")
    assert (drafted.task, drafted.unset) == ("segmentation", ())
    job, theirs = open_job(spec, tmp_path, Progress()), np.load(tmp_path / "segformer.npz")
    ours = job.reference.prepare(picture.read_bytes())
    assert np.abs(ours.tensors["pixel_values"] - theirs["input"]).max() < 0.04
    given = job.reference.input.adopt({"pixel_values": theirs["input"]}, ours.geometry)
    answer = job.reference.answer(given)
    same = (classes_of(answer) == theirs["classes"]).mean()
    print(f"{same:.2%} of the pixels have the same class, of {len(answer)}")
    assert (same > 0.99, len(answer) > 20, answer[0].label[:5]) == (True, True, "thing")
    (own,) = predict_with_framework(job.source, job.reference, [picture.read_bytes()]).answers
    assert job.reference.task.agreement(own, answer) > 0.999


def test_a_trained_network_gives_ultralytics_own_masks(tmp_path):
    home = trained_on_shapes("seg")
    spec = write_spec(tmp_path / "model.toml", source=str(home / "model.pt"), task="segmentation")
    job = open_job(spec, tmp_path, Progress(), allow_pickle=True)
    files = [it.read_bytes() for it in sorted((home / "images/val").iterdir())[:60]]
    answers = predict_with_framework(job.source, job.reference, files).answers
    overlaps = []
    for theirs, ours in zip(answers, map(job.reference.predict, files), strict=True):
        assert sorted(it.label for it in theirs) == sorted(it.label for it in ours)
        overlaps += job.reference.task.likeness(theirs, ours).max(axis=1, initial=0).tolist()
        assert all(masks.area(it.mask) for it in theirs)
    print(f"{len(overlaps)} masks overlap by {np.mean(overlaps):.4f}, at least {min(overlaps):.4f}")
    assert (len(overlaps) > 80, np.mean(overlaps) > 0.99, min(overlaps) > 0.9) == (True,) * 3


def test_it_goes_from_init_to_int8_within_the_budget(tmp_path):
    home, spec = trained_on_shapes("seg"), tmp_path / "model.toml"
    assert write_draft(home / "model.onnx", spec, data=home / "data.yaml").task == "segmentation"
    report = build(spec, ["arm-cpu"], tmp_path / "out")
    (artifact,) = report.artifacts
    print(report.reference.score, artifact.drop, artifact.recipe, artifact.bytes, artifact.trials)
    assert (report.passed, artifact.precision in ("int8", "mixed")) == (True, True)
    assert (report.reference.metric, report.reference.score > 50) == ("mask mAP", True)


def with_random_weights(folder, name, suffix):
    Image.fromarray(data.coffee()[:300]).save(picture := folder / "picture.png")
    offline = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(folder)}
    script = Path(__file__).with_name("ultralytics_exports.py")
    run(framework("ultralytics"), "-I", script, folder, name, cwd=folder, env=os.environ | offline)
    table = {"source": f"{name}.{suffix}", "task": "segmentation", "input": {"size": [128, 160]}}
    spec = write_spec(folder / "model.toml", **table)
    return open_job(spec, folder, Progress(), allow_pickle=True), picture.read_bytes()


def test_a_head_without_suppression_gives_its_masks_too(tmp_path):
    job, picture = with_random_weights(tmp_path, "yolo26n-seg-free", "onnx")
    theirs, model = np.load(tmp_path / "yolo26n-seg-free.npz"), job.reference
    given = model.input.adopt({"images": theirs["input"]}, model.prepare(picture).geometry)
    wanted = [it for it in theirs["masks"] > 0 if it.any()]
    got = [pixels_of(it.mask) for it in model.answer(given)]
    assert len(got) == len(wanted) >= 5
    misses = [min((a != b).sum() for b in got) for a in wanted]
    print(sum(misses), sum(it.sum() for it in wanted))
    assert sum(misses) < 0.01 * sum(it.sum() for it in wanted)


def test_its_semantic_checkpoint_is_exported_and_agrees_with_its_predictor(tmp_path):
    job, picture = with_random_weights(tmp_path, "yolo26n-sem", "pt")
    (theirs,) = predict_with_framework(job.source, job.reference, [picture]).answers
    assert len(theirs) >= 5
    assert job.reference.task.agreement(theirs, job.reference.predict(picture)) > 0.95
