"""Reads the processor, memory and accelerators from Linux, without any vendor's library."""

import os
import platform
import re
from pathlib import Path

import psutil

from edgefleet_targets.capabilities import Hardware

# The features that bear on inference. The full list would cost a kilobyte in every greeting.
FEATURES = frozenset(
    {"avx2", "fma", "f16c", "avx512f", "avx512_vnni", "avx_vnni", "avx512_bf16", "amx_int8"}
    | {"asimd", "asimdhp", "asimddp", "i8mm", "bf16", "sve", "sve2"}
)


def probe_hardware(root: Path = Path("/")) -> Hardware:
    cpu = dict(re.findall(r"^(.+?)[ \t]*:[ \t]*(.*)$", _read(root / "proc/cpuinfo"), re.MULTILINE))
    flags = cpu.get("flags", cpu.get("Features", "")).split()
    board = _read(root / "sys/firmware/devicetree/base/model")
    found = {
        "jetson": _jetson(root),
        "intel-npu": _driven_by(root, "sys/class/accel/accel*/device", "intel_vpu"),
        "ethos-u": "/dev/ethosu0" if (root / "dev/ethosu0").exists() else "",
        "nvidia-gpu": "" if _jetson(root) else _nvidia_gpu(root),
        "amd-gpu": _amd_gpu(root),
    }
    return Hardware(
        architecture=platform.machine(),
        cpu_model=board or cpu.get("model name", ""),
        cpu_features=tuple(sorted(FEATURES.intersection(flags))),
        cores=len(os.sched_getaffinity(0)),
        memory_bytes=psutil.virtual_memory().total,
        accelerators={kind: detail for kind, detail in found.items() if detail},
    )


def _jetson(root: Path) -> str:
    """The chip and the L4T release. A container may hide either."""
    chip = re.search(r"tegra\d+", _read(root / "proc/device-tree/compatible"))
    l4t = re.match(r"# R(\d+).*?REVISION: ([\d.]+)", _read(root / "etc/nv_tegra_release"))
    return " ".join(filter(None, [chip and chip[0], l4t and f"L4T {l4t[1]}.{l4t[2]}"]))


def _nvidia_gpu(root: Path) -> str:
    driver = re.search(r"\d+\.\d+(\.\d+)?", _read(root / "proc/driver/nvidia/version"))
    return f"driver {driver[0]}" if driver else ""


def _amd_gpu(root: Path) -> str:
    """Only with ROCm's compute node: the same driver also runs plain displays."""
    compute = (root / "dev/kfd").exists()
    return _driven_by(root, "sys/class/drm/renderD*/device", "amdgpu") if compute else ""


def _driven_by(root: Path, pattern: str, driver: str) -> str:
    for device in sorted(root.glob(pattern)):
        if (device / "driver").resolve().name == driver:
            return f"PCI device {_read(device / 'device')}"
    return ""


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip("\0\n")
    except OSError:
        return ""
