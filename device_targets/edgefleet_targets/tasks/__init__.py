"""Tasks: what a model's outputs mean, and when two answers count as the same.

Each task has one module here and one in `edgefleet_builder.tasks`, or two in a plugin. A module is
imported on use, because the agent's main process reads these types and must do without NumPy.
"""

import sys
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import msgspec
from msgspec.structs import replace

from edgefleet_common.errors import ModelError
from edgefleet_targets.registry import Registry
from edgefleet_targets.tensors import Tensors

if TYPE_CHECKING:
    from edgefleet_targets.preprocess import Geometry

DECODER_PLUGINS = "edgefleet.decoders"
TASKS: "Registry[Task]" = Registry(
    "task",
    "edgefleet.tasks",
    {
        "anomaly": "edgefleet_targets.tasks.anomaly:Anomaly",
        "classification": "edgefleet_targets.tasks.classification:Classification",
        "detection": "edgefleet_targets.tasks.detection:Detection",
        "embedding": "edgefleet_targets.tasks.embedding:Embedding",
        "generation": "edgefleet_targets.tasks.generation:Generation",
        "pose": "edgefleet_targets.tasks.pose:Pose",
        "regression": "edgefleet_targets.tasks.regression:Regression",
        "segmentation": "edgefleet_targets.tasks.segmentation:Segmentation",
        "tensor": "edgefleet_targets.tasks.tensor:PlainTensors",
        "transcription": "edgefleet_targets.tasks.transcription:Transcription",
    },
)
MULTI_LABEL = "output:multi-label"
ORIENTED = "yolov8-obb"  # The decoder of oriented boxes.
# The decoders that 0.1.0 lacks, with their features.
LATER_DECODERS = {ORIENTED: "output:oriented", "detr": "output:detr", "nanodet": "output:nanodet"}
# Ways of reading outputs that an earlier agent would get wrong. NanoDet's began as a plugin.
OUTPUT_FEATURES = (MULTI_LABEL, *LATER_DECODERS.values(), "decoder:nanodet")
MAX_KEPT_VALUES = 512
GIVEN = "(input)"  # Among the outputs, for a task that `reads_input`.


class NotFiniteError(ModelError):
    """Unlike a runtime's own error, its message never quotes the input."""


class Mask(msgspec.Struct, frozen=True):
    """Pixels of the upright original, as COCO's compressed run lengths. See `masks`."""

    size: tuple[int, int]  # Height and width.
    counts: str


class Prediction(msgspec.Struct, frozen=True, omit_defaults=True):
    index: int
    label: str
    score: float
    box: tuple[float, float, float, float] | None = None  # x1, y1, x2, y2 in the upright original.
    shape: tuple[int, ...] | None = None  # Of a plain tensor,
    values: tuple[float, ...] | None = None  # and its elements, row by row.
    extra: dict[str, Any] | None = None  # Any other fields, as plain JSON values.
    mask: Mask | None = None
    keypoints: tuple[tuple[float, float, float], ...] | None = None  # x, y and score.
    corners: tuple[tuple[float, float], ...] | None = None  # x and y, four times: a turned box.


class OutputSpec(msgspec.Struct, frozen=True, kw_only=True):
    """How to read the outputs."""

    softmax: bool = True  # False when the model already gives probabilities.
    multi_label: bool = False  # Each class has a score of its own. `softmax` then means sigmoid.
    top_k: int = 5
    decoder: str | None = None
    score_threshold: float = 0.25
    iou_threshold: float = 0.45
    max_detections: int = 300
    pooling: str | None = None  # How tokens become one embedding: mean or cls.
    options: dict[str, Any] = {}  # Any other settings of the task: see `Task.default_options`.


Share = Annotated[float, msgspec.Meta(ge=0, le=1)]


class Tuning(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a site or a caller may change about an answer, with no new release."""

    score_threshold: Share | None = None
    class_thresholds: dict[str, Share] = {}  # By label.
    iou_threshold: Share | None = None
    top_k: Annotated[int, msgspec.Meta(ge=1, le=100_000)] | None = None


def combined(*tunings: Tuning | None) -> Tuning | None:
    """Later tunings win. One's `score_threshold` also ends the class thresholds before it."""
    given: dict[str, Any] = {}
    for it in filter(None, tunings):
        classes = given.get("class_thresholds", {}) if it.score_threshold is None else {}
        given |= {k: v for k in Tuning.__struct_fields__ if (v := getattr(it, k)) is not None}
        given["class_thresholds"] = classes | it.class_thresholds
    return tuning if given and (tuning := Tuning(**given)) != Tuning() else None


class Signals(msgspec.Struct, frozen=True, array_like=True):
    """What gates and drift count of one answer."""

    best: tuple[int, float] | None = None  # The first prediction's class and score.
    found: int | None = None  # How many objects, where the task finds any number of them.


Predictions = Sequence[Prediction]


class Task:
    """The meaning of one model's outputs. A subclass needs only `decode` and `distance`."""

    has_classes = False  # A prediction's label is then one of the release's labels.
    labels_name_the_output = False  # Each label belongs to one element of the first output.
    has_truths = True  # An input can be labelled with its right predictions.
    reply_key = "predictions"  # With none, the fields of the reply stand alone.
    columns: tuple[str, ...] = ("Label", "Score")  # Of `cells`.
    default_options: ClassVar[Mapping[str, Any]] = {}  # The keys of a spec's [output.options].

    def __init__(self, spec: OutputSpec, labels: Sequence[str]) -> None:
        self.spec, self.labels = spec, labels
        self.options = {**self.default_options, **spec.options}

    @property
    def threshold(self) -> float:
        """The score at or under which a prediction does not count as found."""
        return 0.0

    @property
    def has_boxes(self) -> bool:
        """Whether its predictions may have boxes, which tracks, lines and zones need."""
        return self.has_classes

    @property
    def boxes_cover_all(self) -> bool:
        """Whether each object gets a box around all of it, as blurring needs."""
        return self.has_boxes

    @property
    def is_recorded(self) -> bool:
        """Whether the server may hold its answers. Values could give their input away."""
        return self.has_classes

    @property
    def is_one_class(self) -> bool:
        """Whether an answer is its first prediction's class, and no more."""
        return self.labels_name_the_output and not self.threshold

    @property
    def detail(self) -> str | None:
        """What callers get with each box, such as "corners". A later release must keep it."""
        return None

    @property
    def reads_input(self) -> bool:
        """Whether `decode` also needs the model's first input, as GIVEN."""
        return False

    @property
    def most_listed(self) -> int | None:
        """How many predictions an answer has at most, if `top_k` says so."""
        return None

    def decode(self, outputs: Tensors, geometry: "Geometry | None") -> list[Prediction]:
        """Turns outputs into predictions, best first. Raises ModelError if they are not finite."""
        raise NotImplementedError

    def decode_tuned(
        self, outputs: Tensors, geometry: "Geometry | None", tuning: Tuning
    ) -> list[Prediction]:
        """Decodes under other thresholds. Once any is set, only what passes its own is listed."""
        general = self.threshold if tuning.score_threshold is None else tuning.score_threshold
        by_class, spec, tuned = tuning.class_thresholds, self.spec, copy(self)
        tuned.spec = replace(
            spec,
            score_threshold=min([general, *by_class.values()]),
            iou_threshold=spec.iou_threshold
            if tuning.iou_threshold is None
            else tuning.iou_threshold,
            top_k=sys.maxsize if by_class else tuning.top_k or spec.top_k,
        )
        found = tuned.decode(outputs, geometry)
        if by_class or tuning.score_threshold is not None:
            found = [it for it in found if it.score > by_class.get(it.label, general)]
        return found[: tuning.top_k or self.most_listed]

    def distance(self, expected: Predictions, got: Predictions) -> float:
        """How far apart two runs of one model are: from 0 for the same answer to 1."""
        raise NotImplementedError

    def agreement(self, old: Predictions, new: Predictions) -> float | None:
        """How far two releases agree, or one with the truth, from 0 to 1. Classes go by name.

        None where both answers are empty, which is no evidence.
        """
        return 1 - self.distance(old, new)

    def rightness(self, truth: Predictions, answer: Predictions) -> float | None:
        """Like `agreement`, where the first is known to be right."""
        return self.agreement(truth, answer)

    def paired_labels(self, old: Predictions, new: Predictions) -> list[tuple[str, str]]:
        """Pairs the labels that two answers give to the same thing."""
        return []

    def signals(self, answer: Predictions) -> Signals:
        return Signals()

    def sureness(self, answer: Predictions) -> float | None:
        """How sure the model is of an answer, from 0 to 1. None if it does not show."""
        if not self.has_classes:
            return best[1] if (best := self.signals(answer).best) else None
        found = answer[:1] if self.is_one_class else [p for p in answer if p.score > self.threshold]
        return sum(it.score for it in found) / len(found) if found else None

    def breaks(self, old: "Task") -> Iterable[str]:
        """Says what callers of an earlier release would misread in this one's answers."""
        return ()

    def reply(self, answer: Predictions) -> object:
        """What a caller gets under `reply_key`. Extra fields stand beside the others."""
        return list(map(flattened, answer)) if any(it.extra for it in answer) else answer

    def read_reply(self, reply: object) -> Predictions:
        """Undoes `reply`, for the result of a part. Raises msgspec.ValidationError."""
        return msgspec.convert(reply, list[Prediction])

    def read_truth(self, given: object) -> Predictions:
        """Reads the truth of a task without classes. Raises as `read_reply`, or InputError."""
        return self.read_reply(given)

    def cells(self, prediction: Prediction) -> tuple[str, ...]:
        """One row of a table for people."""
        return prediction.label, f"{prediction.score:.3f}"


def flattened(prediction: Prediction) -> dict[str, object]:
    fields: dict[str, Any] = msgspec.to_builtins(prediction)
    extra: dict[str, Any] = fields.pop("extra", {})
    return fields | extra


def kept_values(prediction: Prediction) -> tuple[float, ...]:
    """The elements that are compared, evenly spread, so that a stored answer need keep no more."""
    import numpy as np

    values = prediction.values or ()
    if len(values) <= MAX_KEPT_VALUES:
        return values
    return tuple(values[i] for i in np.linspace(0, len(values) - 1, MAX_KEPT_VALUES, dtype=int))


def mask_sketch(prediction: Prediction) -> Mask | None:
    from edgefleet_targets.tasks import masks  # On use, because with it comes NumPy.

    return masks.sketch(prediction)


def require_finite(outputs: Tensors) -> None:
    import numpy as np  # On use, as in `tensors`.

    for name, value in outputs.items():
        if not np.isfinite(value).all():
            raise NotFiniteError(f"The model's output {name!r} holds NaN or infinity.")


def label_of(index: int, labels: Sequence[str]) -> str:
    return labels[index] if 0 <= index < len(labels) else str(index)
