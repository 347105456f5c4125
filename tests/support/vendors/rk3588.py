"""Makes processes take this machine for an RK3588, whose runtime is the fake in this folder."""

import sys
from pathlib import Path

from edgefleet_targets.runtimes import rknn

VENDORS = Path(__file__).parent
_STARTUP = """
import pathlib, platform, sys
sys.modules |= dict.fromkeys(["ai_edge_litert", "openvino"])  # As the installer leaves it.
platform.machine = lambda: "aarch64"
try:
    from edgefleet_targets.runtimes import rknn
except ImportError:  # Edgefleet 0.1.0
    pass
else:
    rknn.ROOT = pathlib.Path(__file__).parent
    rknn.accelerators = lambda _, real=rknn.accelerators: real(rknn.ROOT)
"""


def lay_out(root, compatible, driver="RKNPU"):
    for name in ("proc/device-tree/compatible", rknn.NATIVE_LIBRARY):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"maker,board\0rockchip,{compatible}\0")
    (root / f"sys/bus/platform/drivers/{driver}/fdab0000.npu").mkdir(parents=True, exist_ok=True)
    return root


def board_variables(root):
    """Its NPU fails while the file `root/broken` exists."""
    (lay_out(root, "rk3588") / "sitecustomize.py").write_text(_STARTUP)
    (about := root / "rknn_toolkit_lite2-2.5.0.dist-info").mkdir()
    (about / "METADATA").write_text(f"Name: {rknn.PACKAGE}\nVersion: 2.5.0\n")
    return {"PYTHONPATH": f"{root}:{VENDORS}", "FAKE_NPU_BROKEN": str(root / "broken")}


def toolkit_python(folder):
    """A Python that has the fake toolkit. It drops the option -I, which would hide that."""
    (script := folder / "python").write_text(
        f'#!/bin/sh\nshift\nPYTHONPATH={VENDORS} exec {sys.executable} "$@"'
    )
    script.chmod(0o755)
    return script
