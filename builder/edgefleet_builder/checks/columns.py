"""Looks for columns that reach a model of rows in the wrong order, or in other units."""

from collections.abc import Iterator
from itertools import chain, combinations

import numpy as np
from msgspec.structs import replace

from edgefleet_builder.data.readings import tables_of
from edgefleet_builder.graph.classical import input_scaling, split_points
from edgefleet_builder.job import Job, prepare
from edgefleet_common.errors import InputError, ModelError
from edgefleet_targets.inputs.rows import Table

MOST_DEVIATIONS = 5
FEWEST_SPLITS = 8
MOST_SWAPPED_COLUMNS = 12
CHOSEN_ON, CONFIRMED_ON = 24, 300  # Samples.
CLEAR_GAIN = 10  # In points.


def unlike_training(job: Job) -> str | None:
    """Names a column that lies far from the training data, as far as the model shows that."""
    rows, is_onnx = job.reference.spec.rows, job.source.format == "onnx"
    if not (rows and job.has_data and is_onnx and rows.window == 1):
        return None
    given = (tables_of(job.calibration or job.evaluation, rows)[:, 0] - rows.mean) / rows.std
    for at, trained in chain(_far_from_mean(job, given), _outside_splits(job, given)):
        return (
            f"The column {rows.columns[at]!r} reaches the model at about "
            f"{np.median(given[:, at]):.6g}, but in that place it was trained on {trained}. Check "
            "the order of columns under [rows], and their units."
        )
    return None


def _far_from_mean(job: Job, given: Table) -> Iterator[tuple[int, str]]:
    scaling = input_scaling(job.source.path)
    if scaling is not None and len(scaling[0]) == given.shape[1]:
        mean, std = scaling  # A deviation of 1 stands in for none.
        apart = np.where(std == 1, 0, np.abs(np.median(given, axis=0) - mean) / std)
        if apart[at := int(apart.argmax())] > MOST_DEVIATIONS:
            yield at, f"{mean[at]:.6g}, with a deviation of {std[at]:.3g}"


def _outside_splits(job: Job, given: Table) -> Iterator[tuple[int, str]]:
    """Yields each column that varies, and yet goes the same way at every split of every tree."""
    for at, points in sorted(split_points(job.source.path).items()):
        if len(points) >= FEWEST_SPLITS and len(np.unique(given[:, at])) >= FEWEST_SPLITS:
            low, high = min(points), max(points)
            if given[:, at].max() < low or given[:, at].min() > high:
                yield at, f"about {low:.6g} to {high:.6g}"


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
