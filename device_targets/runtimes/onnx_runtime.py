"""ONNX Runtime, on the CPU or through an accelerator's execution provider."""

from typing import Any

import onnxruntime as ort

from device_targets.errors import ModelError, UnavailableError
from device_targets.runtimes import LoadRequest, RuntimeInfo
from device_targets.tensors import TensorInfo, Tensors

# The first provider does the work. Those after it take the nodes that it refuses.
PROVIDERS = {
    "cpu": ("CPUExecutionProvider",),
    "tensorrt": ("TensorrtExecutionProvider", "CUDAExecutionProvider"),
}
PRECISIONS = {"cpu": ("int8", "fp32"), "tensorrt": ("int8", "fp16", "fp32")}
DTYPES = {"float": "float32", "double": "float64"}


def probe() -> RuntimeInfo:
    available = ort.get_available_providers()
    processors = {name: PRECISIONS[name] for name, p in PROVIDERS.items() if p[0] in available}
    return RuntimeInfo(ort.__version__, processors)


def open_model(request: LoadRequest) -> "OnnxRuntime":
    if request.processor not in probe().processors:
        raise UnavailableError(f"This build of ONNX Runtime has no {request.processor} provider.")
    return OnnxRuntime(request)


class OnnxRuntime:
    def __init__(self, request: LoadRequest) -> None:
        wanted, *helpers = PROVIDERS[request.processor]
        try:
            self._session = ort.InferenceSession(
                str(request.model),
                _session_options(request),
                providers=[(wanted, _provider_options(request)), *helpers],
                enable_fallback=False,
            )
        except Exception as error:  # Its native errors share no narrower base.
            raise ModelError(f"ONNX Runtime cannot load {request.model.name}: {error}") from error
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


def _session_options(request: LoadRequest) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = 4  # Errors reach us as exceptions.
    options.intra_op_num_threads = request.threads
    # Spinning threads would keep a core busy between requests.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    for key, value in request.options.get("session", {}).items():
        options.add_session_config_entry(key, value)
    if not request.options.get("optimise_graph", True):
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


def _provider_options(request: LoadRequest) -> dict[str, Any]:
    options = dict(request.options.get("provider", {}))
    if request.processor == "tensorrt" and request.cache:
        # TensorRT's own cache key ignores the weights, so two artifacts must not share a folder.
        folder = request.cache / f"onnxruntime-{ort.__version__}"
        folder.mkdir(parents=True, exist_ok=True)
        options |= {"trt_engine_cache_enable": True, "trt_engine_cache_path": str(folder)}
    return options


def _describe(tensor: Any) -> TensorInfo:
    element = tensor.type.removeprefix("tensor(").removesuffix(")")
    shape = tuple(size if isinstance(size, int) else -1 for size in tensor.shape)
    return TensorInfo(tensor.name, shape, DTYPES.get(element, element))
