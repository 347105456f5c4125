"""Counts what each artifact has done."""

import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from agent.serving.wire import Answer
from agent.serving.worker import Running
from ota.messages import Installed
from ota.telemetry import LOOKS, Metrics, Summary, bucket_of, confidence_bin, look_bin

# Fewer, and a summary would tell the server what was in one picture.
FEWEST_IN_A_SUMMARY = 20
MOST_CLASSES = 64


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


class Summariser:
    def __init__(self) -> None:
        self._samples = 0
        self._classes: Counter[int] = Counter()
        self._confidence: Counter[int] = Counter()
        self._looks: dict[str, Counter[int]] = {name: Counter() for name in LOOKS}

    def add(self, answer: Answer) -> None:
        if answer.best or answer.looks:
            self._samples += 1
        if answer.best:
            self._classes[answer.best[0]] += 1
            self._confidence[confidence_bin(answer.best[1])] += 1
        for name, level in zip(LOOKS, answer.looks or (), strict=False):
            self._looks[name][look_bin(level)] += 1

    def summary(self) -> Summary | None:
        if self._samples < FEWEST_IN_A_SUMMARY:
            return None
        classes = dict(self._classes.most_common(MOST_CLASSES))
        looks = {name: dict(counts) for name, counts in self._looks.items() if counts}
        return Summary(self._samples, classes, dict(self._confidence), looks)


class Ledger:
    """One model's tallies. Its station's lock guards it."""

    def __init__(self) -> None:
        self.totals: dict[Installed, Tally] = defaultdict(Tally)  # Since the agent started.
        self._recent: dict[Running, Tally] = defaultdict(Tally)  # Since the last report.
        self._summarisers: dict[Installed, Summariser] = defaultdict(Summariser)

    def add(self, running: Running, milliseconds: float, answer: Answer | None) -> None:
        self._recent[running].add(milliseconds, answer)
        self.totals[running.installed].add(milliseconds, answer)
        if answer:
            self._summarisers[running.installed].add(answer)

    def keep_only(self, kept: set[Installed]) -> None:
        for table in (self.totals, self._summarisers):
            for installed in table.keys() - kept:
                del table[installed]

    def take_metrics(self, name: str, *, summaries: bool) -> list[Metrics]:
        recent, self._recent = self._recent, defaultdict(Tally)
        return [
            _metrics(name, it, tally, self._take_summary(it.installed) if summaries else None)
            for it, tally in recent.items()
        ]

    def _take_summary(self, installed: Installed) -> Summary | None:
        if summary := self._summarisers[installed].summary():
            del self._summarisers[installed]
        return summary


def _metrics(name: str, running: Running, tally: Tally, summary: Summary | None) -> Metrics:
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
        summary=summary,
    )
