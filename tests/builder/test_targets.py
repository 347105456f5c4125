"""Every target, built with its vendor's real tools and run through the device's pipeline."""

import copy
import io

import msgspec
import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import numpy_helper

import edgefleet
from edgefleet_builder import build
from edgefleet_builder.formats import file_format, tflite_file
from edgefleet_ota.delta.make import ModelFile, make_delta
from edgefleet_ota.manifest import TensorMap
from edgefleet_ota.release import read_release
from edgefleet_targets.inputs.arrays import encode_arrays
from edgefleet_targets.runtimes import LoadRequest, onnx_runtime
from edgefleet_targets.runtimes.tiny_models import tiny_model
from tests.builder import detectors, models
from tests.builder.environments import FREE_TARGETS
from tests.device_targets.make_tiny_models import compile_for_imx93, packed

PRECISIONS = dict.fromkeys(FREE_TARGETS, "int8")
PRECISIONS |= {"cpu": "fp32", "nvidia-gpu": "fp16", "amd-gpu": "fp16"}


def spans_of(release, file):
    return msgspec.json.decode(
        (release / file.tensor_map.path).read_bytes(), type=TensorMap
    ).tensors


@pytest.mark.parametrize("target", PRECISIONS)
def test_a_classifier_passes_in_the_cheapest_precision_and_answers(classifier_release, target):
    release, report = classifier_release
    (artifact,) = (a for a in report.artifacts if a.target == target)
    assert (artifact.status, artifact.precision) == ("passed", PRECISIONS[target])
    assert artifact.score >= 95
    pipeline = edgefleet.Pipeline.open(release, target)
    assert artifact.bytes == sum(file.size for file in pipeline.manifest.model_files)
    assert [pipeline.predict(models.picture(200 + i))[0].label for i in range(4)] == models.LABELS


@pytest.mark.parametrize("target", PRECISIONS)
def test_outputs_keep_their_names_order_and_axes_for_any_batch(sensor_release, target):
    inputs = models.sensor_inputs(3, seed=9)
    expected = ort.InferenceSession(models.sensor_model().SerializeToString()).run(None, inputs)
    pipeline = edgefleet.Pipeline.open(sensor_release[0], target)
    assert pipeline.manifest.precision == PRECISIONS[target]
    got = pipeline.infer(inputs)
    assert list(got) == ["state", "z/map:0", "alarm"]
    for value, wanted in zip(got.values(), expected, strict=True):
        assert value.dtype == np.float32
        assert np.linalg.norm(value - wanted) < 0.05 * np.linalg.norm(wanted)
    file = encode_arrays({name: value[0] for name, value in inputs.items()})
    assert [p.label for p in pipeline.predict(file)] == list(got)


@pytest.mark.parametrize(
    "target", [it for it in FREE_TARGETS if not it.endswith(("cpu", "litert"))]
)
def test_a_figure_from_a_stand_in_says_so(classifier_release, target):
    release, report = classifier_release
    (artifact,) = (a for a in report.artifacts if a.target == target)
    assert "stand-in" in artifact.method
    assert artifact.performance.stand_in
    assert edgefleet.Pipeline.open(release, target).execution.stand_in


def test_tflite_is_integer_from_input_to_output(classifier_release):
    model = tflite_file.read_model(classifier_release[0] / "arm-litert/model.tflite")
    graph = model.subgraphs[0]
    used = {i for op in graph.operators for i in (*op.inputs, *op.outputs)}
    assert {tflite_file.DTYPES[graph.tensors[i].type] for i in used} == {"int8", "int32"}


def test_vela_puts_the_whole_model_on_the_npu(classifier_release):
    release, report = classifier_release
    path = release / read_release(release)["ethos-u65"].manifest.model_files[0].path
    assert list(file_format(path).describe(path).operators) == ["custom.ethos-u"]
    assert next(a for a in report.artifacts if a.target == "ethos-u65").estimated_ms > 0


def test_a_model_with_large_tensors_fits_the_sram_of_an_imx93(tmp_path):
    """Its firmware gives the driver 0x60000 bytes, and the driver refuses to use more."""
    model = tflite_file.read_model(tiny_model("litert", "cpu"))
    graph = model.subgraphs[0]
    graph.tensors.append(copy.deepcopy(graph.tensors[3]))
    graph.operators.append(copy.deepcopy(graph.operators[0]))
    graph.operators[1].inputs, graph.operators[1].outputs, graph.outputs = [3, 1, 2], [4], [4]
    graph.tensors[4].name = "z"
    for index in (0, 3, 4):
        graph.tensors[index].shape = [1, 320, 320, 8]
    (tmp_path / "large.tflite").write_bytes(packed(model))
    compiled = tflite_file.read_model(compile_for_imx93(tmp_path / "large.tflite", tmp_path))
    (fast,) = (it for it in compiled.subgraphs[0].tensors if b"scratch_fast" in it.name)
    assert 0 < np.prod(fast.shape) <= 0x60000


@pytest.mark.slow
def test_a_file_that_vela_leaves_on_the_cpu_is_refused(tmp_path):
    profile = tmp_path / "board.toml"
    profile.write_text('extends = "ethos-u65"\nname = "board"\nprecisions = ["fp32"]')
    (artifact,) = build(models.classifier_project(tmp_path), [profile], tmp_path / "out").artifacts
    assert artifact.status == "refused"
    assert "100% of the multiply-adds on the CPU, such as CONV_2D at 'conv4'" in artifact.reason


@pytest.mark.parametrize(
    ("target", "dtype"),
    [("cpu", "float32"), ("arm-cpu", "int8"), ("intel-npu", "int8"), ("arm-litert", "int8")],
)
def test_the_tensor_map_finds_the_weights(classifier_release, target, dtype):
    release, _ = classifier_release
    file = max(read_release(release)[target].manifest.model_files, key=lambda f: bool(f.tensor_map))
    span = max(spans_of(release, file), key=lambda span: span.length)
    data = (release / file.path).read_bytes()[span.offset : span.offset + span.length]
    found = np.frombuffer(data, span.dtype).reshape(span.shape).astype(float)
    found = found.transpose(0, 3, 1, 2) if target == "arm-litert" else found
    weights = {t.name: numpy_helper.to_array(t) for t in models.classifier().graph.initializer}
    assert span.dtype == dtype
    assert np.corrcoef(found.ravel(), weights["conv4.weight"].ravel())[0, 1] > 0.98


def test_jetson_weights_lie_on_the_int8_grid_and_travel_at_that_size(classifier_release):
    release, _ = classifier_release
    (file,) = read_release(release)["jetson"].manifest.model_files
    graph = onnx.load(release / file.path).graph
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    nodes = [n for n in graph.node if n.op_type == "QuantizeLinear" and n.input[0] in constants]
    assert len(nodes) == 5
    for weight, scale, _ in ([constants[name] for name in node.input] for node in nodes):
        assert np.array_equal(np.rint(weight.T / scale) * scale, weight.T)
    make_delta(ModelFile(release / file.path, spans_of(release, file)), None, sent := io.BytesIO())
    assert sent.tell() < 1.1 * (release / "arm-cpu/model.onnx").stat().st_size < file.size / 2


def test_tensorrt_is_handed_those_float_weights(classifier_release, tmp_path):
    manifest = read_release(classifier_release[0])["jetson"].manifest
    path = classifier_release[0] / manifest.model_files[0].path
    options = onnx_runtime._session_options(LoadRequest(path, options=manifest.target.options))
    options.optimized_model_filepath = str(tmp_path / "handed.onnx")
    ort.InferenceSession(path, options)
    constants = onnx.load(tmp_path / "handed.onnx").graph.initializer
    assert {it.data_type for it in constants if len(it.dims) > 1} == {onnx.TensorProto.FLOAT}


@pytest.mark.slow
def test_fp16_leaves_a_layer_that_would_overflow_in_fp32(tmp_path):
    model = models.classifier("outlier")
    bias = next(tensor for tensor in model.graph.initializer if tensor.name == "conv2.bias")
    bias.CopyFrom(
        numpy_helper.from_array(np.float32([9e4, *numpy_helper.to_array(bias)[1:]]), bias.name)
    )
    spec = models.classifier_project(tmp_path, model)
    (artifact,) = build(spec, ["nvidia-gpu"], tmp_path / "out").artifacts
    assert (artifact.status, artifact.precision, artifact.drop) == ("passed", "fp16", 0)
    assert "conv2 stays in FP32" in " ".join(artifact.notes)


@pytest.mark.slow
def test_fp16_keeps_an_output_that_is_constant(tmp_path):
    spec = detectors.detector_project(tmp_path, detectors.ssd("bcsn"), "ssd")
    (artifact,) = build(spec, ["nvidia-gpu"], tmp_path / "out").artifacts
    assert (artifact.status, artifact.precision, artifact.drop) == ("passed", "fp16", 0)


@pytest.mark.slow
def test_a_tflite_source_suits_the_targets_that_can_take_it(classifier_release, tmp_path):
    spec = models.classifier_project(tmp_path, source="model.tflite", input={"range": [0, 1]})
    (tmp_path / "model.tflite").write_bytes(
        (classifier_release[0] / "arm-litert/model.tflite").read_bytes()
    )
    report = build(spec, ["cpu", "arm-litert", "ethos-u65", "jetson"], tmp_path / "out")
    assert [(a.status, a.drop) for a in report.artifacts] == [("passed", 0)] * 3 + [
        ("refused", None)
    ]
    assert "needs an ONNX source" in report.artifacts[3].reason
    assert edgefleet.Pipeline.open(tmp_path / "out", "cpu").execution.runtime == "litert"


@pytest.mark.slow
def test_tensorrt_is_not_asked_for_int8_by_an_fp16_artifact(classifier_release, tmp_path):
    (profile := tmp_path / "a.toml").write_text('extends = "jetson"\nprecisions = ["fp16"]')
    build(models.classifier_project(tmp_path), [profile], tmp_path / "out")
    releases = classifier_release[0], tmp_path / "out"
    options = [read_release(r)["jetson"].manifest.target.options["provider"] for r in releases]
    assert ["trt_int8_enable" in given for given in options] == [True, False]


@pytest.mark.slow
def test_a_padded_max_pool_stays_on_the_npu(tmp_path):
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
    spec = models.classifier_project(tmp_path, models.classifier(activation="MaxPool", **window))
    (artifact,) = build(spec, ["ethos-u65"], tmp_path / "out").artifacts
    assert (artifact.status, artifact.precision) == ("passed", "int8")
    (note,) = artifact.notes
    assert note.endswith("that its CPU runs if the NPU fails.")
