"""Telemetry added up. Any two Stats merge, whether of periods, devices or whole fleets. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

import msgspec

from edgefleet_ota.summary import ALL_LOOKS, Summary
from edgefleet_ota.telemetry import (
    Feedback,
    Generated,
    Metrics,
    Outcome,
    count_errors,
    milliseconds_of,
)
from edgefleet_targets.chat.spec import ENDINGS

KEPT_CLASSES = 128
LONG_WAIT_SECONDS = 5
_MERGED_AT_ONCE = 100
_SUMS = (
    "periods",
    "requests",
    "errors",
    "delayed",
    "summarised",
    "labelled",
    "correct",
    "scans",
    "found",
    "found_squared",
    "batch_seconds",
    "prompt_tokens",
    "cached_tokens",
    "tokens",
    "writing_seconds",
)
_HISTOGRAMS = ("latency", "model_latency", "classes", "confidence", "first_token", "endings")

Key = TypeVar("Key")
Counts = dict[int, int]


class Stats(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """The sums and histograms of any number of telemetry reports.

    Pages show what callers got: `calls`, `unanswered` and `by_outcome`.

    Gates judge a release by its own runs, `requests` and `errors`. Those leave out what was refused
    or was bad input, and take in a failure that another release covered.
    """

    periods: int = 0  # Reports. Requests within one are not independent evidence.
    requests: int = 0
    errors: int = 0
    outcomes: dict[str, int] | None = None  # Read it through `by_outcome`.
    delayed: int = 0  # Answered, after LONG_WAIT_SECONDS or more in the queue.
    latency: Counts = {}
    model_latency: Counts = {}
    memory_bytes: int = 0  # The most.
    summarised: int = 0
    classes: Counts = {}
    confidence: Counts = {}
    looks: dict[str, Counts] = {}
    labelled: int = 0
    correct: int = 0
    # Summaries that count detections, and the sums of their detections per frame and its square.
    scans: int = 0
    found: float = 0
    found_squared: float = 0
    batch_seconds: float = 0  # See `Metrics`.
    prompt_tokens: int = 0  # For this and the rest, see `Generated`.
    cached_tokens: int = 0
    tokens: int = 0
    writing_seconds: float = 0
    first_token: Counts = {}
    endings: dict[str, int] = {}

    @property
    def ended(self) -> int:
        """A generator's answers, but for those whose caller left."""
        return sum(self.endings.values()) - self.endings.get("cancelled", 0)

    @property
    def cut_off(self) -> int:
        """Those of them that ran to a limit."""
        return sum(self.endings.get(it, 0) for it in ("max_tokens", "context", "repeating"))

    @property
    def tokens_per_second(self) -> float | None:
        """As each caller gets them, after its first."""
        later = self.tokens - sum(self.endings.values())
        return later / self.writing_seconds if later > 0 and self.writing_seconds else None

    @property
    def by_outcome(self) -> Mapping[str, int]:
        """The requests by what their callers got. 0.1.0 counted only runs, which stand in."""
        if self.outcomes is not None:
            return self.outcomes
        runs = {Outcome.ANSWERED: self.requests - self.errors, Outcome.FAILED: self.errors}
        return {outcome.value: count for outcome, count in runs.items() if count}

    @property
    def calls(self) -> int:
        return sum(self.by_outcome.values())

    @property
    def unanswered(self) -> int:
        return count_errors(self.by_outcome)

    @property
    def busy_seconds(self) -> float:
        timed = sum(milliseconds_of(at) * count for at, count in self.model_latency.items())
        return timed / 1000 + self.batch_seconds


def stats_of(record: Metrics | Feedback | Summary) -> Stats:
    if isinstance(record, Feedback):
        return Stats(labelled=record.labelled, correct=min(record.correct, record.labelled))
    if isinstance(record, Summary):
        looks = {
            name: counts for name, counts in record.looks.items() if counts and name in ALL_LOOKS
        }
        rate = round((record.found or 0) / max(record.samples, 1), 4)
        return Stats(
            scans=int(record.found is not None),
            found=rate,
            found_squared=round(rate**2, 8),
            summarised=record.samples,
            classes=record.classes,
            confidence=record.confidence,
            looks=looks,
        )
    return msgspec.structs.replace(
        merged([*map(stats_of, summaries_of(record).values()), *_written(record.generated)]),
        periods=int(record.requests > 0),
        requests=record.requests,
        errors=min(record.errors, record.requests),
        outcomes=None if record.outcomes is None else _known(record.outcomes),
        delayed=sum(
            count
            for at, count in record.stages.get("queue", {}).items()
            if milliseconds_of(at) >= 1000 * LONG_WAIT_SECONDS
        ),
        latency=record.latency,
        model_latency=record.stages.get("model", record.latency),
        memory_bytes=record.memory_bytes,
        batch_seconds=min(record.batch_seconds, 1e7),
    )


def _written(record: Generated | None) -> Iterator[Stats]:
    if record:
        yield Stats(
            prompt_tokens=record.prompt_tokens,
            cached_tokens=record.cached_tokens,
            tokens=record.tokens,
            writing_seconds=min(record.writing_seconds, 1e7),
            first_token=record.first_token,
            endings={it: count for it, count in record.endings.items() if it in ENDINGS},
        )


def _known(outcomes: Mapping[str, int]) -> dict[str, int]:
    """Counts unknown outcomes as failures, so that a device cannot add keys to the totals."""
    known, names = Counter[str](), {it.value for it in Outcome}
    for outcome, count in outcomes.items():
        known[outcome if outcome in names else Outcome.FAILED.value] += count
    return dict(known)


def summaries_of(metrics: Metrics) -> dict[str, Summary]:
    """Returns a report's summaries by camera, and under "" for the API's callers."""
    return {**({"": metrics.summary} if metrics.summary else {}), **metrics.cameras}


def merged(parts: Iterable[Stats]) -> Stats:
    first, *rest = list(parts) or [Stats()]
    if not rest and len(first.classes) <= KEPT_CLASSES:
        return first
    total = msgspec.structs.asdict(first)
    for name in _HISTOGRAMS:
        total[name] = dict(total[name])
    total["looks"] = looks = {name: dict(counts) for name, counts in first.looks.items()}
    for part in rest:
        for name in _SUMS:
            total[name] += getattr(part, name)
        for name in _HISTOGRAMS:
            _add(total[name], getattr(part, name))
        for name, counts in part.looks.items():
            _add(looks.setdefault(name, {}), counts)
        total["memory_bytes"] = max(total["memory_bytes"], part.memory_bytes)
    if first.outcomes is not None or any(part.outcomes is not None for part in rest):
        total["outcomes"] = dict(first.by_outcome)
        for part in rest:
            _add(total["outcomes"], part.by_outcome)
    if len(total["classes"]) > KEPT_CLASSES:
        total["classes"] = dict(Counter(total["classes"]).most_common(KEPT_CLASSES))
    return Stats(**total)


def merged_by(keyed: Iterable[tuple[Key, Stats]]) -> dict[Key, Stats]:
    """Merges the Stats that share a key, in little memory however many there are."""
    parts: dict[Key, list[Stats]] = defaultdict(list)
    for key, stats in keyed:
        parts[key].append(stats)
        if len(parts[key]) == _MERGED_AT_ONCE:
            parts[key] = [merged(parts[key])]
    return {key: merged(it) for key, it in parts.items()}


def mean_bin(counts: Mapping[int, int]) -> float:
    return sum(at * count for at, count in counts.items()) / max(sum(counts.values()), 1)


def _add(total: dict[Key, int], histogram: Mapping[Key, int]) -> None:
    for at, count in histogram.items():  # Counter.update takes three times as long.
        total[at] = total.get(at, 0) + count
