"""Trained models on real photos and sounds."""

import io

import msgspec
import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from skimage.data import astronaut

import edgefleet
from edgefleet_builder import build
from edgefleet_builder.spec.draft import write_draft
from edgefleet_common.errors import InputError
from edgefleet_ota.delta.make import ModelFile, make_delta
from edgefleet_ota.manifest import TensorMap
from edgefleet_ota.release import read_release
from tests.builder import real_models
from tests.builder.detectors import checked
from tests.builder.devices import on_emulated_arm, on_old_runtimes
from tests.builder.faults import FAULTS, check_faults
from tests.builder.models import write_spec
from tests.support.marks import slow


def test_keyword_spotting_keeps_its_published_score(test_data, tmp_path):
    source, data = test_data / "models/kws_ref_model.tflite", test_data / "keywords.npz"
    table = {"source": str(source), "task": "tensor", "data": {"evaluation": str(data)}}
    report = build(
        write_spec(tmp_path / "a.toml", **table), ["arm-litert", "ethos-u65"], tmp_path / "out"
    )
    assert report.passed
    assert [a.score for a in report.artifacts] == [pytest.approx(90.2, abs=0.2)] * 2


@pytest.mark.slow
def test_ssd_finds_the_boxes_that_coco_labelled(test_data, tmp_path):
    source, labels = (
        str(test_data / f"models/ssd_{n}") for n in ("mobilenet_v1_quant.tflite", "labels.txt")
    )
    table = {"output": {"decoder": "ssd"}, "data": {"evaluation": str(test_data / "coco")}}
    spec = write_spec(tmp_path / "a.toml", source=source, labels=labels, task="detection", **table)
    report = build(spec, ["arm-litert", "ethos-u65"], tmp_path / "out")
    assert report.passed
    assert report.reference.score > 20
    check_faults(read_release(tmp_path / "out")["arm-litert"], FAULTS)


@pytest.mark.slow
def test_yolox_scores_as_its_own_decoding_does(test_data, tmp_path):
    report = build(real_models.yolox(test_data, tmp_path), ["cpu"], tmp_path / "out")
    assert report.reference.score == pytest.approx(33.4, abs=0.5)
    check_faults(read_release(tmp_path / "out")["cpu"], FAULTS)


@pytest.mark.slow
def test_a_forgotten_background_class_is_found(test_data, tmp_path):
    spec = real_models.mobilenet(test_data, tmp_path, data=real_models.photos(test_data))
    with pytest.raises(InputError, match="With label_offset = 1"):
        build(spec, ["cpu"], tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "task", "unset"),
    [
        ("mnist-8.onnx", "classification", "resize range"),
        slow("yolox_nano.onnx", "detection", ""),
        slow("nanodet_m_320.onnx", "detection", ""),
        slow("yunet_n_dynamic.onnx", "tensor", "size resize color range"),
        ("kws_ref_model.tflite", "classification", ""),
        slow("mobilenet_v2_1.0_224_quant.tflite", "classification", ""),
        slow("ssd_mobilenet_v1_quant.tflite", "detection", ""),
    ],
)
@pytest.mark.slow
def test_what_init_writes_builds_once_it_is_filled_in(test_data, tmp_path, name, task, unset):
    draft = write_draft(test_data / "models" / name, spec := tmp_path / "model.toml")
    assert (draft.task, draft.unset) == (task, tuple(unset.split()))
    answers = {"size": "224", "resize": '"stretch"', "color": '"rgb"', "range": "[0, 1]"}
    for key in draft.unset:
        spec.write_text(spec.read_text().replace(f'\n{key} = "?"', f"\n{key} = {answers[key]}"))
    assert build(spec, ["cpu"], tmp_path / "out").passed


@pytest.mark.slow
def test_init_gives_yolox_a_spec_that_finds_things(test_data, tmp_path):
    write_draft(test_data / "models/yolox_nano.onnx", tmp_path / "model.toml")
    (person, *_) = checked(tmp_path / "model.toml").reference.predict(astronaut())
    assert (person.index, person.score > 0.7) == (0, True)


@pytest.mark.slow
def test_a_float_tflite_source_is_quantised(test_data, tmp_path):
    data = {"calibration": str(test_data / "coco/images")}
    spec = real_models.mobilenet(test_data, tmp_path, data=data, budget={"min_agreement": 0.7})
    report = build(spec, ["arm-litert", "ethos-u65"], tmp_path / "out")
    assert [(a.status, a.precision) for a in report.artifacts] == [("passed", "int8")] * 2
    assert report.artifacts[0].bytes < 0.35 * report.reference.bytes


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("project", "most"), [(real_models.resnet18, 0.3), (real_models.yolox, 0.42)]
)
def test_the_default_budget_is_kept_at_a_small_size(require, test_data, tmp_path, project, most):
    targets, out = ["arm-cpu", "x86-cpu", "intel-npu", "arm-litert", "jetson"], tmp_path / "out"
    report = build(project(test_data, tmp_path), targets, out)
    assert report.passed
    assert all(a.bytes <= most * report.reference.bytes for a in report.artifacts[:2])
    assert all(a.int8_mac_share > 0.5 for a in report.artifacts if a.target != "x86-cpu")
    assert report.artifacts[1].speedup is None or report.artifacts[1].speedup >= 1
    for artifact in read_release(out).values():
        check_faults(artifact, FAULTS)
    assert len(on_old_runtimes(require, out, ["arm-cpu", "x86-cpu", "arm-litert", "jetson"])) == 4
    assert len(on_emulated_arm(require, out, ["arm-cpu", "arm-litert"], tmp_path / "arm")) == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nanodet_m_320.onnx", "yunet_n_dynamic.onnx", "mnist-8.onnx"])
def test_every_output_keeps_its_name_and_meaning_on_every_back_end(test_data, tmp_path, name):
    picture = {"color": "bgr", "range": [0, 255], "size": 320} if "mnist" not in name else {}
    if "nanodet" in name:
        picture |= {"mean": [103.53, 116.28, 123.675], "std": [57.375, 57.12, 58.395]}
    table = {"input": picture, "data": {"calibration": str(test_data / "coco/images")}}
    spec = write_spec(
        tmp_path / "a.toml", source=str(test_data / "models" / name), task="tensor", **table
    )
    targets = ["cpu", "arm-cpu", "intel-npu", "arm-litert", "jetson", "amd-gpu"]
    report = build(spec, targets, tmp_path / "out")
    assert {a.precision for a in report.artifacts[1:5]} <= {"int8", "mixed"}
    photo = min((test_data / "photos/evaluation").iterdir()).read_bytes()
    answers = [edgefleet.Pipeline.open(tmp_path / "out", t).predict(photo) for t in targets]
    for answer in answers[1:]:
        assert [(p.label, p.shape) for p in answer] == [(p.label, p.shape) for p in answers[0]]
        for got, wanted in zip(answer, answers[0], strict=True):
            assert np.corrcoef(got.values, wanted.values)[0, 1] > 0.5


@pytest.mark.slow
def test_a_fine_tune_with_the_previous_recipe_makes_small_deltas(test_data, tmp_path):
    targets = ["arm-cpu", "intel-npu", "arm-litert", "jetson"]
    table = {
        "data": {"calibration": str(test_data / "coco/images")},
        "budget": {"min_agreement": 0.8},
    }
    build(real_models.resnet18(test_data, tmp_path, **table), targets, tmp_path / "1")
    spec = real_models.resnet18(test_data, tmp_path, version="2", **table)
    model, random = onnx.load(tmp_path / "model.onnx"), np.random.RandomState(0)
    for tensor in model.graph.initializer:
        value = numpy_helper.to_array(tensor)
        spread = value.std(tuple(range(1, value.ndim)), keepdims=True)
        tuned = value + 0.01 * spread * random.standard_normal(value.shape)
        tensor.CopyFrom(numpy_helper.from_array(tuned.astype(np.float32), tensor.name))
    onnx.save(model, tmp_path / "model.onnx")
    build(spec, targets, tmp_path / "2", previous=tmp_path / "1")

    def weights(version, target):
        file = read_release(tmp_path / version)[target].manifest.model_files[-1]
        spans = msgspec.json.decode(
            (tmp_path / version / file.tensor_map.path).read_bytes(), type=TensorMap
        )
        return ModelFile(tmp_path / version / file.path, spans.tensors)

    for target in targets:
        make_delta(weights("2", target), weights("1", target), delta := io.BytesIO())
        assert delta.tell() < 0.16 * weights("2", "arm-cpu").path.stat().st_size, target
