"""Programs: what a release runs. A program is one or more models, and the steps that use them.

A session is one use of a program, such as a request or a camera. It is fed inputs, one at a time,
and has steps of its own, so it can keep state between them. Each input gets one last result, and
may get earlier ones through its stream.

NumPy is not imported here, because the agent's main process reads these types.
"""

import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import msgspec

from edgefleet_common.errors import EdgefleetError
from edgefleet_targets.registry import Registry
from edgefleet_targets.tasks import Predictions, Tuning

if TYPE_CHECKING:
    from edgefleet_targets.inputs import Prepared
    from edgefleet_targets.pipeline import Pipeline

MAIN = "main"  # The model whose input and task are the program's.
STEPS: "Registry[Step]" = Registry(
    "step",
    "edgefleet.steps",
    {
        "model": "edgefleet_targets.programs:RunModel",
        "crop": "edgefleet_targets.programs.crop:Crop",
    },
)


class StepSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    kind: str  # Its name in STEPS.
    part: str = MAIN  # The model that it uses.
    options: dict[str, Any] = {}


class CancelledError(EdgefleetError):
    """Nobody wants the result any more. It says nothing about the model or the input."""

    code = "cancelled"


class Stream:
    """Takes the results that come before an input's last. This one drops them."""

    def emit(self, predictions: Predictions) -> None:
        """Passes a result on at once. Raises CancelledError if the caller has gone."""

    def check(self) -> None:
        """Raises CancelledError if the caller has gone. Call it now and then in long work."""


@dataclass
class Item:
    """One input on its way through the steps."""

    prepared: "Prepared"  # For the main model.
    decoded: Any = None  # A frame, a text or arrays. None if the program has no steps.
    predictions: Predictions = ()  # From the step before.
    tuning: Tuning | None = None  # For the main model. With it, the next two are filled in.
    untuned: Predictions | None = None  # As the release itself decodes, for gates and shadows.
    tuning_seconds: float = 0  # Which are not the release's doing.


class Step:
    """One step of one session. Its attributes last from one input to the next."""

    def __init__(self, spec: StepSpec, model: "Pipeline") -> None:
        self.spec, self.model = spec, model

    def run(self, item: Item, stream: Stream) -> Predictions:
        """Gives the predictions for the next step, or for the caller if it is the last."""
        raise NotImplementedError

    def close(self) -> None:
        """The session has ended."""


class RunModel(Step):
    """Runs a model on the whole input."""

    def run(self, item: Item, stream: Stream) -> Predictions:
        model, geometry = self.model, item.prepared.geometry
        if self.spec.part != MAIN:
            return model.answer(model.prepare(item.decoded))
        own = model.task.decode(outputs := model.outputs(item.prepared), geometry)
        if item.tuning is None or not model.task.has_classes:
            return own
        item.untuned, start = own, time.perf_counter()
        tuned = model.task.decode_tuned(outputs, geometry, item.tuning)
        item.tuning_seconds += time.perf_counter() - start
        return tuned


class Program:
    """Its sessions share its models, so their calls must not overlap."""

    def __init__(self, parts: Mapping[str, "Pipeline"], steps: Sequence[StepSpec] = ()) -> None:
        """Without steps, it runs the main model and nothing else."""
        self.parts, self.steps, self.main = parts, steps, parts[MAIN]
        self._kinds = [(STEPS.find(it.kind), it) for it in steps or [StepSpec("model")]]

    def with_main(self, main: "Pipeline") -> "Program":
        return Program({**self.parts, MAIN: main}, self.steps)

    def read(self, given: Any, pixel_format: str = "rgb") -> Item:
        """Decodes and prepares an input. Raises InputError if it is bad."""
        decoded = self.main.input.decode(given, pixel_format)
        return Item(self.main.input.prepare(decoded), decoded if self.steps else None)

    def open(self) -> "Session":
        return Session([kind(spec, self.parts[spec.part]) for kind, spec in self._kinds])

    def answer(self, item: Item, stream: Stream | None = None) -> Predictions:
        """Runs a session of one input."""
        with closing(self.open()) as session:
            return session.feed(item, stream or Stream())

    def predict(self, given: Any, pixel_format: str = "rgb") -> Predictions:
        return self.answer(self.read(given, pixel_format))


class Session:
    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps

    def feed(self, item: Item, stream: Stream) -> Predictions:
        """Gives the input's last result. The session stays open, even after an error."""
        for place, step in enumerate(self._steps):
            if place:
                stream.check()
            item.predictions = step.run(item, stream)
        return item.predictions

    def close(self) -> None:
        for step in self._steps:
            step.close()
