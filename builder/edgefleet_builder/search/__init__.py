"""Finds the cheapest artifact of a target that keeps the budget.

    the previous release's recipe -> INT8 -> INT8 with some layers in float -> FP16 or FP32

Each step is scored once on the evaluation data, and the first within the budget is taken.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec

from edgefleet_builder.backends import Backend, Built, Recipe
from edgefleet_builder.checks.limits import violations
from edgefleet_builder.errors import RefusedError, one_line
from edgefleet_builder.metrics import Score
from edgefleet_builder.search.evaluator import Evaluator
from edgefleet_builder.search.recipes import RecipeChooser
from edgefleet_common.errors import ModelError
from edgefleet_ota.comparison.recorded import RecordedAnswers

SHOWN_VIOLATIONS = 3


@dataclass(frozen=True)
class Attempt:
    """One recipe that was tried for a target, with its result."""

    recipe: Recipe
    inherited: bool = False  # From the previous release.
    built: Built | None = None
    score: Score | None = None
    answers: RecordedAnswers | None = None
    problem: str | None = None  # Why it could not be scored.
    failed_to_run: bool = False  # It kept the limits, but gave NaN or would not run.
    passed: bool = False


@dataclass
class Search:
    """The search for one target's recipe. It keeps each attempt, for the report."""

    backend: Backend
    evaluator: Evaluator
    attempts: list[Attempt] = field(default_factory=list)
    sensitivity: dict[str, float] = field(default_factory=dict)

    def run(self, previous: Recipe | None) -> Attempt:
        """Returns the attempt that passed or, if none did, the last one."""
        for recipe, inherited in self._candidates(previous):
            if all(recipe != attempt.recipe for attempt in self.attempts):
                self.attempts.append(self._attempt(recipe, inherited))
                if self.attempts[-1].passed:
                    break
        return self.attempts[-1]

    def _candidates(self, previous: Recipe | None) -> Iterator[tuple[Recipe, bool]]:
        chooser = RecipeChooser(self.backend, self.evaluator)
        with contextlib.suppress(RefusedError):  # The search will meet it again, and report it.
            if previous and self._still_applies(previous):
                yield previous, True
        for precision in self.backend.precisions:
            plain = msgspec.convert({"precision": precision}, Recipe)
            try:
                if recipe := self._propose(chooser, plain):
                    yield recipe, False
                    if precision == "int8" and (coarse := self._with_float_transformer(recipe)):
                        yield coarse, False
                    if recipe.quantises and self.backend.layers and self.attempts[-1].score:
                        self.sensitivity = chooser.sensitivity(recipe)  # It failed. Say why.
            except RefusedError as error:
                self.attempts.append(Attempt(plain, problem=str(error)))

    def _propose(self, chooser: RecipeChooser, plain: Recipe) -> Recipe | None:
        if not plain.quantises or not self.backend.job.source.is_float:
            return plain
        if not self.backend.layers:
            is_double = any(it.dtype == "float64" for it in self.backend.job.source.inputs)
            raise RefusedError(
                "The model computes in FP64. For INT8, export it with float32 inputs."
                if is_double
                else "The model has no layer with weights to quantise."
            )
        if plain.precision == "int8":
            return chooser.int8()
        if (
            self.attempts
            and self.attempts[-1].score is None
            and not self.attempts[-1].failed_to_run
        ):
            return None  # Leaving layers in float cannot fix what the target's limits forbid.
        self.sensitivity = chooser.sensitivity(chooser.int8())
        return chooser.mixed()

    def _with_float_transformer(self, int8: Recipe) -> Recipe | None:
        """Tried before each layer's sensitivity is measured, which is slow for such a model."""
        is_allowed = "mixed" in self.backend.precisions and self.attempts[-1].score
        if not (is_allowed and (names := tuple(self.backend.transformer_layers))):
            return None
        return msgspec.structs.replace(int8, precision="mixed", float_layers=names)

    def _still_applies(self, recipe: Recipe) -> bool:
        """Whether the previous release's recipe fits this model and back end.

        A float recipe is never inherited, because the new weights may quantise better.
        """
        if not recipe.quantises or recipe.precision not in self.backend.precisions:
            return False
        names = {layer.name for layer in self.backend.layers}
        known = recipe.calibration in self.backend.methods
        return known and bool(names) and names >= set(recipe.float_layers)

    def _attempt(self, recipe: Recipe, inherited: bool) -> Attempt:
        job = self.backend.job
        job.progress.say(f"writing the {recipe.precision} artifact")
        try:
            built = self.backend.make(recipe, job.new_folder())
            if broken := violations(built.files, self.backend.target.limits):
                raise RefusedError(" ".join(broken[:SHOWN_VIOLATIONS]))
            built = self.backend.compile(built)
            score, answers = self.evaluator.score(built)
        except (RefusedError, ModelError) as error:
            problem, failed_to_run = one_line(str(error)), isinstance(error, ModelError)
            return Attempt(recipe, inherited, problem=problem, failed_to_run=failed_to_run)
        passed = score.drop <= round(self.evaluator.metric.budget, 9)
        return Attempt(recipe, inherited, built, score, answers, passed=passed)
