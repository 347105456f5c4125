"""Knows a board by its files, and chooses its runtime."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from edgefleet_server.installer.board.system import (
    read_text,
    say,
)

# The builds of ONNX Runtime that can use each kind of board, best first.
GPU_BUILDS = {
    "jetpack-6": ("onnxruntime-gpu",),
    "nvidia": ("onnxruntime-gpu",),
    "amd": ("onnxruntime-migraphx", "onnxruntime-rocm"),
}
# The large wheels that only an extra needs.
EXTRAS = {"onnxruntime": "onnxruntime", "openvino": "openvino", "litert": "ai-edge-litert"}
# By kind of board: its NPU's runtime, and the terms that its owner must first accept.
PROPRIETARY = {
    "rockchip": (
        "rknn-toolkit-lite2",
        "https://github.com/airockchip/rknn-toolkit2/blob/master/LICENSE",
    ),
    "qualcomm": (
        "onnxruntime-qnn",
        "Qualcomm's AI Stack License, which comes with its AI Runtime SDK",
    ),
}


class Plan(NamedTuple):
    """How a board gets its runtime."""

    extras: tuple[str, ...] = ()
    gpu_wheel: str | None = None  # A build of ONNX Runtime, from the server.
    system_packages: bool = False
    numpy: str = "numpy"


def board_kind(root: Path) -> str:
    release, chip = (
        read_text(root / "etc/nv_tegra_release"),
        read_text(root / "proc/device-tree/compatible"),
    )
    drivers = {it.resolve().name for it in root.glob("sys/class/accel/accel*/device/driver")}
    kinds = {
        "jetpack-6": release.startswith("# R36"),
        "nvidia": release or "tegra" in chip or (root / "proc/driver/nvidia/version").exists(),
        "imx93": "fsl,imx93" in chip or (root / "dev/ethosu0").exists(),
        "intel-npu": "intel_vpu" in drivers,
        "amd": (root / "dev/kfd").exists(),
        "intel-gpu": any(root.glob("etc/OpenCL/vendors/intel*.icd")),  # Its driver is installed.
        "rockchip": any(root.glob("sys/bus/platform/drivers/RKNPU/*.npu")),
        "qualcomm": any(root.glob("dev/fastrpc-cdsp*")),
    }
    return next((kind for kind, is_it in kinds.items() if is_it), "cpu")


def choose_runtime(
    kind: str, offered: Collection[str], system: Collection[str], installed: Collection[str]
) -> Plan:
    """Chooses by the names of the packages on the server, in the system and in HOME."""
    if kind == "imx93":  # Only the image's own runtime matches its delegate.
        return Plan(system_packages=True)
    builds = GPU_BUILDS.get(kind, ())
    numpy = (
        "numpy<2" if kind == "jetpack-6" else "numpy"
    )  # Its builds need that, and do not say so.
    extras = ("openvino",) if kind in ("intel-npu", "intel-gpu") else ()
    if wheel := next((it for it in builds if it in offered), None):
        return Plan(gpu_wheel=wheel, numpy=numpy)
    # The extra would overwrite another build. Qualcomm's package is a plugin, and needs the extra.
    if any(it.startswith("onnxruntime-") and it != "onnxruntime-qnn" for it in installed):
        return Plan(extras, numpy=numpy)
    if any(it in system for it in builds):
        return Plan(system_packages=True, numpy=numpy)
    return Plan((*extras, "onnxruntime"))


def choose_proprietary(
    kind: str, accepted: Collection[str], installed: Collection[str]
) -> list[str]:
    """The packages whose terms were accepted. An image may be for another kind of board."""
    if kind in PROPRIETARY and kind not in accepted and PROPRIETARY[kind][0] not in installed:
        package, terms = PROPRIETARY[kind]
        say(
            f"This board's NPU stays idle without {package}, which has terms of its own: {terms}. "
            f"If you accept them, run the line again with --accept-terms {kind}."
        )
    return [package for maker, (package, _) in PROPRIETARY.items() if maker in accepted]
