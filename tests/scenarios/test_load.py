"""Many devices, and one that will not keep quiet."""

import threading

import httpx
import pytest

from edgefleet_agent.state.identity import identity_record
from edgefleet_ota import mqtt
from edgefleet_ota.tls import client_context
from edgefleet_ota.topics import Channel, downlink
from edgefleet_server.monitoring.device_alerts import MUTED_SECONDS
from edgefleet_server.mqtt.rate_limit import RateLimiter
from edgefleet_server.rollouts import evidence
from edgefleet_server.store.tables.rollouts import Member
from tests.support.processes import OPERATOR, call
from tests.support.releases import MODEL
from tests.support.simulation import Simulation, stored
from tests.support.waiting import eventually

DEVICES = 12


def _versions(site):
    return {it["models"].get(MODEL, {}).get("version") for it in site.client.devices()}


def _all_online(site):
    return [it["online"] for it in site.client.devices()] == [True] * DEVICES


def test_light_devices_update_outlast_the_broker_and_are_counted_exactly(
    open_site, daemons, tmp_path, monkeypatch
):
    monkeypatch.setattr(evidence, "SAMPLED", 5)
    site = open_site("mosquitto")
    token = site.client.create_token(DEVICES)["token"]
    devices = daemons(Simulation(tmp_path / "fleet", token, DEVICES))
    devices.begin("--heartbeat", "1s", "--rate", 30)
    eventually(lambda: _all_online(site))
    site.deploy("1")
    site.publish("2", ballast=200_000)
    site.client.rotate_key("assignment")
    rollout = site.start_rollout("2", soak_seconds=10**6)

    def members():
        with site.server.fleet.read() as work:
            return [
                it for it in work.db.exec(Member.__table__.select()) if it.rollout == rollout["id"]
            ]

    eventually(lambda: all(it.new.requests for it in members()))
    assert sum(bool(it.new.model_latency) for it in members()) == 5
    assert all(it.bytes_now > 200_000 for it in members())

    site.server.broker.restart()
    names = [it["name"] for it in site.client.devices()]
    eventually(lambda: all("disconnected" in site.events(name) for name in names))
    devices.end()
    devices.begin("--heartbeat", "1s")  # As the same devices, with what they had.
    eventually(lambda: _all_online(site))
    assert _versions(site) == {"2"}
    assert site.steer(rollout, "rollback")["state"] == "rolled-back"
    assert _versions(site) == {"1"}
    sent = devices.end()
    with site.server.fleet.read() as work:
        assert stored(work.db.connection()) == sent


def test_light_devices_refuse_a_fault():
    done = call(OPERATOR, "simulate", "any", "--light", "--fault", "slow@1", status=2)
    assert "no faults" in done.stderr


@pytest.mark.slow
def test_a_flooding_device_is_muted_for_a_while_and_the_rest_go_on(open_site):
    site = open_site("mosquitto")
    quiet = site.add("quiet")
    own = identity_record((noisy := site.enrol("noisy")).folder).load()
    tls = client_context(site.server.tls.authority.read_text(), (own.certificate, own.key))
    link = mqtt.Connection(site.server.settings.broker_url, own.device, tls, lambda *_: None)
    link.open(downlink(own.device), 30)
    stop = threading.Event()

    def flood():
        while not stop.wait(0.02):
            for _ in range(10):
                link.send(own.device, Channel.TELEMETRY, bytes(60_000))
            link.drain()

    (thread := threading.Thread(target=flood)).start()
    try:
        site.publish("1")
        site.start_rollout("1")
        quiet.await_version("1")
        eventually(lambda: own.device in (site.data / "broker/acl").read_text())
    finally:
        stop.set()
        thread.join()
        link.close()
    assert [it["device"] for it in site.client.alerts() if it["code"] == "noisy"] == ["noisy"]
    figures = httpx.get(f"{site.client.url}/metrics", trust_env=False, timeout=60).text
    assert 'edgefleet_messages_dropped_total{reason="rate_limit"} 0.0' not in figures
    assert 'edgefleet_messages_dropped_total{reason="queue_full"} 0.0' in figures

    site.skew += MUTED_SECONDS
    site.server.gateway._rate_limiter = RateLimiter()  # They refill by a clock that has no skew.
    noisy.start()
    site.await_online("noisy")
