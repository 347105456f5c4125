"""Who gets what: groups, pins, windows, limits, restrictions and collection."""

import time

import msgspec
import pytest

from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.telemetry import Vitals
from edgefleet_server.devices import inventory
from edgefleet_server.devices.permits import Permits
from tests.support.clocks import pass_time
from tests.support.releases import MODEL
from tests.support.waiting import eventually
from tests.support.workers import ThreadWorker

QUICK = {"launch": ThreadWorker}


def _reasons(site, version, **plan):
    preview = site.client.preview_rollout(f"{MODEL}:{version}", **plan)
    return {it["name"]: it["target"] or it["reason"] for it in preview["devices"]}


@pytest.mark.slow
def test_devices_that_come_into_a_group_later_follow_its_rollout(site):
    site.add("first", {"site": "north"}, **QUICK)
    site.client.save_group("north", {"site": "north"})
    site.publish("1")
    rollout = site.roll_out("1", group="north")
    site.add("late", {"site": "north"}, **QUICK).await_version("1")
    moved = site.add("moved", {"site": "south"}, **QUICK)
    assert len(site.client.rollout(rollout["id"])["devices"]) == 2
    site.client.change_device("moved", labels={"site": "north"})
    moved.await_version("1")

    site.client.steer_rollout(rollout["id"], "abort")
    site.enrol("too-late", {"site": "north"})
    assert len(site.client.rollout(rollout["id"])["devices"]) == 3


def test_a_pin_keeps_rollouts_and_bundles_away_until_it_is_lifted(site, tmp_path):
    agent, _ = site.add(**QUICK), site.add("other", **QUICK)
    site.deploy("1")
    site.client.pin_device("one", MODEL)
    assert site.member(site.deploy("2"))["reason"] == "It is pinned."
    assert site.client.export(f"{MODEL}:2", tmp_path / "bundle")["devices"] == 1
    site.client.unpin_device("one", MODEL)
    agent.await_version("2")
    site.client.pin_device("one", MODEL, "1")
    agent.await_version("1")
    site.client.unpin_device("one", MODEL)
    agent.await_version("2")


@pytest.mark.slow
def test_a_wave_waits_for_approval(site):
    for name in "ab":
        site.add(name, **QUICK)
    site.publish("1")
    rollout = site.start_rollout("1", waves=["1", "2"], approve=True)
    eventually(lambda: site.client.rollout(rollout["id"])["state"] == "paused")
    assert site.client.rollout(rollout["id"])["counts"] == {"pending": 1, "updated": 1}
    assert site.steer(rollout, "promote")["counts"] == {"updated": 2}
    actions = [it["action"] for it in site.client.decisions(rollout["id"])]
    assert [it for it in actions if it != "wait"] == ["pass", "promote", "pass"]


@pytest.mark.slow
def test_downloads_take_turns(site):
    for name in "abc":
        site.add(name, bytes_per_second=200_000, **QUICK)
    site.publish("1", ballast=300_000)
    rollout, most = site.start_rollout("1", max_downloads=1), []

    def finished():
        now = site.client.rollout(rollout["id"])
        most.append(now["counts"].get("waiting", 0) + now["counts"].get("downloading", 0))
        return now["state"] == "completed"

    eventually(finished)
    assert max(most) == 1


@pytest.mark.slow
def test_each_site_installs_in_its_own_night(site):
    site.add("here", **QUICK)
    site.add("opposite", {"timezone": "Etc/GMT-12"}, **QUICK)
    site.publish("1")
    hour = time.gmtime().tm_hour
    rollout = site.start_rollout("1", windows=[f"{hour}:00-{(hour + 2) % 24}:00"])
    eventually(lambda: site.member(rollout, "here")["state"] == "updated")
    assert "maintenance window" in site.member(rollout, "opposite")["reason"]
    site.skew = 12 * 3600
    assert site.wait(rollout)["state"] == "completed"


@pytest.mark.slow
def test_a_dry_run_gives_the_bytes_that_then_travel(site):
    site.add(**QUICK)
    for version in "12":
        site.publish(version, ballast=500_000)
        (forecast,) = site.client.preview_rollout(f"{MODEL}:{version}")["devices"]
        assert len(site.client.rollouts()) == int(version) - 1
        assert 0 < site.roll_out(version)["devices"][0]["bytes_received"] - forecast["bytes"] < 8000


@pytest.mark.slow
def test_a_dry_run_says_why_a_device_gets_nothing(site):
    pioneer = site.add("pioneer")
    site.publish("1", ballast=100_000)
    site.roll_out("1", select={"name": "pioneer"})
    for _ in range(25):
        pioneer.serves()
    eventually(lambda: [it["requests"] for it in site.client.traffic()] == [25])
    pioneer.stop()
    for name in ("solar", "full", "tiny", "old"):
        site.enrol(name, {"power_budget": "3 W"} if name == "solar" else {})
    with site.server.fleet.write() as work:
        devices = {it.name: it for it in inventory.load(work, inventory.select_ids(work, {}))}
        usual = {
            "seconds": 1,
            "cpu": 0,
            "agent_cores": 0,
            "memory_bytes": 1,
            "memory_free_bytes": 1,
        }
        devices["pioneer"].vitals = Vitals(**usual, disk_free_bytes=10**9, watts=7.5)
        devices["full"].vitals = Vitals(**usual, disk_free_bytes=10)
        for name, old, new in (
            ("tiny", '"memory_bytes":', '"memory_bytes":1,"x":'),
            ("old", '"version":"1.', '"version":"0.'),
        ):
            devices[name].hello = _edited(devices[name].hello, old, new)

    reasons = _reasons(site, "1")
    assert reasons["pioneer"] == "cpu"
    for name, words in {
        "solar": "drew 7.5 W",
        "full": "of disk",
        "tiny": "MB of memory",
        "old": "needs onnxruntime 1",
    }.items():
        assert words in reasons[name]
    assert "ms on this hardware" in _reasons(site, "1", limits={"latency_ms": 1e-3})["full"]


def _edited(hello, old, new):
    return msgspec.json.decode(
        msgspec.json.encode(hello).decode().replace(old, new), type=type(hello)
    )


@pytest.mark.slow
def test_a_restriction_holds_for_rollouts_bundles_and_downloads(site, tmp_path):
    site.enrol("early-liar", {"region": "eu"})
    site.publish("1", ballast=50_000)
    site.client.restrict(f"{MODEL}:1", {"region": ["eu", "uk"]})
    site.enrol("late-liar", {"region": "eu"})
    site.enrol("honest", token=site.client.create_token(labels={"region": "uk"})["token"]).start(
        **QUICK
    )
    assert site.client.device("late-liar")["labels"] == {}

    assert site.roll_out("1")["counts"] == {"skipped": 2, "updated": 1}
    with pytest.raises(EdgefleetError, match="only for region=eu,uk"):
        site.client.export(f"{MODEL}:1", tmp_path / "bundle", select={"name": "early-liar"})
    files = [it.name for it in site.data.glob("files/[!.]*") if it.stat().st_size > 50_000]
    names = {it["id"]: it["name"] for it in site.client.devices()}
    with site.server.fleet.read() as work:
        permits = Permits(work, names)
        allowed = {names[it]: {permits.allow(it, file) for file in files} for it in names}
    assert allowed == {"early-liar": {False}, "honest": {True}, "late-liar": {False}}


@pytest.mark.slow
def test_a_device_gets_nothing_until_it_is_approved(site):
    site.add("first", **QUICK)
    site.deploy("1")
    agent = site.enrol("one", token=site.client.create_token(needs_approval=True)["token"]).start(
        **QUICK
    )
    site.await_online("one")
    assert (site.alerts(), _reasons(site, "1")["one"]) == (["approval"], "It awaits approval.")
    assert agent.device.statuses() == {}
    site.client.approve_device("one")
    agent.await_version("1")
    assert site.alerts() == []


@pytest.mark.slow
def test_collection_spares_whatever_a_device_may_go_back_to(site):
    agent = site.add(**QUICK)
    for version in "1234":
        last = site.deploy(
            version, {"trial_seconds": 0, "trial_requests": 0}, ballast=50_000, seed=int(version)
        )
        eventually(lambda: site.client.device("one")["models"][MODEL]["phase"] == "steady")
    assert site.client.collect()["releases"] == []
    pass_time(site, 2 * 86_400)
    before = len(list(site.data.glob("files/[!.]*")))
    assert site.client.collect(older_than_seconds=0)["releases"] == [f"{MODEL}:1", f"{MODEL}:2"]
    assert len(list(site.data.glob("files/[!.]*"))) <= before - 4
    with pytest.raises(EdgefleetError, match="was collected"):
        site.publish("1")
    site.add("new", **QUICK).await_version("4")
    site.steer(last, "rollback")
    agent.await_version("3")
