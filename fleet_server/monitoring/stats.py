"""Telemetry added up. Any two Stats merge, whether of periods, devices or whole fleets. No I/O."""

from collections import Counter
from collections.abc import Iterable, Mapping

import msgspec

from ota.summary import LOOKS, Summary
from ota.telemetry import Feedback, Metrics, milliseconds_of

KEPT_CLASSES = 128

Counts = dict[int, int]


class Stats(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    periods: int = 0  # Reports. Requests within one are not independent evidence.
    requests: int = 0
    errors: int = 0
    latency: Counts = {}
    model_latency: Counts = {}
    memory_bytes: int = 0  # The most.
    summarised: int = 0
    classes: Counts = {}
    confidence: Counts = {}
    looks: dict[str, Counts] = {}
    labelled: int = 0
    correct: int = 0

    @property
    def busy_seconds(self) -> float:
        return sum(milliseconds_of(at) * count for at, count in self.model_latency.items()) / 1000


def stats_of(record: Metrics | Feedback | Summary) -> Stats:
    if isinstance(record, Feedback):
        return Stats(labelled=record.labelled, correct=min(record.correct, record.labelled))
    if isinstance(record, Summary):
        looks = {name: counts for name, counts in record.looks.items() if name in LOOKS}
        return Stats(
            summarised=record.samples,
            classes=record.classes,
            confidence=record.confidence,
            looks=looks,
        )
    return msgspec.structs.replace(
        stats_of(record.summary) if record.summary else Stats(),
        periods=1,
        requests=record.requests,
        errors=min(record.errors, record.requests),
        latency=record.latency,
        model_latency=record.stages.get("model", record.latency),
        memory_bytes=record.memory_bytes,
    )


def merged(parts: Iterable[Stats]) -> Stats:
    parts = list(parts)
    looks = {name: _added(it.looks.get(name, {}) for it in parts) for name in LOOKS}
    return Stats(
        periods=sum(it.periods for it in parts),
        requests=sum(it.requests for it in parts),
        errors=sum(it.errors for it in parts),
        latency=dict(_added(it.latency for it in parts)),
        model_latency=dict(_added(it.model_latency for it in parts)),
        memory_bytes=max((it.memory_bytes for it in parts), default=0),
        summarised=sum(it.summarised for it in parts),
        classes=dict(_added(it.classes for it in parts).most_common(KEPT_CLASSES)),
        confidence=dict(_added(it.confidence for it in parts)),
        looks={name: dict(counts) for name, counts in looks.items() if counts},
        labelled=sum(it.labelled for it in parts),
        correct=sum(it.correct for it in parts),
    )


def mean_bin(counts: Mapping[int, int]) -> float:
    return sum(at * count for at, count in counts.items()) / max(sum(counts.values()), 1)


def _added(histograms: Iterable[Counts]) -> Counter[int]:
    total: Counts = {}  # Counter.update takes three times as long.
    for histogram in histograms:
        for at, count in histogram.items():
            total[at] = total.get(at, 0) + count
    return Counter(total)
