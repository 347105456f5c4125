"""Boards are stood in for by the files that their kernels show."""

import subprocess
import sys

import msgspec
import pytest
from msgspec.structs import replace

from edgefleet.fleet_targets import choose_targets
from edgefleet_targets.capabilities import Capabilities, Hardware
from edgefleet_targets.privacy import SWITCHES
from edgefleet_targets.probe import missing_hardware, probe, probe_adapter, probe_cpu, report
from edgefleet_targets.profiles import Needs, find_target
from edgefleet_targets.runtimes import BUILTIN, RuntimeInfo, find_accelerators
from tests.builder.environments import side
from tests.support.plugins import register_plugin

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
    found = {kind: it for name in BUILTIN for kind, it in find_accelerators(name, root).items()}
    return replace(probe_cpu(root), accelerators=found)


def test_a_jetson_is_known_by_its_chip(tmp_path):
    found = machine(tmp_path, JETSON)
    assert found.accelerators == {"jetson": "tegra234 L4T 36.4.3", "nvidia-gpu": "integrated"}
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
        ({"sys/class/drm/renderD128/device/device": "0x46d1"}, "i915", ["intel-gpu"]),
        ({"sys/class/drm/renderD129/device/device": "0xe20b"}, "xe", ["intel-gpu"]),
        ({"dev/fastrpc-cdsp": ""}, None, ["qualcomm-npu"]),
        ({"dev/fastrpc-adsp": ""}, None, []),
    ],
)
def test_an_accelerator_is_known_by_its_driver(tmp_path, files, driver, expected):
    drivers = [(next(iter(files)).removesuffix("/device"), driver)] if driver else []
    assert list(machine(tmp_path, files, drivers).accelerators) == expected


def test_a_jetson_with_cuda_but_no_tensorrt_still_has_a_gpu_target(tmp_path):
    hardware = replace(machine(tmp_path, JETSON), architecture="aarch64")
    runtime = RuntimeInfo("1.32.0", {"cpu": ("fp32",), "cuda": ("fp16",)})
    found = msgspec.to_builtins(Capabilities(hardware, {"onnxruntime": runtime}))
    assert choose_targets([{"capabilities": found}], None) == ["nvidia-gpu"]


@pytest.mark.parametrize(
    ("gpu", "target"), [(("int8", "fp16"), "intel-gpu"), (("fp16",), "intel-cpu")]
)
def test_a_gpu_without_int8_is_not_built_for(gpu, target):
    hardware = Hardware("x86_64", accelerators={"intel-gpu": "PCI device 0x46d1"})
    runtime = RuntimeInfo("2026.5", {"cpu": ("int8", "fp32"), "gpu": gpu})
    found = msgspec.to_builtins(Capabilities(hardware, {"openvino": runtime}))
    assert choose_targets([{"capabilities": found}], None) == [target]


def test_a_jetson_with_no_runtime_is_found_and_sent_to_nvidias_build(tmp_path, monkeypatch, capsys):
    machine(tmp_path, JETSON)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.delitem(sys.modules, BUILTIN["onnxruntime"])
    monkeypatch.setattr("edgefleet_targets.probe.ROOT", tmp_path)
    report("onnxruntime")
    last = capsys.readouterr().out.splitlines()[-1]
    assert ("tegra234" in last, "Jetson AI Lab" in last, "extra" in last) == (True, True, False)


@pytest.mark.parametrize(
    ("name", "package"), [("onnxruntime", "onnxruntime"), ("litert", "tflite_runtime")]
)
def test_a_real_build_for_numpy_1_says_so(require, tmp_path, monkeypatch, name, package):
    (old,) = side(require, "old-runtimes").glob(f"lib/*/site-packages/{package}")
    (tmp_path / package).symlink_to(old)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['ai_edge_litert'] = None")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    info = probe_adapter(name).runtime
    assert (info.version, info.is_missing) == (None, False)
    assert "Install 'numpy<2'" in info.problem


@pytest.mark.slow
def test_a_plugins_adapter_adds_its_own_hardware_even_if_its_runtime_crashes(tmp_path, monkeypatch):
    (tmp_path / "chip.py").write_text(
        "import os\ndef accelerators(root): return {'chip': 'rev 2', 'absent': ''}\n"
        "probe = os.abort"
    )
    register_plugin(tmp_path, "edgefleet.runtimes", chip="chip")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    found = probe()
    assert found.hardware.accelerators["chip"] == "rev 2"
    assert "crashed" in found.runtimes["chip"].problem
    needing = [
        replace(find_target("cpu"), needs=Needs(accelerator=it)) for it in ("chip", "absent")
    ]
    assert list(map(missing_hardware, needing)) == [None, "needs the accelerator absent"]


@pytest.mark.slow
def test_this_machine_offers_each_runtime_on_its_cpu():
    found = probe()
    assert found.hardware.memory_bytes > 10**8
    assert BUILTIN.keys() - found.runtimes.keys() == {"rknn"}
    assert all("int8" in found.runtimes[it].processors["cpu"] for it in BUILTIN.keys() - {"rknn"})


@pytest.mark.parametrize(
    ("module", "message"),
    [
        ("import os; os.abort()", "crashed"),
        ("raise ImportError('libcuda.so.1')", "libcuda.so.1"),
        ("raise ImportError", "numpy<2"),  # As JetPack 6's build does beside NumPy 2.
        ("import time; time.sleep(60)", "did not start"),
    ],
)
def test_a_broken_runtime_is_reported_and_harms_no_one(tmp_path, monkeypatch, module, message):
    (tmp_path / "onnxruntime.py").write_text(module)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    if "sleep" in module:
        monkeypatch.setattr("edgefleet_targets.probe.TIMEOUT_SECONDS", 1)
    info = probe_adapter("onnxruntime").runtime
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
@pytest.mark.slow
def test_usage_reports_are_off_before_any_vendors_library_is_imported(start):
    watch = f"""
import os, sys
seen = []
def hook(event, arguments):
    if event == "import" and arguments[0].split(".")[0] in ("onnxruntime", "openvino", "nncf"):
        seen.append(all(map(os.environ.get, {list(SWITCHES)})))
sys.addaudithook(hook)
{start}
print(set(seen))
"""
    done = subprocess.run([sys.executable, "-c", watch], env={}, capture_output=True, text=True)
    assert done.stdout.strip() == "{True}", done.stderr
