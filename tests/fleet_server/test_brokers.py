"""Both brokers confine a device to its own topics. The test is what arrives."""

import time

import pytest

from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.errors import TransferError
from edgefleet_ota.topics import Channel, downlink
from edgefleet_server.mqtt.broker import Broker
from edgefleet_server.settings import Settings
from tests.support.peers import SLOW_TO_READ, Peer, leaks, peers_of
from tests.support.waiting import eventually


@pytest.fixture
def peers(site_on_each_broker):
    with peers_of(site_on_each_broker) as both:
        yield both


def test_a_device_can_neither_hear_nor_speak_for_another(peers):
    server, device = peers
    honest, nosy = device("honest"), device("nosy")
    nosy.link._client.subscribe("#")
    nosy.catch_up()
    nosy.link.send(honest.id, Channel.STATUS, b"forged")
    nosy.link.send(honest.id, Channel.DESIRED, b"forged")
    nosy.link.send(nosy.id, Channel.STATUS, b"own")
    assert server.drain_until(b"own") == []

    server.link.send(honest.id, Channel.DESIRED, b"private")
    assert honest.drain_until(b"private") == []
    honest.link.send(honest.id, Channel.STATUS, b"private")
    assert server.drain_until(b"private") == []
    assert nosy.heard.empty()


def test_the_broker_itself_silences_a_revoked_device_that_is_connected(site_on_each_broker, peers):
    server, device = peers
    revoked, other = device("revoked"), device("other")
    assert leaks(server, revoked, other) == [b"up", b"down"]
    site_on_each_broker.client.revoke_device("revoked")
    # The broker takes a moment to read its rules again.
    eventually(lambda: not leaks(server, revoked, other))
    assert [leaks(server, revoked, other) for _ in range(5)] == [[]] * 5


def test_a_revocation_holds_that_comes_while_the_broker_reads_its_rules(site_on_each_broker, peers):
    server, device = peers
    revoked, other = device("revoked"), device("other")
    broker = site_on_each_broker.server.broker
    broker.block(SLOW_TO_READ)
    time.sleep(0.15)  # Mosquitto looks at its signals every 0.1 s.
    broker.block([*SLOW_TO_READ, revoked.id])
    eventually(lambda: not leaks(server, revoked, other), 30)


def test_no_certificate_no_connection(site_on_each_broker):
    with pytest.raises(TransferError):
        Peer(site_on_each_broker, "0" * 16, None, downlink("0" * 16))


def test_the_embedded_broker_refuses_a_network(tmp_path):
    with pytest.raises(EdgefleetError, match="loopback only"):
        Broker(tmp_path, Settings(broker="embedded", address="fleet.example.org"))
