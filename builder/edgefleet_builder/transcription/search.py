"""Finds the first recipe, from the cheapest down, that keeps the budget of word error rate."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from edgefleet_builder.report import Trial
from edgefleet_builder.transcription import known
from edgefleet_builder.transcription.job import SpeechJob
from edgefleet_builder.transcription.layers import Storage
from edgefleet_builder.transcription.scoring import Errors, Model, texts_of
from edgefleet_common.errors import ModelError
from edgefleet_targets.tasks import Prediction


class Recipe(NamedTuple):
    precision: Literal["mixed", "fp16", "fp32"]
    description: str
    encoder: Storage
    decoder: Storage

    @property
    def rounds_activations(self) -> bool:
        return self.decoder == "int8"


# An encoder that rounded its activations would be a quarter quicker. But on whisper-tiny it moves
# the scores by three quarters of what another sentence does.
RECIPES = (
    Recipe("mixed", "INT8 weights, and the encoder computes in float", "int8 weights", "int8"),
    Recipe("mixed", "INT8 weights, and it computes in float", "int8 weights", "int8 weights"),
    Recipe("mixed", "FP16 layers and an INT8 embedding", "fp16", "int8 embedding"),
    Recipe("fp16", "FP16 weights, and it computes in float", "fp16", "fp16"),
)
FLOAT = Recipe("fp32", "The source in float", "fp32", "fp32")


@dataclass(frozen=True)
class Chosen:
    recipe: Recipe
    model: Model
    answers: list[Prediction]
    heard: known.Heard
    errors: Errors
    trials: tuple[Trial, ...] = ()


class _UnfitError(Exception):
    pass


def in_float(job: SpeechJob, trials: tuple[Trial, ...] = ()) -> Chosen:
    return Chosen(FLOAT, job.source, job.answers, job.heard, job.errors, trials)


def search(job: SpeechJob) -> Chosen:
    """The first recipe is no smaller than the second, and only lighter to run.

    So it must keep the budget beyond doubt. Or it would often pass by luck.
    """
    trials: list[Trial] = []
    for recipe in RECIPES:
        try:
            model, answers, heard = _try(job, recipe)
        except (_UnfitError, ModelError) as error:
            trials.append(Trial(recipe.precision, recipe.description, None, str(error)))
            continue
        errors = Errors.of(job.right_texts, texts_of(answers))
        drop = round(errors.rate - job.errors.rate, 3)
        is_in_doubt = recipe.rounds_activations and drop + errors.margin(job.errors) > job.budget
        problem = (
            "It may miss the budget by chance." if is_in_doubt and drop <= job.budget else None
        )
        trials.append(Trial(recipe.precision, recipe.description, drop, problem))
        if drop <= job.budget and not is_in_doubt:
            return Chosen(recipe, model, answers, heard, errors, tuple(trials))
    return in_float(job, tuple(trials))


def _try(job: SpeechJob, recipe: Recipe) -> tuple[Model, list[Prediction], known.Heard]:
    assert job.data is not None
    if recipe.rounds_activations and job.errors.least_margin > job.budget:
        raise _UnfitError(f"{job.errors.total_words} words are too few to trust it.")
    job.progress.say(f"trying {recipe.description}")
    model = job.model(recipe.encoder, recipe.decoder)
    heard = known.Heard.by(model.loaded)
    if recipe.rounds_activations and (
        Errors.of(texts_of(job.heard.answers), texts_of(heard.answers)).rate
        or heard.limit(job.heard) > known.MOST_LIMIT
    ):
        raise _UnfitError("It changes the known answers, so processors would disagree on them.")
    doing = f"scoring {recipe.description}"
    return model, model.transcribe(job.data, job.progress, doing, rebuild=job.rebuild), heard
