"""A real 0.1.0 agent meets a release of today's, and is then upgraded as the changelog says."""

import re
import shlex
import subprocess
import sys
import tarfile
from io import BytesIO
from pathlib import Path

import pytest

from edgefleet import EdgefleetError, build
from tests.builder.models import write_spec
from tests.builder.poses import dots_project, ultralytics_project
from tests.builder.segmenters import project, semantic
from tests.support import language, speech
from tests.support.agents import make_agent_release
from tests.support.chains import CROP, build_chain
from tests.support.checkout import PROJECT, copy_checkout
from tests.support.processes import AgentProcess, Traffic, call
from tests.support.releases import MODEL
from tests.support.waiting import eventually

FIRST = "3701de9"
AGENT = "edgefleet-agent"


def command_of(unit):
    """What systemd would start, without its `run`."""
    return shlex.split(re.search(r"(?m)^ExecStart=(.*)", unit)[1])[:-1]


def later_tasks(folder):
    """A spec of each, with the feature that it needs."""
    ultralytics_project(folder / "turned", "obb")
    turned = write_spec(folder / "turned/model.toml", name="turned", version="1", task="detection")
    return {
        "turned": (turned, "output:oriented"),
        "dots": (dots_project(folder / "dots", name="dots", version="1"), "task:pose"),
        "map": (project(folder / "map", semantic(), name="map", version="1"), "task:segmentation"),
    }


def install_first(require, tmp_path):
    """Its environment, the folder of packages in that, and the command that installs there."""
    archive = subprocess.run(["git", "-C", PROJECT, "archive", FIRST], capture_output=True)
    with tarfile.open(fileobj=BytesIO(require(archive.stdout, "the git history"))) as files:
        files.extractall(tmp_path / "first", filter="data")
    call([sys.executable, "-m", "venv", "--without-pip", env := tmp_path / "env"])
    (packages,) = env.glob("lib/*/site-packages")
    pip = [sys.executable, "-m", "pip", "--python", env / "bin/python", "install", "--no-deps"]
    call(pip, tmp_path / "first")
    (packages / "dependencies.pth").write_text(str(Path(pytest.__file__).parents[1]))
    return env, packages, pip


@pytest.mark.slow
def test_it_is_left_out_of_chat_and_speech_with_a_reason(
    require, site, tmp_path, daemons, monkeypatch
):
    language.use_llama_cpp(require, monkeypatch)
    speech.without_frameworks(monkeypatch, tmp_path)
    program, state = [install_first(require, tmp_path)[0] / "bin" / AGENT], tmp_path / "state"
    old_command = command_of(call(program, "unit").stdout)
    call(program, "enroll", site.client.create_token()["token"], "--name", "old", "--state", state)
    old = daemons(AgentProcess(state, program=old_command)).start()
    site.await_online("old")
    site.deploy("1")
    daemons(AgentProcess(site.enrol("new").folder)).start()
    eventually(lambda: site.client.device("new")["online"])
    language.write_gguf(tmp_path / "model.gguf")
    specs = {
        language.NAME: language.chat_spec(tmp_path),
        speech.NAME: speech.tone_project(tmp_path),
    }
    for name, spec in specs.items():
        build(spec, "x86-cpu", tmp_path / f"{name}-1")
        site.client.publish(tmp_path / f"{name}-1")
        rollout = site.roll_out("1", model=name)
        left, updated = site.member(rollout, "old"), site.member(rollout, "new")
        assert (updated["state"], left["state"]) == ("updated", "skipped")
        assert "newer agent" in left["reason"]
    assert old.serves() == "1"


@pytest.mark.slow
def test_it_refuses_the_release_and_is_upgraded_by_hand(require, site, tmp_path, daemons):
    env, packages, pip = install_first(require, tmp_path)
    program, state = [env / "bin" / AGENT], tmp_path / "state"
    old_command = command_of(call(program, "unit").stdout)
    call(program, "enroll", site.client.create_token()["token"], "--name", "one", "--state", state)
    agent = daemons(AgentProcess(state, program=old_command)).start()
    site.deploy("1")

    site.client.publish(build_chain(tmp_path / "chain", "1", CROP))
    with pytest.raises(EdgefleetError, match="needs a newer agent, with program"):
        site.start_rollout("1", model="test")
    for name, (spec, feature) in later_tasks(tmp_path).items():
        build(spec, "cpu", tmp_path / name / "out")
        site.client.publish(tmp_path / name / "out")
        with pytest.raises(EdgefleetError, match=f"needs a newer agent, with {feature}"):
            site.start_rollout("1", model=name)
    site.client.publish(make_agent_release(site.folder, "7.0"))
    with Traffic(agent.serves) as traffic:
        with pytest.raises(EdgefleetError, match="must be installed by hand"):
            site.start_rollout("7.0", model=AGENT)
        site.deploy("2")
    assert (traffic.failures, agent.serves()) == ([], "2")

    site.publish("2.1")
    with pytest.raises(EdgefleetError, match="cannot decrypt a bundle: one"):
        site.client.export(f"{MODEL}:2.1", tmp_path / "bundle")
    site.client.export(f"{MODEL}:2.1", tmp_path / "bundle", unencrypted=True)
    call(program, "install", tmp_path / "bundle", "--state", state)
    call(program, "report", tmp_path / "report", "--state", state)
    site.client.import_report((tmp_path / "report").read_bytes())
    assert agent.serves() == "2.1"

    agent.stop()
    (packages / "dependencies.pth").rename(tmp_path / "dependencies.pth")  # Hidden from pip.
    call(pip, copy_checkout(tmp_path / "today"))
    (tmp_path / "dependencies.pth").rename(packages / "dependencies.pth")
    assert command_of(call(program, "unit").stdout) == [str(program[0])]
    agent = daemons(AgentProcess(state, program=program)).start()
    assert agent.serves() == "2.1"
    site.await_online("one")
    site.deploy("3")
    started = site.start_rollout("7.0", model=AGENT)
    assert site.client.wait_for_rollout(started["id"], timeout_seconds=120)["state"] == "completed"
    assert (site.client.device("one")["agent_version"], agent.serves()) == ("7.0", "3")
