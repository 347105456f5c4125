"""Tiny DETRs from the real Transformers and Ultralytics, against their own post-processing."""

import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from skimage.data import astronaut

from edgefleet_builder.checks.processing import check_processing
from edgefleet_builder.opening import open_job
from edgefleet_builder.progress import Progress
from edgefleet_builder.spec.draft import write_draft
from tests.builder.environments import framework, run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

HERE = Path(__file__).parent
WIDTH, HEIGHT = 128, 96  # The models' own, because a random one makes much of a rounded pixel.


@pytest.mark.parametrize("name", ["detr", "yolos", "rt_detr", "rf_detr", "rtdetr"])
def test_what_init_writes_finds_what_the_maker_does(name, tmp_path):
    (photos := tmp_path / "photos").mkdir()
    for folder in (tmp_path, photos):
        Image.fromarray(astronaut()).resize((WIDTH, HEIGHT)).save(folder / "picture.png")
    if name == "rtdetr":
        variables = os.environ | {"YOLO_OFFLINE": "true", "YOLO_CONFIG_DIR": str(tmp_path)}
        run(framework("ultralytics"), "-I", HERE / "make_rtdetr.py", tmp_path, env=variables)
    else:
        run(framework("timm"), "-I", HERE / "make_detectors.py", tmp_path, name)
    source, spec = tmp_path / ("rtdetr.pt" if name == "rtdetr" else name), tmp_path / "model.toml"
    draft = write_draft(source, spec, allow_pickle=True)
    assert (draft.task, draft.unset) == ("detection", ())
    spec.write_text(
        spec.read_text().replace('# calibration = "calibration/"', 'calibration = "photos"')
    )
    job = open_job(spec, tmp_path, Progress(), allow_pickle=True)
    assert list(check_processing(job, 100)) == []

    wanted = np.load(tmp_path / f"{name}.npy")
    wanted[:, :4] = wanted[:, :4].clip(0, [WIDTH, HEIGHT] * 2)
    answer = job.reference.predict((photos / "picture.png").read_bytes())
    got = np.array([[*it.box, it.score, it.index] for it in answer])
    assert len(wanted) >= 5
    assert abs(len(got) - len(wanted)) <= 1
    is_same = (abs(got[:, None] - wanted) < [0.5, 0.5, 0.5, 0.5, 0.01, 0.5]).all(axis=2).any(axis=0)
    assert is_same.mean() >= 0.9
    assert {it.label for it in answer} <= {"N/A", "nut", "bolt", "washer"}
