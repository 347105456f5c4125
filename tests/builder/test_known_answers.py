"""Known answers pass honest differences between processors, and stop real faults."""

import numpy as np
import pytest
from PIL import Image

from builder import build
from device_targets.pipeline import Pipeline
from device_targets.preprocess.files import decode_picture
from ota.errors import WrongAnswersError
from ota.known_answers import check_known_answers
from ota.release import read_release
from tests.builder.faults import FAULTS, check_faults
from tests.builder.models import classifier_project, picture


@pytest.mark.parametrize("target", ["cpu", "arm-cpu", "jetson", "intel-npu", "arm-litert"])
def test_faults_are_stopped_and_noise_is_not(classifier_release, target):
    check_faults(read_release(classifier_release[0])[target], FAULTS)


def test_faults_in_plain_tensors_are_stopped(sensor_release):
    check_faults(read_release(sensor_release[0])["arm-cpu"], ["shifted", "constant", "nan"])


def test_another_runtimes_arithmetic_passes(classifier_release):
    release = read_release(classifier_release[0])
    for target, artifact in release.items():
        pipeline, _ = artifact.open(on_cpu=True)
        known = release["jetson" if target == "arm-cpu" else "arm-cpu"].manifest.known_answers
        check_known_answers(known, pipeline, artifact.release)


def test_a_failure_says_what_the_model_said_and_should_say(classifier_release):
    artifact = read_release(classifier_release[0])["cpu"]
    pipeline, _ = artifact.open(on_cpu=True)
    misnamed = Pipeline(pipeline.spec, ["a", "b", "c", "d"], pipeline.runtime)
    with pytest.raises(WrongAnswersError, match=r"said '[a-d]' .* should say '\w{3,}'"):
        check_known_answers(artifact.manifest.known_answers, misnamed, artifact.release)


def test_synthetic_known_answers_hold_no_sample_and_still_stop_faults(tmp_path):
    spec = classifier_project(tmp_path, known_answers={"synthetic": True, "count": 6})
    build(spec, ["arm-cpu"], tmp_path / "out")
    artifact = read_release(tmp_path / "out")["arm-cpu"]
    assert len(artifact.manifest.known_answer_files) == 6
    samples = np.stack([picture(index) for index in range(120)]).astype(float)
    for file in artifact.manifest.known_answer_files:
        pixels = decode_picture((artifact.release / file.path).read_bytes())
        assert np.abs(samples - pixels).mean(axis=(1, 2, 3)).min() > 15
    check_faults(artifact, FAULTS)


def test_a_photos_metadata_does_not_travel(tmp_path):
    spec, exif = classifier_project(tmp_path), Image.Exif()
    exif[0x010E] = "taken at home"
    for file in tmp_path.glob("calibration/*"):
        Image.open(file).copy().save(file, exif=exif)
    build(spec, ["cpu"], tmp_path / "out")
    files = list(tmp_path.glob("out/cpu/known/*"))
    assert len(files) == 8
    assert not any(b"taken at home" in file.read_bytes() for file in files)
