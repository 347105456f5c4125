"""The right answers of the evaluation data, in the model's own class numbers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from builder.data.labels import class_numbers, is_number
from builder.data.samples import Dataset
from builder.metrics import Observation
from builder.metrics.boxes import SIDE
from builder.spec import Spec
from builder.tasks import build_task
from device_targets.errors import InputError


@dataclass(frozen=True)
class Truths:
    """Neither is set for data without labels."""

    classes: Sequence[int] | None = None
    boxes: Sequence[Observation] | None = None
    by_name: bool = False  # The data names its classes. Mere numbers cannot vouch for the labels.

    def part(self, picks: Sequence[int], offset: int = 0) -> "Truths":
        """Of some samples only, with every class moved by `offset`."""
        if self.boxes is not None:
            return Truths(boxes=[self.boxes[i] + np.array([0, 0, 0, 0, 0, offset]) for i in picks])
        return Truths(None if self.classes is None else [self.classes[i] + offset for i in picks])


def own_labels(data: Dataset, classes: int | None) -> list[str]:
    """The data's class names, if they can stand for the model's. Training tools sort folders."""
    names = list(data.class_names.values())
    if not names:
        names = sorted({sample.label for sample in data.samples if sample.label is not None})
    return names if len(names) == classes and not all(map(is_number, names)) else []


def read_truths(data: Dataset, spec: Spec, labels: Sequence[str], classes: int | None) -> Truths:
    truth = build_task(spec.task).truth
    boxed = any(sample.boxes for sample in data.samples)
    if (boxed or data.samples[0].label is not None) and boxed != (truth == "boxes"):
        held = "boxes" if boxed else "one class for each sample"
        raise InputError(f"{data.path} holds {held}, which does not suit the task {spec.task}.")
    used = {box.label for sample in data.samples for box in sample.boxes or ()}
    used |= {sample.label for sample in data.samples if sample.label is not None}
    if not used:
        return Truths()
    found = class_numbers(used, data.class_names, labels, data.path)
    numbers = {label: number + spec.data.label_offset for label, number in found.items()}
    for label in sorted(used):
        if numbers[label] < 0 or (classes is not None and numbers[label] >= classes):
            raise InputError(
                f"{data.path} uses the class {numbers[label]}, but the model's classes run from 0"
                f"{f' to {classes - 1}' if classes else ''}. If the data counts from 1, "
                "set label_offset = -1 under [data]."
            )
    by_name = bool(labels) and not all(is_number(data.class_names.get(it, it)) for it in used)
    if not boxed:
        return Truths([numbers[str(sample.label)] for sample in data.samples], by_name=by_name)
    rows = [
        [(*(SIDE * side for side in b.corners), b.crowd, numbers[b.label]) for b in s.boxes or ()]
        for s in data.samples
    ]
    return Truths(None, [np.array(it, np.float32).reshape(-1, 6) for it in rows], by_name)
