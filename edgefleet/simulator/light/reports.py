"""A light device's telemetry. Every period, on every release, it sees the same requests."""

import itertools
import secrets
import time
from collections import Counter, deque
from functools import cached_property
from typing import Any

import msgspec
from msgspec.structs import replace

from edgefleet.simulator.scenario import Scenario
from edgefleet.simulator.worker import CLASSES, Site
from edgefleet_agent.decisions.conversation import BATCH_BYTES
from edgefleet_ota.messages import Installed
from edgefleet_ota.summary import Summariser
from edgefleet_ota.telemetry import Batch, Body, Event, Metrics, Record, Vitals, bucket_of
from edgefleet_targets.tasks import Signals

MOST_REQUESTS = 100  # In one report, whatever the rate.


class Reports:
    def __init__(self, site: Site, scenario: Scenario, sent: Counter[str]) -> None:
        self._site, self._scenario, self._sent = site, scenario, sent
        self._run, self._numbers = secrets.token_hex(4), itertools.count()
        self.waiting: deque[tuple[str, float, bytes]] = deque()

    def add_metrics(self, model: str, serving: Installed) -> None:
        if self._usual.requests:
            self._add(
                replace(self._usual, model=model, version=serving.version, target=serving.target)
            )
            self._sent["requests"] += self._usual.requests

    def add_vitals(self, seconds: float) -> None:
        sizes: dict[str, Any] = {"memory_free_bytes": 3 * 2**30, "disk_free_bytes": 16 * 2**30}
        self._add(Vitals(seconds=seconds, cpu=0.1, agent_cores=0.1, memory_bytes=2**32, **sizes))

    def add_event(self, event: Event) -> None:
        self._add(event)
        self._sent["events"] += 1

    def oldest(self) -> Batch:
        records, room, now = [], BATCH_BYTES, time.monotonic()
        for name, at, body in self.waiting:
            if (room := room - len(body) - 80) < 0:
                break
            records.append(Record(name, round(now - at, 1), msgspec.Raw(body)))
        return Batch(tuple(records))

    def forget_through(self, name: str) -> None:
        while any(it[0] == name for it in self.waiting):
            self.waiting.popleft()

    def _add(self, body: Body) -> None:
        name = f"{self._run}{next(self._numbers):08x}"
        self.waiting.append((name, time.monotonic(), msgspec.json.encode(body)))
        self._sent["reports"] += 1

    @cached_property
    def _usual(self) -> Metrics:
        site, chance, seconds = self._site, self._site.chance, self._scenario.report_seconds
        requests = min(round(self._scenario.rate * seconds), MOST_REQUESTS)
        summariser, latency = Summariser(), Counter[int]()
        for best in chance.choices(range(CLASSES), site.mix, k=requests):
            latency[bucket_of(site.milliseconds * chance.lognormvariate(0, 0.1))] += 1
            looks = (chance.gauss(110, 20), chance.gauss(50, 10), chance.gauss(12, 3))
            summariser.add(Signals((best, chance.betavariate(8, 2))), looks)
        return Metrics(
            model="",
            version="",
            target="",
            runtime="simulated",
            processor="cpu",
            seconds=seconds,
            requests=requests,
            errors=0,
            latency=dict(latency),
            memory_bytes=60 * 10**6,
            stages={"prepare": {bucket_of(1): requests}, "model": dict(latency)},
            summary=summariser.summary(),
        )
