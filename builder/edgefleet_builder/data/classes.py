"""Settles the names of a model's classes, from the spec, the model and the data.

Where the names come from the data and their order is in doubt, the model's answers decide.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from edgefleet_builder.data.labels import (
    MAX_LABELS_MB,
    count_labels,
    labels_in_text,
    names_by_id,
    names_in,
    read_labels,
)
from edgefleet_builder.data.matching import is_number
from edgefleet_builder.data.samples import Dataset
from edgefleet_builder.data.truths import are_indices, read_truths, used_labels
from edgefleet_builder.job import prepare
from edgefleet_builder.source import Source
from edgefleet_builder.spec import Spec, locate
from edgefleet_builder.tasks import build_task
from edgefleet_common.errors import InputError
from edgefleet_common.text_files import read_text
from edgefleet_targets.pipeline import Pipeline
from edgefleet_targets.tasks import TASKS

BACKGROUND = re.compile(r"\?+|n/a|0|_*(background|bg|unlabell?ed)_*", re.IGNORECASE)
TRIED_SAMPLES = 64
CLEAR_LEAD = 1.5  # The winner's score, as a multiple of the next.
LEAST_LEAD = 10  # In points.


def class_names(
    spec: Spec, folder: Path, source: Source, data: Dataset, classes: int | None, model: Pipeline
) -> list[str]:
    """Returns the class names in the model's order.

    `classes` is how many the model has, where its outputs show that.
    """
    if build_task(spec.task).truth is None:
        return []
    if spec.labels:
        labels = _from_file(locate(spec.labels, folder, "the labels"), source, classes)
    else:
        labels = names_in(source.class_names)
        named = [name for index, name in enumerate(labels) if name != str(index)]
        labels = named if len(named) == classes else labels  # Numbered from 1, or with gaps.
    if TASKS.find(spec.task).has_classes:
        _check_label_count(labels, classes, spec.labels or source.origin.location)
        _check_no_background(labels, source, spec.labels or source.origin.location)
    if classes is None or (labels and spec.data.evaluation is None):
        return labels
    try:
        held = used_labels(data, spec, labels, classes, multi_label=model.spec.output.multi_label)
    except InputError:
        if spec.data.evaluation:
            raise
        return []  # The data only calibrates, so its labels need not suit the task.
    used = sorted({label for it in held for label in it})
    trial = _Trial(spec, data, classes, model)
    are_classes = data.folders == "classes" or (data.folders and are_indices(used, spec, classes))
    if are_classes and used and all(it.isdecimal() and is_number(it) for it in used):
        return _settle_numbered_folders(used, labels, trial)
    return labels or _from_data(used, trial)


def label_count(spec: Spec, folder: Path, source: Source) -> int:
    """Counts the spec's or the model's labels, before it is known which output they belong to."""
    if spec.labels and build_task(spec.task).truth:
        return count_labels(locate(spec.labels, folder, "the labels"))
    return len(names_in(source.class_names))


def with_named_ids(data: Dataset, spec: Spec, folder: Path) -> Dataset:
    """Gives ImageNet's folders, which are ids, the names from its class index."""
    if not spec.labels or data.class_names:
        return data
    names = names_by_id(locate(spec.labels, folder, "the labels"))
    if not any(sample.label in names for sample in data.samples):
        return data
    return replace(data, class_names=names, digested_names={})


def _from_file(path: Path, source: Source, classes: int | None) -> list[str]:
    suffix, own = path.suffix.lower(), names_in(source.class_names)
    if suffix == ".txt" and own and read_text(path, MAX_LABELS_MB).splitlines() == own:
        return own  # As `init` wrote them, so numbers in them are part of the names.
    if suffix == ".pbtxt" and any("_PostProcess" in it for it in source.contents.operators):
        # That operation leaves out the background, which is a label map's class 0.
        return labels_in_text(read_text(path, MAX_LABELS_MB), path)[1:]
    return read_labels(path, classes)


def _check_label_count(labels: list[str], classes: int | None, origin: str) -> None:
    if labels and classes is not None and len(labels) != classes:
        advice = "Give one name for each class, in the model's order."
        if classes == len(labels) + 1:
            advice = "If class 0 is the background, add a first line for it."
        raise InputError(
            f"{origin} has {len(labels)} labels, but the model gives {classes} classes. {advice}"
        )


def _check_no_background(labels: list[str], source: Source, origin: str) -> None:
    """Refuses labels that begin with a background class which the model leaves out.

    TensorFlow's own label file for its SSD does that.
    """
    classes = source.contents.stated_classes
    if len(labels) - 1 == classes and BACKGROUND.fullmatch(labels[0]):
        raise InputError(
            f"{origin} has {len(labels)} labels, but the model gives {classes} classes and no "
            f"background, so every name would be shifted. Remove the first, {labels[0]!r}."
        )


class _Trial:
    """Scores the source model as if its classes were in one order or another."""

    def __init__(self, spec: Spec, data: Dataset, classes: int, model: Pipeline) -> None:
        self.spec, self.data, self.classes, self._model = spec, data, classes, model

    @property
    def may_add_background(self) -> bool:
        """Whether the model gives each pixel a class. Outlines have none for the background."""
        wanted = build_task(self.spec.task).true_shape(self._model.spec.output)
        return wanted == "mask" and not self._model.task.has_boxes

    def winner(self, orders: Sequence[Sequence[str]]) -> int | None:
        """Returns the order that is clearly best where the orders differ, or None."""
        spec = msgspec.structs.replace(
            self.spec, data=msgspec.structs.replace(self.spec.data, label_offset=0)
        )
        task, output = build_task(spec.task), self._model.spec.output
        held = used_labels(self.data, spec, (), self.classes, multi_label=output.multi_label)
        moved = {name for names in zip(*orders, strict=True) if len({*names}) > 1 for name in names}
        samples = [
            sample
            for sample, labels in zip(self.data.samples, held, strict=True)
            if any(self.data.class_names.get(it, it) in moved for it in labels)
        ]
        if not samples:
            return None
        part = replace(self.data, samples=samples[:: -(-len(samples) // TRIED_SAMPLES)])
        kind, boxes = task.true_shape(output), (box for it in samples for box in it.boxes or ())
        if kind and all(it.crowd or it.shape.has(kind) for it in boxes):
            part = replace(part, used_shape=kind)
        inputs = (prepare(self._model, sample) for sample in part.samples)
        truths = [
            read_truths(part, spec, it, self.classes, multi_label=output.multi_label)
            for it in orders
        ]
        metrics = [task.metric(output, spec.budget, it) for it in truths]
        seen = [metrics[0].observe(self._model.outputs(it), it.geometry) for it in inputs]
        scores = [metric.score(zip(seen, seen, strict=True)).score for metric in metrics]
        second, best = sorted(scores)[-2:]
        is_clear = best >= max(CLEAR_LEAD * second, second + LEAST_LEAD)
        return scores.index(best) if is_clear else None


def _from_data(used: list[str], trial: _Trial) -> list[str]:
    """Returns the data's class names, if they can stand for the model's.

    Training tools often sort them.
    """
    data = trial.data
    listed = tuple(data.class_names.values())
    if not listed and all(map(is_number, used)):
        return []
    names = listed or tuple(used)
    known = (names, *data.other_orders, tuple(sorted(names)), tuple(sorted(names, key=str.lower)))
    if trial.may_add_background:
        known += tuple(("background", *it) for it in known)
    needed = {data.class_names.get(it, it) for it in used}
    orders = [it for it in dict.fromkeys(known) if len(it) == trial.classes and needed <= {*it}]
    if len(orders) > 1 and len({*orders[0]}) == trial.classes:
        return list(orders[trial.winner(orders) or 0])
    return list(orders[0]) if orders else []


def _settle_numbered_folders(folders: list[str], labels: list[str], trial: _Trial) -> list[str]:
    """Decides the order of numbered class folders.

    Training tools sort folders as text, which puts 10 before 2.
    """
    classes, offset = trial.classes, trial.spec.data.label_offset
    width = len(folders[0]) if folders[0].startswith("0") else 1  # Padded, they sort alike.
    counted = [str(index - offset).zfill(width) for index in range(classes)]
    are_counted = {*folders} <= {*counted}
    if len(folders) != classes and not are_counted:
        return labels
    by_number = counted if are_counted else sorted(folders, key=int)
    by_text = sorted(by_number)
    if {*folders} <= {*labels} and not offset:
        by_number = labels
    unchanged = labels or ([] if are_counted or offset else by_number)
    if by_text == by_number or len(by_number) != classes or not {*folders} <= {*by_text}:
        return unchanged
    if all(by_text.index(it) == by_number.index(it) for it in folders):
        return unchanged
    winner = trial.winner([by_number, by_text])
    if winner == 0 or (winner is None and labels):
        return unchanged
    if winner == 1 and not labels and not offset:
        return by_text
    order = ", ".join(by_text[:4])
    if winner == 1:
        raise InputError(
            f"The model answers as if the class folders in {trial.data.path} were sorted as text "
            f"({order}, ...), as training tools sort them. Write `labels` in that order, name the "
            "folders as the labels, and set no label_offset."
        )
    raise InputError(
        f"The class folders in {trial.data.path} are in one order as numbers and in another as "
        f"text ({order}, ...), and the model's answers fit neither. Check [input], and give the "
        "folders' names in the model's order as `labels`."
    )
