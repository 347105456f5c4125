"""Generates plain tensors in the ranges of the user's data, from coarse statistics of all of it.

Ids must be valid, and a sensor's readings may lie far from zero, where INT8 was calibrated.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import RandomState
from numpy.typing import NDArray

from edgefleet_targets.inputs.arrays import encode_arrays
from edgefleet_targets.tensors import TensorInfo

LEAST_SAMPLES = 8  # The statistics of fewer would say too much about each.
MAX_FEATURES = 512
MAX_DEVIATIONS = 2.5  # From the mean.
STEPS = 8  # In one deviation. Having few different values makes the file small.

Array = NDArray[Any]


@dataclass(frozen=True)
class Distribution:
    """The distribution of one input's stored values, over all of them or for each feature."""

    centre: Array | float
    deviation: Array | float
    low: Array | float = -np.inf
    high: Array | float = np.inf
    whole: bool = False


def default_distribution(info: TensorInfo) -> Distribution:
    if info.quantisation:
        limits = np.iinfo(info.dtype)
        return Distribution(info.quantisation.zero_point, 32, limits.min, limits.max, whole=True)
    if np.dtype(info.dtype).kind == "f":
        return Distribution(0, 1)
    return Distribution(0.5, 1, 0, 1, whole=True)  # An index or a mask surely takes these two.


def measure_distribution(info: TensorInfo, samples: Sequence[Array]) -> Distribution:
    """Measures an input's distribution coarsely.

    Every figure is rounded to a power of two near the deviation. The range is rounded inwards.
    """
    if len(samples) < LEAST_SAMPLES:
        if info.quantisation or np.dtype(info.dtype).kind != "f":
            return default_distribution(info)
        values = np.stack(samples).astype(np.float64)
        size = float(_power_of_two(np.abs(values).mean())) or 1.0
        return Distribution(size, size / 4) if values.min() >= 0 else Distribution(0, size)
    values = np.stack(samples)
    axes = _pooled_axes(values)
    mean = values.mean(axes, np.float64, keepdims=True)[0]
    deviation = values.std(axes, np.float64, keepdims=True)[0]
    least, most = (f(values, axes, keepdims=True)[0].astype(np.float64) for f in (np.min, np.max))
    varies, deviation = most > least, _power_of_two(deviation)
    step = np.where(varies, deviation / 2, 1)
    low = np.ceil(np.maximum(least, mean - MAX_DEVIATIONS * deviation) / step) * step
    high = np.floor(np.minimum(most, mean + MAX_DEVIATIONS * deviation) / step) * step
    low, high = np.where(varies, low, least), np.where(varies, high, least)
    whole = values.dtype.kind != "f" or bool((values == np.rint(values)).all())
    return Distribution(np.rint(mean / step) * step, deviation, low, high, whole)


def draw_arrays(
    inputs: Sequence[TensorInfo], distributions: Mapping[str, Distribution], seeds: Sequence[int]
) -> bytes:
    """Generates a .npz file of inputs.

    Each seed adds noise at its own scale, so that some inputs are smooth and others rough.
    """
    randoms, tensors = [RandomState(seed) for seed in seeds], {}
    for info in inputs:
        distribution = distributions[info.name]
        noise = sum(_noise(random, info.least_shape) for random in randoms) / len(seeds) ** 0.5
        value = distribution.centre + distribution.deviation * np.rint(noise * STEPS) / STEPS
        value = np.clip(value, distribution.low, distribution.high)
        tensors[info.name] = np.asarray(np.rint(value) if distribution.whole else value, info.dtype)
    return encode_arrays(tensors)


def _pooled_axes(values: Array) -> tuple[int, ...]:
    """Returns all axes but that of the features: the short one along which the mean varies most."""

    def others(axis: int) -> tuple[int, ...]:
        return tuple(it for it in range(values.ndim) if it != axis)

    short = [axis for axis in range(1, values.ndim) if 1 < values.shape[axis] <= MAX_FEATURES]
    return others(max(short, key=lambda it: values.mean(others(it), np.float64).std(), default=-1))


def _power_of_two(value: Array) -> Array:
    with np.errstate(divide="ignore"):
        rounded: Array = np.exp2(np.rint(np.log2(value)))
    return rounded


def _noise(random: RandomState, shape: tuple[int, ...]) -> Array:
    cells = [size if random.rand() < 0.5 else round(size ** random.rand()) for size in shape]
    picks = [np.arange(size) * count // size for size, count in zip(shape, cells, strict=True)]
    return np.asarray(np.asarray(random.standard_normal(cells))[np.ix_(*picks)])
