"""Releases of several parts and steps, from the server to a real agent's callers and cameras."""

import json
from itertools import islice

import httpx
import numpy as np
import pytest
from playwright.sync_api import expect

import edgefleet
from edgefleet_agent.serving.wire import File
from edgefleet_common.errors import EdgefleetError
from edgefleet_server.devices import placement
from tests.builder.models import LABELS
from tests.support.agents import make_agent_release
from tests.support.browser import barriers, press
from tests.support.callers import reported
from tests.support.chains import CROP, build_chain, scene, skip_timing, write_scenes
from tests.support.processes import AGENT, OPERATOR, AgentProcess, Traffic, call
from tests.support.programs import counting_release, step_plugin
from tests.support.releases import BLACK, MODEL
from tests.support.rtsp import Camera
from tests.support.swtpm import holding
from tests.support.waiting import eventually

BOX = (20, 30, 60, 70)
AFTER = {"kind": "python", "after": "steps.py:step"}
# It leaves a mark wherever it is loaded, and does something else for one size of picture.
STEP = """import os, time
open(f"{folder}/loaded-{{os.getpid()}}", "w").close()
def step(found, picture):
    if len(picture) == 100:
        {trouble}
    return [it | {{"width": picture.shape[1]}} for it in found]
"""


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    skip_timing(monkeypatch)


def ask(agent, colour="blue", side=128):
    picture = scene((colour, BOX), size=(side, side))
    reply = agent.device.dispatchers.get("test").ask(File(), picture)
    return reply.installed.version, json.loads(bytes(reply.body))[0]


def with_code(folder, version, trouble="pass"):
    return build_chain(folder, version, AFTER, code=STEP.format(folder=folder, trouble=trouble))


def test_code_runs_only_where_the_devices_own_file_allows_it(site, tmp_path, monkeypatch):
    release = with_code(tmp_path, "1")
    for mark in tmp_path.glob("loaded-*"):
        mark.unlink()
    agent = site.add()
    assert site.client.publish(release)["artifacts"][0]["has_code"]
    assert "need allow_code = true" in str(site.client.preview_rollout("test:1"))
    with pytest.raises(EdgefleetError, match="not a setting that a server can give"):
        site.client.set_settings({"allow_code": True})
    with monkeypatch.context() as patch:  # A server that orders it all the same.
        patch.setattr(placement, "missing_features", lambda *_: "")
        rollout = site.roll_out("1", model="test")
        assert "lacks allow_code = true" in site.member(rollout)["reason"]
    assert not list(tmp_path.glob("loaded-*"))

    agent.restart(allow_code=True)
    eventually(lambda: "allow_code" not in str(site.client.preview_rollout("test:1")))
    assert site.steer(rollout, "retry")["state"] == "completed"
    assert ask(agent)[1]["width"] == 128
    # A step may give labels of its own, but thresholds come before it.
    door = {"source": "/dev/video0", "model": "test", "classes": ["rare"]}
    site.client.set_settings({f"cameras.door.{key}": it for key, it in door.items()}, dry_run=True)
    with pytest.raises(EdgefleetError, match="has no class"):
        site.client.set_settings({"models.test.class_thresholds.rare": 0.5})
    (mark,) = tmp_path.glob("loaded-*")  # By the worker alone.
    mark.unlink()
    agent.restart(allow_code=False)
    eventually(lambda: "allow_code" in (agent.device.dispatchers.get("test").outage or ""))
    assert not list(tmp_path.glob("loaded-*"))


@pytest.mark.slow
@pytest.mark.parametrize("trouble", ["1 / 0", "time.sleep(600)", "return 'rubbish'", "os.abort()"])
def test_a_failing_step_costs_no_answer_and_is_rolled_back(site, tmp_path, trouble):
    agent = site.add(allow_code=True)
    site.client.publish(with_code(tmp_path, "1"))
    site.roll_out("1", model="test")
    site.client.publish(with_code(tmp_path, "2", trouble))
    site.start_rollout("2", model="test", limits={"request_seconds": 1})
    eventually(lambda: ask(agent)[0] == "2")
    with Traffic(lambda: ask(agent, side=100)[0], threads=1) as traffic:
        eventually(lambda: "rolled_back" in site.events())
    assert (set(traffic.answers), traffic.failures) == ({"1"}, [])


@pytest.mark.slow
def test_a_chain_ships_as_one_and_a_wrong_part_is_stopped(site, tmp_path):
    def answer(colour):
        version, found = ask(agent, colour)
        return version, found["colour"][0]["label"]

    def publish(version, **changes):
        site.client.publish(build_chain(tmp_path, version, CROP, **changes))

    agent = site.add()
    publish("1")
    assert site.roll_out("1", model="test")["state"] == "completed"
    assert [answer("blue"), answer("green")] == [("1", "blue"), ("1", "green")]
    login = {"EDGEFLEET_URL": site.server.settings.api_url, "EDGEFLEET_TOKEN": site.token}
    shown = call(OPERATOR, "release", "show", "test:1", env=login).stdout
    assert "classification" in shown
    assert "Steps: model; crop for colour." in shown

    mistakes = {"labels": np.roll(LABELS, 1)}, {"part": {"input": {"color": "bgr"}}}
    for n, mistake in enumerate(mistakes):  # Of a part that was trained again.
        publish(f"2.{n}", flaw="uneven", **mistake)
        with pytest.raises(edgefleet.EdgefleetError, match="The part 'colour'"):
            site.start_rollout(f"2.{n}", model="test")
        # With no sample in common, the server cannot tell, and the device must.
        write_scenes(tmp_path / "other", range(500, 524), patch=30)
        publish(f"3.{n}", flaw="uneven", data={"calibration": "other"}, **mistake)
        for side in range(110, 134):
            ask(agent, LABELS[side % 4], side)
        rollout = site.roll_out(f"3.{n}", model="test")
        assert "in the part 'colour'" in site.member(rollout)["reason"]
        assert answer("blue") == ("1", "blue")

    publish("4", flaw="uneven")
    rollout = site.roll_out("4", model="test")
    assert (rollout["state"], answer("red")) == ("completed", ("4", "red"))
    sent = site.member(rollout)[
        "bytes_received"
    ]  # The detector and the known inputs were there already.
    assert sent < sum(it.stat().st_size for it in (tmp_path / "4/cpu").rglob("*.onnx"))
    site.client.steer_rollout(rollout["id"], "rollback")
    eventually(lambda: answer("red") == ("1", "red"))


@pytest.mark.slow
def test_a_step_that_drops_or_turns_a_field_is_stopped_even_on_an_idle_device(site, tmp_path):
    def publish(version, answer, **changes):
        code = f"def step(found): return [{answer} for it in found]"
        site.client.publish(build_chain(tmp_path, version, CROP, AFTER, code=code, **changes))

    agent, good = site.add(allow_code=True), "it | {'red': it['colour'][0]['label'] == 'red'}"
    publish("1", good)
    site.roll_out("1", model="test")
    for field, answer in {"red": "it", "colour": f"{good} if it.pop('colour') else 0"}.items():
        publish(field, answer.replace("it['colour'][0]['label']", "''"))
        with pytest.raises(EdgefleetError, match=f"no longer have the field '{field}'"):
            site.start_rollout(field, model="test")
    publish("2", good.replace("==", "!="))
    rollout = site.roll_out("2", model="test")
    assert "fields that its steps add agree 0%" in site.member(rollout)["reason"]
    publish("3", f"{good} | {{'more': 1}}", flaw="uneven")
    assert (site.roll_out("3", model="test")["state"], ask(agent)[0]) == ("completed", "3")


@pytest.mark.slow
def test_one_sealed_part_seals_the_whole_chain_and_its_code(site, tmp_path, tpm):
    settings = {"tpm": tpm.address, "allow_code": True}
    agent, code = site.add(**settings), "def step(found): return found  # Our own trick."
    release = build_chain(tmp_path, "1", CROP, AFTER, code=code, part={"sealed": True})
    site.client.publish(release)
    eventually(lambda: site.client.device("one")["protection"]["state"] == "sealed")
    assert site.roll_out("1", model="test")["state"] == "completed"
    models = [it.read_bytes()[-200:] for it in release.glob("cpu/**/*.onnx")]
    assert len(models) == 2
    assert not holding(agent.folder, b"own trick", *models)
    site.stop()
    assert ask(agent.restart(**settings))[1]["colour"][0]["label"] == "blue"


@pytest.mark.slow
def test_the_agent_can_be_updated_under_a_release_with_code(site, agent_process, tmp_path):
    (config := tmp_path / "agent.toml").write_text("allow_code = true")
    agent_process.start("--config", config)
    site.client.publish(with_code(tmp_path, "1"))
    eventually(lambda: "allow_code" not in str(site.client.preview_rollout("test:1")))
    assert site.roll_out("1", model="test")["state"] == "completed"
    site.client.publish(make_agent_release(site.folder, "7.0"))
    started = site.start_rollout("7.0", model="edgefleet-agent")
    assert site.client.wait_for_rollout(started["id"], timeout_seconds=300)["state"] == "completed"
    assert agent_process.post(scene(("red", BOX)), "test").json()["predictions"][0]["width"] == 128


@pytest.mark.slow
def test_the_pages_name_the_steps_and_say_where_code_may_go(site, page, tmp_path):
    site.add()
    site.client.publish(with_code(tmp_path, "1"))
    page.goto("/releases/test/1")
    for text in ("It holds Python code", "2. python steps.py:step", "main, detection"):
        expect(page.locator("main")).to_contain_text(text)
    assert barriers(page) == []
    page.goto("/rollouts/new?release=test:1")
    press(page, "Preview")
    expect(page.locator("main")).to_contain_text("need allow_code = true")


@pytest.mark.slow
def test_a_bundle_carries_the_parts_and_the_code(site, agent_process, tmp_path):
    (config := tmp_path / "agent.toml").write_text("allow_code = true")
    agent_process.start("--config", config)
    code = STEP.format(folder=tmp_path, trouble="pass")
    site.client.publish(build_chain(tmp_path, "1", {"kind": "tile"}, CROP, AFTER, code=code))
    eventually(lambda: "allow_code" not in str(site.client.preview_rollout("test:1")))
    agent_process.stop()
    site.client.export("test:1", bundle := tmp_path / "test.bundle")
    site.stop()
    call(AGENT, "install", bundle, "--state", agent_process.folder, "--config", config)
    agent_process.start("--config", config)
    (found,) = agent_process.post(scene(("green", BOX)), "test").json()["predictions"]
    assert (found["colour"][0]["label"], found["width"]) == ("green", 128)
    strict = agent_process.post(scene(("green", BOX)), "test", params={"score_threshold": 0.95})
    assert strict.json()["predictions"] == []


@pytest.mark.slow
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
