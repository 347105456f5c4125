"""Finds the cheapest artifact of a target that keeps the budget.

    the previous release's recipe -> INT8 -> some layers in float -> INT8 weights alone -> float

Each step is scored once on the evaluation data, and the first within the budget is taken. Where
the target's processor is at hand, one that is slower than float is passed over.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import msgspec

from edgefleet_builder.backends import SAVINGS, Backend, Built, Recipe
from edgefleet_builder.checks.limits import violations
from edgefleet_builder.errors import RefusedError, one_line
from edgefleet_builder.metrics import Score
from edgefleet_builder.search.evaluator import Evaluator
from edgefleet_builder.search.recipes import RecipeChooser
from edgefleet_builder.search.stopwatch import Stopwatch
from edgefleet_common.errors import ModelError
from edgefleet_ota.comparison.recorded import RecordedAnswers

SHOWN_VIOLATIONS = 3
# Float layers give back much of what INT8 gains, so under this speed-up they get no search.
WORTH_MIXING = 1.15
JUST_MISSED = 2  # Times the budget. Such a recipe is tried again without its savings.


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
    speedup: float | None = None  # Over float, where it was measured.


@dataclass
class Search:
    """The search for one target's recipe. It keeps each attempt, for the report."""

    backend: Backend
    evaluator: Evaluator
    attempts: list[Attempt] = field(default_factory=list)
    sensitivity: dict[str, float] = field(default_factory=dict)

    @cached_property
    def _stopwatch(self) -> Stopwatch:
        return Stopwatch(self.backend)

    def run(self, previous: Recipe | None) -> Attempt:
        """Returns the attempt that passed or, if none did, the last one."""
        chooser = RecipeChooser(self.backend, self.evaluator)
        for recipe, inherited in self._candidates(chooser, previous):
            if all(recipe != attempt.recipe for attempt in self.attempts):
                self.attempts.append(self._attempt(recipe, inherited))
                if self.attempts[-1].passed:
                    break
        last = self.attempts[-1]
        missed = [it.recipe for it in self.attempts if it.recipe.quantises and it.score]
        if missed and self.backend.layers and not (last.passed and last.recipe.quantises):
            with contextlib.suppress(RefusedError):  # So that the report can say why.
                self.sensitivity = chooser.sensitivity(missed[0])
        return last

    def _candidates(
        self, chooser: RecipeChooser, previous: Recipe | None
    ) -> Iterator[tuple[Recipe, bool]]:
        with contextlib.suppress(RefusedError):  # The search will meet it again, and report it.
            if previous and self._still_applies(previous):
                yield previous, True
        for precision in self.backend.precisions:
            plain = msgspec.convert({"precision": precision}, Recipe)
            try:
                yield from ((recipe, False) for recipe in self._proposals(chooser, plain))
            except RefusedError as error:
                self.attempts.append(Attempt(plain, problem=str(error)))

    def _proposals(self, chooser: RecipeChooser, plain: Recipe) -> Iterator[Recipe]:
        """Each is attempted before the next is worked out."""
        if not plain.quantises or not self.backend.job.source.is_float:
            yield plain
            return
        if not self.backend.layers:
            is_double = any(it.dtype == "float64" for it in self.backend.job.source.inputs)
            raise RefusedError(
                "The model computes in FP64. For INT8, export it with float32 inputs."
                if is_double
                else "The model has no layer with weights to quantise."
            )
        for recipe in self._quantised(chooser, plain.precision):
            yield chooser.with_savings(recipe)
            if recipe.precision == "int8" and self._lacks_speed():
                chooser.needs_seven_bits = True
                yield chooser.int8()
            elif self._has_just_missed():
                yield recipe
        if plain.precision == "mixed" and (small := chooser.weights_only()):
            yield small

    def _quantised(self, chooser: RecipeChooser, precision: str) -> Iterator[Recipe]:
        if precision == "int8":
            yield chooser.int8()
        elif self._may_gain_from_mixing():
            # Before each layer's sensitivity is measured, which is slow for such a model.
            if names := tuple(self.backend.transformer_layers):
                yield msgspec.structs.replace(chooser.int8(), precision="mixed", float_layers=names)
            self.sensitivity = chooser.sensitivity(chooser.int8())
            is_timed = any(it.speedup for it in self.attempts)
            for lightly in (True, False) if is_timed and self._has_just_missed() else (False,):
                if mixed := chooser.mixed(lightly=lightly):
                    yield mixed

    def _lacks_speed(self) -> bool:
        """Whether the last attempt was slow for want of the saving that its accuracy ruled out."""
        last = self.attempts[-1]
        could_save = "seven_bits" in self.backend.savings and not last.recipe.seven_bits
        return could_save and (last.speedup or WORTH_MIXING) < WORTH_MIXING

    def _has_just_missed(self) -> bool:
        score = self.attempts[-1].score
        return score is not None and score.drop <= JUST_MISSED * self.evaluator.metric.budget

    def _may_gain_from_mixing(self) -> bool:
        """Leaving layers in float cannot fix what the target's limits forbid, or gain speed."""
        if not self.attempts:
            return True
        last, speedups = self.attempts[-1], [it.speedup for it in self.attempts if it.speedup]
        has_run = last.score is not None or last.failed_to_run or last.speedup is not None
        return has_run and max(speedups, default=WORTH_MIXING) >= WORTH_MIXING

    def _still_applies(self, recipe: Recipe) -> bool:
        """Whether the previous release's recipe fits this model and back end.

        One that computes in float is never inherited, because the new weights may quantise better.
        """
        if not recipe.quantises or recipe.precision not in self.backend.precisions:
            return False
        names = {layer.name for layer in self.backend.layers}
        known = recipe.calibration in self.backend.methods
        known &= all(it in self.backend.savings for it in SAVINGS if getattr(recipe, it))
        return known and names > set(recipe.float_layers)

    def _attempt(self, recipe: Recipe, inherited: bool) -> Attempt:
        job = self.backend.job
        job.progress.say(f"writing the {recipe.precision} artifact")
        try:
            built = self.backend.make(recipe, job.new_folder())
            if broken := violations(built.files, self.backend.target.limits):
                raise RefusedError(" ".join(broken[:SHOWN_VIOLATIONS]))
            built = self.backend.compile(built)
            computes_in_int8 = recipe.quantises and recipe.quantised(self.backend.layers)
            speedup = self._stopwatch.speedup(built) if computes_in_int8 else None
            if speedup is not None and speedup < 1:
                slow = f"On this processor it takes {1 / speedup:.2f} times as long as float."
                return Attempt(recipe, inherited, problem=slow, speedup=speedup)
            score, answers = self.evaluator.score(built)
        except (RefusedError, ModelError) as error:
            problem, failed_to_run = one_line(str(error)), isinstance(error, ModelError)
            return Attempt(recipe, inherited, problem=problem, failed_to_run=failed_to_run)
        passed = score.drop <= round(self.evaluator.metric.budget, 9)
        return Attempt(recipe, inherited, built, score, answers, passed=passed, speedup=speedup)
