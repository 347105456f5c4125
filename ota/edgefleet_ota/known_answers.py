"""Inputs with the source model's answers, which an artifact must reproduce before it serves."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Any

import msgspec

from edgefleet_ota.errors import WrongAnswersError
from edgefleet_targets.tasks import Prediction, Predictions

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from edgefleet_targets.pipeline import Pipeline
    from edgefleet_targets.programs import Program

SKETCHED_VALUES = 128
GOLDEN = 0.6180339887  # Its multiples spread evenly, and never fall in step with a tensor's rows.
LEAST_VARIATION = 0.02  # Of the outputs' size. Less could be mere rounding.

# A distance of 1 means an unrelated answer, so a tolerance of 1 could never fail.
Distance = Annotated[float, msgspec.Meta(ge=0, lt=1)]


class KnownAnswer(msgspec.Struct, frozen=True, omit_defaults=True):
    file: str
    predictions: tuple[Prediction, ...]
    outputs: dict[str, tuple[float, ...]] = {}  # A `sketch` of each that has a limit.


class KnownAnswers(msgspec.Struct, frozen=True):
    cases: Annotated[tuple[KnownAnswer, ...], msgspec.Meta(min_length=1, max_length=256)]
    max_distance: Distance  # For each case, as the task measures it.
    max_mean_distance: Distance
    synthetic: bool | None = None  # False for the user's own samples. 0.1.0 did not say.
    max_output_distances: dict[str, Distance] = {}  # Where the predictions would hide a fault.


def check_known_answers(known: KnownAnswers, pipeline: "Pipeline", release: Path) -> None:
    KnownAnswerCheck.of_model(known, pipeline, release)


class KnownAnswerCheck:
    """Asks all the known inputs, and later one at a time. Raises WrongAnswersError."""

    def __init__(
        self,
        known: KnownAnswers,
        ask: Callable[[KnownAnswer, Callable[[], None]], "_Reply"],
        distance: Callable[[Predictions, Predictions], float],
    ) -> None:
        self.known, self._ask, self._distance = known, ask, distance
        self._replies = [ask(it, lambda: None) for it in known.cases]
        _judge(known, distance, self._replies)

    @classmethod
    def of_model(cls, known: KnownAnswers, model: "Pipeline", release: Path) -> "KnownAnswerCheck":
        def ask(case: KnownAnswer, advance: Callable[[], None]) -> _Reply:
            prepared = model.prepare((release / case.file).read_bytes())
            outputs = model.outputs(prepared, advance)
            sketches = {name: sketch(outputs[name]) for name in outputs.keys() & case.outputs}
            return model.task.decode(outputs, prepared.geometry), sketches

        return cls(known, ask, model.task.distance)

    @classmethod
    def of_program(
        cls, known: KnownAnswers, program: "Program", release: Path
    ) -> "KnownAnswerCheck":
        def ask(case: KnownAnswer, _: Callable[[], None]) -> _Reply:
            return program.answer_known((release / case.file).read_bytes()), {}

        return cls(known, ask, program.metrics.distance)

    def repeat(self, index: int, advance: Callable[[], None] = lambda: None) -> None:
        """Asks one input again, and judges its answer together with the latest of the others.

        A generator calls `advance` while the input waits behind its callers' prompts.
        """
        self._replies[index] = self._ask(self.known.cases[index], advance)
        _judge(self.known, self._distance, self._replies)


_Reply = tuple[Sequence[Prediction], dict[str, list[float]]]


def _judge(
    known: KnownAnswers,
    between: Callable[[Predictions, Predictions], float],
    replies: Sequence[_Reply],
) -> None:
    answers, sketches = [it[0] for it in replies], [it[1] for it in replies]
    distances = [
        between(case.predictions, answer) for case, answer in zip(known.cases, answers, strict=True)
    ]
    worst = distances.index(max(distances))
    if distances[worst] > known.max_distance or fmean(distances) > known.max_mean_distance:
        raise WrongAnswersError(
            f"The known answers differ by {fmean(distances):.2f} on average and "
            f"{distances[worst]:.2f} at worst; {known.max_mean_distance:.2f} and "
            f"{known.max_distance:.2f} are allowed. For {known.cases[worst].file} the model said "
            f"{_best(answers[worst])}, and should say {_best(known.cases[worst].predictions)}."
        )
    for name, limit in known.max_output_distances.items():
        expected = [case.outputs.get(name, ()) for case in known.cases]
        if (distance := output_distance(expected, [it.get(name, ()) for it in sketches])) > limit:
            raise WrongAnswersError(
                f"For the known answers, the model's output {name!r} differs by {distance:.2f}; "
                f"{limit:.2f} is allowed."
            )


def sketch(output: "NDArray[Any]") -> list[float]:
    """Some of an output's elements, from before any threshold."""
    flat = output.ravel()
    if flat.size > SKETCHED_VALUES:
        flat = flat[[int(n * GOLDEN % 1 * flat.size) for n in range(SKETCHED_VALUES)]]
    return list(map(float, flat))


def output_distance(expected: Sequence[Sequence[float]], got: Sequence[Sequence[float]]) -> float:
    """The error of one output's sketches, over how much they differ from case to case.

    An output that ignores the input is thus at 1 or more, however little the cases move it.
    """
    if len({len(it) for it in (*expected, *got)}) > 1:
        return math.inf
    mean = [fmean(column) for column in zip(*expected, strict=True)]
    error = math.hypot(*map(math.dist, expected, got))
    variation = math.hypot(*(math.dist(it, mean) for it in expected))
    size = math.hypot(*(math.hypot(*it) for it in expected))
    return error / (max(variation, LEAST_VARIATION * size) or 1)


def _best(predictions: Sequence[Prediction]) -> str:
    if not predictions:
        return "nothing"
    fields = f" with its {', '.join(predictions[0].extra)}" if predictions[0].extra else ""
    return f"{predictions[0].label!r} ({predictions[0].score:.2f}){fields}"
