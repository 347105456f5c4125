"""Sources in half precision, with a fixed batch, or with no batch axis."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper, numpy_helper
from onnxruntime.transformers.float16 import convert_float_to_float16

from edgefleet_builder import build
from edgefleet_common.errors import InputError
from edgefleet_ota.known_answers import check_known_answers
from edgefleet_ota.release import read_release
from tests.builder import models, text_models
from tests.builder.models import LABELS, SIDE, as_input, classifier, classifier_project, picture
from tests.support.marks import slow

SLOW = [slow(it) for it in ("intel-npu", "arm-litert", "jetson")]
TARGETS = ["arm-cpu", *SLOW]


def built(spec, target):
    report = build(spec, [target], spec.parent / "out")
    assert report.passed, report.remarks
    artifact = read_release(spec.parent / "out")[target]
    pipeline, _ = artifact.open(on_cpu=True)
    check_known_answers(artifact.manifest.known_answers, pipeline, artifact.release)
    return artifact.manifest, pipeline


def with_batch(model, size):
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = size
    return model


def without_batch(model, *, channels_last=False):
    graph, first, last = model.graph, [], []
    graph.initializer.append(numpy_helper.from_array(np.array([0]), "axis"))
    ends = {value.name: f"{value.name}.batched" for value in (*graph.input, *graph.output)}
    for node in graph.node:
        node.input[:] = [ends.get(name, name) for name in node.input]
        node.output[:] = [ends.get(name, name) for name in node.output]
    for value in (*graph.input, *graph.output):
        del value.type.tensor_type.shape.dim[0]
    for value in graph.input:
        name = value.name
        if channels_last:
            for dimension, size in zip(
                value.type.tensor_type.shape.dim, (SIDE, SIDE, 3), strict=True
            ):
                dimension.dim_value = size
            first.append(helper.make_node("Transpose", [name], [name := "planes"], perm=[2, 0, 1]))
        first.append(helper.make_node("Unsqueeze", [name, "axis"], [ends[value.name]]))
    last = [helper.make_node("Squeeze", [ends[it.name], "axis"], [it.name]) for it in graph.output]
    nodes = [*first, *graph.node, *last]
    del graph.node[:]
    graph.node.extend(nodes)
    return model


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("ends", ["float16", "float32"])
def test_a_half_source_is_quantised_and_keeps_its_tensors(tmp_path, target, ends):
    model = convert_float_to_float16(classifier(), keep_io_types=ends == "float32")
    manifest, pipeline = built(classifier_project(tmp_path, model), target)
    assert manifest.precision == "int8"
    assert [it.dtype for it in (*pipeline.spec.inputs, *pipeline.spec.outputs)] == [ends] * 2
    logits = pipeline.infer({"image": as_input(range(4)).astype(ends)})["logits"]
    assert (logits.dtype, logits.argmax(axis=1).tolist()) == (ends, [0, 1, 2, 3])


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "nvidia-gpu"])
def test_a_half_source_stays_as_it_is_where_that_suits_and_needs_no_data(tmp_path, target):
    model, data = (
        convert_float_to_float16(classifier()),
        dict.fromkeys(("calibration", "evaluation")),
    )
    manifest, _ = built(classifier_project(tmp_path, model, data=data), target)
    assert manifest.precision == "fp16"


FORMS = {
    "batch of 4": (lambda model: with_batch(model, 4), (4, 3, SIDE, SIDE)),
    "planes": (without_batch, (3, SIDE, SIDE)),
    "pixels": (lambda model: without_batch(model, channels_last=True), (SIDE, SIDE, 3)),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow
def test_pictures_suit_a_fixed_batch_or_none(tmp_path, form, target):
    change, shape = FORMS[form]
    manifest, pipeline = built(classifier_project(tmp_path, change(classifier())), target)
    assert (manifest.precision, pipeline.spec.inputs[0].shape) == ("int8", shape)
    assert "input:batch" in manifest.requires
    assert [pipeline.predict(picture(index))[0].label for index in range(4)] == LABELS
    brightness = pipeline.input.looks(pipeline.prepare(picture(1)))[0]
    assert brightness == pytest.approx(picture(1)[..., 1].mean(), abs=4)
    given = {"batch of 4": as_input(range(4)), "planes": as_input([2])[0]}.get(
        form, picture(2) / 255
    )
    logits = pipeline.infer({"image": given})["logits"]
    assert logits.argmax(axis=-1).tolist() == ([0, 1, 2, 3] if form == "batch of 4" else 2)


@pytest.mark.parametrize("target", ["arm-cpu", SLOW[0]])
@pytest.mark.parametrize("task", ["classification", "embedding"])
@pytest.mark.parametrize("form", ["batch of 4", "planes"])
@pytest.mark.slow
def test_texts_suit_a_fixed_batch_or_none(tmp_path, form, task, target):
    spec = text_models.text_project(tmp_path, task)
    wanted = built(spec, "cpu")[1].predict("part1 smoke")
    onnx.save(FORMS[form][0](text_models.transformer(task)), tmp_path / "model.onnx")
    _, pipeline = built(spec, target)
    assert pipeline.task.distance(wanted, pipeline.predict("part1 smoke")) < 0.02


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.slow
def test_tensors_suit_a_fixed_batch(tmp_path, target):
    spec = models.sensor_project(tmp_path)
    onnx.save(with_batch(models.sensor_model(), 4), tmp_path / "model.onnx")
    _, pipeline = built(spec, target)
    batch = models.sensor_inputs(4, seed=5)
    wanted = ort.InferenceSession(tmp_path / "model.onnx").run(["state"], batch)[0]
    assert np.allclose(pipeline.infer(batch)["state"], wanted, atol=0.15)
    answer = pipeline.predict({name: rows[2] for name, rows in batch.items()})[0]
    assert answer.shape == (1, 5)
    assert np.allclose(answer.values, wanted[2], atol=0.15)


@pytest.mark.parametrize("steps", [6, "time"])
@pytest.mark.slow
def test_a_first_axis_that_each_sample_fills_is_no_batch(tmp_path, steps):
    g = models.Graph()
    g.add("ReduceMean", "mean", "readings", axes=[0], keepdims=0)
    onnx.save(g.model({"readings": [steps, 3]}, {"mean": [3]}), tmp_path / "model.onnx")
    np.save(tmp_path / "data.npy", data := g.random.standard_normal((12, 6, 3)))
    spec = models.write_spec(tmp_path / "a.toml", task="tensor", data={"calibration": "data.npy"})
    manifest, pipeline = built(spec, "cpu")
    assert "input:batch" not in manifest.requires
    assert np.allclose(pipeline.predict(data[0])[0].values, data[0].mean(axis=0), atol=1e-6)


def test_a_batch_whose_answers_cannot_be_told_apart_is_refused(tmp_path):
    g = models.Graph()
    g.add("Reshape", "scores", g.add("GlobalAveragePool", "pool", "image"), [-1])
    model = g.model({"image": [2, 3, SIDE, SIDE]}, {"scores": [6]})
    with pytest.raises(InputError, match="no row for each of the 2 samples"):
        build(classifier_project(tmp_path, model), ["cpu"], tmp_path / "out")
