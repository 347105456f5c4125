"""Looks for columns that reach a model of rows in the wrong order, or in other units."""

from itertools import combinations

import numpy as np
from msgspec.structs import replace

from edgefleet_builder.data.readings import tables_of
from edgefleet_builder.graph.classical import input_scaling
from edgefleet_builder.job import Job, prepare
from edgefleet_common.errors import InputError, ModelError

MOST_DEVIATIONS = 5
MOST_SWAPPED_COLUMNS = 12
CHOSEN_ON, CONFIRMED_ON = 24, 300  # Samples.
CLEAR_GAIN = 10  # In points.


def unlike_training(job: Job) -> str | None:
    """Names a column that lies far from the mean that the model itself takes off."""
    rows, is_onnx = job.reference.spec.rows, job.source.format == "onnx"
    if not (rows and job.has_data and is_onnx and rows.window == 1):
        return None
    if (scaling := input_scaling(job.source.path)) is None or len(scaling[0]) != len(rows.columns):
        return None
    medians = np.median(tables_of(job.calibration or job.evaluation, rows), axis=(0, 1))
    given, (mean, std) = (medians - rows.mean) / rows.std, scaling
    apart = np.where(std == 1, 0, np.abs(given - mean) / std)  # 1 stands in for no deviation.
    if apart[at := int(apart.argmax())] <= MOST_DEVIATIONS:
        return None
    return (
        f"The column {rows.columns[at]!r} reaches the model at about {given[at]:.4g}, but in that "
        f"place it was trained on {mean[at]:.4g}, with a deviation of {std[at]:.3g}. Check the "
        "order of columns under [rows], and their units."
    )


def swap_that_scores_better(job: Job, score: float) -> str | None:
    """Names two columns whose exchange clearly helps, on samples that did not choose them."""
    rows = job.reference.spec.rows
    if not rows or len(rows.columns) > MOST_SWAPPED_COLUMNS or score > 100 - CLEAR_GAIN:
        return None
    order = job.truths.mixed_order(len(job.evaluation.samples))
    first, fresh = order[:CHOSEN_ON], order[CHOSEN_ON:][:CONFIRMED_ON]
    if len(fresh) < 2 * CHOSEN_ON or len(rows.columns) < 2 or job.truths.has_one_class:
        return None

    def scored(pair: tuple[str, str] | None, picks: list[int]) -> float:
        other = dict(zip(pair or (), reversed(pair or ()), strict=True))
        columns = tuple(other.get(it, it) for it in rows.columns)
        spec = replace(job.reference.spec, rows=replace(rows, columns=columns))
        pipeline = job.pipeline(spec, job.source.runtime)
        metric = job.task.metric(spec.output, job.spec.budget, job.truths.part(picks))
        try:
            inputs = (prepare(pipeline, job.evaluation.samples[at]) for at in picks)
            seen = [metric.observe(pipeline.outputs(it), None) for it in inputs]
        except (InputError, ModelError):  # Such as a fraction for an input of whole numbers.
            return 0.0
        return metric.score(zip(seen, seen, strict=True)).score

    pairs = job.progress.track(list(combinations(rows.columns, 2)), "trying other orders")
    best = max(pairs, key=lambda it: scored(it, first))
    before, after = scored(None, fresh), scored(best, fresh)
    if after - before < CLEAR_GAIN:
        return None
    return (
        f"With {best[0]!r} and {best[1]!r} exchanged in columns under [rows], it scores "
        f"{after:.0f} on {len(fresh)} of the samples, against {before:.0f} now."
    )
