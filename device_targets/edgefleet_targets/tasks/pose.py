"""Scored boxes with keypoints, in the pixels of the upright original."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any, ClassVar

import numpy as np

from edgefleet_common.errors import UnavailableError
from edgefleet_targets.preprocess import Geometry
from edgefleet_targets.tasks import Prediction, Predictions, Task, label_of
from edgefleet_targets.tasks.boxes import Floats
from edgefleet_targets.tasks.decoders import Decoder
from edgefleet_targets.tasks.detection import Detection
from edgefleet_targets.tasks.pose_decoders import POSE_DECODERS, SURE_POINT
from edgefleet_targets.tensors import Tensors

# How far COCO's annotators differ on each keypoint, relative to the person's size.
COCO_SIGMAS = (
    *(0.026, 0.025, 0.025, 0.035, 0.035, 0.079, 0.079, 0.072, 0.072),
    *(0.062, 0.062, 0.107, 0.107, 0.087, 0.087, 0.089, 0.089),
)
USUAL_SIGMA = 0.07  # About their mean.
FILLED = 0.53  # The share of its box that a person usually covers.
NARROWEST = 0.3  # A box around keypoints alone may be far thinner than the body.
UNSEEN_WEIGHT = 1e-3


class Pose(Detection):
    columns = (*Detection.columns, "Keypoints seen")
    # The builder fills in the first three from the model or the data.
    default_options: ClassVar[Mapping[str, Any]] = {
        "keypoints": 0,
        "values": 0,
        "keypoint_names": [],
        "sigmas": [],
    }

    @cached_property
    def _decoder(self) -> Decoder:
        if (decoder := POSE_DECODERS.get(self.spec.decoder or "")) is None:
            raise UnavailableError(f"There is no decoder {self.spec.decoder!r} of poses here.")
        shape = self.options["keypoints"], self.options["values"]
        return partial(decoder, shape=shape)  # type: ignore[call-arg]

    @property
    def boxes_cover_all(self) -> bool:
        """The others find one person or at most six, and a box of keypoints cuts off the head."""
        return self.spec.decoder == "yolov8"

    @property
    def detail(self) -> str:
        return f"{self.options['keypoints']} keypoints"

    def sigmas(self, count: int, otherwise: float = USUAL_SIGMA) -> Floats:
        """Each keypoint's tolerance: the spec's, or COCO's if there are 17."""
        known = (it for it in (self.options["sigmas"], COCO_SIGMAS) if len(it) == count)
        return np.array(next(known, [otherwise] * count))

    def rows(self, outputs: Tensors, geometry: Geometry | None) -> Floats:
        """A keypoint outside the picture is moved to its edge, as a box is cut there."""
        found = self.candidates(outputs, geometry, self.spec.score_threshold)
        assert geometry is not None
        assert found.points is not None
        kept, count = self.kept(found), found.points.shape[1]
        rows = np.empty((len(kept), 6 + 3 * count))
        rows[:, :4], rows[:, 4] = found.boxes[kept], found.scores[kept]
        rows[:, 5], rows[:, 6:] = found.classes[kept], found.points[kept].reshape(-1, 3 * count)
        offset, scale, most, steps = _columns(geometry, count)
        return np.asarray(
            np.rint(np.minimum(np.maximum((rows - offset) * scale, 0), most) * steps) / steps
        )

    def decode(self, outputs: Tensors, geometry: Geometry | None) -> list[Prediction]:
        return [
            Prediction(
                int(index),
                label_of(int(index), self.labels),
                score,
                (x1, y1, x2, y2),
                keypoints=tuple(zip(flat[::3], flat[1::3], flat[2::3], strict=True)),
            )
            for x1, y1, x2, y2, score, index, *flat in self.rows(outputs, geometry).tolist()
        ]

    def likeness(self, old: Predictions, new: Predictions, *, strict: bool = False) -> Floats:
        """OKS, over the keypoints that the old answer sees. If strict, their scores count too."""
        counts = {len(it.keypoints or ()) for it in (*old, *new)}
        if counts == {0}:  # A user's step has taken them away.
            return super().likeness(old, new)
        count = max(counts, default=0)
        a, b = (_keypoints(side, count) for side in (old, new))
        boxes = np.reshape([it.box or (0, 0, 0, 0) for it in old], (-1, 4))
        alike = similarity_to(a[:, None], boxes[:, None], b, self.sigmas(count))
        if strict and count:
            alike *= (1 - np.square(a[:, None, :, 2] - b[:, :, 2]).mean(axis=2)).clip(0)
        return alike

    def credit(self, likeness: float) -> float:
        return likeness

    def breaks(self, old: Task) -> Iterator[str]:
        was, now = old.options["keypoint_names"], self.options["keypoint_names"]
        if (at := moved_keypoint(was, now)) is not None:
            yield (
                f"Its keypoints are in another order: {str(was[at])[:60]!r} is no longer at {at}. "
                "Callers read them by their place."
            )

    def cells(self, prediction: Prediction) -> tuple[str, ...]:
        seen = [it[2] >= SURE_POINT for it in prediction.keypoints or ()]
        return *super().cells(prediction), f"{sum(seen)} of {len(seen)}"


def plain_name(name: str) -> str:
    """The same for `L_Eye`, `leftEye` and `left eye`."""
    name = re.sub(r"^l[\W_]", "left", re.sub(r"^r[\W_]", "right", str(name).strip().casefold()))
    return re.sub(r"[\W_]", "", name)


def moved_keypoint(names: Sequence[str], others: Sequence[str]) -> int | None:
    """The place of the first name that the others have in another place."""
    places = {plain_name(it): at for at, it in enumerate(others)}
    return next((at for at, it in enumerate(names) if places.get(plain_name(it), at) != at), None)


def similarity(a: Floats, b: Floats, weights: Floats, areas: Floats, sigmas: Floats) -> Floats:
    """COCO's object keypoint similarity (OKS). The axes before the keypoints broadcast."""
    squares = np.square(a[..., 0] - b[..., 0]) + np.square(a[..., 1] - b[..., 1])
    each = np.exp(-squares / (8 * sigmas**2 * (areas[..., None] + 1e-9)))
    return np.asarray((each * weights).sum(axis=-1) / np.maximum(weights.sum(axis=-1), 1e-9))


def similarity_to(points: Floats, boxes: Floats, others: Floats, sigmas: Floats) -> Floats:
    """OKS with an answer in place of the truth: its scores weigh, and its box gives the size."""
    sides = np.maximum(boxes[..., 2:4] - boxes[..., :2], 1)
    sides = np.maximum(sides, NARROWEST * sides.max(axis=-1, keepdims=True))
    weights = np.where(points[..., 2] >= SURE_POINT, points[..., 2], UNSEEN_WEIGHT)
    return similarity(points, others, weights, FILLED * sides.prod(axis=-1), sigmas)


@lru_cache(maxsize=32)
def _columns(geometry: Geometry, count: int) -> tuple[Floats, ...]:
    """Each column's offset, scale, limit and steps of rounding.

    With these a whole table takes a few calls, which counts beside a model of 2 milliseconds.
    """
    x, y = ((it.offset, it.source / it.resized, it.source, 100) for it in (geometry.x, geometry.y))
    score, index, seen = ((0, 1, np.inf, steps) for steps in (1e6, 1, 1000))
    table = np.concatenate([[x, y, x, y, score, index], np.tile([x, y, seen], (count, 1))])
    return tuple(table.T.copy())


def _keypoints(answer: Predictions, count: int) -> Floats:
    """A prediction with another number of keypoints is like no other that has `count`."""
    nowhere: Sequence[Sequence[float]] = [(-1e9, -1e9, 0.0)] * count
    rows = [it.keypoints if len(it.keypoints or ()) == count else nowhere for it in answer]
    return np.array(rows, np.float64).reshape(len(answer), count, 3)
