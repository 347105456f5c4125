"""Two servers as processes, on one PostgreSQL and one Mosquitto, with light devices."""

import os
import shutil
from contextlib import ExitStack, closing

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from sqlalchemy import text

from edgefleet import Client
from edgefleet_agent.link import enrolment
from edgefleet_common.errors import InputError
from edgefleet_ota.enrolment import parse_join_token
from edgefleet_ota.formats import digest_of
from edgefleet_server.settings import load_settings
from edgefleet_server.store.database import Database, locate
from tests.support.engines import free_ports
from tests.support.processes import OPERATOR, Daemon
from tests.support.releases import MODEL, make_release
from tests.support.samples import scene
from tests.support.simulation import Simulation, stored
from tests.support.site import QUICK, Agent
from tests.support.waiting import eventually

DEVICES = 24


class Replicas:
    """The first to start leads. Devices enrol through the last."""

    def __init__(self, stack, folder, url, mosquitto):
        self.data, (mqtt, enrolment) = folder / "server", free_ports(2)
        self._command = [*OPERATOR, "server", "--data", self.data, "--replicas", "--port", 0]
        self._command += ["--database", url, "--mqtt-port", mqtt]
        self._command += ["--broker", f"mqtts://127.0.0.1:{mqtt}"]
        self._command += ["--device-enrolment", f"https://127.0.0.1:{enrolment}"]
        self._stack, self._folder = stack, folder
        self.first = self.start("first")
        broker = Daemon(
            ["env", "-C", self.data / "broker", mosquitto, "-c", "mosquitto.conf"],
            folder / "broker.log",
        )
        stack.callback(broker.start(wait=False).kill)
        self.second = self.start("second", enrolment)
        token = (self.data / "admin-token").read_text().strip()
        self.client = stack.enter_context(Client(self.second.url, token))
        self.database = stack.enter_context(closing(Database(locate(self.data, url))))

    def start(self, name, enrolment=0):
        env = {"EDGEFLEET_PASSPHRASE": "open sesame"}
        self._stack.callback(
            (server := Daemon(self._command, self._folder / f"{name}.log", env)).kill
        )
        return server.start("--enroll-port", enrolment, seconds=120)

    def rows(self, query):
        with self.database.read() as session:
            return [tuple(it) for it in session.execute(text(query))]


@pytest.fixture
def replicas(postgres, tmp_path, require):
    mosquitto = require(shutil.which("mosquitto", path=f"{os.defpath}:/usr/sbin"), "Mosquitto")
    with ExitStack() as stack:
        yield Replicas(stack, tmp_path, postgres.new()["database"], mosquitto)


def _taken(server, channel):
    page = httpx.get(f"{server.url}/metrics", trust_env=False, timeout=60).text
    samples = [it for family in text_string_to_metric_families(page) for it in family.samples]
    return sum(it.value for it in samples if it.labels == {"channel": channel})


def test_the_leader_dies_in_mid_rollout_and_nothing_is_lost_or_done_twice(
    replicas, daemons, tmp_path
):
    client = replicas.client
    devices = daemons(
        Simulation(tmp_path / "fleet", client.create_token(DEVICES)["token"], DEVICES)
    )
    devices.begin("--heartbeat", "1s")
    eventually(lambda: [it["online"] for it in client.devices()] == [True] * DEVICES)
    eventually(lambda: _taken(replicas.first, "status") and _taken(replicas.second, "status"))
    client.publish(make_release(tmp_path, "1", ballast=300_000))
    signed = replicas.rows("SELECT role, version, text FROM signedmetadata ORDER BY 1, 2")

    plan = {"waves": ["4", "50%", "100%"], "soak_seconds": 2, "min_samples": 0}
    rollout = client.start_rollout(f"{MODEL}:1", **plan)
    eventually(lambda: client.rollout(rollout["id"])["wave"] > 1)
    replicas.first.kill()
    assert client.wait_for_rollout(rollout["id"], timeout_seconds=180)["state"] == "completed"

    passed = [it["wave"] for it in client.decisions(rollout["id"]) if it["action"] == "pass"]
    assert sorted(passed) == [1, 2, 3]
    assert replicas.rows("SELECT sequence, issued FROM device") == [(1, 1)] * DEVICES
    assert {it["models"][MODEL]["version"] for it in client.devices()} == {"1"}
    third = replicas.start("third")
    eventually(lambda: "server-1" in third.log)  # The dead one's number.
    assert replicas.rows("SELECT role, version, text FROM signedmetadata ORDER BY 1, 2") == signed
    sent = devices.end()
    with replicas.database.read() as session:
        assert stored(session.connection()) == sent
    assert sent["events"] == DEVICES  # One switch each.


def test_replicas_say_what_they_need(tmp_path):
    with pytest.raises(InputError, match=r"--database .* and --broker .* and --device-enrolment"):
        load_settings(tmp_path, {"replicas": True})


@pytest.mark.slow
def test_replicas_share_an_upload_and_a_killed_one_loses_no_sample(replicas, tmp_path):
    client, token = replicas.client, parse_join_token(replicas.client.create_token()["token"])
    (folder := tmp_path / "one").mkdir()
    request = enrolment.begin(folder, token, "one", {}, QUICK["probe"](None))
    enrolment.finish(folder, token, enrolment.submit(token, request, None))
    client.publish(make_release(tmp_path, "1"))
    client.start_rollout(f"{MODEL}:1", soak_seconds=0, min_samples=0)
    client.start_capture(MODEL, {"random": 1}, limit=8)
    pictures = (scene(seed, (640, 480)) for seed in range(10_000))
    with ExitStack() as stack:
        stack.callback((agent := Agent(folder).start(share_inputs=True)).stop)
        eventually(lambda: agent.dispatcher and agent.dispatcher.active)
        eventually(lambda: agent.ask(next(pictures)) and len(client.samples(MODEL)) >= 2)
        assert _taken(replicas.first, "sample")
        assert _taken(replicas.second, "sample")
        replicas.first.kill()
        eventually(lambda: agent.ask(next(pictures)) and len(client.samples(MODEL)) == 8)
    for it in client.samples(MODEL):
        assert digest_of(client.sample_file(MODEL, it["id"])) == it["sha256"]
