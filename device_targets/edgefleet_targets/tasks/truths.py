"""True answers as applications post them: in the form of a reply, with no scores needed."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from edgefleet_common.errors import InputError
from edgefleet_common.toml import suggestion
from edgefleet_targets.tasks import Prediction, Predictions, Task, label_of

_PLACES = ("box", "mask", "keypoints", "corners")
FURTHEST = 1e6  # Pixels.


def read_truth(task: Task, given: object) -> Predictions:
    """Takes a class, a list of classes or of predictions, or what a task without classes gives."""
    try:
        if not task.has_classes:
            return task.read_truth(given)
        items = given if isinstance(given, list) else [given]
        truth = [_prediction(it, task) for it in items]
    except (msgspec.ValidationError, ValueError) as error:
        raise InputError(
            f"The truth should be like the reply's {task.reply_key}: {error}."
        ) from error
    if task.is_one_class and len(truth) != 1:
        raise InputError("This model gives one class for each input, so the truth is one class.")
    if 0 < sum(map(has_place, truth)) < len(truth):
        raise InputError("Give each object its place, or else only the classes that are present.")
    if task.detail and not task.has_boxes and any(has_place(it) and not it.mask for it in truth):
        raise InputError(f"This model gives {task.detail}, so only masks can judge it.")
    counts, needed = {len(it.keypoints or ()) for it in truth}, task.options.get("keypoints")
    if needed and counts - {0} and counts != {needed}:
        raise InputError(f"Give each object {needed} keypoints, with [0, 0, 0] for one not seen.")
    return truth


def judges_all(task: Task, truth: Predictions, answer: Predictions) -> bool:
    """False if the truth leaves out what the answer says, such as boxes, masks or keypoints."""
    if truth and task.has_classes and not (task.labels_name_the_output or has_place(truth[0])):
        return False
    said = [key for key in _PLACES if any(getattr(it, key) for it in answer)]
    return all(getattr(it, key) for it in truth for key in said)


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


def _prediction(given: Any, task: Task) -> Prediction:
    labels = task.labels
    fields = given if isinstance(given, dict) else {"label": given}
    label = msgspec.convert(fields.get("label", fields.get("index")), str | int)
    index = classes_meant(labels, label)[0]
    if unknown := fields.keys() & {"bbox", "boxes", "xyxy", "xywh", "segmentation"}:
        raise ValueError(f"{min(unknown)} is not read, and a box is [x1, y1, x2, y2] in pixels")
    places = {key: fields[key] for key in _PLACES if key in fields}
    if places.get("keypoints"):  # A point needs no score, and COCO's 2 means seen.
        points = msgspec.convert(places["keypoints"], list[list[float]])
        places["keypoints"] = [[*it[:2], *(min(n, 1.0) for n in it[2:] or [1.0])] for it in points]
    named = {"index": index, "label": label_of(index, labels), "score": 1.0}
    prediction = msgspec.convert(named | places, Prediction)
    box, corners = prediction.box, prediction.corners
    parts = (box or (), *(corners or ()), *(prediction.keypoints or ()))
    if not all(abs(number) < FURTHEST for it in parts for number in it):
        raise ValueError("places are in pixels")
    if box and not (box[0] <= box[2] and box[1] <= box[3]):
        raise ValueError("a box is [x1, y1, x2, y2] in pixels")
    if corners is not None and len(corners) != 4:
        raise ValueError("a turned box has four corners, in order around it")
    around = _box_around(prediction)
    if task.has_boxes and has_place(prediction) and not box:
        if around is None:
            raise ValueError("an object needs a box, or some pixel or keypoint that is seen")
        return replace(prediction, box=around)
    return prediction


def _box_around(prediction: Prediction) -> tuple[float, float, float, float] | None:
    """Raises ValueError for a damaged mask."""
    if prediction.mask:
        from edgefleet_targets.tasks import masks  # On use, because with it comes NumPy.

        return masks.bounds(prediction.mask)
    points = prediction.corners or [it[:2] for it in prediction.keypoints or () if it[2] > 0]
    xs, ys = ([it[axis] for it in points] for axis in (0, 1))
    return (min(xs), min(ys), max(xs), max(ys)) if points else None
