"""What devices report about their models and cameras. It holds no inputs and no predictions.

Each record has a random id. A device sends its oldest records until a receipt names them, and the
server stores each id once, so a record arrives exactly once.
"""

import math
from collections.abc import Mapping
from enum import Enum
from typing import Annotated

import msgspec

from edgefleet_ota.counts import CameraReport
from edgefleet_ota.formats import FORMAT, Count, Name
from edgefleet_ota.messages import Text, Word
from edgefleet_ota.summary import Summary
from edgefleet_ota.timing import Timing

BUCKETS_PER_DOUBLING = 8  # So a percentile is right to within 5%.

Amount = Annotated[float, msgspec.Meta(ge=0)]
Bucket = Annotated[int, msgspec.Meta(ge=0, le=400)]
Histogram = dict[Bucket, Count]  # Latencies. Histograms merge by adding their counts.


def bucket_of(milliseconds: float) -> int:
    return round(math.log2(max(milliseconds * 1000, 1)) * BUCKETS_PER_DOUBLING)


def milliseconds_of(bucket: int) -> float:
    return float(2 ** (bucket / BUCKETS_PER_DOUBLING) / 1000)


def percentile(histogram: Mapping[int, int], share: float) -> float | None:
    """A percentile of the latencies in milliseconds, or None without samples."""
    remaining = share * sum(histogram.values())
    for bucket in sorted(histogram):
        remaining -= histogram[bucket]
        if remaining <= 0 < histogram[bucket]:
            return milliseconds_of(bucket)
    return None


class Outcome(str, Enum):
    """What a request's caller got."""

    ANSWERED = "answered"
    BAD_INPUT = "bad_input"  # Any 4xx, or a body that was cut short.
    FAILED = "failed"  # 500.
    BUSY = "busy"  # 503, because the queue was full.
    UNAVAILABLE = "unavailable"  # 503, because no worker was loaded.
    ABANDONED = "abandoned"  # The caller gave up waiting.


def count_errors(outcomes: Mapping[str, int]) -> int:
    """Requests that got no answer, though nothing was wrong with them."""
    return sum(n for it, n in outcomes.items() if it not in (Outcome.ANSWERED, Outcome.BAD_INPUT))


class Generated(msgspec.Struct, frozen=True):
    """A generator's answers over one period, in figures."""

    prompt_tokens: Count
    cached_tokens: Count  # Of those, which were not computed again.
    tokens: Count
    writing_seconds: Amount  # From each answer's first token to its last.
    first_token: Histogram  # From when a worker took the request.
    endings: Annotated[dict[Word, Count], msgspec.Meta(max_length=16)]


class Metrics(msgspec.Struct, frozen=True, tag="metrics", omit_defaults=True):
    """One artifact's work over one period.

    `outcomes` is what callers got, with each request counted once. `requests` and `errors` count
    the artifact's runs, by which it is judged: none for a request that was refused, and two for one
    that was tried again. Without `outcomes`, the runs stand for them.
    """

    model: Name
    version: Name
    target: Word
    runtime: Word
    processor: Word
    seconds: Amount
    requests: Count
    errors: Count
    latency: Histogram  # Of answered requests, from their arrival.
    memory_bytes: Count
    stages: dict[Word, Histogram] = {}  # queue, prepare and model.
    # Each since its last one, which may be several periods: of the API's callers, and by camera.
    summary: Summary | None = None
    cameras: Annotated[dict[Word, Summary], msgspec.Meta(max_length=16)] = {}
    outcomes: Annotated[dict[Word, Count], msgspec.Meta(max_length=32)] | None = None
    # The stage "model" times one sample of each batch. This is the time for the others.
    batch_seconds: Amount = 0
    generated: Generated | None = None  # The stage "model" is then for one token.


class Vitals(msgspec.Struct, frozen=True, tag="vitals", omit_defaults=True, kw_only=True):
    """The device itself, over one period. What it has no sensor for is left out."""

    seconds: Amount
    cpu: Amount  # Of all cores together, from 0 to 1.
    agent_cores: Amount
    memory_bytes: Count
    memory_free_bytes: Count
    disk_free_bytes: Count
    celsius: dict[Word, float] = {}
    gpu: Amount | None = None
    watts: Amount | None = None
    joules_per_inference: Amount | None = None  # The whole board's, idle time included.


class Feedback(msgspec.Struct, frozen=True, tag="feedback"):
    """How many true labels applications posted, and how many matched."""

    model: Name
    version: Name
    target: Word
    labelled: Count
    correct: Count


class Benchmark(msgspec.Struct, frozen=True, tag="benchmark", kw_only=True):
    model: Name
    version: Name
    target: Word
    runtime: Word
    processor: Word
    stand_in: bool
    runs: Count
    p50_ms: Amount  # In the model.
    p95_ms: Amount
    per_second: Amount  # One at a time, with the preparation of each input.
    memory_bytes: Count


class Event(msgspec.Struct, frozen=True, tag="event", omit_defaults=True):
    code: Word
    message: Text
    model: Name | None = None
    version: Name | None = None
    camera: Name | None = None


# The event with which each fault of a camera begins, and the one with which it ends.
CAMERA_FAULTS = {"camera_lost": "camera_back", "camera_without_model": "camera_has_model"}

Body = Metrics | Vitals | Feedback | Benchmark | Timing | Event | CameraReport


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    id: Word
    age: Amount  # Seconds. A device's clock is not to be trusted.
    body: msgspec.Raw  # A Body, or a kind that a later version adds.
    restarted: bool = False  # The agent has since, so the age rests on the clock after all.


class Batch(msgspec.Struct, frozen=True):
    records: tuple[Record, ...]  # Oldest first.
    format: int = FORMAT
    # The device could not delete this record and those before it, so a restart repeats them.
    kept_through: Word | msgspec.UnsetType = msgspec.UNSET


class Receipt(msgspec.Struct, frozen=True):
    """Says that the server has stored this record and all before it."""

    through: Word
    format: int = FORMAT
