"""Searches each tensor's bits, for the smallest model that keeps the budget.

Each step down one tensor's ladder saves bytes and does harm. Taken in the order of harm for each
byte, they make one line of models from Q8_0 down, and a few trials find the place on it. The share
of changed top tokens grows with the root of the KL divergence, which is far less noisy.

The search ends near the budget, where half of the models that seem to keep it would miss it on
other text. So the whole 95% interval of a model's drop must keep the budget.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import msgspec

from edgefleet_builder.generation.quantising import Option, Quantiser, Types
from edgefleet_builder.generation.scoring import Score, Scorer, margin_of
from edgefleet_builder.generation.source import ChatSource
from edgefleet_builder.generation.texts import Shares
from edgefleet_builder.progress import Progress
from edgefleet_builder.report import Trial

SEARCH_WINDOWS, EVALUATION_WINDOWS = 16, 40
TRIALS, JUDGEMENTS = 3, 3  # At most: on the search's share of the text, and on the evaluation's.
USUAL_SLOPE = 46  # Points of changed top tokens, for the root of the divergence.
CLOSE = 0.15  # A guess that changes by less than this share needs no further trial.


class Recipe(msgspec.Struct, frozen=True):
    types: dict[str, str]
    sources: dict[str, str] = {}  # A short hash of each matrix before it was quantised.
    inherited: bool = False

    def __str__(self) -> str:
        counts = sorted(Counter(self.types.values()).items(), reverse=True)
        listed = ", ".join(f"{count} in {kind}" for kind, count in counts)
        return f"Tensors: {listed}" + ", as in the previous release" * self.inherited


class Result(msgspec.Struct, frozen=True):
    recipe: Recipe
    score: Score
    trials: tuple[Trial, ...]


class Earlier(NamedTuple):
    recipe: Recipe
    keep_unchanged: Callable[[Path, Recipe], None]  # Copies those tensors into a new file.


class _Step(NamedTuple):
    cost: float  # Harm for each byte.
    name: str
    type: str
    harm: float


def steps_of(options: Mapping[str, Sequence[Option]]) -> list[_Step]:
    """The steps along each tensor's lower convex hull, the cheapest first."""
    steps = []
    for name, (at, *rest) in options.items():
        cost = 0.0
        while rest := [it for it in rest if it.bytes < at.bytes]:
            slope, to = min(((it.harm - at.harm) / (at.bytes - it.bytes), it) for it in rest)
            steps.append(_Step(cost := max(cost, slope), name, to.type, to.harm - at.harm))
            at = to
    return sorted(steps, key=lambda it: it.cost)


def types_within(options: Mapping[str, Sequence[Option]], harm: float) -> dict[str, str]:
    types = {name: it[0].type for name, it in options.items()}
    left, full = harm - sum(it[0].harm for it in options.values()), set()
    for step in steps_of(options):
        if step.name in full or step.harm > left:
            full.add(step.name)  # A smaller tensor may still fit.
        else:
            types[step.name], left = step.type, left - step.harm
    return types


class Search:
    def __init__(
        self,
        source: ChatSource,
        quantiser: Quantiser,
        shares: Shares,
        budget: float,
        folder: Path,
        progress: Progress,
    ) -> None:
        """`budget` is the points of top tokens that may change."""
        self._source, self._quantiser, self._shares = source, quantiser, shares
        self._budget, self._folder, self._progress = budget, folder, progress
        self._trials: list[Trial] = []
        self._missed: Score | None = None

    def run(
        self, path: Path, earlier: Earlier | None, objects: Callable[[Path], str | None]
    ) -> Result:
        """Writes the model. `objects` may turn down one that keeps the budget, with its reason."""
        self._progress.say("scoring the source")
        judge = Scorer(self._source.path, self._shares.evaluation, EVALUATION_WINDOWS, self._folder)
        sources, tried = self._quantiser.digests(), []
        for types in self._candidates(earlier, judge.windows):
            if types in tried:
                continue
            tried.append(types)
            recipe = Recipe(dict(types), sources, bool(earlier and types == earlier.recipe.types))
            self._progress.say(
                f"judging a model on text that the search has not seen ({len(tried)})"
            )
            self._quantiser.write(types, path)
            if earlier and recipe.inherited:
                earlier.keep_unchanged(path, recipe)
            self._missed = score = judge.score(path)
            is_source = set(types.values()) == {"F16"}
            is_within = score.drop <= self._budget and not is_source
            problem = (self._doubt(types, score) or objects(path)) if is_within else None
            self._note(path, recipe, score, "evaluation", problem)
            if is_source or (is_within and not problem):
                return Result(recipe, score, tuple(self._trials))
        raise AssertionError("The last candidate is the source itself.")

    def _doubt(self, types: Types, score: Score) -> str | None:
        """Q8_0 needs no margin, as no search chose it and the next model is twice its size."""
        if score.drop + score.margin <= self._budget or types == self._quantiser.rung(0):
            return None
        return f"On other text it may lose {score.drop + score.margin:.1f} points."

    @cached_property
    def _options(self) -> dict[str, list[Option]]:
        return self._quantiser.options(self._progress)

    def _candidates(self, earlier: Earlier | None, windows: int) -> Iterator[Types]:
        best = self._quantiser.rung(0)
        if earlier and earlier.recipe.types.keys() == best.keys():
            yield earlier.recipe.types
        aim = self._aim(margin_of([self._budget] * windows))
        harm = self._estimate(aim) if self._budget else 0
        for _ in range(JUDGEMENTS if harm else 0):
            yield types_within(self._options, harm)
            assert self._missed is not None
            aim = self._aim(self._missed.margin)
            harm *= min(0.8, (aim / self._missed.drop) ** 2) if self._missed.drop > aim else 0.5
        yield best
        yield dict.fromkeys(best, "F16")

    def _aim(self, margin: float) -> float:
        """The drop that leaves room for the margin, and for a standard error of bad luck."""
        return max(self._budget - 1.5 * margin, self._budget / 2)

    def _estimate(self, aim: float) -> float:
        """The predicted harm at which the drop is `aim`."""
        options, path = self._options, self._folder / "trial.gguf"
        self._progress.say("scoring the source")
        scorer = Scorer(self._source.path, self._shares.search, SEARCH_WINDOWS, self._folder)
        harm, scores = (aim / USUAL_SLOPE) ** 2, []
        least, most = (sum(it[at].harm for it in options.values()) for at in (0, -1))
        for _ in self._progress.track(range(TRIALS), "searching the bits of each tensor"):
            harm = min(max(harm, least), most)
            self._quantiser.write(types := types_within(options, harm), path)
            scores.append(score := scorer.score(path))
            self._note(path, Recipe(types), score, "calibration")
            roots = [math.sqrt(it.kl_divergence) + 1e-6 for it in scores]
            drop = roots[-1] * sum(it.drop for it in scores) / sum(roots)
            factor = (aim / max(drop, 1e-3)) ** 2
            before, harm = harm, min(max(harm * factor, least), most)
            if abs(harm - before) <= CLOSE * before:
                break
        return harm

    def _note(
        self, path: Path, recipe: Recipe, score: Score, text: str, problem: str | None = None
    ) -> None:
        what = f"{recipe}; {path.stat().st_size / 1e6:.1f} MB, on the {text} text"
        self._trials.append(Trial("mixed", what, round(score.drop, 2), problem))
