"""ONNX Runtime, on the CPU or through an accelerator's execution provider."""

import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from packaging.version import Version

from edgefleet_common.errors import ModelError, UnavailableError
from edgefleet_targets.probe import probe_cpu
from edgefleet_targets.runtimes import (
    LoadRequest,
    RuntimeInfo,
    Setup,
    _native,
    device_with_driver,
    load_failure,
    numpy_clash,
    qnn,
    read_system_file,
)
from edgefleet_targets.tensors import TensorInfo, Tensors

LIBRARY = "onnxruntime"
_FIRST_FOR_NUMPY_2 = Version("1.19")
# With VNNI nothing saturates, and this option would only make a model three times as slow.
AVOID_SATURATION, _VNNI = "session.x64quantprecision", {"avx512_vnni", "avx_vnni"}

# The first provider does the work. Those after it take the nodes that it refuses.
PROVIDERS = {
    "cpu": ("CPUExecutionProvider",),
    "tensorrt": ("TensorrtExecutionProvider", "CUDAExecutionProvider"),
    "cuda": ("CUDAExecutionProvider",),
    "rocm": ("MIGraphXExecutionProvider", "ROCMExecutionProvider"),
    "qnn": (qnn.PROVIDER,),
}
# AMD's builds have had either provider, or both.
EITHER_SERVES = {"rocm"}
PRECISIONS = {
    "cpu": ("int8", "fp32"),
    "tensorrt": ("int8", "fp16", "fp32"),
    "cuda": ("fp16", "fp32"),
    "rocm": ("fp16", "fp32"),
    "qnn": ("int8", "fp16"),
}
HEAVY_OPERATORS = ("Conv", "Gemm", "MatMul")  # Also as parts of names, such as QLinearConv.
DTYPES = {"float": "float32", "double": "float64"}
# A variable, because some builds refuse the provider's option for the same.
MIGRAPHX_CACHE = "ORT_MIGRAPHX_MODEL_CACHE_PATH"
SETUP = {
    "jetson": Setup(
        ("dev/nvmap", "dev/dri/renderD*"),
        "Install NVIDIA's onnxruntime-gpu for this JetPack, from the Jetson AI Lab, in place of "
        "onnxruntime. It needs the package nvidia-jetpack-runtime. PyPI's build has no TensorRT.",
        covers=("nvidia-gpu",),
    ),
    "nvidia-gpu": Setup(
        ("dev/nvidiactl", "dev/nvidia[0-9]*", "dev/nvidia-uvm"),
        "Install onnxruntime-gpu in place of onnxruntime, with the CUDA and cuDNN that it names. "
        "The module nvidia-uvm must be loaded, as by `nvidia-modprobe -u -c=0`.",
    ),
    "amd-gpu": Setup(
        ("dev/kfd", "dev/dri/renderD*"),
        "Install AMD's onnxruntime-migraphx for this ROCm, in place of onnxruntime.",
    ),
    "qualcomm-npu": qnn.SETUP,
}


def accelerators(root: Path) -> dict[str, str]:
    # A container may hide either a Jetson's chip or its L4T release.
    chip = re.search(r"tegra\d+", read_system_file(root / "proc/device-tree/compatible"))
    release = read_system_file(root / "etc/nv_tegra_release")
    l4t = re.match(r"# R(\d+).*?REVISION: ([\d.]+)", release)
    jetson = " ".join(filter(None, [chip and chip[0], l4t and f"L4T {l4t[1]}.{l4t[2]}"]))
    driver = re.search(r"\d+\.\d+(\.\d+)?", read_system_file(root / "proc/driver/nvidia/version"))
    amd = device_with_driver(root, "sys/class/drm/renderD*/device", "amdgpu")
    return {
        "jetson": jetson,
        # A Jetson's GPU counts too, for the builds that have CUDA but no TensorRT.
        "nvidia-gpu": "integrated" if jetson else f"driver {driver[0]}" if driver else "",
        # Only with ROCm's compute node: the same driver also runs plain displays.
        "amd-gpu": amd if (root / "dev/kfd").exists() else "",
        "qualcomm-npu": qnn.find_npu(root),
    }


def probe() -> RuntimeInfo:
    import onnxruntime as ort

    if Version(ort.__version__) < _FIRST_FOR_NUMPY_2 and not np.__version__.startswith("1."):
        return RuntimeInfo(problem=numpy_clash("onnxruntime"))  # It imports, but cannot run.
    processors = {name: PRECISIONS[name] for name in PROVIDERS if _providers(name)}
    return RuntimeInfo(ort.__version__, processors)


def open_model(request: LoadRequest) -> "OnnxRuntime":
    if (found := probe()).problem:
        raise UnavailableError(found.problem)
    if request.processor not in found.processors:
        raise UnavailableError(f"This build of ONNX Runtime has no {request.processor} provider.")
    return OnnxRuntime(request)


class OnnxRuntime:
    def __init__(self, request: LoadRequest) -> None:
        options = _session_options(request)
        if request.processor == "cpu":
            self._load(request, options)
            return
        if request.processor == "rocm":
            self._give_migraphx_a_cache(request)
        # A session lists a provider even if it took no node. Only a profile shows, on every
        # version, where nodes ran. This first run also builds the engine.
        with tempfile.TemporaryDirectory() as folder:
            options.enable_profiling = True
            options.profile_file_prefix = str(Path(folder) / "profile")
            self._load(request, options)
            self.infer({info.name: np.zeros(info.least_shape, info.dtype) for info in self.inputs})
            events = json.loads(Path(self._session.end_profiling()).read_bytes())
        _check_placement(events, _providers(request.processor)[0])

    def _give_migraphx_a_cache(self, request: LoadRequest) -> None:
        """Names a folder for compiled models. With none, some builds fail their first run."""
        if (folder := _cache_folder(request)) is None:
            self._scratch = tempfile.TemporaryDirectory()
            folder = Path(self._scratch.name)
        os.environ[MIGRAPHX_CACHE] = str(folder)

    def _load(self, request: LoadRequest, options: Any) -> None:
        import onnxruntime as ort

        wanted, *helpers = _providers(request.processor)
        model, providers = request.model, [(wanted, _provider_options(request)), *helpers]
        if wanted == qnn.PROVIDER:
            qnn.add_provider(options, _provider_options(request))
            folder, providers = _cache_folder(request), []
            model = qnn.with_cache(model, options, folder) if folder else model
        try:
            self._session = ort.InferenceSession(
                str(model), options, providers=providers or None, enable_fallback=False
            )
        except Exception as error:  # Its native errors share no narrower base.
            raise load_failure("ONNX Runtime", request.model, error) from error
        # Older versions ignore `enable_fallback`, so look at what the session really got.
        self._session.disable_fallback()
        if (got := self._session.get_providers()[0]) != wanted:
            raise UnavailableError(f"ONNX Runtime could not start {wanted} and chose {got}.")
        self.version: str = ort.__version__
        self.processor = request.processor
        self.inputs = tuple(map(_describe, self._session.get_inputs()))
        self.outputs = tuple(map(_describe, self._session.get_outputs()))

    def infer(self, inputs: Tensors) -> Tensors:
        try:
            values = self._session.run(None, inputs)
        except Exception as error:
            raise ModelError(f"ONNX Runtime failed to run the model: {error}") from error
        return {info.name: value for info, value in zip(self.outputs, values, strict=True)}


def _providers(processor: str) -> list[str]:
    import onnxruntime as ort

    listed = PROVIDERS[processor]
    if processor == "qnn":
        return list(listed) if qnn.is_installed() else []
    present = [name for name in listed if name in ort.get_available_providers()]
    return present if listed[0] in present or processor in EITHER_SERVES else []


def _check_placement(events: list[dict[str, Any]], wanted: str) -> None:
    placed = {
        (arguments["provider"], arguments["op_name"])
        for event in events
        if "provider" in (arguments := event.get("args", {}))
    }
    if all(provider != wanted for provider, _ in placed):
        raise UnavailableError(f"{wanted} took no part of the model.")
    for provider, operator in sorted(placed):
        if provider == PROVIDERS["cpu"][0] and any(word in operator for word in HEAVY_OPERATORS):
            raise UnavailableError(f"{wanted} left the model's {operator} nodes on the CPU.")


def _session_options(request: LoadRequest) -> Any:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.log_severity_level = 4  # Errors reach us as exceptions.
    options.intra_op_num_threads = request.threads
    # Spinning threads are quick within a request, but must not keep a core busy between two.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(request.spin)))
    # This rewrite would quantise, coarsely, the very layers that the builder left in float.
    options.add_session_config_entry(
        "optimization.disable_specified_optimizers", "WeightBiasQuantization"
    )
    if request.processor == "cpu":
        options.register_custom_ops_library(_native.__file__)
    for key, value in request.options.get("session", {}).items():
        if key != AVOID_SATURATION or not _VNNI & set(probe_cpu().cpu_features):
            options.add_session_config_entry(key, value)
    if not request.options.get("optimise_graph", True):
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


def _provider_options(request: LoadRequest) -> dict[str, Any]:
    options = dict(request.options.get("provider", {}))
    if request.processor == "tensorrt" and (folder := _cache_folder(request)):
        options |= {"trt_engine_cache_enable": True, "trt_engine_cache_path": str(folder)}
    return options


def _cache_folder(request: LoadRequest) -> Path | None:
    """A provider's own cache key may ignore the weights, so no two artifacts share a folder."""
    import onnxruntime as ort

    if request.cache is None:
        return None
    (folder := request.cache / f"onnxruntime-{ort.__version__}").mkdir(parents=True, exist_ok=True)
    return folder


def _describe(tensor: Any) -> TensorInfo:
    element = tensor.type.removeprefix("tensor(").removesuffix(")")
    shape = tuple(size if isinstance(size, int) else -1 for size in tensor.shape)
    return TensorInfo(tensor.name, shape, DTYPES.get(element, element))
