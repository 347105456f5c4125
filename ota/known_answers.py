"""Inputs with the source model's answers, which an artifact must reproduce before it serves."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated

import msgspec

from device_targets.tasks import Prediction
from ota.errors import WrongAnswersError

if TYPE_CHECKING:
    from device_targets.pipeline import Pipeline

# A distance of 1 means an unrelated answer, so a tolerance of 1 could never fail.
Distance = Annotated[float, msgspec.Meta(ge=0, lt=1)]


class KnownAnswer(msgspec.Struct, frozen=True):
    file: str
    predictions: tuple[Prediction, ...]


class KnownAnswers(msgspec.Struct, frozen=True):
    cases: Annotated[tuple[KnownAnswer, ...], msgspec.Meta(min_length=1, max_length=256)]
    max_distance: Distance  # For each case, as the task measures it.
    max_mean_distance: Distance
    synthetic: bool | None = None  # False for the user's own samples. 0.1.0 did not say.


def check_known_answers(known: KnownAnswers, pipeline: "Pipeline", release: Path) -> None:
    answers = [pipeline.predict((release / case.file).read_bytes()) for case in known.cases]
    distances = [
        pipeline.task.distance(case.predictions, answer)
        for case, answer in zip(known.cases, answers, strict=True)
    ]
    worst = distances.index(max(distances))
    if distances[worst] > known.max_distance or fmean(distances) > known.max_mean_distance:
        raise WrongAnswersError(
            f"The known answers differ by {fmean(distances):.2f} on average and "
            f"{distances[worst]:.2f} at worst; {known.max_mean_distance:.2f} and "
            f"{known.max_distance:.2f} are allowed. For {known.cases[worst].file} the model said "
            f"{_best(answers[worst])}, and should say {_best(known.cases[worst].predictions)}."
        )


def _best(predictions: Sequence[Prediction]) -> str:
    return f"{predictions[0].label!r} ({predictions[0].score:.2f})" if predictions else "nothing"
