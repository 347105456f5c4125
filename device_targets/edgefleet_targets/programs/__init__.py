"""Programs: what a release runs. A program is one or more models, and the steps that use them.

A session is one use of a program, such as a request or a camera. It is fed inputs, one at a time,
and has steps of its own, so it can keep state between them. Each input gets one last result, and
may get earlier ones through its stream.

NumPy is not imported here, because the agent's main process reads these types.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from edgefleet_common.errors import EdgefleetError, ModelError
from edgefleet_targets.registry import Registry
from edgefleet_targets.tasks import Predictions, Tuning

if TYPE_CHECKING:
    from edgefleet_targets.inputs import Prepared
    from edgefleet_targets.pipeline import Pipeline
    from edgefleet_targets.programs.answers import AnswerMetrics

T = TypeVar("T")

MAIN = "main"  # The model whose input and task are the program's.
MODEL, TILE, CROP, PYTHON = "model", "tile", "crop", "python"
BEFORE, AFTER = "before", "after"  # The options of a Python step that name its FILE:FUNCTION.
STEPS: "Registry[Step]" = Registry(
    "step",
    "edgefleet.steps",
    {
        MODEL: "edgefleet_targets.programs:RunModel",
        TILE: "edgefleet_targets.programs.tile:Tile",
        CROP: "edgefleet_targets.programs.crop:Crop",
        PYTHON: "edgefleet_targets.programs.python:PythonStep",
    },
)


class StepSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    kind: str  # Its name in STEPS.
    part: str = MAIN  # The model that it uses.
    options: dict[str, Any] = {}

    @property
    def is_before(self) -> bool:
        """Whether it changes the input, before any model has run."""
        return self.kind == PYTHON and BEFORE in self.options

    @property
    def may_rewrite(self) -> bool:
        """Whether it may change the model's answers at will, as a user's or a plugin's step may."""
        return not (self.is_before or self.kind in (MODEL, TILE, CROP))

    def __str__(self) -> str:
        if self.kind == PYTHON:
            return f"{PYTHON} {self.options.get(BEFORE if self.is_before else AFTER)}"
        labels = self.options.get("labels") if self.kind == CROP else None
        which = f" {', '.join(map(str, labels))}" if labels and isinstance(labels, list) else ""
        return self.kind + which + f" for {self.part}" * (self.part != MAIN)


def read_options(spec: StepSpec, kind: type[T]) -> T:
    try:
        return msgspec.convert(spec.options, kind)
    except msgspec.ValidationError as error:
        raise ModelError(f"The step {spec.kind} has wrong options: {error}.") from error


class CancelledError(EdgefleetError):
    """Nobody wants the result any more. It says nothing about the model or the input."""

    code = "cancelled"


class Stream:
    """Takes the results that come before an input's last. This one drops them."""

    def emit(self, predictions: Predictions) -> None:
        """Passes a result on at once. Raises CancelledError if the caller has gone."""

    def check(self) -> None:
        """Raises CancelledError if the caller has gone. Call it now and then in long work."""

    def advance(self) -> None:
        """As `check`, and says that one of a known number of parts is done, so nothing hangs."""
        self.check()


@dataclass
class Item:
    """One input on its way through the steps."""

    prepared: "Prepared"  # For the main model.
    decoded: Any = None  # A frame, a text or arrays. None if the program has no steps.
    predictions: Predictions = ()  # From the step before.
    tuning: Tuning | None = None  # For the main model. With it, the next two are filled in.
    untuned: Predictions | None = None  # As the release itself decodes, for gates and shadows.
    tuning_seconds: float = 0  # Which are not the release's doing.
    is_known_input: bool = False  # It may show no class that a step waits for, so any will do.
    resized_by: str | None = None  # A step that has changed the picture's size.
    results: dict[object, Predictions] = field(default_factory=dict)  # So none is computed twice.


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
        own = model.task.decode(outputs := model.outputs(item.prepared, stream.advance), geometry)
        if item.tuning is None or not model.task.has_classes:
            return own
        item.untuned, start = own, time.perf_counter()
        tuned = model.task.decode_tuned(outputs, geometry, item.tuning)
        item.tuning_seconds += time.perf_counter() - start
        return tuned


class Program:
    """Its sessions share its models, so their calls must not overlap."""

    def __init__(
        self,
        parts: Mapping[str, "Pipeline"],
        steps: Sequence[StepSpec] = (),
        code: Mapping[str, ModuleType] | None = None,
    ) -> None:
        """Without steps, it runs the main model and nothing else. `code` is by file name."""
        self.parts, self.steps, self.main, self.code = parts, steps, parts[MAIN], code or {}
        self._makers = [self._maker(it) for it in steps or [StepSpec(MODEL)]]

    @cached_property
    def metrics(self) -> "AnswerMetrics":
        from edgefleet_targets.programs.answers import AnswerMetrics  # With it comes NumPy.

        others = {name: it.task for name, it in self.parts.items() if name != MAIN}
        return AnswerMetrics(self.main.task, others)

    @property
    def has_tiles(self) -> bool:
        return any(it.kind == TILE for it in self.steps)

    def with_part(self, name: str, model: "Pipeline") -> "Program":
        return Program({**self.parts, name: model}, self.steps, self.code)

    def read(self, given: Any, pixel_format: str = "rgb") -> Item:
        """Decodes and prepares an input. Raises InputError if it is bad."""
        decoded = self.main.input.decode(given, pixel_format)
        return Item(self.main.input.prepare(decoded), decoded if self.steps else None)

    def open(self) -> "Session":
        return Session(self._makers)

    def answer(self, item: Item, stream: Stream | None = None) -> Predictions:
        """Runs a session of one input."""
        with closing(self.open()) as session:
            return session.feed(item, stream or Stream())

    def predict(self, given: Any, pixel_format: str = "rgb") -> Predictions:
        return self.answer(self.read(given, pixel_format))

    def answer_known(self, given: Any) -> Predictions:
        """Answers an input of the known answers, on which every step must get work."""
        return self.answer(replace(self.read(given), is_known_input=True))

    def _maker(self, spec: StepSpec) -> Callable[[], Step]:
        more = {"code": self.code} if spec.kind == PYTHON else {}
        return partial(STEPS.find(spec.kind), spec, self.parts[spec.part], **more)


class Session:
    """Under a site's thresholds, the steps after the model run twice, each with its own state.

    The caller gets one result. Gates and shadows get the other, which is the release's own.
    """

    def __init__(self, makers: Sequence[Callable[[], Step]]) -> None:
        self._makers, self._steps = makers, [make() for make in makers]
        self._untuned_steps: list[Step] = []

    def feed(self, item: Item, stream: Stream) -> Predictions:
        """Gives the input's last result. The session stays open, even after an error."""
        item.results, is_tuned = {}, False
        for place, step in enumerate(self._steps):
            if place:
                stream.check()
            if item.untuned is not None and not is_tuned:
                item.untuned, is_tuned = self._finish_untuned(item, place, stream), True
            start = time.perf_counter()
            item.predictions = step.run(item, stream)
            item.tuning_seconds += (time.perf_counter() - start) * is_tuned
        if item.resized_by and any(it.box or it.mask for it in item.predictions):
            raise ModelError(
                f"The step {item.resized_by} changed the picture's size, so boxes would be in the "
                "wrong place. Keep its size, and paint over what the model should not see."
            )
        return item.predictions

    def close(self) -> None:
        for step in (*self._steps, *self._untuned_steps):
            step.close()

    def _finish_untuned(self, item: Item, first: int, stream: Stream) -> Predictions:
        self._untuned_steps = self._untuned_steps or [make() for make in self._makers[first:]]
        own = replace(item, predictions=item.untuned or (), tuning=None, untuned=None)
        for step in self._untuned_steps:
            own.predictions = step.run(own, _Unheard(stream))
        return own.predictions


class _Unheard(Stream):
    """Drops early results, but still ends the work when the caller has gone."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def emit(self, predictions: Predictions) -> None:
        self.check()

    def check(self) -> None:
        self._stream.check()
