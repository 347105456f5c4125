"""Arithmetic on one layer's weights, which come with their output channels first."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgefleet_builder.graph.ranges import Range

LEVELS = 127
MAX_BIAS_LEVELS = 2**28  # Leaves room in a 32-bit accumulator for the products.
LEAST_PACKED = 512  # Fewer weights would save less than their scales and nodes take.


def packed(weight: NDArray[Any], *axes: int) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Rounds weights to INT8, with a scale for each place along `axes`."""
    others = tuple(np.delete(np.arange(weight.ndim), axes))
    peaks = np.abs(weight).max(others, keepdims=True)
    scale = np.where(peaks > 0, peaks / LEVELS, 1).astype(np.float32)
    return np.rint(weight / scale).astype(np.int8), scale


def rounding_error(weight: NDArray[Any], levels: float = LEVELS) -> NDArray[Any]:
    """Returns each weight's error from rounding to INT8, with a scale for each output channel."""
    peaks = np.abs(weight).max(tuple(range(1, weight.ndim)), keepdims=True)
    scale = np.where(peaks > 0, peaks / levels, 1)
    lost: NDArray[Any] = weight - np.rint(weight / scale) * scale
    return lost


def rounded_by_kernel(weight: NDArray[Any], levels: float) -> NDArray[Any]:
    """Rounds a convolution's weights so that each kernel's errors add up to at most half a level.

    Neighbouring pixels are much alike, so that sum is most of the error that reaches the output.
    Each channel's largest weight stays, so a quantiser finds the same scale and the same levels.
    """
    peaks = np.abs(weight).max(tuple(range(1, weight.ndim)), keepdims=True)
    scale = np.where(peaks > 0, peaks / levels, 1)
    exact = (weight / scale).reshape(*weight.shape[:2], -1)
    nearest = np.rint(exact)
    excess = np.rint((nearest - exact).sum(axis=2, keepdims=True))
    # Those that were rounded furthest in that direction go the other way.
    ranks = np.argsort(
        np.argsort(np.sign(excess) * (exact - nearest), kind="stable"), kind="stable"
    )
    moved = nearest - np.sign(excess) * (ranks < np.abs(excess))
    rounded: NDArray[Any] = moved.reshape(weight.shape) * scale
    return rounded


def avoid_bias_overflow(weight: NDArray[Any], bias: NDArray[Any], given: Range) -> NDArray[Any]:
    """Returns the weights, changed so that the integer bias cannot overflow.

    An integer bias counts in steps of its channel's scale, and overflows if that is tiny. Training
    leaves such dead channels in many models. One weight of each is raised just enough, which moves
    its output by a ten-thousandth of the bias at most.
    """
    rows = weight.reshape(len(weight), -1).copy()
    step = (given[1] - given[0]) / 255 or 1.0
    needed = LEVELS * np.abs(bias.ravel()) / (step * MAX_BIAS_LEVELS)
    dead = np.abs(rows).max(axis=1) < needed
    rows[dead, 0] = needed[dead]
    return rows.reshape(weight.shape)
