"""A real server, broker and agents in the test's own process, where it can look inside them."""

import json
import time
from contextlib import ExitStack
from functools import cache

from sqlalchemy import MetaData

from edgefleet.client import Client
from edgefleet_agent import daemon
from edgefleet_agent.link import enrolment
from edgefleet_agent.serving.wire import File
from edgefleet_agent.settings import Settings
from edgefleet_ota.enrolment import parse_join_token
from edgefleet_server import server
from edgefleet_targets.probe import probe
from tests.support.releases import MODEL, RED, make_release
from tests.support.waiting import eventually

FREE_PORTS = {"port": 0, "enroll_port": 0, "mqtt_port": 0}
QUICK = {
    "threads": 1,
    "heartbeat_seconds": 0.5,
    "reply_timeout_seconds": 0.5,
    "probe": cache(probe),
}


class Site:
    def __init__(self, folder, broker="auto", ports=FREE_PORTS, passphrase=None, **stores):
        self.folder, self.data = folder, folder / "server"
        self.skew = 0  # Seconds added to the server's clock.
        self.agents, self.passphrase = [], passphrase
        self._stack = ExitStack()
        self.start(broker=broker, **ports, **stores)

    def start(self, **settings):
        running = server.running(
            self.data, lambda: time.time() + self.skew, self.passphrase, **settings
        )
        self.server = self._stack.enter_context(running)
        self.token = (self.data / "admin-token").read_text().strip()
        self.client = self._stack.enter_context(Client(self.server.settings.api_url, self.token))

    def stop(self):
        self._stack.close()

    def close(self):
        for agent in self.agents:
            agent.stop()
        self.stop()

    def enrol(self, name, labels=None, stand_in=None, token=None, proxy=None):
        token = parse_join_token(token or self.client.create_token()["token"])
        (folder := self.folder / name).mkdir(exist_ok=True)
        request = enrolment.begin(folder, token, name, labels or {}, QUICK["probe"](stand_in))
        enrolment.finish(folder, token, enrolment.submit(token, request, proxy))
        return self.agent_on(folder, stand_in)

    def agent_on(self, folder, stand_in=None):
        self.agents.append(agent := Agent(folder, stand_in))
        return agent

    def add(self, name="one", labels=None, stand_in=None, **settings):
        """An agent that is enrolled, running and online."""
        agent = self.enrol(name, labels, stand_in).start(**settings)
        self.await_online(name)
        return agent

    def await_online(self, name):
        eventually(lambda: self.client.device(name)["online"])

    def publish(self, version, keys=(), **options):
        self.client.publish(folder := make_release(self.folder, version, **options), keys=keys)
        return folder

    def start_rollout(self, version, model=MODEL, **plan):
        plan = {"waves": ["100%"], "soak_seconds": 0, "min_samples": 0, "roll_back": False} | plan
        return self.client.start_rollout(f"{model}:{version}", **plan)

    def roll_out(self, version, **plan):
        return self.wait(self.start_rollout(version, **plan))

    def deploy(self, version, limits=None, **options):
        self.publish(version, **options)
        rollout = self.roll_out(version, model=options.get("name", MODEL), limits=limits)
        assert rollout["state"] == "completed", rollout
        return rollout

    def wait(self, rollout):
        return self.client.wait_for_rollout(rollout["id"], timeout_seconds=90)

    def steer(self, rollout, verb):
        return self.wait(self.client.steer_rollout(rollout["id"], verb))

    def member(self, rollout, name="one"):
        return next(
            it for it in self.client.rollout(rollout["id"])["devices"] if it["name"] == name
        )

    def stored_text(self):
        """Every row of the database."""
        with self.server.fleet.read() as work:
            (schema := MetaData()).reflect(connection := work.db.connection())
            return str([connection.execute(it.select()).all() for it in schema.sorted_tables])

    def events(self, name="one"):
        return [event["code"] for event in reversed(self.client.device(name)["events"])]

    def alerts(self):
        return [alert["code"] for alert in self.client.alerts()]


class Agent:
    def __init__(self, folder, stand_in=None):
        self.folder, self.stand_in = folder, stand_in
        self._stack = ExitStack()

    def start(self, **settings):
        running = daemon.running(self.folder, Settings(**QUICK | settings), self.stand_in)
        self.device, self.link = self._stack.enter_context(running)
        return self

    def stop(self):
        self._stack.close()

    def restart(self, **settings):
        self.stop()
        return self.start(**settings)

    @property
    def dispatcher(self):
        return self.device.dispatchers.get(MODEL)

    @property
    def status(self):
        return self.device.statuses()[MODEL]

    def ask(self, data=RED):
        """The version that answered, and its answer."""
        reply = self.dispatcher.ask(File(), data)
        return reply.installed.version, json.loads(bytes(reply.body))[0]["label"]

    def predictions(self, data=RED):
        return json.loads(bytes(self.dispatcher.ask(File(), data).body))

    def serves(self):
        version, label = self.ask()
        assert label == "red"
        return version

    def await_version(self, version):
        eventually(
            lambda: self.dispatcher.active and self.dispatcher.active.installed.version == version
        )
        assert self.serves() == version
