"""Bare connections to a site's broker, to see what it lets through."""

import queue
import threading
from contextlib import ExitStack, contextmanager

from edgefleet_agent.state.identity import identity_record
from edgefleet_ota import mqtt
from edgefleet_ota.tls import client_context
from edgefleet_ota.topics import SERVER_ID, Channel, downlink, uplink

# So many revoked devices that Mosquitto takes a while over their rules.
SLOW_TO_READ = [f"{number:016x}" for number in range(10_000)]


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


@contextmanager
def peers_of(site):
    """The server's place, and a way to connect as a device."""
    site.server.gateway.close()
    with ExitStack() as stack:

        def connect(name, identity, subscription):
            stack.callback((peer := Peer(site, name, identity, subscription)).link.close)
            return peer

        def device(name):
            own = identity_record(site.enrol(name).folder).load()
            return connect(own.device, (own.certificate, own.key), downlink(own.device))

        yield connect(SERVER_ID, (site.server.tls.client.read_text(),) * 2, uplink()), device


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
