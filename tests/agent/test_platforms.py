"""The base install on the oldest and newest Pythons, and a whole agent on emulated ARM."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest

from edgefleet import pack_agent
from tests.builder.devices import arm_python
from tests.support.checkout import copy_checkout
from tests.support.marks import slow
from tests.support.processes import AgentProcess, call, call_json
from tests.support.releases import picture

HEAVY = ("fastapi", "sqlmodel", "pydantic", "onnx", "cv2", "httpx", "typer", "av")


def _enrol_update_and_answer(site, agent, program, env=None):
    token = site.client.create_token()["token"]
    call(
        program, "enroll", token, "--name", "one", "--state", agent.folder, env=env, cwd=site.folder
    )
    agent.start(seconds=300)
    for version in "12":
        site.publish(version, ballast=50_000)
        started = site.start_rollout(version)
        ended = site.client.wait_for_rollout(started["id"], timeout_seconds=300)
        assert ended["state"] == "completed", agent.log
    assert ended["devices"][0]["bytes_received"] < 20_000
    answer = agent.post(picture("blue", (640, 480), "JPEG")).json()
    assert (answer["version"], answer["predictions"][0]["label"]) == ("2", "blue")
    assert "edgefleet_agent_requests_total" in agent.http.get(f"{agent.url}/metrics").text


@pytest.mark.parametrize(("version", "numpy"), [("3.10", "numpy<2"), slow("3.13", "numpy>=2")])
def test_the_base_install(require, site, tmp_path, daemons, monkeypatch, version, numpy):
    python = shutil.which(f"python{version}")
    require(
        python and not subprocess.run([python, "-V"], capture_output=True).returncode,
        f"Python {version}",
    )
    call([python, "-m", "venv", "--without-pip", tmp_path / "env"])
    pip, there = [sys.executable, "-m", "uv", "pip"], ("--python", tmp_path / "env/bin/python")
    call(pip, "install", *there, copy_checkout(tmp_path / "source"), numpy)
    installed = call(pip, "freeze", *there).stdout.lower().split()
    assert any(it.startswith("tuf==") for it in installed)
    assert not {line.partition("=")[0] for line in installed} & {*HEAVY, "onnxruntime", "openvino"}

    monkeypatch.chdir(site.folder)
    program = [tmp_path / "env/bin/edgefleet-agent"]
    assert (
        "Install Edgefleet's extra"
        in call_json(program, "probe")["runtimes"]["onnxruntime"]["problem"]
    )
    assert "pip install" in call([tmp_path / "env/bin/edgefleet", "--help"], status=1).stderr
    call(pip, "install", *there, "onnxruntime", numpy)
    _enrol_update_and_answer(
        site, daemons(AgentProcess(tmp_path / "state", program=program)), program
    )


@pytest.mark.slow
def test_a_wheel_from_pip_replaces_a_base_on_the_oldest_python(require, site, tmp_path, daemons):
    python = shutil.which("python3.10")
    require(
        python and not subprocess.run([python, "-V"], capture_output=True).returncode, "Python 3.10"
    )
    call([python, "-m", "venv", "--without-pip", tmp_path / "env"])
    pip = [sys.executable, "-m", "pip", "--python", tmp_path / "env/bin/python"]
    call(
        pip, "install", "--no-compile", source := copy_checkout(tmp_path / "source"), "onnxruntime"
    )
    project = (source / "pyproject.toml").read_text()
    (source / "pyproject.toml").write_text(
        re.sub(r'(?m)^version = ".*"', 'version = "7.0"', project)
    )
    call(pip, "wheel", "--no-deps", "--wheel-dir", tmp_path / "wheels", source)
    pack_agent([tmp_path / "wheels"], tmp_path / "release")
    site.client.publish(tmp_path / "release")

    program, before = [tmp_path / "env/bin/edgefleet-agent"], call(pip, "freeze").stdout
    agent = daemons(AgentProcess(tmp_path / "state", program=program))
    _enrol_update_and_answer(site, agent, program)
    started = site.start_rollout("7.0", model="edgefleet-agent")
    ended = site.client.wait_for_rollout(started["id"], timeout_seconds=300)
    assert ended["state"] == "completed", agent.log
    assert (site.client.device("one")["agent_version"], agent.serves()) == ("7.0", "2")
    assert call(pip, "freeze").stdout == before


@pytest.mark.slow
def test_an_aarch64_agent_under_emulation(require, site, tmp_path, daemons, monkeypatch):
    command, env = arm_python(require, tmp_path / "code")
    (about := tmp_path / "code/edgefleet-0.dist-info").mkdir()
    (about / "METADATA").write_text("Name: edgefleet\nVersion: 0\n")
    call([sys.executable, "-m", "compileall", "-q", tmp_path / "code"])
    # The kernel cannot run an ARM program by itself, so the agent's children start through this.
    (python := tmp_path / "python").write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    python.chmod(0o755)
    env |= {"PYTHONEXECUTABLE": str(python), "PYTHONDONTWRITEBYTECODE": ""}

    monkeypatch.chdir(site.folder)
    program = [python, "-m", "edgefleet_agent.cli"]
    agent = daemons(AgentProcess(tmp_path / "state", env, program=program))
    _enrol_update_and_answer(site, agent, program, env)
    assert site.client.device("one")["capabilities"]["hardware"]["architecture"] == "aarch64"
