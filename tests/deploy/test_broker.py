"""The broker image's command, beside a real server that only writes files for it."""

import os
import shutil
import subprocess
import time
from contextlib import closing, suppress

import psutil
import pytest

from edgefleet_server.mqtt.mosquitto import ACL_FILE
from tests.deploy.files import DEPLOY
from tests.support.engines import free_ports
from tests.support.peers import SLOW_TO_READ, leaks, peers_of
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
def peers(pair):
    """The server's place and two devices, the first of which gets through so far."""
    with peers_of(pair[0]) as (server, device):
        revoked, other = device("revoked"), device("other")
        eventually(lambda: leaks(server, revoked, other))
        yield server, revoked, other


def test_a_revocation_is_loaded_and_ends_no_connection(pair, peers):
    server, revoked, other = peers
    pair[0].client.revoke_device("revoked")
    eventually(lambda: not any(leaks(server, revoked, other) for _ in range(20)))
    assert not revoked.link.lost.is_set()


@pytest.mark.slow
def test_a_revocation_holds_that_comes_during_a_reload(pair, peers):
    (site, broker), (server, revoked, other) = pair, peers
    mosquitto = _mosquitto(broker)
    site.server.broker.block(SLOW_TO_READ)
    eventually(lambda: any(file.path.endswith(f"/{ACL_FILE}") for file in mosquitto.open_files()))
    mosquitto.suspend()
    try:
        site.server.broker.block([*SLOW_TO_READ, revoked.id])
        time.sleep(3)  # The script looks at the rules every second.
    finally:
        mosquitto.resume()
    eventually(lambda: not any(leaks(server, revoked, other) for _ in range(20)))


@pytest.mark.slow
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


@pytest.mark.slow
def test_it_fails_when_mosquitto_does(pair):
    broker = pair[1]
    _mosquitto(broker).kill()
    assert broker.wait(60) == 1


def _mosquitto(broker):
    for child in psutil.Process(broker.pid).children():
        with suppress(psutil.NoSuchProcess):  # The others come and go.
            if child.name() == "mosquitto":
                return child
    return None
