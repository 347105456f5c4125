"""Generates rows that are like the user's, and are none of them.

Each is a random mix of all the samples, so its columns vary together as theirs do. Independent
columns would lie where a model is not sensitive, and an anomaly detector would flag them all alike.
"""

from collections.abc import Sequence

import numpy as np
from numpy.random import RandomState
from numpy.typing import NDArray

from edgefleet_targets.inputs.rows import encode_table
from edgefleet_targets.rows.spec import RowsSpec
from edgefleet_targets.tensors import TensorInfo

LEAST_MIXED = 32  # Different samples. With fewer, a mix would say too much about each.
MAX_DEVIATIONS = 2.5
STEPS = 64  # In one deviation.
STRAY = (0.05, 0.05, 0.2, 0.6)  # Of each column on its own, so that some rows are unusual.


def draw_rows(
    rows: RowsSpec,
    inputs: Sequence[TensorInfo],
    tables: NDArray[np.float64] | None,
    seeds: Sequence[int],
) -> bytes:
    """`tables` are the user's samples, each only once."""
    random, shape = RandomState(seeds), (rows.window, len(rows.columns))
    centres, spreads = np.array(rows.mean), np.array(rows.std)
    if rows.usual:
        centres, spreads = np.array([(it.centre, it.spread) for it in rows.usual]).T
    centres, spreads = (np.broadcast_to(it, shape[1]) for it in (centres, spreads))
    apart = random.standard_normal(shape)
    is_whole = np.array([not it.dtype.startswith("float") and not it.quantisation for it in inputs])
    is_whole = np.resize(is_whole if len(inputs) == shape[1] else is_whole.any(), shape[1])
    if tables is not None:
        is_whole |= (tables == np.rint(tables)).all(axis=(0, 1))
    if tables is not None and len(tables) >= LEAST_MIXED:
        samples = ((tables - centres) / np.where(spreads, spreads, 1)).clip(
            -MAX_DEVIATIONS, MAX_DEVIATIONS
        )
        weights = random.choice((-1, 1), len(tables)) / len(tables) ** 0.5
        mixed = np.tensordot(weights, samples - samples.mean(axis=0), 1)
        apart = mixed + random.choice(STRAY) * apart
    steps = np.rint(apart.clip(-MAX_DEVIATIONS, MAX_DEVIATIONS) * STEPS)
    table = centres + spreads * steps / STEPS
    if tables is not None:  # A quantity that is never negative may be outside the model's domain.
        table = np.where((tables >= 0).all(axis=(0, 1)), np.abs(table), table)
    return encode_table(np.where(is_whole, np.rint(table), table), rows)
