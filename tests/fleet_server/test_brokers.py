"""Both brokers confine a device to its own topics. The test is what arrives."""

import queue
import threading
import time
from contextlib import ExitStack

import pytest

from agent.state.identity import identity_record
from device_targets.errors import EdgefleetError
from fleet_server.mqtt.broker import Broker
from fleet_server.settings import Settings
from ota import mqtt
from ota.errors import TransferError
from ota.tls import client_context
from ota.topics import SERVER_ID, Channel, downlink, uplink
from tests.support.waiting import eventually


class Peer:
    def __init__(self, site, name, identity, subscription):
        self.id, self.heard = name, queue.Queue()
        tls = client_context(site.server.tls.authority.read_text(), identity)
        self.link = mqtt.Connection(
            site.server.settings.broker_url, name, tls, lambda *message: self.heard.put(message[2])
        )
        self.link.open(subscription, 30)

    def drain_until(self, marker):
        return list(iter(lambda: self.heard.get(timeout=30), marker))

    def catch_up(self):
        """A round trip that no rule forbids, behind all that is on its way in either direction."""
        answered, client = threading.Event(), self.link._client
        client.on_unsubscribe = lambda *_: answered.set()
        client.unsubscribe("nothing")
        assert answered.wait(30)
        client.on_unsubscribe = None


@pytest.fixture
def peers(site_on_each_broker):
    """The server's place, and a way to connect as a device."""
    site = site_on_each_broker
    site.server.gateway.close()
    with ExitStack() as stack:

        def connect(name, identity, subscription):
            stack.callback((peer := Peer(site, name, identity, subscription)).link.close)
            return peer

        def device(name, subscription=None):
            own = identity_record(site.enrol(name).folder).load()
            return connect(
                own.device, (own.certificate, own.key), subscription or downlink(own.device)
            )

        yield connect(SERVER_ID, (site.server.tls.client.read_text(),) * 2, uplink()), device


def test_a_device_can_neither_hear_nor_speak_for_another(peers):
    server, device = peers
    honest, nosy = device("honest"), device("nosy", "#")
    nosy.link.send(honest.id, Channel.STATUS, b"forged")
    nosy.link.send(honest.id, Channel.DESIRED, b"forged")
    nosy.link.send(nosy.id, Channel.STATUS, b"own")
    assert server.drain_until(b"own") == []

    server.link.send(honest.id, Channel.DESIRED, b"private")
    assert honest.drain_until(b"private") == []
    honest.link.send(honest.id, Channel.STATUS, b"private")
    assert server.drain_until(b"private") == []
    assert nosy.heard.empty()


def leaks(server, device, other):
    """What passes between the server and `device`, while `other` shows that the broker works."""
    device.link.send(device.id, Channel.STATUS, b"up")
    for peer in (device, other):
        server.link.send(peer.id, Channel.DESIRED, b"down")
    other.drain_until(b"down")
    device.catch_up()
    device.heard.put(b"end")
    other.link.send(other.id, Channel.STATUS, b"marker")
    return server.drain_until(b"marker") + device.drain_until(b"end")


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
    slow_to_read = [f"{number:016x}" for number in range(10_000)]
    broker = site_on_each_broker.server.broker
    broker.shut_out(slow_to_read)
    time.sleep(0.15)  # Mosquitto looks at its signals every 0.1 s.
    broker.shut_out([*slow_to_read, revoked.id])
    eventually(lambda: not leaks(server, revoked, other), 30)


def test_no_certificate_no_connection(site_on_each_broker):
    with pytest.raises(TransferError):
        Peer(site_on_each_broker, "0" * 16, None, downlink("0" * 16))


def test_the_embedded_broker_refuses_a_network(tmp_path):
    with pytest.raises(EdgefleetError, match="loopback only"):
        Broker(tmp_path, Settings(broker="embedded", address="fleet.example.org"))
