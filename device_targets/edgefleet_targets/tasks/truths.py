"""True answers as applications post them: in the form of a reply, with no scores needed."""

import math
import re
from collections.abc import Sequence
from typing import Any

import msgspec

from edgefleet_common.errors import InputError
from edgefleet_common.toml import suggestion
from edgefleet_targets.tasks import Prediction, Predictions, Task, label_of

_PLACES = ("box", "mask", "keypoints", "corners")


def read_truth(task: Task, given: object) -> Predictions:
    """Takes a class, a list of classes or of predictions, or what a task without classes gives."""
    try:
        if not task.has_classes:
            return task.read_reply(given)
        items = given if isinstance(given, list) else [given]
        truth = [_prediction(it, task.labels) for it in items]
    except (msgspec.ValidationError, ValueError) as error:
        raise InputError(
            f"The truth should be like the reply's {task.reply_key}: {error}."
        ) from error
    if task.is_one_class and len(truth) != 1:
        raise InputError("This model gives one class for each input, so the truth is one class.")
    if 0 < sum(map(has_place, truth)) < len(truth):
        raise InputError("Give each object its place, or else only the classes that are present.")
    if task.detail and not task.has_boxes and any(it.box and not it.mask for it in truth):
        raise InputError(f"This model gives {task.detail}, so boxes cannot judge it.")
    return truth


def has_place(prediction: Prediction) -> bool:
    return any(getattr(prediction, it) is not None for it in _PLACES)


def classes_meant(labels: Sequence[str], label: str | int) -> list[int]:
    """The indexes of the classes that a label means. Several classes may share a name."""
    names = [name.strip().casefold() for name in labels]
    wanted = str(label).strip().casefold()
    if isinstance(label, str) and wanted in names:
        return [index for index, name in enumerate(names) if name == wanted]
    if re.fullmatch(r"[0-9]{1,9}", wanted) and (not names or int(wanted) < len(names)):
        return [int(wanted)]
    advice = suggestion(wanted[:100], names)[:200] if names else "Give its index."
    raise InputError(f"The model has no class {wanted[:100]!r}. {advice}")


def _prediction(given: Any, labels: Sequence[str]) -> Prediction:
    fields = given if isinstance(given, dict) else {"label": given}
    label = msgspec.convert(fields.get("label", fields.get("index")), str | int)
    index = classes_meant(labels, label)[0]
    if unknown := fields.keys() & {"bbox", "boxes", "xyxy", "xywh", "segmentation"}:
        raise ValueError(f"{min(unknown)} is not read, and a box is [x1, y1, x2, y2] in pixels")
    places = {key: fields[key] for key in _PLACES if key in fields}
    named = {"index": index, "label": label_of(index, labels), "score": 1.0}
    prediction = msgspec.convert(named | places, Prediction)
    if (box := prediction.box) and not (
        all(map(math.isfinite, box)) and box[0] <= box[2] and box[1] <= box[3]
    ):
        raise ValueError("a box is [x1, y1, x2, y2] in pixels")
    if prediction.mask:
        from edgefleet_targets.tasks import masks  # On use, because with it comes NumPy.

        masks.edges_of(prediction.mask)  # It raises ValueError for a damaged one.
    return prediction
