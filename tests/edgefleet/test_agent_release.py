import pytest

from edgefleet import InputError, pack_agent
from edgefleet_ota.release import read_manifests, read_release
from tests.support.agents import write_wheel
from tests.support.processes import OPERATOR, call_json

X86, ARM = "cp311-cp311-linux_x86_64", "cp310-cp310-manylinux_2_28_aarch64"


def test_each_platform_gets_the_wheels_that_suit_it(tmp_path):
    for name, tag in [
        ("edgefleet", X86),
        ("edgefleet", ARM),
        ("plain", "py3-none-any"),
        ("native", "cp39-abi3-manylinux2014_aarch64"),
    ]:
        write_wheel(tmp_path / "wheels", name, "2.0", {}, tag)
    out = tmp_path / "out"
    made = call_json(OPERATOR, "release", "pack-agent", tmp_path / "wheels", "--out", out)
    assert (made["name"], made["version"]) == ("edgefleet-agent", "2.0")
    assert {file.path for it in read_manifests(out).values() for file in it.files} == {
        *(f"cp310-aarch64/{name}.whl" for name in ("edgefleet", "native", "plain")),
        *(f"cp311-x86-64/{name}.whl" for name in ("edgefleet", "plain")),
    }
    with pytest.raises(InputError, match="not of a model"):
        read_release(out)
    with pytest.raises(InputError, match="is in use"):
        pack_agent([tmp_path / "wheels"], out)


@pytest.mark.parametrize(
    ("wheels", "words"),
    [
        ([("other", "1", X86)], "No wheel is Edgefleet's own"),
        ([("edgefleet", "1", X86), ("edgefleet", "2", ARM)], "these have 1 and 2"),
        ([("edgefleet", "1", "cp311-cp311-win_amd64")], "not for one CPython on Linux"),
        ([("edgefleet", "1!1", X86)], "The version 1!1 must be"),
        ([("edgefleet", "1", X86), ("other", "1", ARM)], "fits none of cp311-x86-64"),
        ([("edgefleet", "1", X86), ("a", "1", X86), ("a", "2", X86)], "2 wheels of a"),
        ([("edgefleet", "1", X86), ("onnxruntime-gpu", "1", X86)], "own runtime"),
        ([("edgefleet", "one", X86)], "not a sound wheel"),
    ],
)
def test_wrong_wheels_are_named_and_nothing_is_written(tmp_path, wheels, words):
    for name, version, tag in wheels:
        write_wheel(tmp_path, name, version, {}, tag)
    with pytest.raises(InputError, match=words):
        pack_agent([tmp_path], tmp_path / "out")
    assert not (tmp_path / "out").exists()
