"""Chooses the range over which each activation is quantised, from statistics of a fixed size."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgefleet_builder.graph.layers import Op

Range = tuple[float, float]
Function = Callable[[NDArray[Any]], NDArray[Any]]

METHODS = ("mse", "percentile", "minmax")
TAIL = 1e-5  # The share of values that `percentile` clips at each end.
CANDIDATE_SHARES = np.geomspace(1, 0.1, 48)  # `mse` tries these shares of each extreme.
SAMPLED_VALUES = 2**15
# A histogram over the top bits of a float needs no range in advance. Its bins are 3% to 6% wide.
DROPPED_BITS = 19
BINS = 2 ** (32 - DROPPED_BITS)
# Past these inputs a function is flat, so levels spent there are wasted.
FLAT_BEYOND = {
    "Sigmoid": (-10.0, 10.0),
    "Tanh": (-5.0, 5.0),
    "HardSwish": (-3.0, math.inf),
    "Swish": (-8.0, math.inf),
}
# An integer kernel rounds a convolution's output before such a function, where a fused one would
# not. So `mse` counts the error that is left after it.
FUNCTIONS: dict[str, Function] = {
    "Swish": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "HardSwish": lambda x: x * (x / 6 + 0.5).clip(0, 1),
}


class Statistics:
    """The histogram, extremes and channel statistics of one tensor, over all samples seen."""

    def __init__(self, channel_axis: int | None = None) -> None:
        self._axis = channel_axis
        self._samples = 0
        self._extremes = (math.inf, -math.inf)
        self._histogram = np.zeros(BINS, np.uint32)
        self._channel_sums: Any = 0.0
        self.channel_lows: Any = 0.0
        self.channel_highs: Any = 0.0

    def add(self, tensor: NDArray[np.float32]) -> None:
        values = tensor.ravel()
        low, high = float(values.min(initial=0)), float(values.max(initial=0))
        if not math.isfinite(low + high):  # Such as the mask of an attention layer.
            return self.add(np.nan_to_num(tensor, posinf=0, neginf=0))
        stride = 1 if values.size <= SAMPLED_VALUES else values.size // SAMPLED_VALUES | 1
        bins = values[self._samples % stride :: stride].view(np.uint32) >> DROPPED_BITS
        self._histogram += np.bincount(bins, minlength=BINS).astype(np.uint32)
        self._samples += 1
        self._extremes = min(self._extremes[0], low), max(self._extremes[1], high)
        if self._axis is not None:
            others = tuple(np.delete(np.arange(tensor.ndim), self._axis))
            self._channel_sums += tensor.mean(others)
            self.channel_lows = np.minimum(self.channel_lows, tensor.min(others))
            self.channel_highs = np.maximum(self.channel_highs, tensor.max(others))
        return None

    @property
    def channel_means(self) -> Any:
        return self._channel_sums / self._samples

    @property
    def channel_peaks(self) -> Any:
        return np.maximum(-self.channel_lows, self.channel_highs)

    def range(self, method: str, reader: str = "") -> Range:
        """`reader` is the kind of the only function that reads the tensor, if there is one."""
        least, most = FLAT_BEYOND.get(reader, (-math.inf, math.inf))
        low, high = self._extremes
        if method == "percentile":
            allowed = TAIL * int(self._histogram.sum())
            positive, negative = np.split(self._histogram, 2)
            low, high = (
                max(low, -_clipping_point(negative, allowed)),
                min(high, _clipping_point(positive, allowed)),
            )
        elif method == "mse":
            function = FUNCTIONS.get(reader)
            low = max(low, least) if function else low
            low, high = _mse_range(self._histogram, low, high, function or np.asarray)
        return max(float(low), least), min(float(high), most)


def choose_ranges(
    ops: Sequence[Op], statistics: Mapping[str, Statistics], method: str
) -> dict[str, Range]:
    readers: dict[str, list[Op]] = defaultdict(list)
    for op in ops:
        for name in op.inputs:
            readers[name].append(op)
    return {
        name: it.range(method, _only_activation(name, readers)) for name, it in statistics.items()
    }


def _only_activation(name: str, readers: Mapping[str, list[Op]]) -> str:
    """Returns the kind of the only function that reads the tensor, or "" if there is none."""
    users = sorted(readers.get(name, ()), key=lambda op: op.kind)
    kinds = [op.kind for op in users]
    if kinds == ["Mul", "Sigmoid"] and users[1].outputs[0] in users[0].inputs:
        return "Swish"
    return kinds[0] if len(kinds) == 1 else ""


def _clipping_point(counts: NDArray[Any], allowed: float) -> float:
    """Returns the least magnitude that no more than `allowed` values exceed."""
    needed = np.flatnonzero(np.cumsum(counts[::-1])[::-1] > allowed)
    top = int(needed[-1]) + 1 if needed.size else 0
    return float(np.uint32(top << DROPPED_BITS).view(np.float32))


def _mse_range(histogram: NDArray[Any], low: float, high: float, function: Function) -> Range:
    """Returns the range with the least squared rounding and clipping error after a function."""
    bins = np.flatnonzero(histogram).astype(np.uint32)
    middles = (bins << DROPPED_BITS | 1 << (DROPPED_BITS - 1)).view(np.float32)
    values, shares = middles.astype(np.float64).clip(low, high), histogram[bins] / histogram.sum()
    lows, highs = low * CANDIDATE_SHARES, high * CANDIDATE_SHARES
    exact = function(values)
    below = (function(np.maximum(values, lows[:, None])) - exact) ** 2 @ shares
    above = (function(np.minimum(values, highs[:, None])) - exact) ** 2 @ shares
    step = 1e-6 * max(high - low, 1)
    slopes = (function(values + step) - exact) / step * (bins % (BINS // 2) > 0)  # Zero is exact.
    rounding = ((highs - lows[:, None]) / 255) ** 2 / 12 * (slopes**2 @ shares)
    errors = below[:, None] + above + rounding
    i, j = np.unravel_index(errors.argmin(), errors.shape)
    return float(lows[i]), float(highs[j])
