"""Turns the result of one target's search into its part of the report."""

import math
from collections.abc import Iterator

import msgspec

from edgefleet_builder.backends import changes_numbers
from edgefleet_builder.checks.warnings import has_too_few_samples
from edgefleet_builder.graph.layers import shares
from edgefleet_builder.report import ArtifactReport, FloatLayer, Trial
from edgefleet_builder.report.tables import size_text
from edgefleet_builder.search import Attempt, Search
from edgefleet_builder.search.recipes import describe

NAMED_LAYERS = 5


def summarise(search: Search, method: str | None) -> ArtifactReport:
    """Reports on the search. For a refusal, the figures are those of the best attempt."""
    scored = [attempt for attempt in search.attempts if attempt.score]
    best = min(scored, key=lambda a: a.score.drop if a.score else 0, default=search.attempts[-1])
    report = ArtifactReport(
        target=search.backend.target.name,
        status="passed" if best.passed else "refused",
        precision=best.recipe.precision,
        recipe=_recipe(search, best),
        trials=tuple(
            Trial(
                a.recipe.precision,
                _recipe(search, a),
                round(a.score.drop, 2) if a.score else None,
                a.problem,
                a.speedup,
            )
            for a in search.attempts
        ),
        reason=None if best.passed else _reason(search, best),
    )
    if best.score is None or best.built is None:
        return report
    left = tuple(_float_layers(search, best))
    is_all_float = len(left) == len(search.backend.layers)
    searched = best.recipe.quantises and search.backend.layers
    return msgspec.structs.replace(
        report,
        score=round(best.score.score, 3),
        drop=round(best.score.drop, 3),
        bytes=sum(file.stat().st_size for file in best.built.files),
        interval=(round(best.score.interval[0], 2), round(best.score.interval[1], 2)),
        agreement=round(best.score.agreement, 2),
        method=method,
        int8_mac_share=max(0, round(1 - sum(it.mac_share for it in left), 3)) if searched else None,
        float_layers=() if is_all_float else left,
        speedup=best.speedup,
        estimated_ms=best.built.estimated_ms,
        notes=(*best.built.notes, *_notes(search, best)) if best.passed else (),
    )


def _recipe(search: Search, attempt: Attempt) -> str:
    job = search.backend.job
    source = job.source.contents.precision
    if source != "fp32" and not changes_numbers(job, search.backend.target):
        return f"the source's own {source.upper()}"
    return describe(attempt.recipe, search.backend.layers) + (
        ", as in the previous release" if attempt.inherited else ""
    )


def _float_layers(search: Search, attempt: Attempt) -> Iterator[FloatLayer]:
    for name in attempt.recipe.float_layers:
        error, share = search.sensitivity.get(name), shares(search.backend.layers)[name]
        yield FloatLayer(
            name, error and round(error, 4), round(share.weights, 5), round(share.macs, 5)
        )


def _reason(search: Search, best: Attempt) -> str:
    problems = list(dict.fromkeys(a.problem for a in search.attempts if a.problem))
    if best.score is None:
        return " ".join(problems)
    metric = search.evaluator.metric
    missed = (
        f"The best recipe loses {best.score.drop:.2f} points of {metric.name}, and "
        f"the budget is {metric.budget:.3g}."
    )
    advice = "Raise the budget, or check that the calibration data is like the evaluation data."
    return " ".join(filter(None, [missed, _worst_layers(search), *problems, advice]))


def _worst_layers(search: Search) -> str:
    worst = sorted(search.sensitivity.items(), key=lambda item: -item[1])[:NAMED_LAYERS]
    named = ", ".join(f"{name} ({share:.0%})" for name, share in worst)
    return f"Most of INT8's error comes from {named}." if named else ""


def _notes(search: Search, best: Attempt) -> Iterator[str]:
    if best.score and best.score.note:
        yield best.score.note
    if best.built and best.built.stand_in:
        more = size_text(best.built.stand_in.stat().st_size)
        yield f"Beside its size, a device downloads {more} that its CPU runs if the NPU fails."
    failed = [attempt for attempt in search.attempts if attempt.recipe.quantises]
    if failed and not best.recipe.quantises:
        why = failed[-1].problem or _worst_layers(search)
        yield f"No INT8 recipe fits, so this artifact is {best.recipe.precision.upper()}. {why}"
    if (
        len(failed) > 1
        and best.recipe.quantises
        and not best.recipe.quantised(search.backend.layers)
    ):
        fastest = max((it.speedup for it in failed if it.speedup), default=None)
        gain = f" At best it was {fastest:g} times as fast here." if fastest else ""
        why = failed[-2].problem or f"It did not keep the budget.{gain}"
        yield f"It does not compute in INT8, so it is small but only as fast as float. {why}"
    low, high = best.score.interval if best.score else (0, 0)
    budget = search.evaluator.metric.budget
    unresolved = low < budget < high and 0 < budget < (high - low) / 2
    if best.recipe.quantises and unresolved and not has_too_few_samples(search.backend.job):
        samples = len(search.backend.job.evaluation.samples)
        needed = 100 * math.ceil(samples * ((high - low) / 2 / budget) ** 2 / 100)
        yield (
            f"{samples} samples are too few to check the budget: the true drop lies between "
            f"{low:.1f} and {high:.1f}. Use at least {needed}."
        )
