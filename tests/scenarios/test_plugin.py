"""The example plugin, installed by pip, from a build to a device's answer."""

import json
import shutil
import sys

import pytest
import tomllib

from tests.builder.environments import ROOT, run
from tests.builder.models import write_spec
from tests.support.processes import AGENT, OPERATOR, AgentProcess, call, call_json

PLUGIN = ROOT / "examples/plugin"


@pytest.fixture
def with_plugin(tmp_path):
    """Variables under which a process has it, so that other tests do not."""
    copy = shutil.copytree(PLUGIN, tmp_path / "plugin")
    run(
        sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "packages", copy
    )
    return {"PYTHONPATH": str(tmp_path / "packages"), "EDGEFLEET_CACHE": str(tmp_path / "cache")}


def test_a_decoder_a_runtime_and_a_back_end_come_from_another_package(
    with_plugin, site, daemons, test_data, tmp_path
):
    spec = write_spec(
        tmp_path / "model.toml",
        **tomllib.loads((PLUGIN / "nanodet.toml").read_text())
        | {"name": "test", "source": str(test_data / "models/nanodet_m_320.onnx")},
        labels=str(test_data / "coco/classes.txt"),
        data={"evaluation": str(test_data / "coco/instances.json")},
    )
    build = ["build", spec, "--target", PLUGIN / "opencv.toml", "--out", tmp_path / "out"]
    assert "no decoder 'nanodet'" in call(OPERATOR, *build, status=2).stderr
    report = call_json(OPERATOR, *build, env=with_plugin)
    assert report["reference"]["score"] > 20
    assert abs(report["artifacts"][0]["drop"]) < 0.1
    manifest = json.loads((tmp_path / "out/opencv/manifest.json").read_text())
    assert manifest["tools"]["edgefleet-example"] == "1.0.0"

    token, state = site.client.create_token()["token"], tmp_path / "device"
    call(AGENT, "enroll", token, "--name", "one", "--state", state, env=with_plugin)
    agent = daemons(AgentProcess(state, with_plugin)).start()
    site.await_online("one")
    site.client.publish(tmp_path / "out")
    site.enrol("without")
    rollout = site.roll_out("1.0.0", model="test")
    assert (rollout["state"], rollout["counts"]) == ("completed", {"updated": 1, "skipped": 1})
    assert "needs the plugin with decoder:nanodet" in site.member(rollout, "without")["reason"]
    assert "on opencv" in call(AGENT, "status", "--state", state, env=with_plugin).stdout
    giraffes = (test_data / "coco/images/000000000025.jpg").read_bytes()
    assert agent.post(giraffes, "test").json()["predictions"][0]["label"] == "giraffe"
