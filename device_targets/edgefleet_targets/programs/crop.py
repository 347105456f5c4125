"""The step `crop`: runs a second model on each box that the step before has found."""

from typing import Annotated

import msgspec

from edgefleet_common.errors import ModelError
from edgefleet_targets.pipeline import Pipeline
from edgefleet_targets.preprocess.frames import Frame, crop_frame
from edgefleet_targets.programs import Item, Step, StepSpec, Stream
from edgefleet_targets.tasks import Prediction, Predictions


class _Options(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    labels: tuple[str, ...] = ()  # Only boxes of these classes. By default, all.
    max_crops: Annotated[int, msgspec.Meta(ge=1)] = 32  # The best boxes come first.


class Crop(Step):
    """The second model's reply becomes an extra field of the box, named after its part."""

    def __init__(self, spec: StepSpec, model: Pipeline) -> None:
        super().__init__(spec, model)
        try:
            self._options = msgspec.convert(spec.options, _Options)
        except msgspec.ValidationError as error:
            raise ModelError(f"The step crop has wrong options: {error}.") from error
        if spec.part in Prediction.__struct_fields__:
            raise ModelError(f"The part {spec.part!r} has the name of a prediction's own field.")

    def run(self, item: Item, stream: Stream) -> Predictions:
        if not (isinstance(item.decoded, Frame) and self.model.spec.image):
            raise ModelError("The step crop needs two models of pictures.")
        found, labels = list(item.predictions), self._options.labels
        boxes = [
            (place, it.box)
            for place, it in enumerate(found)
            if it.box and (not labels or it.label in labels)
        ]
        for place, box in boxes[: self._options.max_crops]:
            stream.check()
            answer = self.model.answer(self.model.prepare(crop_frame(item.decoded, box)))
            reply = msgspec.to_builtins(self.model.task.reply(answer))
            extra = {**(found[place].extra or {}), self.spec.part: reply}
            found[place] = msgspec.structs.replace(found[place], extra=extra)
        return found
