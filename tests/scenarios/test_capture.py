"""Inputs are kept, labelled and sent as the device's own file allows, and judge a new release."""

import base64
import io
import json

import numpy as np
import pytest
from PIL import Image

from edgefleet_agent.serving.call import Served
from edgefleet_agent.serving.wire import File, RawFrame
from edgefleet_agent.sharing import Sharing
from edgefleet_ota.comparison import Comparison
from tests.support.processes import AGENT, OPERATOR, call, call_json
from tests.support.releases import LABELS, MODEL
from tests.support.samples import scene
from tests.support.waiting import eventually
from tests.support.walker import PEOPLE, people_release, room
from tests.support.workers import ThreadWorker

LEFT_HALF = (((0, 0), (0.5, 0), (0.5, 1), (0, 1)),)


def _add(site, name="one", **settings):
    return site.add(name, launch=ThreadWorker, heartbeat_seconds=0.2, **settings)


def _capture(site, model=MODEL, **values):
    given = {f"capture.{model}.{key.replace('__', '.')}": it for key, it in values.items()}
    site.client.wait_for_settings(site.client.set_settings(given)["change"]["id"])


def _status(agent, model=MODEL):
    return agent.device.samples.statuses()[model]


def _png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _dim(number, light=60):
    """A picture that is like no other number's, and whose colour is that of its class."""
    pixels = np.array(Image.open(io.BytesIO(scene(number, light=0.15))))
    pixels[..., number % 3] += light
    return _png(pixels)


def _label(agent, data, label):
    reply, held = agent.dispatcher.ask(File(), data), agent.device.journal.state.models[MODEL].held
    return agent.device.labels.post(MODEL, held, reply.id, label, "a test", is_one_class=True)


def test_samples_are_taken_once_within_the_limit_and_arrive_after_an_outage(site):
    agent = _add(site, share_inputs=True)
    site.deploy("1")
    _capture(site, rules__random__value=1, limit=4)
    site.stop()
    noisy = [scene(0, light=1 - n / 1000) for n in range(20)]
    for data in (*noisy, scene(1), scene(1), scene(2)):
        agent.ask(data)
    eventually(lambda: _status(agent).kept == 3)
    agent.restart(share_inputs=True, launch=ThreadWorker)
    eventually(lambda: _status(agent).taken == {"random": 3})
    for seed in range(3, 9):
        agent.ask(scene(seed))
    site.start()
    eventually(lambda: len(site.client.samples(MODEL)) == 4 and not _status(agent).waiting)
    files = [site.client.sample_file(MODEL, it["id"]) for it in site.client.samples(MODEL)]
    assert files[::-1] == [scene(seed) for seed in range(4)]

    name, held = site.client.samples(MODEL)[0]["id"], agent.device.journal.state.models[MODEL].held
    assert agent.device.labels.post(MODEL, held, name, "blue", "a test", is_one_class=True).is_kept
    eventually(lambda: site.client.sample(MODEL, name)["label"])
    assert agent.device.labels.take() == []  # Chosen inputs say nothing of the model's accuracy.


@pytest.mark.slow
def test_sending_minds_the_meter_the_window_and_the_days_bytes_and_resumes(site):
    agent = _add(site, share_inputs=True, metered=True)
    site.deploy("1")
    _capture(site, rules__random__value=1, rules__random__daily="20k")
    agent.ask(data := _png(np.random.default_rng(0).integers(0, 256, (100, 100, 3), np.uint8)))
    eventually(lambda: "metered" in (_status(agent).problem or ""))
    site.skew = 86_400 - site.server.fleet.clock() % 86_400 + 60  # A minute past midnight.
    _capture(site, when_metered=True, windows=["12:00-13:00"])
    eventually(lambda: "window" in (_status(agent).problem or ""))
    _capture(site, windows=["00:00-02:00"])
    eventually(lambda: "bytes for the day" in (_status(agent).problem or ""))
    assert agent.device.samples.store.spent(MODEL, "random")[1] == 20_000 < len(data)
    site.skew += 86_400  # It could never finish if it began again.
    (sample,) = eventually(lambda: site.client.samples(MODEL))
    assert site.client.sample_file(MODEL, sample["id"]) == data


def test_a_release_that_is_worse_on_samples_that_never_leave_is_stopped_there(site, tmp_path):
    closed, other = _add(site, "closed"), _add(site, "other")
    site.deploy("1")
    _capture(site, rules__flagged__enabled=True)
    pictures = [_dim(n) for n in range(24)]
    assert all(_label(closed, it, n % 3).is_kept for n, it in enumerate(pictures))
    closed.restart(launch=ThreadWorker, heartbeat_seconds=0.2)  # Its recent inputs are gone.
    closed.await_version("1")
    site.publish("2", fault="needs light")
    rollout = site.roll_out("2")
    other.await_version("2")
    failure = eventually(lambda: closed.status.failure)
    assert (failure.code, closed.serves()) == ("worse", "1")
    assert "On 24 labelled samples of this device's it is 33.3% right" in failure.message
    assert "33.3% right" in json.dumps(site.member(rollout, "closed"))

    closed.restart(share_inputs=True, heartbeat_seconds=0.2)  # Not for what it took before.
    eventually(lambda: _status(closed).kept == 24)
    closed.stop()
    report = ["report", tmp_path / "report", "--unencrypted", "--state", closed.folder]
    assert call_json(AGENT, *report)["samples"] == 0
    site.client.import_report((tmp_path / "report").read_bytes())
    stored = b"".join(it.read_bytes() for it in site.data.rglob("*") if it.is_file())
    stored += site.stored_text().encode() + (tmp_path / "report").read_bytes()
    for picture in pictures:
        middles = [picture[len(picture) // 2 + shift :][:24] for shift in range(3)]
        spellings = [*middles, *map(base64.b64encode, middles), middles[0].hex().encode()]
        assert not any(it in stored for it in spellings)


@pytest.mark.slow
def test_samples_that_were_sent_can_stop_a_release_and_cannot_speak_for_one(site):
    agent = _add(site, share_inputs=True)
    site.deploy("1")
    _capture(site, rules__flagged__enabled=True)
    for n in range(21):
        _label(agent, _dim(n), LABELS[n % 3])
    eventually(lambda: len(site.client.samples(MODEL)) == 21 and not _status(agent).waiting)
    site.publish("2", fault="needs light")
    site.client.keep_comparison(MODEL, Comparison(old="1", new="2", checks=(), mends_labels=True))
    site.roll_out("2")
    assert eventually(lambda: agent.status.failure).code == "worse"
    site.deploy("3")
    agent.await_version("3")
    assert (agent.status.agreement.on_site, agent.status.agreement.settled_by_labels) == (
        None,
        False,
    )


@pytest.mark.slow
def test_a_bundle_is_judged_on_the_samples_with_no_network(site, tmp_path, monkeypatch):
    monkeypatch.setattr("edgefleet_agent.link.link.Link.run", lambda link: None)
    given = {f"capture.{MODEL}.rules.flagged.enabled": True}
    agent = site.enrol("far").start(launch=ThreadWorker, given=given)

    def install(version, **options):
        site.publish(version, **options)
        site.client.export(f"{MODEL}:{version}", bundle := tmp_path / version)
        return call(AGENT, "install", bundle, "--state", agent.folder, status=len(options))

    install("1")
    for n in range(21):
        _label(agent, _dim(n), LABELS[n % 3])
    agent.stop()
    assert "significantly worse" in install("2", fault="needs light").stderr
    install("3")
    assert call_json(AGENT, "status", "--state", agent.folder)["models"][MODEL]["agreement"][
        "on_site"
    ] == {"old_version": "1", "samples": 21, "old_right": 21, "new_right": 21} | dict.fromkeys(
        ("squares", "better", "worse"), 0
    )


@pytest.mark.slow
def test_the_inputs_on_which_a_refused_release_differed_can_be_seen(site):
    agent = _add(site, share_inputs=True)
    site.deploy("1")
    _capture(site, rules__disagree__enabled=True)
    for n in range(24):
        agent.ask(_dim(n))
    site.publish("2", fault="needs light")
    site.roll_out("2")
    assert agent.serves() == "1"
    eventually(lambda: _status(agent).kept > 5 and not _status(agent).waiting)
    for sample in site.client.samples(MODEL):
        other = sample["other"]
        assert (sample["version"], other["version"], sample["rule"]) == ("1", "2", "disagree")
        assert other["predictions"][0]["label"] == "red" != sample["predictions"][0]["label"]


@pytest.mark.slow
def test_a_frame_that_two_rules_want_is_kept_once(site, caplog):
    agent = _add(site)
    site.deploy("1")
    _capture(site, rules__random__value=1, rules__disagree__enabled=True)
    frame, data = RawFrame("rgb", 160, 120), room(0.5).tobytes()
    served = Served(MODEL, "", frame, data, agent.dispatcher.ask(frame, data))
    eventually(lambda: _status(agent).kept == 1)
    agent.device.samples.collector.offer_disagreement(served, "2", b"[]")
    agent.ask(scene(1))
    eventually(lambda: _status(agent).taken == {"random": 2})
    assert "The collector failed" not in caplog.text


def test_only_the_regions_leave_with_people_blurred_or_else_nothing(site):
    sharing = Sharing(regions=LEFT_HALF, blur=("Person",), blur_model=PEOPLE)
    agent = _add(site, share_inputs=True, sharing=sharing)
    site.deploy("1")
    _capture(site, rules__random__value=1)
    pixels = room(0.25)
    pixels[..., 2] = np.indices(pixels.shape[:2]).sum(axis=0) // 2 % 2 * 200  # Fine stripes.
    agent.dispatcher.ask(RawFrame("rgb", 160, 120), pixels.tobytes())
    eventually(lambda: "people is not loaded" in (_status(agent).problem or ""))
    assert site.client.samples(MODEL) == []

    agent.restart(share_inputs=True, heartbeat_seconds=0.2)  # As if without its file.
    site.client.publish(people_release(site.folder, "1"))
    site.roll_out("1", model=PEOPLE)
    (sample,) = eventually(lambda: site.client.samples(MODEL))
    sent = np.array(Image.open(io.BytesIO(site.client.sample_file(MODEL, sample["id"]))), int)
    stripes = abs(np.diff(sent[..., 2], axis=1))
    assert (sample["limits"], sent[:, 96:].max()) == (["regions", "blur"], 0)
    assert stripes[34:86, 32:48].mean() < 3 < 10 < stripes[:, 2:16].mean()


@pytest.mark.slow
def test_a_camera_or_a_caller_without_regions_shows_nothing_and_holds_up_no_other(site):
    agent = _add(site, share_inputs=True, sharing=Sharing(camera_regions={"door": LEFT_HALF}))
    site.deploy("1")
    _capture(site, rules__random__value=1)
    for seed, camera in enumerate(("", "renamed", "door")):
        agent.dispatcher.ask(File(), scene(seed), camera)
    eventually(lambda: site.client.samples(MODEL) and "no region" in str(_status(agent).problem))
    found = [(it["camera"], it["limits"]) for it in site.client.samples(MODEL)]
    assert found == [("door", ["regions"])]


@pytest.mark.slow
def test_labels_without_places_cannot_vouch_and_a_forgotten_answer_is_not_counted(site):
    agent = _add(site, given={f"capture.{PEOPLE}.rules.flagged.enabled": True})
    labels, dispatcher = agent.device.labels, agent.device.dispatchers.get(PEOPLE)

    def deploy(version):
        site.client.publish(people_release(site.folder, version))
        assert site.roll_out(version, model=PEOPLE)["state"] == "completed"
        return agent.device.statuses()[PEOPLE].agreement

    def tell(name, truth):
        held = agent.device.journal.state.models[PEOPLE].held
        return labels.post(PEOPLE, held, name, truth, "a test", is_one_class=False)

    deploy("1")
    names = []
    for n in range(24):
        pixels = room(0.1 + n / 30 if n % 4 else None)
        pixels[: 5 * n, :, 2] = 255
        names.append(dispatcher.ask(File(), _png(pixels)).id)
        assert tell(names[-1], ["person"] if n % 4 else []).is_kept
    labels.take()
    forgotten = names[1][:-16] + "0" * 16
    assert (tell(forgotten, "person").rightness, labels.take()) == (1, [])
    found = deploy("2")
    assert (found.on_site.new_right, found.settled_by_labels) == (24, False)

    for n, sample in enumerate(names):
        middle = 160 * (0.1 + n / 30)
        box = {"label": "person", "box": [middle - 10, 30, middle + 10, 90]}
        tell(sample, [box] if n % 4 else [])
    assert deploy("3").settled_by_labels


@pytest.mark.slow
def test_an_application_tells_a_detector_the_truth_and_its_samples_travel_in_a_report(
    site, agent_process, tmp_path
):
    (config := tmp_path / "agent.toml").write_text(
        f"share_inputs = true\nmetered = true\n[capture.{PEOPLE}.rules.flagged]\nlimit = 3\n"
    )
    agent = agent_process.start("--config", config)
    site.client.publish(people_release(site.folder, "1"))
    site.roll_out("1", model=PEOPLE)
    url = f"{agent.url}/v1/models/{PEOPLE}"

    def tell(route, place, **fields):
        name = agent.post(_png(room(place)), PEOPLE).json()["id"]
        return agent.http.post(f"{url}/{route}", json={"id": name, **fields}).json()

    there = [{"label": "person", "box": [70, 30, 90, 90]}]
    assert tell("labels", 0.5, truth=there) == {"correct": True, "score": 1, "kept": True}
    assert tell("labels", None, truth=[]) == {"correct": True, "score": 1, "kept": True}
    assert "cannot be null" in tell("labels", None, label=None)["error"]["message"]
    assert "Did you mean person" in tell("labels", None, label="persen")["error"]["message"]
    assert tell("flags", 0.8) == {"kept": True}
    assert tell("labels", 0.2, truth=there) == {"correct": False, "score": 0, "kept": False}
    assert "limit" in tell("flags", 0.1)["reason"]

    kept = agent.http.get(f"{url}/samples").json()
    assert [it["truth"] and len(it["truth"]) for it in kept] == [1, [], None]
    assert agent.http.get(f"{url}/samples/{kept[2]['id']}").content == _png(room(0.8))
    assert agent.http.get(f"{url}/samples", headers={"Host": "evil.test"}).status_code == 403
    assert agent.http.delete(f"{url}/samples/{kept[2]['id']}").json() == {"deleted": 1}

    state, login = ("--state", agent.folder), {"EDGEFLEET_URL": site.client.url}
    report = tmp_path / "report"
    assert call_json(AGENT, "report", report, *state)["samples"] == 2
    call(OPERATOR, "device", "import-report", report, env=login | {"EDGEFLEET_TOKEN": site.token})
    assert {it["id"] for it in site.client.samples(PEOPLE)} == {it["id"] for it in kept[:2]}
    site.client.export(f"{PEOPLE}:1", bundle := tmp_path / "bundle")
    call(AGENT, "install", bundle, *state)
    assert call_json(AGENT, "report", report, *state)["samples"] == 0

    site.client.retire_device("one")
    eventually(lambda: not list(agent.folder.glob("samples*")))
