"""Against Triton's own schema. No Triton server runs here."""

import json

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as schema
from tritonclient.utils import triton_to_np_dtype

import edgefleet
from tests.builder.models import LABELS, Graph, as_input, sensor_project, write_spec
from tests.builder.text_models import text_project
from tests.support.processes import OPERATOR, call, call_json


def check(folder):
    """Holds the configuration to the model, as Triton does when it loads one."""
    config = text_format.Parse((folder / "config.pbtxt").read_text(), schema.ModelConfig())
    session = ort.InferenceSession(folder / "1/model.onnx")
    assert (config.name, config.backend) == (folder.name, "onnxruntime")
    for stated, real in zip(
        (*config.input, *config.output),
        (*session.get_inputs(), *session.get_outputs()),
        strict=True,
    ):
        assert stated.dims
        assert config.max_batch_size or not stated.HasField("reshape") or stated.reshape.shape
        shape = [-1] * bool(config.max_batch_size) + list(stated.dims)
        assert (stated.name, shape) == (
            real.name,
            [n if type(n) is int else -1 for n in real.shape] or [1],
        )
        kind = np.dtype(triton_to_np_dtype(schema.DataType.Name(stated.data_type)[5:]))
        assert real.type == f"tensor({kind.name.replace('float32', 'float')})"
    return config, session


def test_a_classifier_is_exported_with_its_labels_and_preprocessing(release, tmp_path):
    command = ["release", "triton", release, "--out", tmp_path]
    assert call_json(OPERATOR, *command, "-t", "arm-cpu")["name"] == "test"
    config, session = check(tmp_path / "test")
    assert config.parameters["edgefleet_target"].string_value == "arm-cpu"
    assert (tmp_path / "test" / config.output[0].label_filename).read_text().split() == LABELS
    assert session.run(None, {"image": as_input(range(4))})[0].argmax(1).tolist() == [0, 1, 2, 3]
    assert json.loads((tmp_path / "test/pipeline.json").read_text())["image"]["size"] == [24, 24]
    assert "already exists" in call(OPERATOR, *command, status=2).stderr
    assert "cpu, arm-cpu, not jetson" in call(OPERATOR, *command, "-t", "jetson", status=2).stderr


@pytest.mark.slow
def test_a_scalar_has_one_element_and_no_reshape(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEFLEET_CACHE", str(tmp_path / "cache"))
    graph = Graph()
    graph.add("ReduceSum", "total", graph.add("Relu", "kept", "x"), keepdims=0)
    onnx.save(graph.model({"x": [1, 4]}, {"kept": [1, 4], "total": []}), tmp_path / "model.onnx")
    np.savez(tmp_path / "x.npz", x=np.random.RandomState(0).randn(20, 4).astype("f"))
    spec = write_spec(tmp_path / "model.toml", task="tensor", data={"evaluation": "x.npz"})
    edgefleet.build(spec, ["cpu"], tmp_path / "out")
    config, _ = check(edgefleet.export_triton(tmp_path / "out", tmp_path / "models"))
    assert (config.max_batch_size, list(config.output[1].dims)) == (0, [1])


@pytest.mark.parametrize("project", [sensor_project, lambda it: text_project(it, "embedding")])
@pytest.mark.slow
def test_other_shapes_and_types_match_their_models(tmp_path, monkeypatch, project):
    monkeypatch.setenv("EDGEFLEET_CACHE", str(tmp_path / "cache"))
    edgefleet.build(project(tmp_path), ["nvidia-gpu"], tmp_path / "out")
    config, _ = check(edgefleet.export_triton(tmp_path / "out", tmp_path / "models"))
    assert config.instance_group[0].kind == schema.ModelInstanceGroup.KIND_GPU
