import pytest

from edgefleet_targets.profiles import builtin_targets
from tests.support.processes import OPERATOR, call, call_json


def test_the_list_holds_the_built_in_targets_and_the_users(tmp_path):
    (tmp_path / "a.toml").write_text('extends = "cpu"\nname = "mine"\ndescription = "[bold]Mine"')
    mine = {"EDGEFLEET_TARGETS": str(tmp_path)}
    listed = call_json(OPERATOR, "target", "list", env=mine)
    assert {target["name"] for target in listed} == {*builtin_targets(), "mine"}
    assert "[bold]Mine" in call(OPERATOR, "target", "list", env=mine).stdout


@pytest.mark.slow
def test_show_explains_the_limits():
    shown = call(OPERATOR, "target", "show", "jetson").stdout
    assert all(text in shown for text in ("tensorrt", "up to 17", "static", "onnx.QLinear*"))
    assert call_json(OPERATOR, "target", "show", "jetson")["limits"]["opset"] == 17
    assert "Did you mean arm-cpu?" in call(OPERATOR, "target", "show", "arm_cpu", status=2).stderr
