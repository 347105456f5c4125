"""Boards are stood in for by the files that their kernels show."""

import subprocess
import sys

import pytest

from edgefleet_targets.privacy import SWITCHES
from edgefleet_targets.probe import probe, runtimes
from edgefleet_targets.probe.hardware import probe_hardware
from edgefleet_targets.runtimes import BUILTIN

JETSON = {
    "proc/cpuinfo": "processor\t: 0\nFeatures\t: fp asimd aes asimddp\n",
    "proc/device-tree/compatible": "nvidia,p3767-0005\0nvidia,tegra234\0",
    "sys/firmware/devicetree/base/model": "NVIDIA Jetson Orin Nano\0",
    "etc/nv_tegra_release": "# R36 (release), REVISION: 4.3, GCID: 1, BOARD: generic\n",
    "proc/driver/nvidia/version": "NVRM version: NVIDIA UNIX Open Kernel Module 540.4.0",
}


def machine(root, files, drivers=()):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    for device, driver in drivers:
        (root / device / "driver").symlink_to(f"../../bus/pci/drivers/{driver}")
    return probe_hardware(root)


def test_a_jetson_is_known_by_its_chip_and_is_no_graphics_card(tmp_path):
    found = machine(tmp_path, JETSON)
    assert found.accelerators == {"jetson": "tegra234 L4T 36.4.3"}
    assert (found.cpu_model, found.cpu_features) == (
        "NVIDIA Jetson Orin Nano",
        ("asimd", "asimddp"),
    )


@pytest.mark.parametrize(
    ("files", "driver", "expected"),
    [
        ({}, None, []),
        ({"dev/ethosu0": ""}, None, ["ethos-u"]),
        ({"proc/driver/nvidia/version": "Kernel Module  550.54.14"}, None, ["nvidia-gpu"]),
        ({"sys/class/accel/accel0/device/device": "0x7d1d"}, "intel_vpu", ["intel-npu"]),
        ({"sys/class/accel/accel0/device/device": "0x1502"}, "amdxdna", []),
        (
            {"sys/class/drm/renderD128/device/device": "0x744c", "dev/kfd": ""},
            "amdgpu",
            ["amd-gpu"],
        ),
        ({"sys/class/drm/renderD128/device/device": "0x744c"}, "amdgpu", []),
    ],
)
def test_an_accelerator_is_known_by_its_driver(tmp_path, files, driver, expected):
    drivers = [(next(iter(files)).removesuffix("/device"), driver)] if driver else []
    assert list(machine(tmp_path, files, drivers).accelerators) == expected


def test_this_machine_offers_each_runtime_on_its_cpu():
    found = probe()
    assert found.hardware.memory_bytes > 10**8
    assert all("int8" in found.runtimes[name].processors["cpu"] for name in BUILTIN)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        ("import os; os.abort()", "crashed"),
        ("raise ImportError('libcuda.so.1')", "libcuda.so.1"),
        ("import time; time.sleep(60)", "did not start"),
    ],
)
def test_a_broken_runtime_is_reported_and_harms_no_one(tmp_path, monkeypatch, module, message):
    (tmp_path / "onnxruntime.py").write_text(module)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    if "sleep" in module:
        monkeypatch.setattr(runtimes, "TIMEOUT_SECONDS", 1)
    info = runtimes.probe_runtime("onnxruntime")
    assert info.version is None
    assert message in info.problem


@pytest.mark.parametrize(
    "start",
    [
        "from edgefleet_targets.runtimes import load_adapter; load_adapter('openvino')",
        "from edgefleet_builder import build; import edgefleet_builder.backends.open_vino;"
        "import edgefleet_builder.backends.lite_rt",
    ],
)
def test_usage_reports_are_off_before_any_vendors_library_is_imported(start):
    watch = f"""
import os, sys
seen = []
def hook(event, arguments):
    if event == "import" and arguments[0] in ("onnxruntime", "openvino", "nncf"):
        seen.append(all(map(os.environ.get, {list(SWITCHES)})))
sys.addaudithook(hook)
{start}
print(set(seen))
"""
    done = subprocess.run([sys.executable, "-c", watch], env={}, capture_output=True, text=True)
    assert done.stdout.strip() == "{True}", done.stderr
