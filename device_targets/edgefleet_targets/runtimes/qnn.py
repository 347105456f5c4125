"""Qualcomm's QNN provider, which is a plugin that a session of ONNX Runtime is given."""

from collections.abc import Mapping
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from edgefleet_common.errors import UnavailableError
from edgefleet_targets.runtimes import Setup, read_system_file

PROVIDER, PACKAGE = "QNNExecutionProvider", "onnxruntime-qnn"
SETUP = Setup(
    ("dev/fastrpc-cdsp", "dev/dma_heap/system"),
    f"If you accept Qualcomm's terms, install {PACKAGE}, as the installer's --accept-terms "
    "qualcomm does. It needs the board's FastRPC library, libcdsprpc.so.",
    may_idle=True,
)


def find_npu(root: Path) -> str:
    """Names the chip, if its compute DSP can be reached. The NPU is a part of that."""
    if not any(root.glob("dev/fastrpc-cdsp*")):
        return ""
    chip = read_system_file(root / "proc/device-tree/compatible").rpartition("qcom,")[2]
    return chip.partition("\0")[0] or "Hexagon"


def is_installed() -> bool:
    return find_spec("onnxruntime_qnn") is not None


def add_provider(session_options: Any, options: Mapping[str, str]) -> None:
    """Always names the NPU's back end, as QNN also has one for the CPU."""
    import onnxruntime as ort

    try:
        backend = _register()
    except Exception as error:  # Its native errors share no narrower base.
        raise UnavailableError(f"{PACKAGE} cannot start: {error}") from error
    devices = [it for it in ort.get_ep_devices() if it.ep_name == PROVIDER]
    if not devices:
        raise UnavailableError(f"{PACKAGE} finds no device.")
    npus = [it for it in devices if it.device.type == ort.OrtHardwareDeviceType.NPU]
    session_options.add_provider_for_devices(npus or devices, {**options, "backend_path": backend})


def with_cache(model: Path, session_options: Any, folder: Path) -> Path:
    """Returns the file to load: the compiled one, or else the model, which is then saved so."""
    compiled = folder / f"qnn-{version(PACKAGE)}.onnx"
    if compiled.exists():
        return compiled
    session_options.add_session_config_entry("ep.context_enable", "1")
    session_options.add_session_config_entry("ep.context_embed_mode", "1")
    session_options.add_session_config_entry("ep.context_file_path", str(compiled))
    return model


@cache  # A name can be registered only once.
def _register() -> str:
    import onnxruntime as ort
    import onnxruntime_qnn

    ort.register_execution_provider_library(PROVIDER, onnxruntime_qnn.get_library_path())
    return str(onnxruntime_qnn.get_qnn_htp_path())
