"""The doctor, with real runtimes and cameras. No accelerator is here, so each one found fails."""

import os
import re

import httpx
import pytest
from msgspec.structs import replace

from edgefleet_agent.commands import run_command
from edgefleet_agent.config import Config
from edgefleet_agent.doctor import checks, doctor
from edgefleet_agent.doctor.tiny_model_main import advice_for
from edgefleet_targets.capabilities import Capabilities, Hardware
from edgefleet_targets.runtimes import RuntimeInfo, setup_of
from tests.support.browser import barriers
from tests.support.processes import AGENT, call, call_json
from tests.support.rtsp import Camera
from tests.support.site import QUICK
from tests.support.waiting import eventually
from tests.support.workers import ThreadWorker

NULL_DEVICE = (0o20666, os.makedev(1, 3))
ONNX_RUNTIME = {"onnxruntime": RuntimeInfo("1.32.0", {"cpu": ("fp32",), "cuda": ("fp16",)})}


def by_name(results):
    return {it["name"]: (it["ok"], it["detail"]) for it in results}


@pytest.mark.slow
def test_a_running_agent_is_examined_and_its_page_shows_the_result(
    site, agent_process, visit, tmp_path
):
    with Camera((220, 20, 20)) as camera:
        sources = {"door": camera.url, "yard": "/dev/video-absent"}
        tables = [f"[cameras.{n}]\nsource = '{it}'\nmodel = 'm'\n" for n, it in sources.items()]
        (tmp_path / "agent.toml").write_text("".join(tables))
        options = ("--config", tmp_path / "agent.toml", "--state", agent_process.folder)
        agent_process.start(*options)
        found = by_name(call_json(AGENT, "doctor", *options, status=1)["checks"])
    runtimes = {f"runtime {it}" for it in ("litert", "onnxruntime", "openvino")}
    passed = {name for name, (ok, _) in found.items() if ok}
    assert passed == {"enrolment", "server", "disk", "sealing", "camera door", *runtimes}
    assert found["camera yard"][1].endswith("Plug it in, or correct its source.")

    shown = by_name(eventually(lambda: site.client.device("one")["checks"][4:]))
    assert shown == {"camera yard": found["camera yard"]}
    (page := visit()).goto("/devices/one")
    assert "Plug it in" in page.locator("#doctor li").first.text_content()
    assert barriers(page) == []
    assert "hunter2" not in str(found) + page.content()


@pytest.mark.slow
def test_with_no_agent_running_it_opens_the_cameras_itself(tmp_path):
    with Camera((220, 20, 20)) as camera:
        (tmp_path / "a.toml").write_text(f"[cameras.door]\nsource = '{camera.url}'\nmodel = 'm'")
        options = ("--config", tmp_path / "a.toml", "--state", tmp_path / "state")
        lines = call(AGENT, "doctor", *options, status=1).stdout.splitlines()
    assert [it.split()[1] for it in lines if it.startswith("FAILED")] == ["enrolment"]
    assert lines[-2].split() == ["ok", "camera", "door", "It", "gives", "frames."]
    assert lines[-1].split()[:2] == ["ok", "sealing"]
    assert lines[-1].endswith("It has no TPM 2.0.")


@pytest.mark.slow
def test_hardware_that_appears_late_is_noticed_and_given_its_artifact(site, tmp_path, monkeypatch):
    monkeypatch.setattr(doctor, "DEVICE_FILES", tmp_path)
    monkeypatch.setattr(doctor, "PROBE_SECONDS", 0)
    node, uvm = tmp_path / "nvidia0", tmp_path / "nvidia-uvm"

    def probe(_):
        accelerators = {"nvidia-gpu": "driver 550"} if node.exists() else {}
        hardware = replace(QUICK["probe"](None).hardware, accelerators=accelerators)
        return Capabilities(hardware, ONNX_RUNTIME)

    def launch(load, *more):
        """The CPU plays the GPU, once the driver's last module has loaded."""
        return ThreadWorker(replace(load, on_cpu=True) if uvm.exists() else load, *more)

    agent = site.add(probe=probe, launch=launch)
    site.deploy("1", targets=("cpu", "nvidia-gpu"))
    agent.device.doctor.run_once()
    assert (agent.status.serving.target, agent.device.doctor.results) == ("cpu", ())

    os.mknod(node, *NULL_DEVICE)
    agent.device.doctor.run_once()
    found = by_name(eventually(lambda: site.client.device("one")["checks"]))
    assert found["runtime onnxruntime"][0]
    assert "no cuda provider. Install onnxruntime-gpu" in found["accelerator nvidia-gpu"][1]
    eventually(lambda: "failed on cuda" in (agent.status.fallback or ""))
    os.mknod(uvm, *NULL_DEVICE)
    agent.device.doctor.run_once()
    eventually(lambda: agent.status.fallback is None)
    assert (agent.serves(), agent.status.serving.target) == ("1", "nvidia-gpu")

    asked = by_name(run_command(Config(state=str(agent.folder)), "doctor")["checks"])
    assert [name for name, (ok, _) in asked.items() if not ok] == ["accelerator nvidia-gpu"]
    login = {"Authorization": f"Bearer {site.token}"}
    page = httpx.get(f"{site.client.url}/devices/one", headers=login, trust_env=False)
    assert "Install onnxruntime-gpu" in page.text
    assert (
        doctor.Doctor(agent.folder, probe, 30, print, dict).results == agent.device.doctor.results
    )


def test_a_broker_that_lets_a_revoked_device_in_is_not_taken_for_the_server(site, monkeypatch):
    monkeypatch.setattr(checks, "check_hardware", lambda _: ())
    config = Config(state=str(site.add(heartbeat_seconds=900).folder))
    assert by_name(run_command(config, "doctor")["checks"])["server"][0]
    site.client.revoke_device("one")
    monkeypatch.setattr(doctor, "SETTLE_SECONDS", 0.5)
    ok, detail = by_name(run_command(config, "doctor")["checks"])["server"]
    assert (ok, "--revoked" in detail) == (False, True)


@pytest.mark.parametrize(
    ("module", "expected"),
    [
        ("import os; os.abort()", "It crashed."),
        ("raise ModuleNotFoundError(name='onnxruntime')", "onnxruntime is not installed."),
    ],
)
def test_a_jetsons_failures_lead_to_nvidias_build(tmp_path, monkeypatch, module, expected):
    (tmp_path / "onnxruntime.py").write_text(module)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    hardware = Hardware("aarch64", accelerators={"jetson": "tegra234", "nvidia-gpu": "integrated"})
    runtime = RuntimeInfo(problem="It is broken.", is_missing="installed" in expected)
    _, *results = checks.check_hardware(Capabilities(hardware, {"onnxruntime": runtime}))
    advice = setup_of("onnxruntime", "jetson", ()).advice
    assert [(it.ok, it.detail) for it in results] == [(False, f"{expected} {advice}")] * 2


@pytest.mark.parametrize(
    ("kind", "name", "runtime", "said"),
    [
        ("intel-gpu", "openvino", RuntimeInfo(is_missing=True), "idle accelerator.*opencl-icd"),
        ("rk3576", "rknn", RuntimeInfo(is_missing=True), "idle accelerator.*-terms rockchip"),
        ("rk3588", "rknn", RuntimeInfo("2.5.0", {"npu": ("int8",)}), "accelerator.*No model was"),
    ],
)
def test_an_accelerator_that_is_idle_or_untried_passes_and_says_so(kind, name, runtime, said):
    found = Capabilities(Hardware("aarch64", accelerators={kind: "here"}), {name: runtime})
    *others, result = checks.check_hardware(found)
    assert result.ok
    assert re.match(said, f"{result.name}: {result.detail}")
    assert "runtime rknn" not in [it.name for it in others]


def test_a_device_file_that_is_closed_to_the_agent_comes_first(tmp_path, monkeypatch):
    (node := tmp_path / "dev/dri/renderD128").parent.mkdir(parents=True)
    node.touch(0o600)
    setup = setup_of("onnxruntime", "jetson", ())
    assert advice_for(setup, tmp_path) == setup.advice
    monkeypatch.setattr(os, "access", lambda *_: False)  # Root may open anything.
    assert 'udev rule `KERNEL=="renderD128"' in advice_for(setup, tmp_path)
    node.chmod(0o660)
    os.chown(node, -1, os.getgid() or 44)
    assert "usermod -aG" in advice_for(setup, tmp_path)
