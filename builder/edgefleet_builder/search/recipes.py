"""Chooses one recipe for each precision, without looking at the evaluation data.

A recipe is scored only once, and the score is noisy, so it aims well inside the budget.
"""

import contextlib
import math
import shutil
from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import accumulate
from statistics import median

from msgspec.structs import replace

from edgefleet_builder.backends import Backend, Recipe
from edgefleet_builder.errors import RefusedError
from edgefleet_builder.graph.layers import Layer, Share, float_order, shares
from edgefleet_builder.metrics import Pairs
from edgefleet_builder.search.evaluator import MAX_SEARCH_SAMPLES, Evaluator
from edgefleet_common.errors import ModelError

# Forecasts, as shares of the budget. The aim loosens as more of the weights are left in float.
AIM, AIM_PER_WEIGHT, LOOSEST_AIM = 0.2, 1.8, 0.7
LEAST_GAIN = 0.95  # An option stays if it leaves at most this share of the error.
SHARE_OF_INT8 = 0.5  # Once plain INT8 has failed, a mixed recipe must be clearly better.
LIGHT_AIM, LIGHT_SHARE_OF_INT8 = 0.8, 0.75
NEARLY_AS_GOOD = 1.08
# What may be left in float, and what may if that cannot keep the budget.
USUAL_LIMIT, LAST_LIMIT = Share(weights=0.5, macs=0.49), Share(weights=0.7, macs=0.85)
SENSITIVITY_SAMPLES = 32
GROUP, FEWEST_GROUPED = 6, 40  # Layers. Those of a deep model are first measured several at a time.
PACKED_PRICE = 0.25  # Of a float weight that is stored in 8 bits. It still takes memory.
SLIGHTLY_WORSE = 1.15  # A saving stays if it keeps the loosest aim, or costs only this factor.


class RecipeChooser:
    def __init__(self, backend: Backend, evaluator: Evaluator) -> None:
        self._backend = backend
        self._evaluator = evaluator
        self._job = backend.job
        self._budget = evaluator.metric.budget
        self.needs_seven_bits = False  # Without them, INT8 gains no time on this processor.

    def int8(self) -> Recipe:
        tuned = self._tuned(Recipe("int8", self._backend.methods[0]))
        return self._saving(tuned, "seven_bits") if self.needs_seven_bits else tuned

    def weights_only(self) -> Recipe | None:
        """Returns the recipe that is as small as INT8, and computes in float."""
        backend = self._backend
        if "pack_floats" not in backend.savings or backend.max_float_macs < 1:
            return None
        return Recipe(
            "mixed",
            backend.methods[0],
            correct_bias="correct_bias" in backend.recipe_options,
            float_layers=tuple(layer.name for layer in backend.layers),
            pack_floats=True,
        )

    def with_savings(self, recipe: Recipe) -> Recipe:
        """Adds each option that saves time or size, unless it costs much accuracy."""
        most = max(LOOSEST_AIM * self._budget, SLIGHTLY_WORSE * self.forecast(recipe))
        for name in self._backend.savings:
            if name == "pack_floats" and not recipe.float_layers:
                continue
            if self.forecast(trial := self._saving(recipe, name)) <= most:
                recipe = trial
        return recipe

    def _saving(self, recipe: Recipe, name: str) -> Recipe:
        options = [name, *{"correct_bias"}.intersection(self._backend.recipe_options)]
        saving: dict[str, object] = dict.fromkeys(options, True)
        return replace(recipe, **saving)

    def mixed(self, *, lightly: bool = False) -> Recipe | None:
        """Returns the recipe with the fewest float layers that meets the aim.

        Layers are left in float in the order of their error over their cost. `lightly` aims only
        just inside the budget, as each float layer takes time.
        """
        base, layers = self.int8(), self._backend.layers
        price = PACKED_PRICE if "pack_floats" in self._backend.savings else 1
        order, share = float_order(layers, self.sensitivity(base), price), shares(layers)
        spent = list(accumulate((share[name] for name in order), Share.__add__))
        most, last = (self._layers_within(spent, limit) for limit in (USUAL_LIMIT, LAST_LIMIT))
        if last < 1:
            return None
        # An option's effect on the other layers shows only when the worst ones are in float.
        tuned = self._tuned(
            replace(base, precision="mixed", float_layers=(*order[: most // 2 + 1],))
        )

        def with_float_layers(count: int) -> Recipe:
            return replace(tuned, float_layers=tuple(order[:count]))

        if most < 1 or self.forecast(with_float_layers(most)) > LOOSEST_AIM * self._budget:
            most = last
        attainable = NEARLY_AS_GOOD * self.forecast(with_float_layers(most))

        def suffices(count: int) -> bool:
            aim = self._budget * min(LOOSEST_AIM, AIM + AIM_PER_WEIGHT * spent[count - 1].weights)
            aim = min(aim, SHARE_OF_INT8 * self.forecast(base))
            if lightly:
                aim = min(LIGHT_AIM * self._budget, LIGHT_SHARE_OF_INT8 * self.forecast(base))
            return self.forecast(with_float_layers(count)) <= max(aim, attainable)

        return with_float_layers(1 + bisect_left(range(1, most), True, key=suffices))

    def forecast(self, recipe: Recipe) -> float:
        backend = self._backend.forecast_backend

        def measure() -> float:
            self._job.progress.say(f"trying {describe(recipe, backend.layers)}")
            return self._try(backend, recipe, self._evaluator.metric.forecast, MAX_SEARCH_SAMPLES)

        return self._job.shared(("forecast", backend, recipe), measure)

    def sensitivity(self, base: Recipe) -> dict[str, float]:
        """Returns each layer's share of the quantisation error."""
        sensitivity_backend = self._backend.sensitivity_backend
        plain = Recipe(
            "mixed", sensitivity_backend.methods[0], equalise=base.equalise, correct_bias=True
        )
        key = ("sensitivity", sensitivity_backend, plain)
        return self._job.shared(key, lambda: self._measure_sensitivity(sensitivity_backend, plain))

    def _tuned(self, best: Recipe) -> Recipe:
        """Adds each option that lowers the forecast, until the aim is met."""
        options: list[dict[str, object]] = [{name: True} for name in self._backend.recipe_options]
        if len(self._backend.methods) > 1:
            options += [{"calibration": method} for method in self._backend.methods]
        for option in options:
            if self.forecast(best) <= AIM * self._budget:
                break
            trial = replace(best, **option)
            with contextlib.suppress(RefusedError):  # The other options may still work.
                if self.forecast(trial) < LEAST_GAIN * self.forecast(best):
                    best = trial
        return best

    def _layers_within(self, spent: Sequence[Share], limit: Share) -> int:
        """Counts the layers that may stay in float. At least one is always quantised."""
        macs = min(limit.macs, self._backend.max_float_macs)
        return sum(total.weights <= limit.weights and total.macs <= macs for total in spent[:-1])

    def _measure_sensitivity(self, sensitivity_backend: Backend, base: Recipe) -> dict[str, float]:
        """Quantises each layer alone, and returns its share of the error.

        The layers of a group whose error is under the median share it, as few of them will matter.
        """
        names = [layer.name for layer in sensitivity_backend.layers]

        def error_of(some: Sequence[str]) -> float:
            alone = replace(base, float_layers=tuple(it for it in names if it not in some))
            measure = self._evaluator.metric.error
            return min(self._try(sensitivity_backend, alone, measure, SENSITIVITY_SAMPLES), 100)

        track, errors = self._job.progress.track, dict[str, float]()
        if len(names) >= FEWEST_GROUPED:
            groups = [names[at : at + GROUP] for at in range(0, len(names), GROUP)]
            found = [error_of(it) for it in track(groups, "measuring groups of layers")]
            for group, error in zip(groups, found, strict=True):
                errors |= dict.fromkeys(group if error <= median(found) else (), error / len(group))
        others = [name for name in names if name not in errors]
        errors |= {it: error_of([it]) for it in track(others, "measuring each layer's sensitivity")}
        total = sum(errors.values()) or 1
        return {name: error / total for name, error in errors.items()}

    def _try(
        self, backend: Backend, recipe: Recipe, measure: Callable[[Pairs], float], samples: int
    ) -> float:
        folder = self._job.new_folder()
        try:
            return measure(self._evaluator.compare(backend.make(recipe, folder), samples))
        except ModelError:  # Such as NaN. Another recipe may do better.
            return math.inf
        finally:
            shutil.rmtree(folder)


def describe(recipe: Recipe, layers: Sequence[Layer]) -> str:
    if not recipe.quantises:
        return recipe.precision.upper()
    if layers and not recipe.quantised(layers):
        return "INT8 weights, with float arithmetic"
    count = len(recipe.float_layers)
    parts = [
        f"INT8 with {recipe.calibration} ranges",
        "equalisation" if recipe.equalise else "",
        "bias correction" if recipe.correct_bias else "",
        "7-bit weights" if recipe.seven_bits else "",
        f"{count} layer{'s' * (count != 1)} in float" if count else "",
        "whose weights are stored in INT8" if recipe.pack_floats else "",
    ]
    return ", ".join(filter(None, parts))
