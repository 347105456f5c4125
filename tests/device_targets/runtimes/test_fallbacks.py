"""Accelerators that are listed but do not do the work. They are faked at the vendor's boundary."""

import json
from pathlib import Path
from types import SimpleNamespace

import onnx
import onnxruntime as ort
import openvino as ov
import pytest
from ai_edge_litert import interpreter

from edgefleet_common.errors import EdgefleetError, UnavailableError
from edgefleet_targets.runtimes import LoadRequest, lite_rt, onnx_runtime, open_vino
from tests.builder.models import classifier

TENSORRT, CUDA, CPU = (f"{name}ExecutionProvider" for name in ("Tensorrt", "CUDA", "CPU"))


@pytest.fixture
def model(tmp_path):
    onnx.save(classifier(), path := tmp_path / "model.onnx")
    return path


def fake_gpu(monkeypatch, placed, started=(TENSORRT, CUDA, CPU)):
    """A real CPU session that claims `started`, and whose profile shows the nodes as `placed`."""
    asked = []

    class Session(ort.InferenceSession):
        def __init__(self, path, options, providers, enable_fallback):
            asked.extend(providers)
            super().__init__(path, options, [CPU])

        def get_providers(self):
            return list(started)

        def end_profiling(self):
            events = [{"args": {"provider": by, "op_name": kind}} for by, kind in placed]
            (path := Path(super().end_profiling())).write_text(json.dumps([{}, *events]))
            return str(path)

    monkeypatch.setattr(ort, "get_available_providers", lambda: [TENSORRT, CUDA, CPU])
    monkeypatch.setattr(ort, "InferenceSession", Session)
    return asked


def test_a_provider_that_is_listed_but_cannot_start_is_noticed(model, monkeypatch):
    monkeypatch.setattr(ort, "get_available_providers", lambda: [CUDA, CPU])
    with pytest.raises(EdgefleetError, match="CUDA"), pytest.warns(UserWarning, match="CUDA"):
        onnx_runtime.open_model(LoadRequest(model, "cuda"))


@pytest.mark.parametrize(
    ("placed", "started", "message"),
    [
        ([(CUDA, "Conv")], (CUDA, CPU), "could not start Tensorrt"),
        ([(CUDA, "Conv"), (CPU, "Shape")], (TENSORRT, CUDA, CPU), "took no part"),
        (
            [(TENSORRT, "TRTKernel"), (CPU, "FusedConv")],
            (TENSORRT, CPU),
            "FusedConv nodes on the CPU",
        ),
    ],
)
def test_work_that_tensorrt_does_not_take_is_noticed(model, monkeypatch, placed, started, message):
    fake_gpu(monkeypatch, placed, started)
    with pytest.raises(UnavailableError, match=message):
        onnx_runtime.open_model(LoadRequest(model, "tensorrt"))


def test_tensorrt_keeps_its_engine_in_a_folder_for_the_runtimes_version(model, monkeypatch):
    asked = fake_gpu(monkeypatch, [(TENSORRT, "TRTKernel"), (CPU, "Shape")])
    request = LoadRequest(model, "tensorrt", cache=model.parent / "cache")
    assert onnx_runtime.open_model(request).processor == "tensorrt"
    assert asked[0][1]["trt_engine_cache_path"].endswith(f"cache/onnxruntime-{ort.__version__}")


def test_an_npu_that_hands_the_model_to_the_cpu_is_noticed(model, monkeypatch):
    core = ov.Core()
    fake = SimpleNamespace(
        available_devices=["CPU", "NPU"],
        compile_model=lambda path, device, config: core.compile_model(path, "CPU"),
    )
    monkeypatch.setattr(ov, "Core", lambda: fake)
    with pytest.raises(UnavailableError, match=r"asked for NPU and chose .*CPU"):
        open_vino.open_model(LoadRequest(model, "npu"))


def test_a_delegate_that_takes_no_operator_is_noticed(test_data, monkeypatch):
    real = interpreter.Interpreter
    monkeypatch.setitem(lite_rt.DELEGATES, "ethos-u", Path(__file__))
    monkeypatch.setattr(interpreter, "load_delegate", lambda library, options: object())
    monkeypatch.setattr(
        interpreter, "Interpreter", lambda experimental_delegates, **more: real(**more)
    )
    with pytest.raises(UnavailableError, match="left the model on the CPU"):
        lite_rt.open_model(LoadRequest(test_data / "models/kws_ref_model.tflite", "ethos-u"))


def test_tflite_runtime_beside_numpy_2_says_what_to_install(monkeypatch):
    monkeypatch.setattr(lite_rt, "PACKAGE", "tflite_runtime")
    monkeypatch.setattr(lite_rt.np, "__version__", "2.1.0")
    assert "numpy<2" in lite_rt.probe().problem
