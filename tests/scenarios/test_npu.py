"""A fleet of RK3588s, with real agents and commands. Only Rockchip's two packages are faked."""

import io

import pytest
from PIL import Image

from edgefleet_builder import build
from edgefleet_builder.backends.rockchip import toolkit
from tests.builder import models
from tests.compatibility.test_first_agent import install_first
from tests.support.processes import AGENT, OPERATOR, AgentProcess, call, call_json
from tests.support.vendors.rk3588 import board_variables, toolkit_python
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


def label(agent):
    """The answer to a picture of the first class, or else the status."""
    Image.fromarray(models.picture(200)).save(file := io.BytesIO(), "PNG")
    reply = agent.post(file.getvalue(), "test")
    return reply.json()["predictions"][0]["label"] if reply.is_success else reply.status_code


def test_the_npu_serves_and_the_cpu_takes_over(site, daemons, require, tmp_path, monkeypatch):
    board, agents = board_variables(tmp_path / "board"), {}
    first = [install_first(require, tmp_path)[0] / "bin/edgefleet-agent"]
    for name, program in (("new", AGENT), ("old", first)):
        token, state = site.client.create_token()["token"], tmp_path / name
        call(program, "enroll", token, "--name", name, "--state", state, env=board)
        agents[name] = daemons(AgentProcess(state, board, program=program)).start()
        site.await_online(name)

    def serving(name):
        (model,) = site.client.device(name)["models"].values()
        return model["version"], model["target"], model["processor"]

    # Nobody has accepted the toolkit's terms, so the boards get the model for their CPU.
    monkeypatch.delenv(toolkit.ACCEPTANCE, raising=False)
    monkeypatch.setenv("EDGEFLEET_CACHE", str(tmp_path / "cache"))
    login = {"EDGEFLEET_URL": site.client.url, "EDGEFLEET_TOKEN": site.token}
    spec = models.classifier_project(tmp_path, name="test", version="1")
    at_once = ("--soak", "0s", "--min-samples", 0, "--wait")
    said = call(OPERATOR, "deploy", spec, *at_once, env=login).stderr
    assert "EDGEFLEET_ACCEPT_TERMS=rockchip" in said
    assert "Building for arm-cpu, without rockchip-npu." in said
    eventually(lambda: serving("new") == ("1", "arm-cpu", "cpu"))

    monkeypatch.setattr(toolkit, "environment", lambda: toolkit_python(tmp_path))
    spec = models.classifier_project(tmp_path, name="test", version="2")
    assert build(spec, ["rockchip-npu", "arm-cpu"], tmp_path / "2").passed
    site.client.publish(tmp_path / "2")
    assert site.roll_out("2", model="test")["state"] == "completed"
    eventually(lambda: serving("new") == ("2", "rockchip-npu", "npu"))
    eventually(lambda: serving("old") == ("2", "arm-cpu", "cpu"))
    assert [label(it) for it in agents.values()] == [models.LABELS[0]] * 2
    checks = call_json(AGENT, "doctor", "--state", tmp_path / "new", env=board)["checks"]
    assert "No model was tried" in {it["name"]: it for it in checks}["accelerator rk3588"]["detail"]

    (tmp_path / "board/broken").touch()
    assert label(agents["new"]) == models.LABELS[0]
    eventually(lambda: serving("new") == ("2", "rockchip-npu", "cpu"))
    assert label(agents["new"]) == models.LABELS[0]
    shown = call(OPERATOR, "device", "show", "new", env=login).stdout
    assert "RKNN failed to run the model" in " ".join(shown.split())
