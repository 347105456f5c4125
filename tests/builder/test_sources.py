"""Models as exporters really write them."""

import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated as schema
from onnx import numpy_helper

import edgefleet
from edgefleet_builder import build
from edgefleet_builder.checks.limits import violations
from edgefleet_builder.formats import tflite_file
from edgefleet_common.errors import InputError
from edgefleet_ota.formats import digest_of_file
from edgefleet_targets.profiles import Limits, builtin_targets
from tests.builder.models import SIDE, Graph, classifier, classifier_project, picture

TARGETS = ["cpu", "arm-cpu", "jetson", "intel-npu"]


def assert_all_pass(spec, out, targets=TARGETS):
    report = build(spec, targets, out)
    assert [(a.reason, a.precision) for a in report.artifacts[1:]] == [(None, "int8")] * len(
        targets[1:]
    )
    assert {edgefleet.Pipeline.open(out, t).predict(picture(2))[0].label for t in targets} == {
        "blue"
    }


@pytest.mark.slow
def test_an_old_opset_is_raised(tmp_path):
    assert_all_pass(classifier_project(tmp_path, classifier(opset=9)), tmp_path / "out")


@pytest.mark.slow
def test_a_new_opset_is_lowered_for_the_oldest_runtime(tmp_path):
    spec = classifier_project(tmp_path, classifier(opset=21, activation="Gelu"))
    assert_all_pass(spec, tmp_path / "out")
    model = onnx.load(tmp_path / "out/jetson/model.onnx")
    assert (model.opset_import[0].version, model.ir_version) == (17, 8)
    onnx.checker.check_model(model, full_check=True)


@pytest.mark.slow
def test_open_sizes_come_from_the_spec_or_the_input_is_named(tmp_path):
    model = classifier(side="side")
    with pytest.raises(InputError, match=r"'image'.* Add size = "):
        build(classifier_project(tmp_path, model), TARGETS, tmp_path / "out")
    assert_all_pass(classifier_project(tmp_path, model, input={"size": SIDE}), tmp_path / "out")


@pytest.mark.slow
def test_external_weights_are_read_and_no_file_of_the_users_is_touched(tmp_path):
    spec = classifier_project(folder := tmp_path / "mine")
    onnx.save(classifier(), folder / "model.onnx", save_as_external_data=True, location="w.data")

    def state():  # The times also show a file that was made and removed, which root could do.
        paths = [folder, *folder.rglob("*")]
        return {p: (p.stat().st_mtime_ns, p.is_file() and digest_of_file(p)) for p in paths}

    before = state()
    assert_all_pass(spec, tmp_path / "out", [*TARGETS, "arm-litert"])
    assert state() == before
    (folder / "w.data").unlink()
    with pytest.raises(InputError, match=r"keeps its weights in w\.data"):
        build(spec, TARGETS, tmp_path / "out")


@pytest.mark.parametrize("name", ["model.onnx", "model.tflite"])
@pytest.mark.parametrize("kept", [0, 0.001, 0.6])
def test_a_damaged_model_gets_one_message_and_leaves_nothing(
    classifier_release, tmp_path, name, kept
):
    spec = classifier_project(tmp_path, source=name)
    whole = next(classifier_release[0].glob(f"arm-*/{name}")).read_bytes()
    (tmp_path / name).write_bytes(whole[: int(kept * len(whole))])
    with pytest.raises(InputError, match="Export the model again"):
        build(spec, ["cpu"], tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_an_unsupported_operator_is_named_with_its_node(tmp_path):
    profile = tmp_path / "board.toml"
    profile.write_text(
        'extends = "arm-cpu"\nname = "board"\nlimits.unsupported_operators = ["onnx.Elu"]'
    )
    spec = classifier_project(tmp_path, classifier(activation="Elu"))
    (artifact,) = build(spec, [profile], tmp_path / "out").artifacts
    assert artifact.status == "refused"
    assert "operator onnx.Elu, at the node 'activation'" in artifact.reason


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        (Limits(opset=16), "opset 17"),
        (Limits(ir_version=7), "IR version 8"),
        (Limits(static_shapes=True), "'image' has an open dimension"),
        (Limits(memory_mb=0), "needs 0.2 MB"),
        (Limits(operators=("onnx.[A-F]*", "onnx.G*")), "onnx.Relu, at the node 'conv1.relu'"),
    ],
)
def test_each_limit_is_held(tmp_path, limits, message):
    onnx.save(classifier(), path := tmp_path / "model.onnx")
    assert violations([path], Limits()) == []
    (found,) = violations([path], limits)
    assert message in found


@pytest.mark.parametrize(
    ("data", "scale", "zero", "message"),
    [
        ("x", 0.1, np.uint8(0), "signed 8-bit"),
        ("x", 0.1, np.int8(3), "zero points of zero"),
        ("x", -0.1, np.int8(0), "scales above zero"),
        ("x", [0.1, 0.2], np.int8([0, 0]), "one scale for each activation"),
        (np.int32([5, 6]), 0.1, np.int32(0), "bias in float"),
        (np.ones((2, 3)), [0.1, 0.2], np.int8([0, 0]), "each channel of a weight"),
    ],
)
def test_each_of_tensorrts_rules_is_held(tmp_path, data, scale, zero, message):
    g = Graph()
    g.add("DequantizeLinear", "y", data, scale, zero)
    onnx.save(g.model({"x": [1, 2]}, {"y": [1, 2]}), path := tmp_path / "model.onnx")
    (found,) = violations([path], builtin_targets()["jetson"].limits)
    assert message in found
    assert "'y'" in found


def test_a_source_that_gives_nan_is_named_with_the_sample(tmp_path):
    model = classifier()
    head = model.graph.initializer[-1]
    head.CopyFrom(numpy_helper.from_array(np.full(4, np.nan, np.float32), head.name))
    with pytest.raises(InputError, match=r"fails on .*\.png.*NaN"):
        build(classifier_project(tmp_path, model), ["cpu"], tmp_path / "out")


@pytest.mark.slow
def test_an_onnx_source_that_is_already_quantised_keeps_its_numbers(classifier_release, tmp_path):
    spec = classifier_project(tmp_path, onnx.load(classifier_release[0] / "x86-cpu/model.onnx"))
    report = build(spec, ["cpu", "arm-cpu", "intel-cpu", "jetson", "arm-litert"], tmp_path / "out")
    assert [(a.status, a.precision) for a in report.artifacts[:3]] == [("passed", "int8")] * 3
    assert "TensorRT needs" in report.artifacts[3].reason
    assert "Only a float" in report.artifacts[4].reason


@pytest.mark.slow
def test_a_tflite_source_with_fp16_weights_is_quantised(tmp_path):
    (profile := tmp_path / "a.toml").write_text('extends = "arm-litert"\nprecisions = ["fp32"]')
    build(classifier_project(tmp_path), [profile], tmp_path / "float")
    model = tflite_file.read_model(tmp_path / "float/arm-litert/model.tflite")
    graph, code = model.subgraphs[0], schema.BuiltinOperator.DEQUANTIZE
    model.operatorCodes.append(schema.OperatorCodeT(code, builtinCode=code, version=3))
    for index, whole in enumerate(list(graph.tensors)):
        if whole.type == schema.TensorType.FLOAT32 and tflite_file.is_constant(model, whole):
            data = tflite_file.values_of(model, whole).astype(np.float16).ravel().view(np.uint8)
            half = schema.TensorT(whole.shape, schema.TensorType.FLOAT16, len(model.buffers))
            widen = schema.OperatorT(len(model.operatorCodes) - 1, [len(graph.tensors)], [index])
            model.buffers.append(schema.BufferT(data))
            graph.tensors.append(half)
            graph.operators.insert(0, widen)
            whole.buffer = 0
    tflite_file.write_model(model, tmp_path / "half.tflite")
    report = build(
        classifier_project(tmp_path, source="half.tflite"), ["ethos-u65"], tmp_path / "out"
    )
    assert (report.passed, report.artifacts[0].precision) == (True, "int8")
