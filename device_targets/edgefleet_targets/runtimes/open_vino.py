"""OpenVINO, on the CPU, or Intel's NPU or graphics."""

from pathlib import Path
from typing import Any

from edgefleet_common.errors import ModelError, UnavailableError
from edgefleet_targets.runtimes import (
    LoadRequest,
    RuntimeInfo,
    Setup,
    device_with_driver,
    load_failure,
)
from edgefleet_targets.tensors import TensorInfo, Tensors

LIBRARY = "openvino"
# Devices are always named: AUTO may start on the CPU, or move to it, without a word.
DEVICES = {"cpu": "CPU", "npu": "NPU", "gpu": "GPU"}
PRECISIONS = {"INT8": "int8", "FP16": "fp16", "FP32": "fp32"}
SETUP = {
    "intel-npu": Setup(
        ("dev/accel/accel*",), "Install Edgefleet's extra openvino, and Intel's NPU driver."
    ),
    "intel-gpu": Setup(
        ("dev/dri/renderD*",),
        "Install Edgefleet's extra openvino, and Intel's OpenCL driver, intel-opencl-icd.",
        may_idle=True,
    ),
}


def accelerators(root: Path) -> dict[str, str]:
    return {
        "intel-npu": device_with_driver(root, "sys/class/accel/accel*/device", "intel_vpu"),
        "intel-gpu": device_with_driver(root, "sys/class/drm/renderD*/device", "i915", "xe"),
    }


def version() -> str:
    import openvino as ov

    return str(ov.get_version()).split("-")[0]


def probe() -> RuntimeInfo:
    import openvino as ov

    core = ov.Core()
    processors = {}
    for processor in DEVICES:
        if device := _find_device(core, processor):
            offered = core.get_property(device, "OPTIMIZATION_CAPABILITIES")
            processors[processor] = tuple(v for k, v in PRECISIONS.items() if k in offered)
    return RuntimeInfo(version(), processors)


def open_model(request: LoadRequest) -> "OpenVino":
    import openvino as ov

    core = ov.Core()
    if (device := _find_device(core, request.processor)) is None:
        raise UnavailableError(f"OpenVINO finds no {request.processor}. Check its driver.")
    return OpenVino(core, device, request)


class OpenVino:
    def __init__(self, core: Any, wanted: str, request: LoadRequest) -> None:
        try:
            model = core.compile_model(request.model, wanted, _config(request))
        except RuntimeError as error:
            raise load_failure("OpenVINO", request.model, error) from error
        used = model.get_property("EXECUTION_DEVICES")
        if not all(name.startswith(wanted) for name in ([used] if isinstance(used, str) else used)):
            raise UnavailableError(f"OpenVINO was asked for {wanted} and chose {used}.")
        self._request = model.create_infer_request()
        self.version = version()
        self.processor = request.processor
        self.inputs = tuple(map(_describe, model.inputs))
        self.outputs = tuple(map(_describe, model.outputs))

    def infer(self, inputs: Tensors) -> Tensors:
        try:
            values = self._request.infer(inputs, share_inputs=True).to_tuple()
        except RuntimeError as error:
            raise ModelError(f"OpenVINO failed to run the model: {error}") from error
        return {info.name: value for info, value in zip(self.outputs, values, strict=True)}


def _find_device(core: Any, processor: str) -> str | None:
    """GPUs may be numbered, and other makers' are listed too. A card goes before the chip's."""
    if processor == "cpu":  # Listing the others would start their drivers.
        return DEVICES[processor]
    found = [it for it in core.available_devices if it.partition(".")[0] == DEVICES.get(processor)]
    if processor == "gpu":
        names = {it: core.get_property(it, "FULL_DEVICE_NAME") for it in found}
        found = [it for it in found if "Intel" in names[it]]
        found.sort(key=lambda it: "(dGPU)" not in names[it])
    return next(iter(found), None)


def _config(request: LoadRequest) -> dict[str, Any]:
    config: dict[str, Any] = {"PERFORMANCE_HINT": "LATENCY"}
    if request.processor == "cpu":
        # Some processors default to bfloat16, and would not give the answers that were scored.
        config |= {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": request.threads}
    if request.cache:
        config["CACHE_DIR"] = str(request.cache / f"openvino-{version()}")
    return config | dict(request.options.get("config", {}))


def _describe(port: Any) -> TensorInfo:
    shape = tuple(size.get_length() if size.is_static else -1 for size in port.get_partial_shape())
    return TensorInfo(port.get_any_name(), shape, port.get_element_type().to_dtype().name)
