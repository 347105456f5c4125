"""The fleet on NATS's MQTT port. Unlike Mosquitto, it says so when it refuses a subscription."""

import json
from contextlib import suppress
from socket import create_connection

import httpx
import pytest

from edgefleet_agent.state.identity import identity_record
from edgefleet_ota.errors import TransferError
from edgefleet_ota.topics import SERVER_ID, downlink, uplink
from tests.deploy.files import find_tool
from tests.support.engines import Engine, free_ports
from tests.support.peers import Peer
from tests.support.waiting import eventually


class Nats(Engine):
    def __init__(self, program, tls, port, rules):
        """`rules` gives each client what it may write and what it may read."""
        super().__init__()
        self._port = port
        users = [
            {"user": f"CN={name}", "permissions": _permissions(*it)} for name, it in rules.items()
        ]
        files = {"cert_file": tls.server, "key_file": tls.server, "ca_file": tls.authority}
        config = {
            "server_name": "test",
            "listen": "127.0.0.1:-1",
            "jetstream": {"store_dir": self.folder},
            "mqtt": {"listen": f"127.0.0.1:{port}", "tls": files | {"verify_and_map": True}},
            "authorization": {"users": users},
        }
        (self.folder / "nats.conf").write_text(json.dumps(config, default=str, indent=1))
        self.command = [program, "--config", "nats.conf"]

    def answers(self):
        with suppress(OSError), create_connection(("127.0.0.1", self._port)):
            return True


def _permissions(written, read):
    subjects = [it.translate(str.maketrans("/+#", ".*>")) for it in (written, read)]
    # NATS also subscribes a client to the parent of a filter that ends in #.
    return {"publish": subjects[:1], "subscribe": [subjects[1], subjects[1].removesuffix(".>")]}


@pytest.fixture
def nats(require, open_site):
    """A site whose broker is not yet running, and a way to start that with some rules."""
    program = require(find_tool("nats-server"), "nats-server, from .ci/deploy-setup")
    (port,) = free_ports(1)
    site = open_site(f"mqtts://127.0.0.1:{port}")
    return site, lambda rules: Nats(program, site.server.tls, port, rules)


def test_a_model_arrives_and_a_device_is_kept_to_its_own_topics(nats):
    site, broker = nats
    agent = site.enrol("one")
    own = identity_record(agent.folder).load()
    rules = {
        SERVER_ID: (downlink(), uplink()),
        own.device: (uplink(own.device), downlink(own.device)),
    }
    with broker(rules):
        with pytest.raises(TransferError, match="refused the subscription"):
            Peer(site, own.device, (own.certificate, own.key), downlink())
        agent.start()
        site.await_online("one")
        site.deploy("1", ballast=300_000)
        assert agent.serves() == "1"
        agent.stop()
        eventually(lambda: not site.client.device("one")["online"])


def test_a_server_that_may_not_listen_is_not_healthy_and_says_why(nats, caplog, monkeypatch):
    site, broker = nats
    site.stop()
    monkeypatch.setattr("edgefleet_server.mqtt.gateway.retry_delay", lambda *_: 0.02)
    site.start()
    eventually(lambda: "Cannot reach the broker" in caplog.text)
    with broker({SERVER_ID: (downlink(), "elsewhere")}):
        eventually(lambda: "refused the subscription" in caplog.text)
        health = httpx.get(f"{site.server.settings.api_url}/healthz", trust_env=False)
        assert (health.status_code, health.json()["broker"]) == (503, False)
