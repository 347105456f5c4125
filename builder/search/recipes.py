"""Proposes one recipe for each precision. It never sees the evaluation data."""

import math
import shutil
from bisect import bisect_left
from collections.abc import Callable
from itertools import accumulate

import msgspec

from builder.backends import Backend, Recipe
from builder.graph.layers import costs
from builder.metrics import Pairs
from builder.search.judge import MAX_SEARCH_SAMPLES, Judge
from device_targets.errors import ModelError

# A recipe is judged once, on a score that is noisy. It aims well inside the budget.
SHARE_OF_BUDGET = 0.3
LEAST_GAIN = 0.95  # An option stays if it leaves at most this share of the error.
SHARE_OF_INT8 = 0.5  # Once plain INT8 has failed, a mixed recipe must be clearly better.
MAX_FLOAT_COST = 0.5  # Past this, a mixed artifact is hardly cheaper than a float one.
PROBED_SAMPLES = 16


class Proposer:
    def __init__(self, backend: Backend, judge: Judge) -> None:
        self._backend = backend
        self._judge = judge
        self._job = backend.job
        self._aim = SHARE_OF_BUDGET * judge.metric.budget
        self._forecasts: dict[Recipe, float] = {}
        self.sensitivity: dict[str, float] = {}  # Each layer's share of the error, once measured.

    def int8(self) -> Recipe:
        """The plain recipe, with each option that pays, until the aim is met."""
        best = Recipe("int8")
        for option in self._backend.options if self._backend.layers else ():
            if self.forecast(best) <= self._aim:
                break
            trial = msgspec.structs.replace(best, **option)
            if self.forecast(trial) < LEAST_GAIN * self.forecast(best):
                best = trial
        return best

    def mixed(self) -> Recipe | None:
        """The shortest run of layers, worst for their cost first, whose absence meets the aim."""
        base = self.int8()
        cost = costs(self._backend.layers)
        self.measure_sensitivity(base)
        order = sorted(cost, key=lambda name: -self.sensitivity[name] / cost[name])
        spent = accumulate(cost[name] for name in order)
        most = min(len(order) - 1, max(1, sum(total <= MAX_FLOAT_COST for total in spent)))
        if most < 1:
            return None

        def leaving(count: int) -> Recipe:
            layers = tuple(order[:count])
            return msgspec.structs.replace(base, precision="mixed", float_layers=layers)

        aim = min(self._aim, SHARE_OF_INT8 * self.forecast(base))
        counts = range(1, most)
        return leaving(
            1 + bisect_left(counts, True, key=lambda n: self.forecast(leaving(n)) <= aim)
        )

    def forecast(self, recipe: Recipe) -> float:
        if recipe not in self._forecasts:
            self._job.progress.say(f"trying {describe(recipe)}")
            measure = self._judge.metric.forecast
            self._forecasts[recipe] = self._try(self._backend, recipe, measure, MAX_SEARCH_SAMPLES)
        return self._forecasts[recipe]

    def measure_sensitivity(self, base: Recipe) -> None:
        prober = self._backend.prober
        key = ("sensitivity", prober.target.name, base.equalise)
        plain = Recipe("mixed", equalise=base.equalise)
        self.sensitivity = self._job.shared(key, lambda: self._probe_layers(prober, plain))

    def _probe_layers(self, prober: Backend, base: Recipe) -> dict[str, float]:
        """Quantises each layer alone."""
        names = [layer.name for layer in prober.layers]
        errors = {}
        for name in self._job.progress.track(names, "measuring each layer's sensitivity"):
            others = tuple(other for other in names if other != name)
            alone = msgspec.structs.replace(base, float_layers=others)
            error = self._try(prober, alone, self._judge.metric.error, PROBED_SAMPLES)
            errors[name] = min(error, 100)
        total = sum(errors.values()) or 1
        return {name: error / total for name, error in errors.items()}

    def _try(
        self, backend: Backend, recipe: Recipe, measure: Callable[[Pairs], float], samples: int
    ) -> float:
        folder = self._job.new_folder()
        try:
            return measure(self._judge.compare(backend.write(recipe, folder), samples))
        except ModelError:  # Such as NaN. Another recipe may do better.
            return math.inf
        finally:
            shutil.rmtree(folder)


def describe(recipe: Recipe) -> str:
    if not recipe.quantises:
        return recipe.precision.upper()
    count = len(recipe.float_layers)
    parts = [
        f"INT8 with {recipe.calibration} ranges",
        "equalisation" if recipe.equalise else "",
        "bias correction" if recipe.correct_bias else "",
        f"{count} layer{'s' * (count != 1)} in float" if count else "",
    ]
    return ", ".join(filter(None, parts))
