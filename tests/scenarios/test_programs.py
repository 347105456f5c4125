"""Releases of several parts and steps, from the server to a real agent's callers and cameras."""

import io
import json
from itertools import islice

import httpx
import pytest
from PIL import Image

import edgefleet
from edgefleet_ota.errors import MalformedError, UnsupportedError
from edgefleet_ota.formats import FEATURES, PROGRAM
from edgefleet_ota.manifest import parse_manifest
from edgefleet_targets.programs import StepSpec
from tests.builder.detectors import BOX, SIDE, detector_project, yolo
from tests.support.callers import reported
from tests.support.processes import AGENT, AgentProcess, call
from tests.support.programs import add_steps, counting_release, step_plugin
from tests.support.releases import BLACK, MODEL, make_release
from tests.support.rtsp import Camera
from tests.support.waiting import eventually

CHAIN = StepSpec("model"), StepSpec("crop", "colour")


def scene(colour):
    """The detector calls this red. Only what lies in its box has the colour."""
    image = Image.new("RGB", (2 * SIDE, 2 * SIDE), (230, 0, 0))
    image.paste(colour, [2 * int(side) for side in BOX])
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_a_detector_and_a_classifier_ship_and_answer_as_one(site, agent_process, tmp_path):
    def chain(version, fault=None):
        spec = detector_project(tmp_path, yolo("raw"), "yolox", version=version)
        edgefleet.build(spec, ["cpu"], tmp_path / version)
        colours = make_release(tmp_path, version, fault=fault)
        site.client.publish(folder := add_steps(tmp_path / version, *CHAIN, colour=colours))
        return folder, site.roll_out(version, model="test")

    def answer(colour):
        reply = agent_process.post(scene(colour), "test").json()
        (found,) = reply["predictions"]
        return reply["version"], found["index"], found["box"], found["colour"][0]["label"]

    agent_process.start()
    folder, rollout = chain("1")
    assert rollout["state"] == "completed"
    box = [2 * side for side in BOX]
    assert [answer("blue"), answer("lime")] == [("1", 0, box, "blue"), ("1", 0, box, "green")]
    (found,) = edgefleet.Pipeline.open(folder).predict(scene("blue"))
    assert found.extra["colour"][0]["label"] == "blue"
    with pytest.raises(edgefleet.InputError, match="Triton takes one model"):
        edgefleet.export_triton(folder, tmp_path / "triton")

    _, rollout = chain("2", "swapped")  # Only its second model is wrong.
    assert "For colour/known/" in site.member(rollout)["reason"]
    assert answer("blue") == ("1", 0, box, "blue")


def test_a_reader_cannot_overlook_steps_and_one_model_has_none(tmp_path, monkeypatch):
    plain = json.loads((make_release(tmp_path, "1") / "cpu/manifest.json").read_bytes())
    assert not {"parts", "steps"} & plain.keys()
    chain = add_steps(make_release(tmp_path, "2"), *CHAIN, colour=make_release(tmp_path, "3"))
    fields = json.loads(data := (chain / "cpu/manifest.json").read_bytes())
    assert "colour/cpu/model.onnx" in [it.path for it in parse_manifest(data).files]
    for change in ({"requires": []}, {"parts": {}}, {"steps": []}):
        with pytest.raises(MalformedError, match="step"):
            parse_manifest(json.dumps(fields | change).encode())
    monkeypatch.setattr("edgefleet_ota.formats.FEATURES", FEATURES - {PROGRAM})  # As in 0.1.0.
    with pytest.raises(UnsupportedError, match="requires program"):
        parse_manifest(data)


def test_a_camera_keeps_a_session_and_a_caller_who_leaves_cancels(site, daemons, tmp_path):
    env, state = {"PYTHONPATH": step_plugin(tmp_path)}, tmp_path / "device"
    token = site.client.create_token()["token"]
    call(AGENT, "enroll", token, "--name", "one", "--state", state, env=env)
    with Camera((220, 20, 20)) as camera:
        settings = f"[cameras.door]\nsource = '{camera.url}'\nmodel = '{MODEL}'\nmax_fps = 5"
        (tmp_path / "agent.toml").write_text(f"{settings}\nskip_still = false")
        agent = daemons(AgentProcess(state, env)).start("--config", tmp_path / "agent.toml")
        site.client.publish(counting_release(tmp_path, "1", on_black="go on"))
        assert site.roll_out("1")["state"] == "completed"
        with agent.http.stream("GET", f"{agent.url}/v1/cameras/door/results") as reply:
            results = (json.loads(it[6:]) for it in reply.iter_lines() if it.startswith("data: "))
            first = next(it for it in results if "partial" not in it)["predictions"][0]["input"]
            seen = [(it.get("partial"), it["predictions"][0]) for it in islice(results, 6)]
    frame = [(True, "word"), (True, "word"), (None, "red")]
    assert [(partial, best["label"]) for partial, best in seen] == 2 * frame
    assert [seen[2][1]["input"], seen[5][1]["input"]] == [first + 1, first + 2]

    (worker,) = agent.workers()
    with pytest.raises(httpx.ReadTimeout):
        agent.post(BLACK, timeout=0.3)
    assert agent.post().json()["predictions"][0]["input"] == 1
    assert agent.workers() == [worker]
    eventually(lambda: reported(site)[MODEL, "abandoned"])
