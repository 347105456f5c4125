"""Settles the names of a model's classes, from the spec, the model and the data."""

from pathlib import Path

from builder.data.labels import names_in, read_labels
from builder.data.samples import Dataset
from builder.data.truths import own_labels
from builder.source import Source
from builder.spec import Spec, locate
from builder.tasks import build_task
from device_targets.errors import InputError
from device_targets.tasks import task_type


def class_names(
    spec: Spec, folder: Path, source: Source, data: Dataset, classes: int | None
) -> list[str]:
    """In the model's order. `classes` is how many it has, where its outputs show that."""
    if build_task(spec.task).truth is None:
        return []
    if spec.labels:
        labels = read_labels(locate(spec.labels, folder, "the labels"))
    else:
        labels = names_in(source.class_names) or own_labels(data, classes)
    if task_type(spec.task).has_classes:
        _check_label_count(labels, classes, spec.labels or source.origin.location)
    return labels


def _check_label_count(labels: list[str], classes: int | None, origin: str) -> None:
    if labels and classes is not None and len(labels) != classes:
        advice = "Give one name for each class, in the model's order."
        if classes == len(labels) + 1:
            advice = "If class 0 is the background, add a first line for it."
        raise InputError(
            f"{origin} has {len(labels)} labels, but the model gives {classes} classes. {advice}"
        )
