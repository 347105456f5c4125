"""Sets samples' labels, and records who or what gave each.

A person's word stands, whether it came from the page or from an import. A later label from the
device is kept beside it, and marks the sample as disputed if it differs.
"""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import replace

from edgefleet_common.errors import InputError
from edgefleet_ota.samples import Sample
from edgefleet_server.fleet import Work
from edgefleet_server.samples.contents import Content
from edgefleet_server.store.tables.samples import StoredSample
from edgefleet_targets.tasks import Prediction, Predictions

UNLABELLED, LABELLED, REJECTED = "unlabelled", "labelled", "rejected"
USER, IMPORT, DEVICE, SERVER = "user", "import", "device", "server"
MAX_NAME, MAX_CLASSES = 200, 32
ROW_BYTES = 1024


@dataclass(frozen=True)
class Giver:
    source: str
    by: str = ""
    tool: str = ""


def parse_label(
    given: Sequence[dict[str, Any]], content: Content, classes: Sequence[str]
) -> tuple[Prediction, ...]:
    """Reads a label as a person gives it. Only each item's `label` is needed."""
    places = {name: at for at, name in enumerate(classes)}
    try:
        items = msgspec.convert(
            [{"index": -1, "score": 1.0, **it} for it in given], list[Prediction]
        )
        msgspec.json.decode(msgspec.json.encode(items), type=list[Prediction])  # No NaN.
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise InputError(f"That is not a label: {error}.") from error
    if any(not (it.label.strip() or it.values) or len(it.label) > MAX_NAME for it in items):
        raise InputError(f"A class needs a name of 1 to {MAX_NAME} characters.")
    return tuple(
        replace(it, index=places.get(it.label, it.index), box=_inside(it, content)) for it in items
    )


def give(
    work: Work,
    row: StoredSample,
    content: Content,
    label: tuple[Prediction, ...] | None,
    giver: Giver,
    *,
    rejected: bool = False,
) -> None:
    """Sets a label, or rejects the sample. With neither, it goes back to the device's word."""
    if label is None and not rejected:
        label = content.device_label
        giver = Giver("") if label is None else Giver(DEVICE, content.device_labelled_by)
    row.state = REJECTED if rejected else UNLABELLED if label is None else LABELLED
    row.label_source, row.disputed = giver.source, False
    content.label = None if rejected else label
    content.labelled = work.now if giver.source else None
    content.labelled_by, content.label_tool = giver.by, giver.tool
    _summarise(row, content)


def take_from_device(work: Work, row: StoredSample, content: Content, sample: Sample) -> None:
    content.revision, content.device_label = sample.revision, sample.truth
    content.device_labelled_by = sample.labelled_by
    if row.label_source in ("", DEVICE):
        give(work, row, content, None, Giver(DEVICE))
    else:
        row.disputed = sample.truth is not None and _differ(sample.truth, content.label)
        _summarise(row, content)


def class_key(name: str) -> str:
    """How a class appears in `StoredSample.classes`: short, and with none of its text."""
    return f"{zlib.crc32(name.encode(errors='replace')):08x} "


def _summarise(row: StoredSample, content: Content) -> None:
    """Notes the classes that it is found by, and its size. Not the guesses that lost."""
    answers = (content.predictions, content.other.predictions if content.other else ())
    said = [it for answer in answers for at, it in enumerate(answer) if at == 0 or _is_claimed(it)]
    names = dict.fromkeys(it.label for it in (*(content.label or ()), *said) if it.label)
    row.classes = "".join(map(class_key, list(names)[:MAX_CLASSES]))
    documents = msgspec.json.encode([*answers, content.label, content.device_label])
    row.charge = content.size + content.thumbnail_size + len(documents) + ROW_BYTES


def _is_claimed(item: Prediction) -> bool:
    return bool(item.box or item.mask) or item.score > 0.5


def _differ(one: Predictions, other: Predictions | None) -> bool:
    def gist(answer: Predictions) -> set[bytes]:
        return {msgspec.json.encode(replace(it, index=0, score=1.0)) for it in answer}

    return other is not None and gist(one) != gist(other)


def _inside(item: Prediction, content: Content) -> tuple[float, float, float, float] | None:
    if item.box is None:
        return None
    x1, y1, x2, y2 = item.box
    right, bottom = float(content.width or math.inf), float(content.height or math.inf)
    box = max(x1, 0.0), max(y1, 0.0), min(x2, right), min(y2, bottom)
    if box[0] >= box[2] or box[1] >= box[3]:
        raise InputError(f"The box {list(item.box)} covers nothing. Give x1, y1, x2, y2 in pixels.")
    return box
