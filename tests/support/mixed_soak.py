"""A real agent with two models under traffic, through seeded rounds of faults that overlap.

Every answer is checked. After each round both models must answer and the agent must be ready. Every
so often the server's figures must equal the callers' own tally.
"""

import itertools
import random
import resource
import shutil
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field

from sqlmodel import select

from edgefleet_server.store.tables.telemetry import DeviceEvent
from tests.support import faults
from tests.support.callers import Callers, reported
from tests.support.faults import OTHER
from tests.support.processes import AgentProcess
from tests.support.releases import BLUE, GREEN, LABELS, MODEL, RED
from tests.support.shortages import allow_many_files
from tests.support.soak import NO_TRIAL
from tests.support.waiting import eventually

PICTURES = dict(zip(LABELS, (RED, GREEN, BLUE), strict=True))
NAMES = {MODEL: LABELS, OTHER: ("rot", "grün", "blau")}
ROUNDS_BETWEEN_CHECKS = 25
PATIENCE = 180  # Only there to end a broken run.


@dataclass
class Result:
    faults: Counter = field(default_factory=Counter)
    recoveries: list = field(default_factory=list)  # Seconds, from the end of each round.
    sound: Counter = field(default_factory=Counter)  # The outcomes of sound requests.
    requests: int = 0  # Of every kind.
    equal_checks: int = 0
    uncounted: int = 0  # Still in memory when the agent was killed, or stopped with no disk.
    events: Counter = field(default_factory=Counter)
    log_bytes: int = 0
    wrong: list = field(default_factory=list)


class Rig:
    def __init__(self, site, disk, set_clock, seed):
        self.site, self.disk, self.set_clock = site, disk, set_clock
        self.chance, self.result, self.withdrawn = random.Random(seed), Result(), frozenset()
        folder = shutil.move(site.enrol("one").folder, disk / "state")
        self.agent = AgentProcess(folder, set_clock(0), site.folder / "agent.log")
        self.callers, self.round = Callers(self.agent), []
        self._versions, self._allowance = map(str, itertools.count(1)), Counter()
        self._go, self._ended = threading.Event(), threading.Event()
        self._asking = {model: threading.Lock() for model in NAMES}

    def run(self, rounds):
        allow_many_files()
        self._start()
        self.site.deploy(
            "1", {"request_seconds": 2}, name=OTHER, fault="hangs", labels=NAMES[OTHER]
        )
        for _ in range(2):
            self.site.deploy(next(self._versions), NO_TRIAL)
        threads = [threading.Thread(target=self._keep_asking, args=(it,)) for it in NAMES]
        for thread in threads:
            thread.start()
        try:
            self._go.set()
            for number, self.round in enumerate(rounds, start=1):
                self._strike()
                if number % ROUNDS_BETWEEN_CHECKS == 0:
                    self._check_figures()
            self._check_figures()
        finally:
            self._ended.set()
            self._go.set()
            self.agent.kill()
            for thread in threads:
                thread.join()
        self._check_the_rest()
        return self.result

    def ask(self, model, colour, data=None):
        withdrawn = self.withdrawn
        outcome, reply = self.callers.ask(data or PICTURES[colour], model, PATIENCE)
        self.result.sound.update([outcome])
        if outcome == "answered":
            said = reply["model"], reply["predictions"][0]["label"]
            is_right = said == (model, NAMES[model][LABELS.index(colour)])
            if not is_right or (model == MODEL and reply["version"] in withdrawn):
                self._complain(f"{colour} was answered with {reply}")
        self.expect(colour, [(outcome, reply)], {"answered", "busy", "unavailable", "lost"})
        return outcome == "answered"

    def expect(self, asked, replies, allowed):
        for outcome, reply in replies:
            if outcome not in allowed:
                self._complain(f"{asked} got {outcome}: {reply}")

    def status(self):
        return self.agent.http.get(f"{self.agent.url}/v1/models").json()[MODEL]

    def await_status(self, holds):
        eventually(lambda: "serving" in (status := self.status()) and holds(status), PATIENCE)

    def start_update(self):
        self.site.publish(version := next(self._versions))
        self.site.start_rollout(version, limits=self.chance.choice([None, NO_TRIAL]))
        return version

    def restart(self, end):
        self._go.clear()  # Requests in hand go on. A new one could reach whoever has the port next.
        end()
        self._read_log()
        self._start()
        self._go.set()

    def _start(self):
        self.agent.start(seconds=PATIENCE)
        resource.prlimit(self.agent.process.pid, resource.RLIMIT_NOFILE, (1024, 1024))

    def _keep_asking(self, model):
        colours = itertools.cycle(LABELS)
        while self._go.wait() and not self._ended.wait(0.03):
            with self._asking[model]:
                if self._go.is_set():
                    self.ask(model, next(colours))

    def _strike(self):
        no_disk = {faults.disk_full, faults.disk_read_only} & {*self.round}
        forgets = faults.agent_killed in self.round or (
            faults.agent_stopped in self.round and no_disk
        )
        if forgets:
            self._check_figures()
            time.sleep(self.chance.uniform(0.1, 0.7))
        with ExitStack() as lasting:
            for fault in self.round:
                lasting.enter_context(contextmanager(fault)(self))
            time.sleep(self.chance.uniform(0.02, 0.3))
        ended = time.monotonic()
        for model in NAMES:
            eventually(lambda model=model: self.ask(model, "red"), PATIENCE)
        ready = f"{self.agent.url}/v2/health/ready"
        once = {"Connection": "close"}
        eventually(lambda: self.agent.http.get(ready, headers=once).status_code == 200, PATIENCE)
        self.result.recoveries.append(time.monotonic() - ended)
        self.result.faults.update(it.__name__ for it in self.round)
        if forgets:
            self._allow_for_what_was_in_memory()

    @contextmanager
    def _quiet(self):
        self._go.clear()
        with self._asking[MODEL], self._asking[OTHER]:
            yield
        self._go.set()

    def _difference(self):
        """What the callers got, less what the server says. The agent cannot count a lost one."""
        difference = Counter({key: n for key, n in self.callers.got.items() if key[1] != "lost"})
        difference.subtract(reported(self.site))
        difference.subtract(self._allowance)
        return {key: count for key, count in difference.items() if count}

    def _check_figures(self):
        with self._quiet():
            with suppress(AssertionError):
                eventually(lambda: time.sleep(0.1) or not self._difference(), PATIENCE / 2)
            if difference := self._difference():
                self._complain(f"Callers got this much more than the server says: {difference}")
                self._allowance.update(difference)
            self.result.equal_checks += not difference

    def _allow_for_what_was_in_memory(self):
        """A marked request comes after all the others, and shows that the spool has been sent."""
        with self._quiet():
            before = reported(self.site)[OTHER, "bad_input"]
            self.callers.ask(b"", OTHER)
            eventually(lambda: reported(self.site)[OTHER, "bad_input"] > before, PATIENCE)
            self.callers.ask(b"", OTHER)  # And that the other model's report has followed it.
            eventually(lambda: reported(self.site)[OTHER, "bad_input"] > before + 1, PATIENCE)
            difference = self._difference()
            self._allowance.update(difference)
            self.result.uncounted += sum(count for count in difference.values() if count > 0)
            if any(count < -1 for count in difference.values()):  # One may have been in hand.
                self._complain(f"The server counts requests that nobody made: {difference}")

    def _read_log(self):
        self.result.log_bytes += len(log := self.agent.log)
        for trace in log.split("Traceback")[1:]:
            if "Too many open files" not in trace[:2000] and "in <module>" not in trace[:2000]:
                self._complain(f"The agent logged a traceback{trace[:2000]}")

    def _check_the_rest(self):
        self._read_log()
        self.result.requests = self.callers.got.total()
        with self.site.server.fleet.read() as work:
            self.result.events.update(work.db.exec(select(DeviceEvent.code)))
        for code in {"telemetry_lost", "telemetry_dropped", "tampered"} & {*self.result.events}:
            self._complain(f"It reported {code}.")

    def _complain(self, what):
        names = ", ".join(it.__name__ for it in self.round)
        self.result.wrong.append(f"Round {len(self.result.recoveries) + 1} ({names}): {what}")


def mixed_faults(site, disk, set_clock, count, seed):
    """At least `count` faults. A seed fixes which come together, but not their very moments."""
    chance, rounds = random.Random(seed), []
    while sum(map(len, rounds)) < count:
        rounds.append(faults.draw(chance))
    return soak(site, disk, set_clock, rounds, seed)


def soak(site, disk, set_clock, rounds, seed):
    rig = Rig(site, disk, set_clock, seed)
    try:
        return rig.run(rounds)
    except Exception as error:
        raise AssertionError(
            f"In {rig.round}, after {rig.result.wrong}\n{rig.agent.log[-3000:]}"
        ) from error
    finally:
        rig.agent.kill()
