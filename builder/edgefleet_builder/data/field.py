"""Samples from the field: an export of them, or those that `fleet:` names in a spec.

Calibration takes the train split, and evaluation the labelled samples of the others.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec

from edgefleet_builder.data.files import check_count
from edgefleet_builder.data.samples import Box, Dataset, Sample, as_label, read_sample_file
from edgefleet_builder.data.shapes import WHOLE, RunLengths, Shape, as_shares
from edgefleet_builder.spec import Spec, is_fleet
from edgefleet_builder.tasks import build_task
from edgefleet_common.errors import InputError
from edgefleet_ota.manifest import DataUsed
from edgefleet_ota.sample_index import (
    INDEX,
    TRAIN,
    Entry,
    layout_of,
    read_index,
    read_summary,
)
from edgefleet_targets.inputs.text import encode_text
from edgefleet_targets.tasks import Prediction

ROLES = ("calibration", "evaluation")
PIN = "pin.json"
PINNED_DIGITS = 16


class Pin(msgspec.Struct, frozen=True):
    """Which of the server's samples were fetched."""

    source: str  # As a spec names them. It leaves out those that arrive later.
    sha256: str = ""  # The start of the hash that the spec asks for.


# Takes the model, the role and what the spec says. It writes an index into the folder.
Fetch = Callable[[str, str, str, Path], Pin]


def with_fetched(spec: Spec, fetch: Fetch | None, scratch: Path) -> Spec:
    """Replaces each `fleet:` with the folder of an index of those samples."""
    folders = {}
    for role in ROLES:
        if fetch and is_fleet(written := getattr(spec.data, role) or ""):
            if not spec.known_answers.synthetic:
                raise InputError(
                    "Samples from the field cannot be known answers: they would go to every "
                    "device, and could not be erased. Remove synthetic = false."
                )
            (folder := scratch / f"fleet-{role}").mkdir()
            (folder / PIN).write_bytes(msgspec.json.encode(fetch(spec.name, role, written, folder)))
            folders[role] = str(folder.absolute())
    return msgspec.structs.replace(spec, data=msgspec.structs.replace(spec.data, **folders))


def read_field(path: Path, spec: Spec, role: str) -> Dataset | None:
    """Returns None for other data, and for an export that was edited: its files then speak."""
    if (path / PIN).is_file() and (path / INDEX).is_file():
        pin = msgspec.json.decode((path / PIN).read_bytes(), type=Pin)
        data = _dataset(path, list(read_index(path)), spec, role)
        return replace(data, path=Path(pin.source), source=pin.source, pinned=pin.sha256)
    if (summary := read_summary(path)) and summary.layout is None:
        raise InputError(
            f"The export in {path} was cut short. Run `edgefleet sample export` again."
        )
    if summary is None or not (path / INDEX).is_file() or summary.layout != layout_of(path):
        return None
    entries = [it for it in read_index(path) if it.state != "rejected"]
    train, rest = ([it for it in entries if (it.split == TRAIN) == side] for side in (True, False))
    if role == "calibration":
        return _dataset(path, train or rest, spec, role)
    labelled = ([it for it in side if it.label is not None] for side in (rest, train))
    chosen = next(filter(None, (*labelled, rest)), train)
    data = _dataset(path, chosen, spec, role)
    warning = f"{path} has no such samples outside train, so the scores may be too high."
    return replace(data, warnings=(*data.warnings, *[warning] * (chosen[0].split == TRAIN)))


def holds_rows(path: Path) -> bool:
    first = next(read_index(path), None) if (path / INDEX).is_file() else None
    return first is not None and first.input_kind == "rows"


def used(data: Dataset) -> DataUsed:
    digest = data.digest
    if data.pinned and not digest.startswith(data.pinned):
        raise InputError(
            f"The samples of {data.source} have changed since they were pinned: some were labelled "
            f"or erased. Their hash is now {digest[:PINNED_DIGITS]}. Change or remove sha256."
        )
    source = data.source and f"{data.source},sha256={digest[:PINNED_DIGITS]}"
    return DataUsed(digest, len(data.samples), source, data.hidden)


def _dataset(folder: Path, entries: list[Entry], spec: Spec, role: str) -> Dataset:
    if not entries:
        raise InputError(f"The {role} data, {folder}, holds no samples.")
    check_count(len(entries), folder)
    # An anomaly must not help to set the threshold.
    labelled = role == "evaluation" or spec.task == "anomaly"
    entries.sort(key=lambda it: (it.sha256, it.id))
    hidden = sum(bool(it.limits) for it in entries)
    warning = (
        f"The device hid parts of {hidden} of the {len(entries)} {role} samples, so they differ "
        "from what the model will see."
    )
    samples = [_sample(folder, it, spec, labelled=labelled) for it in entries]
    return Dataset(folder, samples, hidden=hidden, warnings=(warning,) * bool(hidden))


def _sample(folder: Path, entry: Entry, spec: Spec, *, labelled: bool) -> Sample:
    path, truth = folder / entry.file, entry.label if labelled else None
    is_plain = entry.input_kind == "text" and path.suffix == ".txt"
    sample = Sample(str(path), partial(_read_text if is_plain else read_sample_file, path))
    if truth is None:
        return sample
    if build_task(spec.task).truth == "boxes":
        size = entry.width or 1, entry.height or 1
        return replace(sample, boxes=tuple(_box(it, size) for it in truth))
    if truth and truth[0].values is not None:
        return replace(
            sample, label=as_label(truth[0].values) if spec.task == "regression" else None
        )
    return replace(sample, label=as_label(it.label for it in truth))


def _read_text(path: Path) -> bytes:
    return encode_text(read_sample_file(path).decode(errors="replace"))


def _box(item: Prediction, size: tuple[int, int]) -> Box:
    keypoints = item.keypoints or ()
    places = as_shares((it[:2] for it in keypoints), size)
    shape = Shape(
        runs=RunLengths(item.mask.size, item.mask.counts) if item.mask else None,
        corners=as_shares(item.corners or (), size),
        keypoints=tuple((*at, 2.0 * (it[2] > 0)) for at, it in zip(places, keypoints, strict=True)),
    )
    if item.box is None:
        return Box(item.label, WHOLE, shape=shape)
    return replace(Box.around(item.label, (item.box[:2], item.box[2:]), size), shape=shape)
