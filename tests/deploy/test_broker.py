"""The broker image's command, beside a real server that only writes files for it."""

import os
import queue
import shutil
import subprocess
import time
from contextlib import closing, contextmanager, suppress

import psutil
import pytest

from agent.state.identity import identity_record
from ota.mqtt import Connection
from ota.tls import client_context
from ota.topics import SERVER_ID, Channel, uplink
from tests.deploy.files import DEPLOY
from tests.support.engines import free_ports
from tests.support.site import Site
from tests.support.waiting import eventually


@pytest.fixture
def pair(require, tmp_path):
    """A site and its broker, which starts before its files are there."""
    path = f"{os.environ['PATH']}:/usr/sbin"
    require(shutil.which("mosquitto", path=path), "Mosquitto")
    with closing(Site(tmp_path)) as site:
        site.stop()
        shutil.rmtree(site.data / "broker")
        command = [DEPLOY / "image/broker.sh", site.data]
        with subprocess.Popen(command, env={"PATH": path}) as broker:
            try:
                (port,) = free_ports(1)
                site.start(broker=f"mqtts://127.0.0.1:{port}", mqtt_port=port)
                eventually(site.server.gateway.connected.is_set)
                yield site, broker
            finally:
                broker.terminate()


@pytest.fixture
def device(pair):
    """A connected device's id and link, and a function that says whether the server hears it."""
    site, heard = pair[0], queue.Queue()
    own = identity_record(site.enrol("one").folder).load()
    other = identity_record(site.enrol("other").folder).load()
    site.server.gateway.close()
    as_server = (site.server.tls.client.read_text(),) * 2
    with (
        _connected(site, SERVER_ID, as_server, lambda *message: heard.put(message[2])),
        _connected(site, own.device, (own.certificate, own.key)) as link,
        _connected(site, other.device, (other.certificate, other.key)) as honest,
    ):

        def is_heard():
            link.send(own.device, Channel.STATUS, b"hello")
            link.drain()
            honest.send(other.device, Channel.STATUS, b"marker")
            return list(iter(lambda: heard.get(timeout=60), b"marker"))

        eventually(is_heard)
        yield own.device, link, is_heard


def test_a_revocation_is_loaded_and_ends_no_connection(pair, device):
    _, link, is_heard = device
    pair[0].client.revoke_device("one")
    eventually(lambda: not any(is_heard() for _ in range(20)))
    assert not link.lost.is_set()


def test_a_revocation_holds_that_comes_during_a_reload(pair, device):
    (site, broker), (revoked, _, is_heard) = pair, device
    mosquitto = _mosquitto(broker)
    slow_to_read = [f"{number:016x}" for number in range(10_000)]
    site.server.broker.shut_out(slow_to_read)
    eventually(lambda: any(file.path.endswith("/acl") for file in mosquitto.open_files()))
    mosquitto.suspend()
    try:
        site.server.broker.shut_out([*slow_to_read, revoked])
        time.sleep(3)  # The script looks at the rules every second.
    finally:
        mosquitto.resume()
    eventually(lambda: not any(is_heard() for _ in range(20)))


def test_a_new_authority_restarts_it(pair):
    site, broker = pair
    agent, before = site.add(), _mosquitto(broker)
    site.client.rotate_key("ca")
    eventually(lambda: not before.is_running())
    site.deploy("1")
    assert agent.serves() == "1"

    after = eventually(lambda: _mosquitto(broker))
    broker.terminate()
    assert (broker.wait(60), after.is_running()) == (0, False)


def test_it_fails_when_mosquitto_does(pair):
    broker = pair[1]
    _mosquitto(broker).kill()
    assert broker.wait(60) == 1


@contextmanager
def _connected(site, name, identity, handle=lambda *_: None):
    tls = client_context(site.server.tls.authority.read_text(), identity)
    with closing(Connection(site.server.settings.broker_url, name, tls, handle)) as link:
        link.open(uplink(), 60)
        yield link


def _mosquitto(broker):
    for child in psutil.Process(broker.pid).children():
        with suppress(psutil.NoSuchProcess):  # The others come and go.
            if child.name() == "mosquitto":
                return child
    return None
