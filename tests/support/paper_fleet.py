"""The real server's operations and database, with no broker, and devices that run no model.

A device is the agent's own state machine. It speaks, installs and hears only when it is told to.
"""

import shutil

from sqlalchemy import event

from edgefleet_agent.decisions import install, lifecycle
from edgefleet_agent.decisions.device_state import model_assigned, recorded_status
from edgefleet_agent.decisions.lifecycle import Event, ModelState, Phase
from edgefleet_agent.serving.shadow_rules import judge_on_site, shadow_rules
from edgefleet_ota.assignment import Assignment
from edgefleet_ota.messages import Agreement, CaptureStatus, Goodbye, Hello, Problem, Status
from edgefleet_ota.trust.envelope import open_envelope
from edgefleet_server.devices import inventory, labels
from edgefleet_server.domain.plan import Plan
from edgefleet_server.fleet import Fleet
from edgefleet_server.intake import statuses
from edgefleet_server.operations import bundles, withdrawal
from edgefleet_server.queries import rollout_views
from edgefleet_server.rollouts import actions, audience, driver, pins, removals, starting, sweeps
from edgefleet_server.rollouts.survey import survey
from edgefleet_server.settings import Settings
from edgefleet_server.store.tables.devices import Device, Group
from edgefleet_server.store.tables.rollouts import Rollout
from edgefleet_server.trust import repository
from tests.support.releases import MODEL
from tests.support.site import QUICK, Site

VERSIONS = ("1", "2", "3", "4")
CANARY = {"waves": ("1", "100%"), "approve": True}


def make_template(folder):
    """A server's folder in which VERSIONS are published."""
    site = Site(folder, broker="embedded")
    try:
        for version in VERSIONS:
            site.publish(version)
    finally:
        site.close()
    return site.data


class PaperDevice:
    def __init__(self, name, refuses=()):
        self.name, self.refuses = name, set(refuses)
        self.hello = Hello(name, {}, "0.2.0", ("shadow", "compare", "remote"), QUICK["probe"](None))
        self.model, self.serial, self.online = None, (0, 0), True
        self.connection = self.counter = 0
        self.said = None
        self.served = []
        self.samples = None  # How many it has, how many a new release gains, and how many it loses.

    @property
    def serving(self):
        return self.model.current.version if self.model and self.model.current else None

    def status(self):
        self.counter += 1
        return Status(
            instance="only",
            connection=str(self.connection),
            counter=self.counter,
            heartbeat_seconds=86_400,
            serial=self.serial,
            root=(0, ""),
            hello_digest="same",
            models={MODEL: recorded_status(self.model)}
            if self.model and not self.model.order.remove
            else {},
            capture={MODEL: CaptureStatus(labelled=self.samples[0])} if self.samples else {},
        )

    def hear(self, assignment):
        if assignment.serial > self.serial and (self.model or MODEL in assignment.models):
            self.model = model_assigned(self.model or ModelState(), MODEL, assignment)
        self.serial = max(self.serial, assignment.serial)

    def work(self):
        if self.model and self.serving in self.model.withdrawn:
            self.go_back(Problem("withdrawn", "It was withdrawn."))
        if self.model and self.model.phase is Phase.FETCHING:
            wanted = install.candidates(self.model)[0]
            if wanted.version in self.refuses:
                self.model = lifecycle.failed(self.model, Problem("wrong", "It answers wrongly."))
            elif fault := self._test_on_samples():
                self.model = lifecycle.failed(self.model, fault)
            else:
                proving = lifecycle.step(self.model, Event.FETCHED)
                self.model = lifecycle.switched(proving, wanted, None)
                self.served.append(self.serving)
        if self.model and self.model.phase is Phase.TRIAL:
            self.model = lifecycle.committed(self.model)

    def _test_on_samples(self):
        rules = self.serving and shadow_rules(self.model.order, self.serving)
        if not (self.samples and rules and rules.tests_samples):
            return None
        count, gained, lost = self.samples
        rights = [(0, 1)] * gained + [(1, 0)] * lost + [(1, 1)] * (count - gained - lost)
        found = judge_on_site(self.serving, (0, 0), rights, rights, range(count))
        agreement = Agreement(0, 0, 0, found.vouches, found.score)
        self.model = lifecycle.compared(self.model, agreement)
        return found.fault

    def go_back(self, problem=Problem("rolled_back", "Someone at the device asked.")):  # noqa: B008
        if self.model.fallbacks:
            self.model = lifecycle.rolled_back(self.model, self.model.fallbacks[0], problem)
            self.served.append(self.serving)
        else:
            self.model = lifecycle.rollback_failed(self.model, problem)


class PaperFleet:
    def __init__(self, template, folder):
        self.folder, self.devices, self._told = folder, {}, set()
        shutil.copytree(template, folder)
        self.fleet = Fleet(folder, Settings())
        self.fleet.notify = self._told.update
        engine = self.fleet.database.engine
        event.listen(engine, "connect", lambda it, _: it.execute("PRAGMA synchronous = OFF"))
        with self.fleet.read() as work:
            self._trust = repository.trust(work).fleet
        self._template = template

    def wipe(self):
        """Back to the template, keeping the engine with the statements that it has compiled."""
        self.fleet.database.close()
        shutil.copy(self._template / "fleet.db", self.folder)
        self.devices.clear()

    def restart(self):
        self.fleet.database.close()

    def enrol(self, name, given=None, refuses=()):
        self.devices[name] = it = PaperDevice(name, refuses)
        with self.fleet.write() as work:
            device = Device(
                id=name,
                name=name,
                labels=given or {},
                public_key=name,
                enrolled=work.now,
                hello=it.hello,
                hello_digest="same",
            )
            work.db.add(device)
            audience.catch_up(work, device)
        return it

    def start(self, version, **plan):
        quick = {"waves": ("100%",), "soak_seconds": 0, "min_samples": 0, "accept_changes": True}
        with self.fleet.read() as work:
            found = survey(work, MODEL, version, Plan(**quick | plan))
        return starting.start(self.fleet, self.fleet.write(), found).id

    def roll_out(self, version, **plan):
        rollout = self.start(version, **plan)
        self.settle()
        return rollout

    def steer(self, rollout, verb):
        with self.fleet.write() as work:
            actions.VERBS[verb](work, actions.find_rollout(work, rollout))

    def after(self, rollout, verb="rollback"):
        """What each device serves once that verb has had its effect."""
        self.steer(rollout, verb)
        self.settle()
        return self.serving()

    def stranded(self):
        query = "SELECT device FROM alert WHERE code = 'stranded' AND resolved IS NULL"
        return sorted(it for (it,) in self.sql(query))

    def withdraw(self, version):
        with self.fleet.write() as work:
            withdrawal.withdraw(work, MODEL, version, None)

    def remove(self, **select):
        with self.fleet.write() as work:
            removals.record(work, MODEL, inventory.scope_of(work, None, None, select))
            sweeps.begin(work, MODEL)

    def pin(self, name, version=None, accept_changes=True):
        with self.fleet.write() as work:
            pins.pin(work, inventory.find_device(work, name), MODEL, version, accept_changes)

    def unpin(self, name):
        with self.fleet.write() as work:
            pins.unpin(work, inventory.find_device(work, name), MODEL)

    def label(self, name, given):
        with self.fleet.write() as work:
            labels.grant(device := inventory.find_device(work, name), given)
            audience.catch_up(work, device)

    def save_group(self, name, select):
        with self.fleet.write() as work:
            work.db.merge(Group(name=name, select=select))

    def export(self, name, version, accept_changes=True):
        """What the device would find in the bundle."""
        plan = Plan(select={"name": name}, accept_changes=accept_changes)
        audited = self.fleet.write()
        contents = bundles.pack(self.fleet, audited, MODEL, version, plan, 3600, encrypted=False)
        return open_envelope(contents.per_device[name].assignment, self._trust, Assignment)

    def disconnect(self, name):
        (it := self.devices[name]).online = False
        with self.fleet.write() as work:
            goodbye = Goodbye(str(it.connection))
            statuses.handle_goodbye(work, inventory.find_device(work, name), goodbye)

    def connect(self, name):
        it = self.devices[name]
        it.online, it.connection = True, it.connection + 1

    def converse(self, names=None):
        """Each that is online and has news, or was sent some, speaks and hears. True if any did."""
        online = [it for name in names or self.devices if (it := self.devices[name]).online]
        speakers = [it for it in online if it.name in self._told or it.said != _gist(it)]
        self._told.difference_update(it.name for it in speakers)
        if speakers:
            with self.fleet.write() as work:
                rows = list(inventory.load(work, [it.name for it in speakers]))
                for it, row in zip(speakers, rows, strict=True):
                    it.said = _gist(it)
                    desired = statuses.handle_status(work, row.id, it.status())
                    work.to_notify.discard(row.id)
                    if desired.assignment:
                        it.hear(open_envelope(desired.assignment, self._trust, Assignment))
                        it.work()
        return bool(speakers)

    def settle(self):
        for _ in range(40):
            while driver.sweep_once(self.fleet) is not None:
                pass
            if not self.converse():
                before = self._states()
                if not driver.judge_all(self.fleet) and before == self._states():
                    return
        raise AssertionError("The fleet never comes to rest.")

    def serving(self):
        return {name: it.serving for name, it in self.devices.items()}

    def rollout(self, rollout):
        with self.fleet.read() as work:
            return rollout_views.detail(work, work.db.get_one(Rollout, rollout), slice(0, 1000))

    def sql(self, query):
        with self.fleet.read() as work:
            return work.db.connection().exec_driver_sql(query).all()

    def _states(self):
        return self.sql("SELECT state, wave, held FROM rollout"), len(self._told)


def _gist(device):
    return device.connection, device.serial, device.model
