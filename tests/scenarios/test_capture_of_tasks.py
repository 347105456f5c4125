"""Rows and a microphone's windows are captured, labelled and shown, as pictures are."""

import json

import pytest

from edgefleet_builder import build
from edgefleet_targets.sound.decoding import decode_sound
from tests.builder import pumps
from tests.support.chains import skip_timing
from tests.support.sounds import pitch_project, wav
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


@pytest.fixture
def deploy(site, tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEFLEET_CACHE", str(tmp_path / "cache"))
    skip_timing(monkeypatch)

    def run(name, project):
        (folder := tmp_path / name).mkdir()
        assert build(project(folder, name=name, version="1"), ["cpu"], folder / "out").passed
        site.await_online("one")
        site.client.publish(folder / "out")
        assert site.roll_out("1", model=name)["state"] == "completed"

    return run


def start(site, agent, more=""):
    (config := site.folder / "agent.toml").write_text(
        f"share_inputs = true\nheartbeat = '0.5s'\n{more}"
    )
    agent.start("--config", config)


def capture(site, model, *rules):
    (change,) = site.client.start_capture(model, dict.fromkeys(rules))["changes"]
    site.client.wait_for_settings(change["id"])


def ask(agent, model, row):
    body = json.dumps(dict(zip(pumps.COLUMNS, map(float, row), strict=True))).encode()
    return agent.post(body, model).raise_for_status().json()


def tell(agent, model, answer, truth):
    url = f"{agent.url}/v1/models/{model}/labels"
    return agent.http.post(url, json={"id": answer["id"], "truth": truth}).json()


def arrived(site, model, last):
    """Samples go in order, so all have come once the last has."""
    eventually(lambda: any(it["id"] == last["id"][-16:] for it in site.client.samples(model)))
    return site.client.samples(model)


def test_uncertain_rows_are_those_near_an_anomalys_threshold(site, agent_process, deploy):
    start(site, agent_process)
    deploy("faults", pumps.fault_project)
    capture(site, "faults", "uncertain", "novel", "flagged")
    answers = [ask(agent_process, "faults", it) for it in pumps.readings(300, 9, 0.1)[0]]
    usual, far = (ask(agent_process, "faults", pumps.MEAN + it * pumps.STD) for it in (0, 9))
    found = arrived(site, "faults", far)
    assert (found[0]["rule"], found[0]["excerpt"][:17]) == ("novel", "temperature: 132\n")
    assert usual["id"][-16:] not in [it["id"] for it in found]
    scores = [it["predictions"][0]["score"] for it in found if it["rule"] == "uncertain"]
    normal = sorted(it["score"] for it in answers if not it["anomalous"])
    assert 8 < len(scores) < 40
    assert sorted(scores)[len(scores) // 4] > normal[len(normal) * 9 // 10]
    assert tell(agent_process, "faults", usual, "normal")["correct"] is True
    assert tell(agent_process, "faults", far, False) == {"correct": False, "score": 0, "kept": True}


def test_a_regression_is_told_its_true_value(site, agent_process, deploy):
    start(site, agent_process)
    deploy("power", pumps.power_project)
    capture(site, "power", "uncertain", "flagged")
    rows, power, _ = pumps.readings(200, 9)
    answers = [ask(agent_process, "power", it) for it in rows]
    eventually(lambda: len(site.client.samples("power", rule="uncertain")) > 5)
    assert "has 2 values" in tell(agent_process, "power", answers[-1], [1, 2])["error"]["message"]
    assert 0.7 < tell(agent_process, "power", answers[-1], power[-1])["score"] < 1
    (labelled,) = eventually(lambda: site.client.samples("power", state="labelled"))
    assert labelled["label"][0]["values"] == [power[-1]]


def test_a_microphones_windows_are_kept_and_labelled(site, agent_process, deploy):
    (site.folder / "yard.wav").write_bytes(wav(("hum", 1.6), ("beep", 1.6)))
    start(
        site, agent_process, "[cameras.yard]\nsource = 'yard.wav'\nmodel = 'pitch'\nlisten = true"
    )
    deploy("pitch", pitch_project)
    site.client.start_capture("pitch", {"random": 1})

    def heard():
        return {it["predictions"][0]["label"]: it for it in site.client.samples("pitch")}

    eventually(lambda: heard().keys() >= {"hum", "beep"})
    sample = heard()["beep"]
    sound = decode_sound(site.client.sample_file("pitch", sample["id"]))
    assert (sample["camera"], sample["suffix"], sound.samples.size) == ("yard", ".wav", 4000)
    assert tell(agent_process, "pitch", sample, "hum") == {"correct": False, "kept": True}
    eventually(lambda: site.client.sample("pitch", sample["id"])["label"])
