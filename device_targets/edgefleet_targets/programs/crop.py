"""The step `crop`: runs a second model on each box that the step before has found."""

from collections.abc import Iterator
from typing import Annotated

import msgspec
from msgspec.structs import replace

from edgefleet_common.errors import ModelError
from edgefleet_targets.pipeline import Pipeline
from edgefleet_targets.preprocess.frames import Frame, crop_corner, crop_frame
from edgefleet_targets.programs import Item, Step, StepSpec, Stream, read_options
from edgefleet_targets.tasks import Prediction, Predictions, masks

Box = tuple[float, float, float, float]

RESERVED_NAMES = (*Prediction.__struct_fields__, "track")  # A camera adds the last.


class CropOptions(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    labels: tuple[str, ...] = ()  # Only boxes of these classes. By default, all.
    max_crops: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 32  # The best boxes come first.
    margin: Annotated[float, msgspec.Meta(ge=0, le=2)] = 0  # On each side, as a share of the box.
    aspect: Annotated[float, msgspec.Meta(ge=0, le=10)] | None = None  # Width over height.

    def around(self, box: Box) -> Box:
        x, y = self.margin * (box[2] - box[0]), self.margin * (box[3] - box[1])
        if self.aspect:  # The box grows to that shape, about its centre.
            width, height = box[2] - box[0] + 2 * x, box[3] - box[1] + 2 * y
            x += max(height * self.aspect - width, 0) / 2
            y += max(width / self.aspect - height, 0) / 2
        return box[0] - x, box[1] - y, box[2] + x, box[3] + y

    def chosen(self, found: Predictions, *, any_class: bool = False) -> Iterator[tuple[int, Box]]:
        """Yields the place of each prediction to crop, with the box to cut out."""
        labels = () if any_class else self.labels
        boxes = [
            (place, self.around(it.box))
            for place, it in enumerate(found)
            if it.box and (not labels or it.label in labels)
        ]
        yield from boxes[: self.max_crops]


class Crop(Step):
    """The second model's reply becomes an extra field of the box, named after its part."""

    def __init__(self, spec: StepSpec, model: Pipeline) -> None:
        super().__init__(spec, model)
        self._options = read_options(spec, CropOptions)
        if spec.part in RESERVED_NAMES:
            raise ModelError(f"The part {spec.part!r} has the name of a prediction's own field.")

    def run(self, item: Item, stream: Stream) -> Predictions:
        if not (isinstance(item.decoded, Frame) and self.model.spec.image):
            raise ModelError("The step crop needs two models of pictures.")
        found, part = list(item.predictions), self.spec.part
        for place, box in self._options.chosen(found, any_class=item.is_known_input):
            if (part, box) not in item.results:
                stream.check()
                item.results[part, box] = answer_in(self.model, item.decoded, box)
            reply = msgspec.to_builtins(self.model.task.reply(item.results[part, box]))
            found[place] = replace(found[place], extra={**(found[place].extra or {}), part: reply})
        return found


def answer_in(model: Pipeline, frame: Frame, box: Box) -> list[Prediction]:
    """A model's answer for one box of a frame. Its places are in the whole frame's pixels."""
    return in_frame(model.answer(model.prepare(crop_frame(frame, box))), frame, box)


def in_frame(found: Predictions, frame: Frame, window: Box) -> list[Prediction]:
    """Takes the answer for one window of a frame into the whole frame."""
    (x, y), size = crop_corner(frame, window), (frame.height, frame.width)
    return [
        replace(it, mask=masks.placed(it.mask, x, y, size)) if it.mask else it
        for it in moved(found, x, y)
    ]


def moved(found: Predictions, x: int, y: int) -> list[Prediction]:
    def shifted(box: Box) -> Box:
        x1, y1, x2, y2 = (round(a + b, 2) for a, b in zip(box, (x, y, x, y), strict=True))
        return x1, y1, x2, y2

    def points(given: tuple[tuple[float, ...], ...] | None) -> tuple[tuple[float, ...], ...] | None:
        return given and tuple((round(a + x, 2), round(b + y, 2), *rest) for a, b, *rest in given)

    return [
        replace(
            it,
            box=it.box and shifted(it.box),
            keypoints=points(it.keypoints),
            corners=points(it.corners),
        )
        for it in found
    ]
