"""Counts what each artifact has done."""

import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from agent.serving.wire import Answer
from agent.serving.worker import Running
from ota.messages import Installed
from ota.summary import Summariser, Summary
from ota.telemetry import Metrics, bucket_of


@dataclass
class Tally:
    since: float = field(default_factory=time.monotonic)
    requests: int = 0
    errors: int = 0
    latency: Counter[int] = field(default_factory=Counter)  # With the wait for the worker.
    prepare: Counter[int] = field(default_factory=Counter)
    model: Counter[int] = field(default_factory=Counter)

    def add(self, milliseconds: float, answer: Answer | None) -> None:
        self.requests += 1
        if answer is None:
            self.errors += 1
            return
        self.latency[bucket_of(milliseconds)] += 1
        self.prepare[bucket_of(answer.prepare_ms)] += 1
        self.model[bucket_of(answer.model_ms)] += 1


class Ledger:
    """One model's tallies. Its station's lock guards it."""

    def __init__(self) -> None:
        self.totals: dict[Installed, Tally] = defaultdict(Tally)  # Since the agent started.
        self._recent: dict[Running, Tally] = defaultdict(Tally)  # Since the last report.
        # For each camera, and under "" for the API's callers.
        self._summarisers: dict[Installed, dict[str, Summariser]] = defaultdict(
            lambda: defaultdict(Summariser)
        )

    def add(
        self, running: Running, milliseconds: float, answer: Answer | None, camera: str = ""
    ) -> None:
        self._recent[running].add(milliseconds, answer)
        self.totals[running.installed].add(milliseconds, answer)
        if answer:
            self._summarisers[running.installed][camera].add(answer.signals, answer.looks)

    def keep_only(self, kept: set[Installed]) -> None:
        for table in (self.totals, self._summarisers):
            for installed in table.keys() - kept:
                del table[installed]

    def take_metrics(self, name: str, *, summaries: bool) -> list[Metrics]:
        recent, self._recent = self._recent, defaultdict(Tally)
        return [
            _metrics(name, it, tally, self._take_summaries(it.installed) if summaries else {})
            for it, tally in recent.items()
        ]

    def _take_summaries(self, installed: Installed) -> dict[str, Summary]:
        summarisers = self._summarisers[installed]
        ready = {source: full for source, it in summarisers.items() if (full := it.summary())}
        for source in ready:
            del summarisers[source]
        return ready


def _metrics(name: str, running: Running, tally: Tally, summaries: dict[str, Summary]) -> Metrics:
    execution = running.worker.loaded.execution
    return Metrics(
        model=name,
        version=running.installed.version,
        target=running.installed.target,
        runtime=execution.runtime,
        processor=execution.processor,
        seconds=round(time.monotonic() - tally.since, 1),
        requests=tally.requests,
        errors=tally.errors,
        latency=dict(tally.latency),
        memory_bytes=running.worker.memory_bytes(),
        stages={"prepare": dict(tally.prepare), "model": dict(tally.model)},
        summary=summaries.get(""),
        cameras={camera: it for camera, it in summaries.items() if camera},
    )
