"""Rockchip's RKNN runtime, on the NPU. It has no way to run a model on the CPU.

It reports failure by what it returns, and says nothing of a model's tensors. So the builder writes
a `Signature` beside each model. NumPy is imported on use, as the agent's main process looks here.
"""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec

from edgefleet_common.errors import ModelError, UnavailableError
from edgefleet_targets.runtimes import LoadRequest, RuntimeInfo, Setup, read_system_file
from edgefleet_targets.tensors import TensorInfo, Tensors

LIBRARY, PACKAGE = "rknnlite.api", "rknn-toolkit-lite2"
ROOT = Path("/")
NATIVE_LIBRARY = "usr/lib/librknnrt.so"  # The package looks for it there, and does not bring it.
# The chip to compile for, by the number in a board's device tree.
CHIPS = {
    "3588": "rk3588",
    "3582": "rk3588",
    "3576": "rk3576",
    "3568": "rk3566",
    "3566": "rk3566",
    "3562": "rk3562",
}
ADVICE = (
    f"If you accept Rockchip's terms, install {PACKAGE}, as the installer's --accept-terms "
    f"rockchip does. Copy /{NATIVE_LIBRARY} of the same version from "
    "github.com/airockchip/rknn-toolkit2."
)
SETUP = dict.fromkeys(
    CHIPS.values(), Setup(("dev/rknpu", "dev/dri/renderD*"), ADVICE, may_idle=True)
)


class Signature(msgspec.Struct, frozen=True):
    """What a compiled model is for, takes and gives. Every input is FP32."""

    chip: str
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]


def signature_file(model: Path) -> Path:
    return model.with_suffix(".json")


def accelerators(root: Path) -> dict[str, str]:
    """Finds the NPU only under Rockchip's own driver. RKNN cannot use mainline Linux's."""
    board = re.search(r"rockchip,rk(\d{4})", read_system_file(root / "proc/device-tree/compatible"))
    has_driver = any(root.glob("sys/bus/platform/drivers/RKNPU/*.npu"))
    if not (board and board[1] in CHIPS and has_driver):
        return {}
    return {CHIPS[board[1]]: f"NPU of an RK{board[1]}"}


def probe() -> RuntimeInfo:
    if not (ROOT / NATIVE_LIBRARY).exists():
        return RuntimeInfo(problem=f"rknn lacks its native library. {ADVICE}")
    return RuntimeInfo(version(PACKAGE), {"npu": ("int8", "fp16")})


def open_model(request: LoadRequest) -> "Rknn":
    import numpy as np
    from rknnlite.api import RKNNLite

    if problem := probe().problem:
        raise UnavailableError(problem)
    if request.processor != "npu":
        raise UnavailableError(f"RKNN cannot use a {request.processor}, only Rockchip's NPU.")
    try:
        signature = msgspec.json.decode(signature_file(request.model).read_bytes(), type=Signature)
    except (OSError, msgspec.MsgspecError) as error:
        raise ModelError(f"{request.model.name} has no readable signature: {error}") from error
    if signature.chip not in (found := accelerators(ROOT)):
        present = next(iter(found.values()), "no such NPU")
        raise UnavailableError(f"It was compiled for {signature.chip}. This board has: {present}.")
    engine = RKNNLite()
    if engine.load_rknn(str(request.model)) != 0:
        raise ModelError(f"RKNN cannot load {request.model.name}.")
    if engine.init_runtime(core_mask=request.options.get("core_mask", engine.NPU_CORE_AUTO)) != 0:
        raise UnavailableError("RKNN cannot start the model on the NPU. Check its driver.")
    model = Rknn(signature, partial(engine.inference, data_type="float32"), version(PACKAGE))
    # A driver that is too old may take a model, and fail only when it runs.
    model.infer({it.name: np.zeros(it.shape, it.dtype) for it in signature.inputs})
    return model


class Rknn:
    """A model behind RKNN's `inference`, which is the NPU's or its simulator's."""

    processor = "npu"

    def __init__(
        self, signature: Signature, run: Callable[[list[Any]], Sequence[Any] | None], version: str
    ) -> None:
        self.inputs, self.outputs, self.version = signature.inputs, signature.outputs, version
        self._run = run

    def infer(self, inputs: Tensors) -> Tensors:
        values = self._run([_as_rknn_takes(it, inputs) for it in self.inputs])
        if values is None:
            raise ModelError("RKNN failed to run the model.")
        if [it.size for it in values] != [math.prod(it.shape) for it in self.outputs]:
            raise ModelError("RKNN gave outputs of other sizes than the model's.")
        pairs = zip(self.outputs, values, strict=True)
        return {it.name: value.reshape(it.shape).astype(it.dtype) for it, value in pairs}


def _as_rknn_takes(info: TensorInfo, inputs: Tensors) -> Any:
    """RKNN reads every input of four axes as channels last, and trusts its size."""
    import numpy as np

    if (value := inputs.get(info.name)) is None or value.shape != info.shape:
        raise ModelError(f"The model needs the input {info}.")
    moved = value.transpose(0, 2, 3, 1) if value.ndim == 4 else value
    return np.ascontiguousarray(moved, np.float32)
