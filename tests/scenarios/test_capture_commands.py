"""An operator starts and stops capture on real agents, and gets their samples."""

import json

import pytest
from msgspec.structs import replace

from edgefleet.client import Client
from edgefleet_agent.bundle_install import install_bundle
from edgefleet_common.errors import EdgefleetError, InputError
from edgefleet_ota.messages import CaptureStatus
from edgefleet_ota.settings.capture import Capture, Rule
from edgefleet_server.devices import inventory
from tests.support.processes import AGENT, OPERATOR, call, call_json
from tests.support.releases import MODEL
from tests.support.samples import scene
from tests.support.waiting import eventually
from tests.support.workers import ThreadWorker

EVERY = {"random": 1}


def login(site):
    return {"EDGEFLEET_URL": site.client.url, "EDGEFLEET_TOKEN": site.token}


def settle(site, done):
    for change in done["changes"]:
        assert site.client.wait_for_settings(change["id"])["state"] == "completed"


def feed(agent, count):
    """Asks about new scenes until the device has kept so many."""
    seeds = iter(range(10_000))

    def kept():
        agent.ask(scene(next(seeds)))
        return agent.device.samples.store.totals().get(MODEL, CaptureStatus()).kept >= count

    eventually(kept)


@pytest.mark.slow
def test_the_commands_bring_samples_from_the_devices_that_share(site):
    agents = [site.add("open", share_inputs=True), site.add("closed")]
    site.deploy("1")
    site.enrol("old")
    with site.server.fleet.write() as work:
        device = inventory.find_device(work, "old")
        device.hello = replace(device.hello, features=())
    env = login(site)
    said = call(
        OPERATOR, "capture", "start", MODEL, "--rule", "random=1", "--limit", 3, "--wait", env=env
    ).stdout
    assert "lacks share_inputs: closed." in said
    assert "need a newer agent: old." in said
    for agent in agents:
        feed(agent, 3)

    def shown():
        return [(it["state"], it["kept"], it["stored"]) for it in site.client.capture(MODEL)]

    eventually(lambda: shown() == [("full", 3, 0), ("too-old", 0, 0), ("full", 3, 3)])
    assert "3 of 3" in call(OPERATOR, "capture", "show", MODEL, env=env).stdout
    found = call_json(OPERATOR, "sample", "list", MODEL, env=env)
    assert [(it["device"], it["version"], it["label"]) for it in found] == [("open", "1", None)] * 3
    assert found[0]["id"] in call(OPERATOR, "sample", "list", MODEL, env=env).stdout
    call(OPERATOR, "sample", "delete", MODEL, env=env, status=2)
    assert call_json(OPERATOR, "sample", "delete", MODEL, found[0]["id"], env=env)["samples"] == 1
    assert call_json(OPERATOR, "sample", "delete", "--device", "open", env=env)["samples"] == 2
    call(OPERATOR, "capture", "stop", MODEL, "--wait", env=env)
    assert [it[0] for it in shown()] == ["stopped", "too-old", "stopped"]


@pytest.mark.slow
def test_a_stop_reaches_every_device_in_it_whatever_started_them(site):
    places = {"a": "north", "b": "north", "c": "south"}
    agents = [site.add(it, {"site": at}, launch=ThreadWorker) for it, at in places.items()]
    site.publish("1")
    client, north = site.client, {"site": "north"}

    def after(done):
        settle(site, done)
        captures = (it.device.settings.now.capture.get(MODEL) for it in agents)
        return [" ".join(it.active_rules) if it else "" for it in captures]

    assert after(client.start_capture(MODEL))[0] == "flagged disagree uncertain novel random"
    after(client.start_capture(MODEL, EVERY))
    after(client.start_capture(MODEL, {"novel": None}, select=north))
    mixed = ["flagged", "novel", "random"]
    assert after(client.start_capture(MODEL, {"flagged": None}, device="a")) == mixed
    assert after(stop := client.stop_capture(MODEL)) == ["", "", ""]
    assert [it["scope"] for it in stop["changes"]][1:] == [
        "devices with site=north",
        "the device a",
    ]
    assert after(client.start_capture(MODEL, EVERY)) == ["random"] * 3
    after(client.start_capture(MODEL, {"flagged": None}, device="a"))
    assert after(client.stop_capture(MODEL, select=north)) == ["", "", "random"]


def test_only_a_stop_does_without_the_permission_and_bad_rules_are_refused(site):
    site.enrol("one")
    site.publish("1")
    for wrong, why in (
        ({"rules": {"randon": 1}}, "no rule 'randon'"),
        ({"rules": {"novel": 1}}, "takes no value"),
        ({"windows": ["night"]}, "not a window"),
        ({"timezone": "Mars"}, "not a time zone"),
        ({"daily": "50"}, "Give a unit"),
    ):
        with pytest.raises(InputError, match=why):
            site.client.start_capture(MODEL, **wrong)
    with pytest.raises(InputError, match="No model is named colors"):
        site.client.stop_capture("colors")
    site.client.start_capture(MODEL, device="one")
    with Client(site.client.url, site.client.create_api_token("ci", "operator")["token"]) as ci:
        stop = ci.stop_capture(MODEL, device="one")["changes"][0]["id"]
        for start in (
            lambda: ci.start_capture(MODEL),
            lambda: ci.set_settings({f"capture.{MODEL}.rules.random.value": 1}),
            lambda: ci.unset_settings([f"capture.{MODEL}.stopped"], device="one"),
            lambda: ci.roll_back_settings(stop),
        ):
            with pytest.raises(EdgefleetError, match="permission for samples"):
                start()
    said = site.client.audit(who="token:ci")[0]["sentence"]
    assert said == f"The token ci stopped the capture of {MODEL} for the device one."


@pytest.mark.slow
def test_samples_come_after_a_report_and_their_receipt_goes_back_in_a_bundle(site, monkeypatch):
    monkeypatch.setattr("edgefleet_agent.link.link.Link.run", lambda link: None)
    agent, report, bundle = site.enrol("far"), site.folder / "report", site.folder / "bundle"
    site.publish("1")
    settle(site, site.client.start_capture(MODEL, EVERY, limit=3))
    site.client.export(f"{MODEL}:1", bundle)
    install_bundle(agent.start(share_inputs=True).device, bundle)
    agent.await_version("1")
    feed(agent, 3)
    agent.stop()
    (config := site.folder / "agent.toml").write_text("share_inputs = true")
    state, env = ("--state", agent.folder, "--config", config), login(site)
    assert call_json(AGENT, "report", report, *state, env=env)["samples"] == 3

    whole = report.read_bytes()
    assert [set(json.loads(it)) for it in whole.splitlines()] == [
        {"encrypted", "authority", "format"}
    ] * 4
    report.write_bytes(whole[:-50])
    cut = call_json(OPERATOR, "device", "import-report", report, env=env, status=1)
    assert (cut["samples"], list(cut["refused"].values())) == (2, [1])
    site.client.delete_samples(MODEL, [site.client.samples(MODEL)[0]["id"]])
    assert site.client.import_report(whole)["samples"] == 1
    assert len(site.client.samples(MODEL)) == 2
    site.client.export(f"{MODEL}:1", bundle)
    call(AGENT, "install", bundle, *state, env=env)
    assert call_json(AGENT, "report", report, *state, env=env)["samples"] == 0


@pytest.mark.slow
def test_a_start_inherits_nothing_from_a_wider_capture_or_its_stop(site):
    agent, client = site.add(launch=ThreadWorker, heartbeat_seconds=0.2), site.client
    site.publish("1")
    wide = {"limit": 7, "disk": "1M", "daily": "1M", "windows": ["1:00-2:00"], "when_metered": True}
    settle(site, client.start_capture(MODEL, {"uncertain": 0.6, "random": 1}, **wide))
    settle(site, client.stop_capture(MODEL))
    settle(site, client.start_capture(MODEL, {"uncertain": None, "random": None}, device="one"))
    got = agent.device.settings.now.capture[MODEL]
    assert replace(got, rules={}, run="") == Capture()
    assert got.active_rules == {"uncertain": Rule(value=0), "random": Rule(value=0.01)}
    assert client.capture(MODEL)[0]["rules"] == {"uncertain": None, "random": None}
