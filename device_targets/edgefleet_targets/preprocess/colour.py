"""The arithmetic after resampling: colour conversion, normalisation and quantisation."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgefleet_common.errors import InputError
from edgefleet_targets.pipeline_spec import ImageSpec
from edgefleet_targets.preprocess.frames import Space
from edgefleet_targets.tensors import Quantisation

MIX_ONE = 1 << 13  # EF_MIX_BITS in kernels.h.
LUMA = (0.299, 0.587, 0.114)
# The weights of red and blue in luma, and whether the samples use all of 0..255.
YUV_STANDARDS = {
    "bt601": (0.299, 0.114, False),
    "bt709": (0.2126, 0.0722, False),
    "bt601-full": (0.299, 0.114, True),
    "bt709-full": (0.2126, 0.0722, True),
}


@cache
def colour_plan(space: Space, color: str, yuv: str) -> tuple[NDArray[np.int32] | None, bytes]:
    """A mixing matrix, if one is needed, and the channel that each of the model's then takes.

    A row of the matrix holds three weights and a constant, in fixed point.
    """
    if space == "gray":
        return None, b"\0" if color == "gray" else b"\0\0\0"
    picks = {"rgb": b"\0\1\2", "bgr": b"\2\1\0", "gray": b"\0"}[color]
    if space == "rgb" and color != "gray":
        return None, picks
    matrix = _yuv_to_rgb(yuv) if space == "yuv" else np.eye(3, 4)
    if color == "gray":
        matrix = np.array([LUMA]) @ matrix
    return np.rint(matrix * MIX_ONE).astype(np.int32), picks


def _yuv_to_rgb(standard: str) -> NDArray[np.float64]:
    if standard not in YUV_STANDARDS:
        raise InputError(f"Unknown YUV standard {standard!r}. Use {', '.join(YUV_STANDARDS)}.")
    red, blue, full_range = YUV_STANDARDS[standard]
    green = 1 - red - blue
    weights = np.array(
        [
            [1, 0, 2 * (1 - red)],
            [1, -2 * blue * (1 - blue) / green, -2 * red * (1 - red) / green],
            [1, 2 * (1 - blue), 0],
        ]
    )
    if not full_range:
        weights *= (255 / 219, 255 / 224, 255 / 224)
    black = np.array([0 if full_range else 16, 128, 128])
    return np.column_stack([weights, -weights @ black])


def level_table(spec: ImageSpec, dtype: str, quantisation: Quantisation | None) -> NDArray[Any]:
    """What the model gets for each of the 256 levels of each channel.

    An integer input without a scale takes the values as they are, so it suits `range = [0, 255]`.
    """
    low, high = spec.range
    levels = np.tile(low + np.arange(256) / 255 * (high - low), (spec.channels, 1))
    values = (levels - np.array(spec.mean)[:, None]) / np.array(spec.std)[:, None]
    if np.issubdtype(dtype, np.integer):
        if quantisation:
            values = values / quantisation.scale + quantisation.zero_point
        limits = np.iinfo(dtype)
        values = np.rint(values).clip(limits.min, limits.max)
    table: NDArray[Any] = values.astype(dtype)
    return table
