"""Gives the server the labels that were made elsewhere, and says what it passed over.

A labelling tool hands back the pre-labels that nobody looked at. Those are never taken as labels.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import unquote

import msgspec
import numpy as np
from msgspec.structs import replace

from edgefleet.client import Client
from edgefleet.client.http import Document
from edgefleet.samples.annotations import ID, Annotation, read_annotations
from edgefleet.samples.model import Model
from edgefleet_builder.data.matching import Lookup, is_number
from edgefleet_builder.data.samples import Box, names_of
from edgefleet_builder.data.truths import Truths
from edgefleet_builder.metrics.boxes import SIDE
from edgefleet_builder.tasks import build_task
from edgefleet_common.durable import AnyPath
from edgefleet_common.errors import InputError
from edgefleet_ota.formats import digest_of_file
from edgefleet_ota.sample_index import INDEX, Entry, read_index
from edgefleet_ota.samples import MAX_PREDICTIONS
from edgefleet_targets.tasks import Prediction, Predictions

SAME_PIXELS = 0.75  # Tools round their coordinates.
NO_SAMPLE = "No sample has that id or that content."
UNREVIEWED = "It is as the model predicted, or empty. If a person checked it, add --reviewed."


class _PassedOverError(Exception):
    pass


def import_labels(
    client: Client,
    model: str,
    path: AnyPath,
    *,
    tool: str | None = None,
    reviewed: bool = False,
    new_classes: bool = False,
    dry_run: bool = False,
) -> Document:
    """Imports a file, a folder or a .zip of labels. `tool` says who or what made them.

    With `reviewed`, a label counts even if it is the model's own prediction.
    """
    source, given = Model.of(client, model), Path(path)
    work = _Import(source, reviewed, new_classes)
    with TemporaryDirectory(prefix="edgefleet-") as scratch:
        annotations = list(read_annotations(given, source, Path(scratch)))
        matched = list(_matched(source, annotations))
    is_empty = all(it.sample.label is None and it.sample.boxes is None for it in annotations)
    is_ours = (given / INDEX).is_file() or any(it.tool == "Label Studio" for it in annotations)
    if is_empty and not is_ours:
        raise InputError(
            f"{given} holds no labels that can be read. Give a labelling tool's export, class "
            "folders, or a table headed id,label."
        )
    if annotations and not any(entry for _, entry in matched):
        raise InputError(
            f"Nothing in {given} is a sample of {model}, such as {annotations[0].sample.name}. "
            "Keep each sample's id in its file's name, or export the pictures with the labels."
        )
    exported = {it.id: it.label for it in read_index(given)} if (given / INDEX).is_file() else {}
    work.take(matched, exported)
    for found_tool, labels in work.labels.items() if not dry_run else ():
        client.label_samples(model, msgspec.to_builtins(labels), tool=tool or found_tool)
    return {
        "model": model,
        "labelled": sum(map(len, work.labels.values())),
        "unchanged": work.unchanged,
        "passed_over": work.passed_over,
        "dry_run": dry_run,
    }


def _matched(
    model: Model, annotations: list[Annotation]
) -> Iterator[tuple[Annotation, Entry | None]]:
    """Finds each one's sample by the id in its name, or else by its picture's hash."""
    ids = [ID.findall(unquote(it.sample.name).lower().rpartition("/")[2]) for it in annotations]
    hashes = [
        digest_of_file(it.picture) if it.picture and not own else None
        for it, own in zip(annotations, ids, strict=True)
    ]
    wanted, found = {*hashes, *(it for own in ids for it in own)}, defaultdict(list)
    for entry in model.entries() if annotations else ():
        for key in wanted & {entry.id, entry.sha256}:
            found[key].append(entry)
    for annotation, own, sha256 in zip(annotations, ids, hashes, strict=True):
        entries = next(filter(None, map(found.get, [*own[::-1], sha256])), [None])
        yield from ((annotation, it) for it in entries)


@dataclass
class _Import:
    model: Model
    reviewed: bool
    new_classes: bool
    labels: dict[str, dict[str, Predictions]] = field(default_factory=dict)  # By tool and id.
    unchanged: int = 0
    passed_over: list[dict[str, str]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._names = list(self.model.task.labels)
        self._lookup = Lookup(self._names)

    def take(
        self,
        matched: Iterable[tuple[Annotation, Entry | None]],
        exported: dict[str, tuple[Prediction, ...] | None],
    ) -> None:
        """A label that is as it was `exported` is no news, and must not undo a later one."""
        theirs = {it.label for label in exported.values() for it in label or ()}
        self._names += sorted(theirs - {*self._names})
        self._lookup, by_sample = Lookup(self._names), defaultdict(list)
        for annotation, entry in matched:
            if annotation.sample.label is None and annotation.sample.boxes is None:
                continue
            if entry is None:
                self.passed_over.append({"name": annotation.sample.name, "reason": NO_SAMPLE})
            else:
                by_sample[entry.id].append((annotation, entry))
        for pairs in by_sample.values():
            (first, entry), *_ = pairs
            try:
                label = self._joined([self._label(*it) for it in pairs])
                if _is_same(label, entry.label) or _is_same(label, exported.get(entry.id)):
                    self.unchanged += 1
                    continue
                self._require_reviewed(first, entry, label)
                self.labels.setdefault(first.tool, {})[entry.id] = label
            except (_PassedOverError, InputError) as error:
                self.passed_over.append({"name": first.sample.name, "reason": str(error)})

    def _require_reviewed(self, annotation: Annotation, entry: Entry, label: Predictions) -> None:
        if self.reviewed or annotation.is_reviewed:
            return
        would_erase = not label and (entry.label is not None or not self.model.place)
        predicted = self.model.prelabel(entry)
        # Where the tool says that nobody moved anything, only a deletion can show a review.
        is_whole = annotation.is_reviewed is False and _labels_of(label) == _labels_of(predicted)
        if would_erase or is_whole or _is_same(label, predicted):
            raise _PassedOverError(UNREVIEWED)

    def _joined(self, labels: list[Predictions]) -> Predictions:
        """A sample may be listed once for each of its classes."""
        task = self.model.task
        if task.has_classes and not (self.model.place or task.is_one_class):
            return list({it.label: it for label in labels for it in label}.values())
        if not all(_is_same(labels[0], it) for it in labels[1:]):
            raise _PassedOverError("It is there twice, with different labels.")
        return labels[0]

    def _label(self, annotation: Annotation, entry: Entry) -> Predictions:
        names, boxes = names_of(annotation.sample.label), annotation.sample.boxes or ()
        if self.model.task_name == "regression":
            return [Prediction(0, "values", 1.0, values=_numbers(names))]
        if self.model.place and (boxes or not names):
            return self._placed(annotation, boxes, entry)
        if len(names) == 1 and not self.model.task.is_one_class:
            names = tuple(self._lookup.split(names[0]))
        numbers = dict.fromkeys(self._number(annotation, it) for it in names or _labels_of(boxes))
        if self.model.task.is_one_class and len(numbers) != 1:
            raise _PassedOverError("This model needs one class for each sample.")
        if self.model.place and entry.label and self.model.is_whole(entry.label):
            raise _PassedOverError(
                "It gives only classes, and the sample's label has their places."
            )
        return [Prediction(it, self._names[it], 1.0) for it in numbers]

    def _placed(self, annotation: Annotation, boxes: tuple[Box, ...], entry: Entry) -> Predictions:
        model, place = self.model, self.model.place
        # CVAT writes each mask as a crowd.
        boxes = tuple(it for it in boxes if not it.crowd or (place == "mask" and it.shape.runs))
        if len(boxes) > MAX_PREDICTIONS:
            raise _PassedOverError(f"It has over {MAX_PREDICTIONS:,} objects.")
        kind = build_task(model.task_name).true_shape(model.task.spec)
        if kind and kind != "keypoints" and not all(it.shape.has(kind) for it in boxes):
            raise _PassedOverError(f"An object has no {place}, which this model's labels need.")
        if place == "keypoints" and boxes and not any(it.shape.keypoints for it in boxes):
            raise _PassedOverError("It has no keypoints, which this model's labels need.")
        if any(_is_outside(it) for it in boxes):
            raise _PassedOverError("A box covers nothing of the picture.")
        rows = [
            (*np.multiply(it.corners, SIDE), 0, self._number(annotation, it.label)) for it in boxes
        ]
        truths = Truths(
            boxes=[np.array(rows, np.float32).reshape(-1, 6)],
            shapes=None if place == "box" else [[it.shape for it in boxes]],
            background=None if model.task.has_boxes else model.task.options["background"],
        )
        size = entry.height or 1, entry.width or 1
        found = build_task(model.task_name).true_answer(truths, 0, self._names, size) or []
        return [replace(it, box=it.box and _inside(it.box, size)) for it in found]

    def _number(self, annotation: Annotation, label: str) -> int:
        """Classes go by name, as tools reorder them. A number counts only without names."""
        name = annotation.class_names.get(label, label)
        if found := self._lookup.find(name):
            return found[0]
        known = len(self.model.task.labels)
        if not annotation.class_names and is_number(name) and 0 <= float(name) < known:
            return int(float(name))
        if not (self.new_classes or not known) or not 0 < len(name) <= 200:
            raise _PassedOverError(
                f"The model has no class {name[:60]!r}. If it is a new one, add --new-classes."
            )
        self._names.append(name)
        self._lookup = Lookup(self._names)
        return len(self._names) - 1


def _labels_of(items: Iterable[Box | Prediction]) -> list[str]:
    return sorted(it.label for it in items)


def _numbers(words: Iterable[str]) -> tuple[float, ...]:
    try:
        values = tuple(map(float, words))
    except ValueError:
        values = ()
    if not values or not np.isfinite(values).all():
        raise _PassedOverError("Its label is not a number, such as 1.5.")
    return values


def _is_outside(box: Box) -> bool:
    x1, y1, x2, y2 = np.clip(box.corners, 0, 1)
    return bool(x2 - x1 < 1e-5 or y2 - y1 < 1e-5)


def _inside(box: Iterable[float], size: tuple[int, int]) -> tuple[float, float, float, float]:
    x1, y1, x2, y2 = np.clip(list(box), 0, size[::-1] * 2).round(3).tolist()
    return x1, y1, x2, y2


def _is_same(label: Predictions, other: Predictions | None) -> bool:
    if other is None or len(label) != len(other):
        return False
    left = list(other)
    for item in label:
        if (twin := next((it for it in left if _is_same_item(item, it)), None)) is None:
            return False
        left.remove(twin)
    return True


def _is_same_item(a: Prediction, b: Prediction) -> bool:
    if (a.label, a.values) != (b.label, b.values):
        return False
    if a.mask and b.mask:
        return a.mask == b.mask
    if a.keypoints and b.keypoints:
        pairs = zip(a.keypoints, b.keypoints, strict=False)
        return all(
            _is_near(p[:2], q[:2]) if p[2] > 0 < q[2] else (p[2] > 0) == (q[2] > 0)
            for p, q in pairs
        )
    if a.corners and b.corners:
        return all(any(_is_near(p, q) for q in b.corners) for p in a.corners)
    return _is_near(a.box, b.box) if a.box and b.box else a.box == b.box and a.mask == b.mask


def _is_near(a: Iterable[float], b: Iterable[float]) -> bool:
    return all(abs(x - y) <= SAME_PIXELS for x, y in zip(a, b, strict=True))
