"""Known answers pass honest differences between processors, and stop real faults."""

import msgspec
import numpy as np
import onnx
import pytest
from PIL import Image

from edgefleet_builder import build
from edgefleet_builder.known_answers.arrays import draw_arrays, measure_distribution
from edgefleet_builder.known_answers.cases import choose_cases
from edgefleet_builder.opening import open_job
from edgefleet_builder.progress import Progress
from edgefleet_ota.errors import WrongAnswersError
from edgefleet_ota.known_answers import check_known_answers
from edgefleet_ota.release import read_release
from edgefleet_targets.inputs.arrays import to_inputs
from edgefleet_targets.pipeline import Pipeline
from edgefleet_targets.preprocess.files import decode_picture
from edgefleet_targets.tensors import TensorInfo
from tests.builder.faults import FAULTS, altered, check_faults
from tests.builder.models import SIDE, Graph, classifier, classifier_project, picture, write_spec
from tests.builder.text_models import text_project


@pytest.mark.parametrize("target", ["cpu", "arm-cpu", "jetson", "intel-npu", "arm-litert"])
def test_faults_are_stopped_and_noise_is_not(classifier_release, target):
    check_faults(read_release(classifier_release[0])[target], FAULTS)


@pytest.mark.slow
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


@pytest.mark.slow
def test_synthetic_known_answers_hold_no_sample_and_still_stop_faults(tmp_path):
    spec = classifier_project(tmp_path, known_answers={"count": 6})
    report = build(spec, ["arm-cpu"], tmp_path / "out")
    assert not any("your own samples" in line for line in report.remarks)
    artifact = read_release(tmp_path / "out")["arm-cpu"]
    assert len(artifact.manifest.known_answer_files) == 6
    assert artifact.manifest.known_answers.synthetic is True
    samples = np.stack([picture(index) for index in range(120)]).astype(float)
    for file in artifact.manifest.known_answer_files:
        pixels = decode_picture((artifact.release / file.path).read_bytes())
        assert np.abs(samples - pixels).mean(axis=(1, 2, 3)).min() > 15
    check_faults(artifact, FAULTS)


@pytest.mark.slow
def test_real_samples_are_announced_and_lose_their_metadata(tmp_path):
    spec, exif = classifier_project(tmp_path, known_answers={"synthetic": False}), Image.Exif()
    exif[0x010E] = "taken at home"
    for file in tmp_path.glob("calibration/*"):
        Image.open(file).copy().save(file, exif=exif)
    report = build(spec, ["cpu"], tmp_path / "out")
    assert any("your own samples" in line and "every device" in line for line in report.remarks)
    assert "every device" in (tmp_path / "out/report.html").read_text()
    assert read_release(tmp_path / "out")["cpu"].manifest.known_answers.synthetic is False
    files = list(tmp_path.glob("out/cpu/known/*"))
    assert len(files) == 8
    assert not any(b"taken at home" in file.read_bytes() for file in files)


def cases_of(spec):
    return [it for it in choose_cases(open_job(spec, spec.parent, Progress())) if not it.spare]


@pytest.mark.slow
def test_other_data_changes_no_file_and_other_weights_change_few(tmp_path):
    spec = classifier_project(tmp_path)
    first = [it.content for it in cases_of(spec)]
    other_data = classifier_project(tmp_path, data={"calibration": "evaluation"})
    assert [it.content for it in cases_of(other_data)] == first
    model, random = classifier(), np.random.RandomState(0)
    for tensor in model.graph.initializer:
        value = onnx.numpy_helper.to_array(tensor)
        tensor.raw_data = (value * random.normal(1, 0.01, value.shape)).astype("f").tobytes()
    again = {it.content for it in cases_of(classifier_project(tmp_path, model))}
    assert len(again.intersection(first)) >= 6


def redness_detector(folder, least):
    """It finds the whole picture, if its red exceeds its green and its blue by `least`."""
    g = Graph()
    colour = g.add("Flatten", "colour", g.add("GlobalAveragePool", "pool", "image"))
    gains = np.zeros((3, 6))
    gains[:, 4] = 20, -10, -10
    row = g.add("Gemm", "row", colour, gains, np.array([0, 0, 0, 0, -20 * least, 9.0]))
    row = g.add("Mul", "scaled", g.add("Sigmoid", "scores", row), np.array([SIDE] * 4 + [1.0] * 2))
    g.add("Expand", "found", g.add("Unsqueeze", "rows", row, [1]), [1, 8, 6])
    onnx.save(g.model({"image": [1, 3, SIDE, SIDE]}, {"found": [1, 8, 6]}), folder / "model.onnx")
    return write_spec(folder / "model.toml", task="detection", output={"decoder": "yolov5"})


@pytest.mark.slow
def test_a_search_finds_inputs_for_a_detector_that_sees_nothing_in_the_series(
    tmp_path, monkeypatch
):
    spec = redness_detector(tmp_path, 0.49)
    with monkeypatch.context() as patch:
        patch.setattr("edgefleet_builder.known_answers.cases.SEARCH_STEPS", 0)
        assert not any(it.expected for it in cases_of(spec))
    assert cases_of(spec)[0].expected[0].score > 0.5


@pytest.mark.slow
def test_a_detector_that_never_finds_anything_is_held_to_its_outputs(tmp_path):
    build(redness_detector(tmp_path, 1.2), ["cpu"], tmp_path / "out")
    artifact = read_release(tmp_path / "out")["cpu"]
    assert not any(case.predictions for case in artifact.manifest.known_answers.cases)
    assert list(artifact.manifest.known_answers.max_output_distances) == ["found"]


@pytest.mark.slow
def test_outputs_show_the_faults_that_a_saturated_classifier_hides(tmp_path):
    g = Graph()
    colour = g.add("Flatten", "colour", g.add("GlobalAveragePool", "pool", "image"))
    g.add("Gemm", "logits", colour, 8 * np.eye(3, 2), np.array([40.0, 0]))
    onnx.save(g.model({"image": [1, 3, SIDE, SIDE]}, {"logits": [1, 2]}), tmp_path / "model.onnx")
    spec = write_spec(tmp_path / "model.toml", task="classification")
    assert build(spec, ["cpu"], tmp_path / "out").artifacts[0].notes == ()
    artifact = read_release(tmp_path / "out")["cpu"]
    check_faults(artifact, FAULTS)
    answers_only = msgspec.structs.replace(artifact.manifest.known_answers, max_output_distances={})
    check_known_answers(answers_only, altered(artifact, "constant"), artifact.release)


@pytest.mark.slow
def test_an_artifact_calibrated_on_dim_pictures_is_not_refused_for_bright_ones(tmp_path):
    g = Graph()
    x = g.conv("conv", "image", g.weights(16, 3, 3, 3), np.zeros(16))
    x = g.add("Flatten", "flat", g.add("GlobalAveragePool", "pool", x))
    g.add("Gemm", "values", x, g.weights(8, 16), np.zeros(8), transB=1)
    onnx.save(g.model({"image": [1, 3, SIDE, SIDE]}, {"values": [1, 8]}), tmp_path / "model.onnx")
    for index in range(16):
        Image.fromarray(picture(index) // 16).save(tmp_path / f"{index}.png")
    spec = write_spec(tmp_path / "model.toml", task="tensor", data={"calibration": "."})
    assert build(spec, ["arm-cpu"], tmp_path / "out").artifacts[0].precision == "int8"
    artifact = read_release(tmp_path / "out")["arm-cpu"]
    assert len(artifact.manifest.known_answers.cases) == 8
    check_faults(artifact, ["shifted", "nan"])


@pytest.mark.slow
def test_a_wrong_tokenizer_is_stopped(tmp_path):
    build(text_project(tmp_path, "classification"), ["arm-cpu"], tmp_path / "out")
    artifact = read_release(tmp_path / "out")["arm-cpu"]
    check_faults(artifact, ["constant"])
    file = tmp_path / "out/arm-cpu/tokenizer.json"
    tokenizer = msgspec.json.decode(file.read_bytes())
    words = tokenizer["model"]["vocab"]
    words |= dict(zip(list(words)[3:], reversed(list(words.values())[3:]), strict=True))
    file.write_bytes(msgspec.json.encode(tokenizer))
    with pytest.raises(WrongAnswersError):
        check_faults(artifact, [])


def drawn(info, samples):
    spreads = {info.name: measure_distribution(info, list(samples))}
    files = (draw_arrays([info], spreads, (seed, seed + 100)) for seed in range(60))
    return np.concatenate([to_inputs(file, [info])[info.name] for file in files])


def test_drawn_readings_lie_among_the_data_and_repeat_none_of_it():
    random = np.random.RandomState(0)
    samples = random.normal([1013, 0.02, -40], [4, 0.005, 9], (50, 1, 3)).astype("f")
    made = drawn(TensorInfo("x", (1, 3), "float32"), samples)
    assert ((samples.min(axis=0) < made) & (made < samples.max(axis=0))).all()
    assert np.allclose(made.std(axis=0), [4, 0.005, 9], rtol=0.5)
    assert not np.isin(made, samples).any()


def test_drawn_ids_are_valid_for_each_feature():
    samples = np.random.RandomState(0).randint([0, 100, 7], [3, 5000, 8], (50, 1, 3))
    made = drawn(TensorInfo("x", (1, 3), "int64"), samples)
    assert (set(made[:, 0]), set(made[:, 2])) == ({0, 1, 2}, {7})
    assert 100 <= made[:, 1].min() < 1500 < 3500 < made[:, 1].max() < 5000


def test_a_lone_sample_gives_away_only_its_size():
    info = TensorInfo("x", (1, 3), "float32")
    made = drawn(info, [np.array([[900, 1000, 1100]], "f")])
    assert np.array_equal(made, drawn(info, [np.array([[1200, 800, 1050]], "f")]))
    assert 900 < made.mean() < 1150
