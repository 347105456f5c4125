"""Counts what callers got from each artifact, and how its runs went.

A call is counted once, by its outcome. It makes no run if it is refused, and two if it is tried
again. Only runs are evidence about a release.
"""

import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from edgefleet_agent.serving.call import Call
from edgefleet_agent.serving.wire import Answer
from edgefleet_agent.serving.worker import ModelInstance
from edgefleet_ota.messages import Installed
from edgefleet_ota.summary import Summariser, Summary
from edgefleet_ota.telemetry import Generated, Metrics, Outcome, bucket_of
from edgefleet_targets.chat.spec import Usage


@dataclass
class Tokens:
    """What a generator has read and written."""

    prompt: int = 0
    cached: int = 0
    written: int = 0
    writing_seconds: float = 0
    first_token: Counter[int] = field(default_factory=Counter)
    endings: Counter[str] = field(default_factory=Counter)

    def add(self, usage: Usage, *, timed: bool) -> None:
        self.prompt += usage.prompt_tokens
        self.cached += usage.cached_tokens
        self.written += usage.tokens
        self.writing_seconds += usage.writing_ms / 1000
        self.endings[usage.ending] += 1
        if timed and usage.tokens:
            self.first_token[bucket_of(usage.first_token_ms)] += 1

    def record(self) -> Generated | None:
        figures = self.prompt, self.cached, self.written, round(self.writing_seconds, 4)
        counts = dict(self.first_token), dict(self.endings)
        return Generated(*figures, *counts) if self.endings else None


@dataclass
class Tally:
    since: float = field(default_factory=time.monotonic)
    outcomes: Counter[str] = field(default_factory=Counter)
    latency: Counter[int] = field(default_factory=Counter)  # Of answered calls, from arrival.
    queue: Counter[int] = field(default_factory=Counter)
    runs: int = 0
    failed_runs: int = 0
    prepare: Counter[int] = field(default_factory=Counter)
    model: Counter[int] = field(default_factory=Counter)
    batch_seconds: float = 0  # See `Metrics`.
    tokens: Tokens = field(default_factory=Tokens)

    def add_call(self, call: Call, outcome: Outcome, now: float) -> None:
        self.outcomes[outcome.value] += 1
        if outcome is Outcome.ANSWERED:
            self.latency[bucket_of((now - call.arrived) * 1000)] += 1
            self.queue[bucket_of(((call.taken or now) - call.queued) * 1000)] += 1

    def add_run(self, answer: Answer | None, *, timed: bool = True) -> None:
        self.runs += 1
        if answer is None:
            self.failed_runs += 1
            return
        if answer.usage:
            self.tokens.add(answer.usage, timed=timed)
            self.batch_seconds += answer.usage.first_token_ms / 1000
        if not timed:
            return
        self.prepare[bucket_of(answer.prepare_ms)] += 1
        self.model[bucket_of(answer.model_ms)] += 1
        self.batch_seconds += (answer.samples - 1) * answer.model_ms / 1000


class Tallies:
    """One model's tallies. Its dispatcher's lock guards it."""

    def __init__(self) -> None:
        self.totals: dict[Installed, Tally] = defaultdict(Tally)  # Since the agent started.
        self._recent: dict[Installed, Tally] = defaultdict(Tally)  # Since the last report.
        self._workers: dict[Installed, ModelInstance] = {}  # The last to run in that time.
        # For each camera, and under "" for the API's callers.
        self._summarisers: dict[Installed, dict[str, Summariser]] = defaultdict(
            lambda: defaultdict(Summariser)
        )

    def add_call(self, installed: Installed, call: Call, outcome: Outcome, now: float) -> None:
        for table in (self._recent, self.totals):
            table[installed].add_call(call, outcome, now)

    def add_run(
        self, running: ModelInstance, answer: Answer | None, camera: str = "", *, fair: bool = True
    ) -> None:
        """The gates judge a release by the reports, so those get the time only of a `fair` run."""
        self._workers[running.installed] = running
        self._recent[running.installed].add_run(answer, timed=fair)
        self.totals[running.installed].add_run(answer)
        if answer:
            takes = running.worker.loaded.contract.input_kind
            self._summarisers[running.installed][camera].add(answer.signals, answer.looks, takes)

    def keep_only(self, kept: set[Installed]) -> None:
        for table in (self.totals, self._summarisers):
            for installed in table.keys() - kept:
                del table[installed]

    def take_metrics(self, name: str, *, summaries: bool) -> list[Metrics]:
        metrics = [self._metrics(name, it, summaries) for it in self._recent]
        self._recent, self._workers = defaultdict(Tally), {}
        return metrics

    def _metrics(self, name: str, installed: Installed, with_summaries: bool) -> Metrics:
        tally, running = self._recent[installed], self._workers.get(installed)
        summaries = self._take_summaries(installed) if with_summaries else {}
        execution = running.worker.loaded.execution if running else None
        stages = {"queue": tally.queue, "prepare": tally.prepare, "model": tally.model}
        return Metrics(
            model=name,
            version=installed.version,
            target=installed.target,
            runtime=execution.runtime if execution else "",
            processor=execution.processor if execution else "",
            seconds=round(time.monotonic() - tally.since, 1),
            requests=tally.runs,
            errors=tally.failed_runs,
            latency=dict(tally.latency),
            memory_bytes=running.worker.memory_bytes() if running else 0,
            stages={stage: dict(counts) for stage, counts in stages.items()},
            summary=summaries.get(""),
            cameras={camera: it for camera, it in summaries.items() if camera},
            batch_seconds=round(tally.batch_seconds, 4),
            outcomes=dict(tally.outcomes),
            generated=tally.tokens.record(),
        )

    def _take_summaries(self, installed: Installed) -> dict[str, Summary]:
        summarisers = self._summarisers[installed]
        ready = {source: full for source, it in summarisers.items() if (full := it.summary())}
        for source in ready:
            del summarisers[source]
        return ready
