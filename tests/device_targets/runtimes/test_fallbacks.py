"""Accelerators that are listed but do not do the work. They are faked at the vendor's boundary."""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import onnx
import onnxruntime as ort
import openvino as ov
import pytest
from ai_edge_litert import interpreter

from edgefleet_common.errors import EdgefleetError, UnavailableError
from edgefleet_targets.runtimes import LoadRequest, lite_rt, onnx_runtime, open_vino
from edgefleet_targets.runtimes.tiny_models import tiny_model
from tests.builder.models import classifier

TENSORRT, CUDA, CPU = (f"{name}ExecutionProvider" for name in ("Tensorrt", "CUDA", "CPU"))
MIGRAPHX = "MIGraphXExecutionProvider"


@pytest.fixture
def model(tmp_path):
    onnx.save(classifier(), path := tmp_path / "model.onnx")
    return path


def fake_gpu(monkeypatch, placed, started=(TENSORRT, CUDA, CPU), built=(TENSORRT, CUDA, CPU)):
    """A real CPU session that claims `started`, and whose profile shows the nodes as `placed`."""
    asked = []

    class Session(ort.InferenceSession):
        def __init__(self, path, options, providers, enable_fallback):
            asked.extend(providers)
            if providers[0][0] == MIGRAPHX:
                assert providers[0][1] == {}, "It refuses options that it does not know."
                # It saves what it compiles, and fails if it has nowhere to.
                Path(os.environ["ORT_MIGRAPHX_MODEL_CACHE_PATH"], "model.mxr").touch()
            super().__init__(path, options, [CPU])

        def get_providers(self):
            return list(started)

        def end_profiling(self):
            events = [{"args": {"provider": by, "op_name": kind}} for by, kind in placed]
            (path := Path(super().end_profiling())).write_text(json.dumps([{}, *events]))
            return str(path)

    monkeypatch.setattr(ort, "get_available_providers", lambda: list(built))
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


def test_migraphx_always_has_a_folder_for_what_it_compiles(model, monkeypatch):
    monkeypatch.setenv(onnx_runtime.MIGRAPHX_CACHE, str(model.parent / "absent"))
    fake_gpu(monkeypatch, [(MIGRAPHX, "MGXKernel")], (MIGRAPHX, CPU), (MIGRAPHX, CPU))
    for cache in (None, model.parent / "cache"):
        assert onnx_runtime.open_model(LoadRequest(model, "rocm", cache=cache)).processor == "rocm"
    assert len(list(model.parent.glob("cache/onnxruntime-*/model.mxr"))) == 1


def test_an_npu_that_hands_the_model_to_the_cpu_is_noticed(model, monkeypatch):
    core = ov.Core()
    fake = SimpleNamespace(
        available_devices=["CPU", "NPU"],
        compile_model=lambda path, device, config: core.compile_model(path, "CPU"),
    )
    monkeypatch.setattr(ov, "Core", lambda: fake)
    with pytest.raises(UnavailableError, match=r"asked for NPU and chose .*CPU"):
        open_vino.open_model(LoadRequest(model, "npu"))


GPUS = {
    "GPU.0": "Intel(R) UHD Graphics (iGPU)",
    "GPU.1": "NVIDIA GeForce RTX 3060 (dGPU)",
    "GPU.2": "Intel(R) Arc(TM) A380 Graphics (dGPU)",
}


@pytest.mark.parametrize(("count", "chosen"), [(3, "GPU.2"), (2, "GPU.0")])
def test_intels_best_gpu_is_named_and_must_do_the_work(model, monkeypatch, count, chosen):
    core = ov.Core()
    fake = SimpleNamespace(
        available_devices=["CPU", *list(GPUS)[:count]],
        get_property=lambda it, key: GPUS[it] if key == "FULL_DEVICE_NAME" else ["FP16", "BIN"],
        compile_model=lambda path, device, config: core.compile_model(path, "CPU"),
    )
    monkeypatch.setattr(ov, "Core", lambda: fake)
    assert open_vino.probe().processors["gpu"] == ("fp16",)
    with pytest.raises(UnavailableError, match=rf"asked for {chosen} and chose .*CPU"):
        open_vino.open_model(LoadRequest(model, "gpu"))
    fake.available_devices = ["CPU", "GPU.1"]
    assert "gpu" not in open_vino.probe().processors


def test_a_delegate_that_takes_no_operator_is_noticed(test_data, monkeypatch):
    real = interpreter.Interpreter
    monkeypatch.setitem(lite_rt.ETHOS_U_DELEGATES, lite_rt.PACKAGE, Path(__file__))
    monkeypatch.setattr(interpreter, "load_delegate", lambda library, options: object())
    monkeypatch.setattr(
        interpreter, "Interpreter", lambda experimental_delegates, **more: real(**more)
    )
    with pytest.raises(UnavailableError, match="left the model on the CPU"):
        lite_rt.open_model(LoadRequest(test_data / "models/kws_ref_model.tflite", "ethos-u"))


@pytest.mark.parametrize(
    ("present", "chosen"),
    [
        (["tflite_runtime"], "tflite_runtime"),
        (["tflite_runtime", "ai_edge_litert"], "ai_edge_litert"),
    ],
)
def test_an_nxp_image_gets_the_package_of_its_delegate(tmp_path, monkeypatch, present, chosen):
    """NXP builds its tflite_runtime against the image's own NumPy, which may be NumPy 2."""
    (tmp_path / "tflite_runtime.py").write_text("__version__ = '2.19.0'")
    monkeypatch.syspath_prepend(tmp_path)
    for package in lite_rt.ETHOS_U_DELEGATES:
        monkeypatch.setitem(lite_rt.ETHOS_U_DELEGATES, package, tmp_path / f"lib-{package}")
    for package in present:
        (tmp_path / f"lib-{package}").touch()
    assert lite_rt.choose_package() == chosen
    monkeypatch.setattr(lite_rt, "PACKAGE", chosen)
    monkeypatch.setattr(interpreter, "load_delegate", Mock(side_effect=ValueError("no NPU")))
    assert "ethos-u" in lite_rt.probe().processors
    with pytest.raises(UnavailableError, match=f"lib-{chosen}: no NPU"):
        lite_rt.open_model(LoadRequest(tiny_model("litert", "ethos-u"), "ethos-u"))
    sys.modules.pop("tflite_runtime", None)
