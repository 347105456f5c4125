import re
from pathlib import Path

import pytest

from edgefleet_builder.backends import BUILTIN as BACKENDS
from edgefleet_common.errors import InputError
from edgefleet_targets.capabilities import Capabilities, Hardware, why_unsuitable
from edgefleet_targets.profiles import builtin_targets, find_target
from edgefleet_targets.runtimes import BUILTIN as RUNTIMES
from edgefleet_targets.runtimes import RuntimeInfo

CPU = {"cpu": ("int8", "fp32")}
ORT = {"onnxruntime": RuntimeInfo("1.20.0", CPU)}
PC = Hardware("x86_64", cpu_features=("avx2",))
ORIN = Hardware("aarch64", accelerators={"jetson": "tegra234"})


def test_every_profile_names_real_parts_and_states_its_limits():
    assert len(builtin_targets()) == 16
    for target in builtin_targets().values():
        assert target.runtime in RUNTIMES
        assert target.backend in BACKENDS
        assert target.limits.operators != ("*",)
        assert target.limits.memory_mb or target.name == "cpu"
        if target.runtime == "onnxruntime":
            assert all(
                [target.limits.opset, target.limits.ir_version, target.needs.runtime_version]
            )


@pytest.mark.parametrize(
    ("device", "suitable"),
    [
        (Capabilities(PC, ORT), {"cpu", "x86-cpu"}),
        (Capabilities(Hardware("x86_64"), ORT), {"cpu"}),
        (Capabilities(PC, {"onnxruntime": RuntimeInfo("1.15.1", CPU)}), set()),
        (Capabilities(PC, {"openvino": RuntimeInfo("2026.5", CPU)}), {"intel-cpu"}),
        (Capabilities(ORIN, ORT), {"cpu", "arm-cpu"}),
        (
            Capabilities(ORIN, {"onnxruntime": RuntimeInfo("1.20+l4t", CPU | {"tensorrt": ()})}),
            {"cpu", "arm-cpu", "jetson"},
        ),
        (Capabilities(Hardware("aarch64"), {"litert": RuntimeInfo("2.14.0", CPU)}), {"arm-litert"}),
        (Capabilities(PC, ORT, stand_in="jetson"), {"cpu", "jetson"}),
    ],
)
def test_a_device_suits_only_what_its_hardware_and_runtimes_can_run(device, suitable):
    assert {n for n, t in builtin_targets().items() if not why_unsuitable(t, device)} == suitable


def test_the_manuals_board_is_found_by_path_or_by_name(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/targets.md").read_text()
    (path := tmp_path / "pi5.toml").write_text(re.search(r"```toml\n(.*?)```", manual, re.S)[1])
    board = find_target(str(path))
    assert (board.name, board.needs.cpu_features) == ("pi5", ("asimddp",))
    assert (board.needs.architectures, board.limits.opset) == (("aarch64",), 19)
    monkeypatch.setenv("EDGEFLEET_TARGETS", str(tmp_path))
    assert find_target("pi5") == board


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('extends = "arm"', "no target named 'arm'"),
        ('extends = "cpu"\n[limits]\nopsets = 3', "limits.opsets. Did you mean opset?"),
        ('extends = "cpu"\nname = "../x"', "name"),
        ('extends = "cpu"\nformat = 2', "Upgrade"),
        ('extends = "cpu"\nprecisions = ["int4"]', "precisions"),
        ('extends = "cpu"\nprecisions = []', "precisions"),
        ('name = "x"', "Missing"),
    ],
)
def test_a_wrong_profile_names_the_cause(tmp_path, text, message):
    (path := tmp_path / "board.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        find_target(str(path))
