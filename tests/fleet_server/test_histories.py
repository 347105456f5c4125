"""Seeded histories of everything that can happen to a fleet, against a small reference model."""

import random
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

import pytest

from edgefleet_server.errors import ConflictError
from edgefleet_server.queries import counts
from edgefleet_server.rollouts import driver, sweeps
from tests.support.paper_fleet import VERSIONS
from tests.support.releases import MODEL

SIDES = ("north", "south")


@dataclass
class Told:
    """What the reference knows of a rollout. Times are steps of the history."""

    version: str
    side: str | None
    begun: int
    first: set  # The devices that it selected at its start,
    ever: set  # at any time,
    early: set  # and before it completed.
    reached: set = field(default_factory=set)
    left_by: set = field(default_factory=set)  # Devices that went back by themselves.
    rolled_back: int = 0
    pin: bool = False


class Reference:
    def __init__(self):
        self.rollouts, self.sides, self.pins, self.withdrawn = {}, {}, {}, set()
        self.own_choice = {}

    def selected(self, side):
        return {name for name, it in self.sides.items() if side in (None, it)}

    def move(self, name, side, states):
        self.sides[name] = side
        for number, it in self.rollouts.items():
            it.ever |= set() if it.pin else self.selected(it.side)
            it.early |= set() if states[number] == "completed" else it.ever

    def covers(self, told, name, *, surely):
        now = set() if told.pin else self.selected(told.side)
        return name in (told.first | now if surely else told.ever)

    def is_void(self, told, name, *, surely):
        return told.version in self.withdrawn or any(
            it.version == told.version
            and it.rolled_back > told.begun
            and self.covers(it, name, surely=surely)
            for it in self.rollouts.values()
        )

    def is_taken_back(self, version, name):
        """Every rollout that could have brought it is undone, and one at least selects it."""
        ours = [it for it in self.rollouts.values() if it.version == version and name in it.ever]
        ours = [it for it in ours if not it.pin or name in self.pins or it.rolled_back]
        return version in self.withdrawn or (
            bool(ours) and all(self.is_void(it, name, surely=True) for it in ours)
        )

    def allowed(self, device, states):
        """The versions that it may serve, or None if no good one is sure to be offered.

        There are several only where the outcome rests on when a device heard something.
        """
        name, maybe = device.name, set()
        for number, it in sorted(self.rollouts.items(), reverse=True):
            if it.pin or name not in it.ever or self.is_void(it, name, surely=True):
                continue
            if it.version in device.refuses:
                continue
            maybe.add(it.version)
            awaited = any(
                later > number and name in told.ever and states[later] in ("paused", "halted")
                for later, told in self.rollouts.items()
            )
            follows = states[number] == "completed" and name in self.selected(it.side)
            follows = follows and not (awaited and name in it.early and device.serving)
            doubtful = self.is_void(it, name, surely=False) or any(
                name in other.left_by and other.version == it.version
                for other in self.rollouts.values()
            )
            if (follows or name in it.reached) and not doubtful:
                own = self.own_choice.get(name, set())
                return maybe | {it for it in own if not self.is_taken_back(it, name)}
        return None


class History:
    def __init__(self, paper, seed):
        self.paper, self.chance, self.model = paper, random.Random(seed), Reference()
        self.step, self.log = 0, []

    def run(self):
        for _ in range(2):
            self.enrol()
        acts = {
            self.start: 7, self.roll_back: 5, self.withdraw: 1, self.pin: 2, self.unpin: 2,
            self.relabel: 2, self.enrol: 1, self.outage: 3, self.steer: 3, self.own_rollback: 1,
            self.paper.restart: 1,
        }  # fmt: skip
        for act in [self.start, *self.chance.choices([*acts], [*acts.values()], k=9)]:
            self.step += 1
            with suppress(ConflictError):
                act()
            self.pass_some_time()
        for name, device in self.paper.devices.items():
            if not device.online:
                self.paper.connect(name)
        self.paper.settle()
        self.note_arrivals()

    def pass_some_time(self):
        how = self.chance.choice(["settle", "settle", "none", "batch", "word"])
        self.log.append(how)
        if how == "settle":
            self.paper.settle()
        elif how == "batch":
            driver.sweep_once(self.paper.fleet)
        elif how == "word":
            self.paper.converse([self.device().name])
        self.note_arrivals()

    def note_arrivals(self):
        for number, name in self.paper.sql(
            "SELECT m.rollout, m.device FROM member m JOIN rollout r ON r.id = m.rollout "
            "WHERE m.state = 'updated' AND m.tick >= r.retry_tick"
        ):
            told = self.model.rollouts[number]
            assert told.version in self.paper.devices[name].served
            told.reached.add(name)

    def states(self):
        return dict(self.paper.sql("SELECT id, state FROM rollout"))

    def device(self):
        return self.chance.choice(list(self.paper.devices.values()))

    def do(self, what, *arguments, **more):
        self.log.append((what, *arguments, more))
        return getattr(self.paper, what)(*arguments, **more)

    def enrol(self):
        name, side = f"d{len(self.paper.devices)}", self.chance.choice(SIDES)
        refuses = self.chance.sample(VERSIONS, self.chance.random() < 0.15)
        self.do("enrol", name, {"side": side}, refuses)
        self.model.move(name, side, self.states())

    def relabel(self):
        name, side = self.device().name, self.chance.choice(SIDES)
        self.do("label", name, {"side": side})
        self.model.move(name, side, self.states())

    def outage(self):
        device = self.device()
        self.do("disconnect" if device.online else "connect", device.name)

    def start(self):
        version, side = self.chance.choice(VERSIONS), self.chance.choice([None, None, *SIDES])
        plan = self.chance.choice(
            [{}, {}, {}, {"waves": ("1", "100%"), "approve": True}, {"max_downloads": 1}]
        )
        plan = plan | {"select": {"side": side} if side else {}, "roll_back": False}
        number, chosen = self.do("start", version, **plan), self.model.selected(side)
        self.model.rollouts[number] = Told(version, side, self.step, chosen, {*chosen}, {*chosen})

    def roll_back(self):
        if numbers := list(self.model.rollouts):
            self.do("steer", number := self.chance.choice(numbers[-3:]), "rollback")
            self.model.rollouts[number].rolled_back = self.step

    def steer(self):
        if not (numbers := [it for it, told in self.model.rollouts.items() if not told.pin]):
            return
        number = self.chance.choice(numbers[-2:])
        verb = self.chance.choice(["pause", "resume", "promote", "promote", "abort", "retry"])
        self.do("steer", number, verb)
        if verb == "retry" and (told := self.model.rollouts[number]).rolled_back > told.begun:
            told.begun, told.reached = self.step, set()

    def withdraw(self):
        self.do("withdraw", version := self.chance.choice(VERSIONS))
        self.model.withdrawn.add(version)

    def pin(self):
        name, version = self.device().name, self.chance.choice([None, None, *VERSIONS])
        self.do("pin", name, version)
        self.model.pins[name] = version
        if version:
            number = max(self.model.rollouts, default=0) + 1
            self.model.rollouts[number] = Told(
                version, None, self.step, {name}, {name}, {name}, pin=True
            )

    def unpin(self):
        if self.model.pins:
            self.do("unpin", name := self.chance.choice(sorted(self.model.pins)))
            del self.model.pins[name]

    def own_rollback(self):
        device = self.device()
        if device.model and device.model.fallbacks:
            self.log.append(("own rollback", device.name))
            for it in self.model.rollouts.values():
                it.left_by |= {device.name} if it.version == device.serving else set()
            device.go_back()
            self.model.own_choice.setdefault(device.name, set()).add(device.serving)

    def check_devices(self):
        """Returns how many had just one right answer."""
        states, sharp = self.states(), 0
        for name, device in self.paper.devices.items():
            if name in self.model.pins:
                self.check_pinned(device)
            elif (allowed := self.model.allowed(device, states)) is not None:
                assert device.serving in allowed, name
                sharp += len(allowed) == 1
            held = [it.version for it in device.model.fallbacks] if device.model else []
            assert not [it for it in held if self.model.is_taken_back(it, name)], name
        return sharp

    def check_pinned(self, device):
        name, version = device.name, self.model.pins[device.name]
        if version and version not in device.refuses and name not in self.model.own_choice:
            told = [it for it in self.model.rollouts.values() if it.pin and name in it.first][-1]
            assert self.model.is_void(told, name, surely=False) or device.serving == version
        wanted = dict(self.paper.sql("SELECT device, wanted FROM standing"))
        assert device.serving in self.model.withdrawn or wanted.get(name) in (
            device.serving,
            version,
        )

    def check_counts(self):
        serving = self.paper.serving()
        with self.paper.fleet.read() as work:
            assert counts.versions_in_use(work).versions[MODEL] == Counter(
                filter(None, serving.values())
            )
        stranded = self.paper.stranded()
        for name, version in serving.items():
            assert name in stranded or not self.model.is_taken_back(version, name), name
        for number, told in self.model.rollouts.items():
            shown = self.paper.rollout(number)
            on_it = {it.name for it in shown.devices if serving[it.name] == told.version}
            assert (shown.serving, shown.counts) == (
                len(on_it),
                Counter(it.state for it in shown.devices),
            )
            assert shown.state != "running"
            assert shown.state in ("withdrawn", "rolled-back") or not (
                told.version in self.model.withdrawn or told.rolled_back > told.begun
            )
            for it in shown.devices:
                self.check_member(told, shown, it, it.name in on_it)

    def check_member(self, told, shown, member, on_it):
        step, name = member.state, member.name
        assert step not in ("waiting", "downloading", "rolling-back")
        assert step != "pending" or shown.state in ("paused", "halted")
        assert not (step == "rolled-back" and on_it)
        if self.model.is_void(told, name, surely=True):
            assert step != "updated"
            assert step in ("failed", "skipped", "superseded") or not on_it
        elif name in told.reached - told.left_by and not self.model.is_void(
            told, name, surely=False
        ):
            assert step == "updated"  # What a rollout did stays as history.


def _live_through(paper, seeds, monkeypatch):
    monkeypatch.setattr(sweeps, "MAX_DEVICES", 2)  # So that much happens in mid-sweep.
    sharp = 0
    for seed in seeds:
        paper.wipe()
        history = History(paper, seed)
        try:
            history.run()
            sharp += history.check_devices()
            history.check_counts()
        except AssertionError as error:
            steps = "\n".join(map(str, history.log))
            raise AssertionError(f"Seed {seed}, serving {paper.serving()}:\n{steps}") from error
    assert sharp > len(seeds) / 2


def test_devices_end_on_what_the_reference_says_and_the_counts_agree(paper, monkeypatch):
    _live_through(paper, [*range(20), 140, 1321, 1531], monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(1000, 11_000, 500))
def test_ten_thousand_histories(paper, monkeypatch, first):
    _live_through(paper, range(first, first + 500), monkeypatch)
