"""The right answers of the evaluation data, in the model's own class numbers."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from edgefleet_builder.data.matching import Lookup, as_flag, class_numbers, is_number
from edgefleet_builder.data.samples import Dataset, Sample, names_of
from edgefleet_builder.data.shapes import HOW_TO_GIVE, Shape
from edgefleet_builder.metrics import Observation
from edgefleet_builder.metrics.boxes import SIDE
from edgefleet_builder.spec import Spec
from edgefleet_builder.tasks import build_task
from edgefleet_common.errors import InputError

NO_LABEL_FOLDER = "no_label"  # CVAT's.


@dataclass(frozen=True)
class Truths:
    """The right answers of a data set.

    One of `classes`, `boxes` and `label_sets` is set, or none for data without labels.
    """

    classes: Sequence[int] | None = None
    boxes: Sequence[Observation] | None = None
    by_name: bool = False  # Matched to the model's labels. Mere numbers cannot vouch for those.
    label_sets: Sequence[frozenset[int]] | None = None
    shapes: Sequence[Sequence[Shape]] | None = None  # For each row of `boxes`, if they are scored.
    background: int | None = None  # Where each pixel has a class: that outside all shapes, or -1.
    values: Sequence[Observation] | None = None  # Quantities; or 1 for an anomaly, as in `classes`.

    @property
    def labelled(self) -> bool:
        return any(
            it is not None for it in (self.values, self.classes, self.boxes, self.label_sets)
        )

    @property
    def chance(self) -> float:
        """About what a model that guesses would score, in points."""
        if self.label_sets is not None:
            occurring = len(frozenset().union(*self.label_sets))
            return 100 * float(np.mean([len(it) for it in self.label_sets])) / max(occurring, 1)
        classes = set(() if self.classes is None else self.classes)
        return 100 / len(classes) if len(classes) > 1 else 0

    @property
    def has_one_class(self) -> bool:
        """Whether all samples share a class, so that a blinded model may score best."""
        return self.classes is not None and len({*self.classes}) == 1

    def counted_shapes(self, sample: int) -> list[Shape]:
        """The shapes of a sample's objects, without the crowds."""
        assert self.boxes is not None
        assert self.shapes is not None
        pairs = zip(self.shapes[sample], self.boxes[sample], strict=True)
        return [shape for shape, row in pairs if not row[4]]

    def by_class(self, picks: Sequence[int]) -> list[list[int]]:
        """Groups the samples by class. They stay together unless each has exactly one."""
        groups = defaultdict[int, list[int]](list)
        for index in picks:
            groups[0 if self.classes is None else self.classes[index]].append(index)
        return list(groups.values())

    def mixed_order(self, count: int) -> list[int]:
        """Shuffles `count` samples, with the classes in turn so that rare ones come early."""
        groups = self.by_class(np.random.RandomState(0).permutation(count).tolist())
        ranks = {index: rank for group in groups for rank, index in enumerate(group)}
        return sorted(ranks, key=ranks.__getitem__)

    def part(self, picks: Sequence[int], offset: int = 0) -> "Truths":
        """Returns the truths of some samples only, with every class moved by `offset`."""
        if self.values is not None:
            classes = self.classes and [self.classes[i] for i in picks]
            return Truths(classes, values=[self.values[i] for i in picks])
        if self.boxes is not None:
            boxes = [self.boxes[i] + np.array([0, 0, 0, 0, 0, offset]) for i in picks]
            shapes = self.shapes and [self.shapes[i] for i in picks]
            return Truths(boxes=boxes, shapes=shapes, background=self.background)
        if (sets := self.label_sets) is not None:
            return Truths(label_sets=[frozenset(it + offset for it in sets[i]) for i in picks])
        return Truths(None if self.classes is None else [self.classes[i] + offset for i in picks])


def read_truths(
    data: Dataset,
    spec: Spec,
    labels: Sequence[str],
    classes: int | None,
    *,
    multi_label: bool = False,
) -> Truths:
    boxed = build_task(spec.task).truth == "boxes"
    held = used_labels(data, spec, labels, classes, multi_label=multi_label)
    used = {label for it in held for label in it}
    is_known = any(map(Lookup(labels).find, used)) or are_indices(used, spec, classes)
    if not used or (data.folders == "perhaps classes" and not is_known):
        return Truths()
    if classes is None and not boxed:
        raise InputError(
            f"{data.path} has labels, but it is not clear that the model's first output holds a "
            'score for each class. Name the one that does under [output], as tensors = ["NAME"].'
        )
    numbers, by_name = class_numbers(used, data, labels, classes, spec.data.label_offset)
    for label in sorted(used):
        if numbers[label] < 0 or (classes is not None and numbers[label] >= classes):
            raise InputError(
                f"{data.path} uses the class {numbers[label]}, but the model's classes run from 0"
                f"{f' to {classes - 1}' if classes else ''}. If the data counts from 1, "
                "set label_offset = -1 under [data]."
            )
    if boxed:
        boxes = [_box_rows(sample, numbers) for sample in data.samples]
        return Truths(
            boxes=boxes, by_name=by_name, shapes=_shapes(data), background=data.background
        )
    if multi_label:
        # A sample may be listed, or copied, once for each of its labels.
        merged = defaultdict[str, set[int]](set)
        for digest, names in zip(data.digests, held, strict=True):
            merged[digest].update(numbers[name] for name in names)
        return Truths(label_sets=[frozenset(merged[it]) for it in data.digests], by_name=by_name)
    for sample, names in zip(data.samples, held, strict=True):
        if len(names) != 1:
            raise InputError(
                f"{sample.name} has {'several labels' if names else 'no label'} in {data.path}. "
                "Give it one or, for a multi-label model, set multi_label = true under [output]."
            )
    return Truths([numbers[label] for (label,) in held], by_name=by_name)


def used_labels(
    data: Dataset, spec: Spec, labels: Sequence[str], classes: int | None, *, multi_label: bool
) -> list[Sequence[str]]:
    """Returns each sample's labels as the data spells them.

    Raises InputError if they do not suit the task.
    """
    boxed = build_task(spec.task).truth == "boxes"
    tags: list[Sequence[str]] = [names_of(sample.label) for sample in data.samples]
    boxes: list[Sequence[str]] = [[box.label for box in it.boxes or ()] for it in data.samples]
    if any(boxes) and (boxed or (multi_label and not any(tags))):
        return boxes
    if any(tags) if boxed else any(boxes) and not any(tags):
        held = "one class for each sample" if boxed else "boxes"
        raise InputError(
            f"{data.annotation or data.path} holds {held}, which does not suit the task "
            f"{spec.task}. Correct the task, or evaluate on other data."
        )
    if multi_label:
        if data.folders and NO_LABEL_FOLDER not in labels:
            tags = [() if NO_LABEL_FOLDER in it else it for it in tags]
        split = Lookup(labels).split
        tags = [split(it[0]) if len(it) == 1 else it for it in tags]
    is_wide = classes is not None and all(len(it) == classes for it in tags)
    if is_wide and all(as_flag(name) is not None for it in tags for name in it):  # Multi-hot.
        return [[str(i) for i, name in enumerate(it) if as_flag(name)] for it in tags]
    return tags


def are_indices(names: Iterable[str], spec: Spec, classes: int | None) -> bool:
    """Whether each label is the plain number of one of the model's classes."""
    offset = spec.data.label_offset
    return all(
        it.isdecimal() and is_number(it) and 0 <= int(it) + offset < (classes or 0) for it in names
    )


def _shapes(data: Dataset) -> list[list[Shape]] | None:
    """Returns each box's shape, if the model is scored on those.

    Raises InputError if one is missing. Keypoints need not be labelled on every object.
    """
    if (kind := data.used_shape) is None:
        return None
    boxes = [(it, box) for it in data.samples for box in it.boxes or () if not box.crowd]
    lacking = [sample for sample, box in boxes if not box.shape.has(kind)]
    if lacking and (kind != "keypoints" or len(lacking) == len(boxes)):
        raise InputError(
            f"{data.path} gives no {kind} that can be read for {len(lacking)} of its {len(boxes)} "
            f"objects, such as one in {lacking[0].name}. {HOW_TO_GIVE[kind]}"
        )
    return [[box.shape for box in sample.boxes or ()] for sample in data.samples]


def _box_rows(sample: Sample, numbers: dict[str, int]) -> Observation:
    boxes = sample.boxes or ()
    rows = [(*(SIDE * side for side in it.corners), it.crowd, numbers[it.label]) for it in boxes]
    return np.array(rows, np.float32).reshape(-1, 6)
