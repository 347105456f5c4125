"""Qualcomm's NPU. Its plugin for ONNX Runtime is faked, from the plugin's manual."""

import json
import shutil
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from edgefleet_builder import build
from edgefleet_builder.backends import qualcomm
from edgefleet_common.errors import UnavailableError
from edgefleet_targets.runtimes import LoadRequest, onnx_runtime, qnn
from edgefleet_targets.runtimes.compiled import open_with_cache
from edgefleet_targets.runtimes.tiny_models import tiny_model
from tests.builder import models

CPU, TINY = "CPUExecutionProvider", tiny_model("onnxruntime", "qnn")


class Options(ort.SessionOptions):
    provider = compiled = None

    def add_provider_for_devices(self, devices, options):
        assert options["backend_path"] == "libQnnHtp.so"
        self.provider = devices[0].ep_name

    def add_session_config_entry(self, key, value):
        if key == "ep.context_file_path":
            self.compiled = value
        elif not key.startswith("ep."):
            super().add_session_config_entry(key, value)


@pytest.fixture
def npu(monkeypatch):
    """A real CPU session claims the provider. `left` are the nodes that the provider refuses."""
    seen = SimpleNamespace(registered=[], loaded=[], left=[])
    paths = {"get_library_path": lambda: "provider.so", "get_qnn_htp_path": lambda: "libQnnHtp.so"}
    plugin = SimpleNamespace(__spec__=ModuleSpec("onnxruntime_qnn", None), **paths)

    class Session(ort.InferenceSession):
        def __init__(self, path, options=None, providers=None, **more):
            self.provider = not providers and getattr(options, "provider", None)
            if self.provider:
                seen.loaded.append(Path(path).name)
                options.add_session_config_entry("session.disable_quant_qdq", "1")
                if options.compiled:
                    shutil.copyfile(path, options.compiled)
            super().__init__(path, options, [CPU])

        def get_providers(self):
            return [self.provider or CPU]

        def end_profiling(self):
            placed = [(self.provider, "QNN_1"), *((CPU, it) for it in seen.left)]
            events = [{"args": {"provider": by, "op_name": kind}} for by, kind in placed]
            (path := Path(super().end_profiling())).write_text(json.dumps(events))
            return str(path)

    def devices():
        chip = SimpleNamespace(type=ort.OrtHardwareDeviceType.NPU)
        return [SimpleNamespace(ep_name=it, device=chip) for it in (CPU, *seen.registered)]

    monkeypatch.setitem(sys.modules, "onnxruntime_qnn", plugin)
    for module in (qnn, qualcomm):
        monkeypatch.setattr(module, "version", lambda _: "2.7.0")
    for name, fake in {
        "SessionOptions": Options,
        "InferenceSession": Session,
        "get_ep_devices": devices,
        "register_execution_provider_library": lambda name, _: seen.registered.append(name),
    }.items():
        monkeypatch.setattr(ort, name, fake)
    yield seen
    qnn._register.cache_clear()


def test_the_compiled_model_is_kept_and_loaded_the_next_time(npu, tmp_path):
    for _ in range(2):
        model = open_with_cache(onnx_runtime, LoadRequest(TINY, "qnn", cache=tmp_path / "cache"))
    assert (npu.loaded, npu.registered) == ([TINY.name, "qnn-2.7.0.onnx"], [qnn.PROVIDER])
    given = np.resize(np.arange(-50, 51, dtype="f"), model.inputs[0].shape)
    assert np.array_equal(model.infer({"x": given})["y"], -given)


def test_a_layer_that_stays_on_the_cpu_is_noticed(npu):
    npu.left += ["QuantizeLinear", "QGemm"]
    with pytest.raises(UnavailableError, match="QGemm nodes on the CPU"):
        onnx_runtime.open_model(LoadRequest(TINY, "qnn"))


def test_without_the_plugin_it_is_not_offered(monkeypatch):
    monkeypatch.setattr(qnn, "find_spec", lambda _: None)
    assert "qnn" not in onnx_runtime.probe().processors
    with pytest.raises(UnavailableError, match="no qnn provider"):
        onnx_runtime.open_model(LoadRequest(TINY, "qnn"))


@pytest.mark.slow
def test_the_builder_scores_on_qualcomms_back_end_where_it_is_installed(npu, tmp_path):
    spec = models.classifier_project(tmp_path)
    (report,) = build(spec, ["qualcomm-npu"], tmp_path / "out").artifacts
    assert (report.status, qualcomm.UNCHECKED in report.notes) == ("passed", False)
    assert "onnxruntime-qnn 2.7.0" in report.method
    assert "model.onnx" in npu.loaded


def test_each_layer_takes_and_gives_unsigned_integers(sensor_release):
    """The provider takes a layer only with all its inputs and outputs in Q/DQ form."""
    release, report = sensor_release
    graph = onnx.load(release / "qualcomm-npu/model.onnx").graph
    types = {it.name: it.data_type for it in graph.initializer}
    rounded = {it.input[0]: types[it.input[2]] for it in graph.node if it.op_type[:5] == "Quant"}
    dequantised = {it.output[0] for it in graph.node if it.op_type == "DequantizeLinear"}
    layers = [it for it in graph.node if it.op_type in ("Conv", "Gemm")]
    assert [rounded.get(it.output[0]) for it in layers] == [onnx.TensorProto.UINT8] * 4
    assert all(dequantised.issuperset(it.input) for it in layers)
    (artifact,) = (it for it in report.artifacts if it.target == "qualcomm-npu")
    assert (qualcomm.UNCHECKED in artifact.notes) != qnn.is_installed()
