"""What devices report about their models. It holds no pictures and no predictions.

Each record has a random id. A device sends its oldest records until a receipt names them, and the
server stores each id once, so a record arrives exactly once.
"""

import math
from collections.abc import Mapping
from typing import Annotated

import msgspec

from ota.formats import FORMAT, Count, Name
from ota.messages import Text, Word

BUCKETS_PER_DOUBLING = 8  # So a percentile is right to within 5%.

Bucket = Annotated[int, msgspec.Meta(ge=0, le=400)]
Histogram = dict[Bucket, Count]  # Latencies. Histograms merge by adding their counts.


def bucket_of(milliseconds: float) -> int:
    return round(math.log2(max(milliseconds * 1000, 1)) * BUCKETS_PER_DOUBLING)


def percentile(histogram: Mapping[int, int], share: float) -> float | None:
    """In milliseconds, or None without samples."""
    remaining = share * sum(histogram.values())
    for bucket in sorted(histogram):
        remaining -= histogram[bucket]
        if remaining <= 0 < histogram[bucket]:
            return float(2 ** (bucket / BUCKETS_PER_DOUBLING) / 1000)
    return None


class Metrics(msgspec.Struct, frozen=True, tag="metrics"):
    """One artifact's work over one period."""

    model: Name
    version: Name
    target: Word
    runtime: Word
    processor: Word
    seconds: Annotated[float, msgspec.Meta(ge=0)]
    requests: Count
    errors: Count
    latency: Histogram
    memory_bytes: Count


class Event(msgspec.Struct, frozen=True, tag="event", omit_defaults=True):
    code: Word
    message: Text
    model: Name | None = None
    version: Name | None = None


class Record(msgspec.Struct, frozen=True):
    id: Word
    age: Annotated[float, msgspec.Meta(ge=0)]  # Seconds. A device's clock is not to be trusted.
    body: msgspec.Raw  # Metrics, an Event, or a kind that a later version adds.


class Batch(msgspec.Struct, frozen=True):
    records: tuple[Record, ...]  # Oldest first.
    format: int = FORMAT


class Receipt(msgspec.Struct, frozen=True):
    """The server has stored this record and all before it."""

    through: Word
    format: int = FORMAT
