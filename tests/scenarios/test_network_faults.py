"""Brokers that restart, and messages that are lost, repeated, reordered or malformed."""

import random
import threading

import pytest

from edgefleet_ota.mqtt import Connection, retry_delay
from edgefleet_ota.topics import MAX_PAYLOAD_BYTES, Channel
from edgefleet_ota.transfer.source import CHUNK_BYTES
from tests.support.waiting import eventually


def _unreliable(monkeypatch, seed):
    chance, real = random.Random(seed), Connection.send

    def send(connection, device, channel, payload):
        def pass_on(data=payload):
            real(connection, device, channel, data)

        fate = chance.random()
        if fate < 0.1:
            return
        if fate < 0.2:
            threading.Timer(chance.uniform(0, 0.5), pass_on).start()
        elif fate < 0.3:
            pass_on(
                chance.choice(
                    [payload[: len(payload) // 2], chance.randbytes(50), b"", b"[" * 9999]
                )
            )
        elif fate < 0.33:
            pass_on(bytes(MAX_PAYLOAD_BYTES + 1))
        else:
            for _ in range(1 + (fate < 0.5)):
                pass_on()

    monkeypatch.setattr(Connection, "send", send)


@pytest.mark.slow
def test_the_fleet_converges_and_telemetry_arrives_once_over_a_hostile_link(site, monkeypatch):
    agent = site.add()
    _unreliable(monkeypatch, seed=1)
    site.deploy("1", ballast=1_000_000)
    for _ in range(25):
        assert agent.serves() == "1"
        agent.device.monitor.spool_metrics()
    back = site.steer(site.deploy("2", ballast=500_000, seed=2), "rollback")
    assert (back["state"], agent.status.serving.version) == ("rolled-back", "1")

    agent.device.events.report("last", "All before this has arrived.")
    eventually(lambda: "last" in site.events())
    assert [it["requests"] for it in site.client.device("one")["traffic"]] == [25]
    assert site.alerts() == []


def test_the_broker_restarts_empty_in_mid_download(site_on_each_broker):
    site = site_on_each_broker
    agent = site.add(bytes_per_second=1_000_000)
    site.publish("1", ballast=2_000_000)
    rollout = site.start_rollout("1")
    eventually(lambda: agent.device.statuses() and agent.status.bytes_received > 800_000)
    site.server.broker.restart()
    assert site.wait(rollout)["devices"][0]["bytes_received"] < 2_100_000


def test_a_download_resumes_across_a_restart_without_fetching_a_chunk_twice(site, monkeypatch):
    agent = site.add(bytes_per_second=500_000)
    site.publish("1", ballast=2_000_000)
    rollout = site.start_rollout("1")
    eventually(lambda: agent.device.statuses() and agent.status.bytes_received > 600_000)
    agent.stop()
    (partial,) = agent.folder.rglob("*.part")
    held, chunks, real = partial.stat().st_size, [], Connection.send

    def count(connection, device, channel, payload):
        chunks.extend([len(payload)] * (channel is Channel.CHUNK))
        real(connection, device, channel, payload)

    monkeypatch.setattr(Connection, "send", count)
    agent.start(reply_timeout_seconds=8)
    assert site.wait(rollout)["state"] == "completed"
    assert held > 500_000
    assert sum(chunks) < 2_000_000 - held + CHUNK_BYTES


@pytest.mark.parametrize("failures", [0, 3, 1000])
def test_reconnects_spread_out(failures):
    random.seed(failures)
    delays = sorted(retry_delay(failures) for _ in range(1000))
    assert 0 < delays[0] < delays[-1] / 3
    assert delays[-1] <= 60
    busiest_tenth = max(sum(it <= d < it + delays[-1] / 10 for d in delays) for it in delays[::10])
    assert busiest_tenth < 200
