"""Where a picture lands in the model's input, the way back, and the weights that resample it."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgefleet_targets.pipeline_spec import FilterName, ImageSpec

ONE = 1 << 14  # EF_WEIGHT_BITS in kernels.h.
# Weights in 256ths take the faster kernel. An edge from black to white is then half a level out.
COARSE_STEPS, MOST_COARSE_TAPS = 256, 32


@dataclass(frozen=True)
class Axis:
    """Along one axis, `source` pixels are resized to `resized` and laid down at `offset`.

    A negative offset crops, and a positive one leaves padding.
    """

    source: int
    resized: int
    offset: int
    output: int

    @property
    def visible(self) -> range:
        """The resized pixels that fall inside the output."""
        return range(max(0, -self.offset), min(self.resized, self.output - self.offset))

    def to_source(self, positions: NDArray[Any]) -> NDArray[Any]:
        """Positions in the model's input, as positions in the upright original."""
        mapped: NDArray[Any] = (positions - self.offset) * (self.source / self.resized)
        return mapped.clip(0, self.source)


@dataclass(frozen=True)
class Geometry:
    y: Axis
    x: Axis


def place(spec: ImageSpec, height: int, width: int) -> Geometry:
    out_h, out_w = spec.size
    if spec.resize == "crop":
        # torchvision's rounding, to the pixel: most classifiers were evaluated with it.
        least_h, least_w = (math.floor(side / spec.crop_fraction) for side in spec.size)
        h = max(least_h, least_w * height // width)
        w = max(least_w, least_h * width // height)
        top, left = -round((h - out_h) / 2), -round((w - out_w) / 2)
    elif spec.resize == "letterbox":
        scale = min(out_h / height, out_w / width)
        h, w = max(1, round(height * scale)), max(1, round(width * scale))
        top, left = ((out_h - h) // 2, (out_w - w) // 2) if spec.anchor == "center" else (0, 0)
    else:
        h, w, top, left = out_h, out_w, 0, 0
    return Geometry(Axis(height, h, top, out_h), Axis(width, w, left, out_w))


class Filter(NamedTuple):
    """Output i is the sum of `taps[i]` samples from `first[i]`, weighted by `weights[i]`."""

    first: NDArray[np.int32]
    taps: NDArray[np.int32]
    weights: NDArray[np.int16]


@lru_cache(maxsize=32)
def make_filter(name: FilterName, axis: Axis, subsampling: int = 1) -> Filter:
    """Weights for the visible part of an axis, whose plane has one sample to `subsampling`."""
    samples = -(-axis.source // subsampling)
    scale = axis.source / subsampling / axis.resized
    # Pillow widens its filter when it shrinks a picture, against aliasing. OpenCV does not.
    stretch = 1.0 if name == "linear" else max(scale, 1.0)
    reach = stretch * (2 if name == "bicubic" else 1)

    centres = (np.arange(axis.visible.start, axis.visible.stop) + 0.5) * scale
    first = np.maximum(centres - reach + 0.5, 0).astype(np.int32)
    positions = first[:, None] + np.arange(int(np.ceil(2 * reach)) + 1)
    distance = np.abs(positions + 0.5 - centres[:, None]) / stretch
    weights = (_cubic(distance) if name == "bicubic" else np.maximum(1 - distance, 0)) * (
        positions < samples
    )
    coarse = name != "bicubic" and 2 * reach <= MOST_COARSE_TAPS
    return _trim(first, _to_fixed_point(weights, COARSE_STEPS if coarse else ONE))


def _cubic(x: NDArray[np.float64]) -> NDArray[np.float64]:
    """The Keys cubic with a = -0.5."""
    near = (1.5 * x - 2.5) * x * x + 1
    far = ((-0.5 * x + 2.5) * x - 4) * x + 2
    return np.where(x < 1, near, np.where(x < 2, far, 0))


def _to_fixed_point(weights: NDArray[np.float64], steps: int) -> NDArray[np.int16]:
    # Rounding the running sum keeps every total at exactly ONE, so a flat area stays flat.
    running = np.cumsum(weights, axis=1)
    rounded = np.rint(running / running[:, -1:] * steps) * (ONE // steps)
    return np.diff(rounded, axis=1, prepend=0).astype(np.int16)


def _trim(first: NDArray[np.int32], weights: NDArray[np.int16]) -> Filter:
    """Drop the zero weights at both ends, so that no sample is read in vain."""
    used = weights != 0
    taps = weights.shape[1]
    lead = used.argmax(axis=1)
    count = taps - used[:, ::-1].argmax(axis=1) - lead
    columns = np.minimum(lead[:, None] + np.arange(count.max()), taps - 1)
    trimmed = np.take_along_axis(weights, columns, axis=1)
    return Filter((first + lead).astype(np.int32), count.astype(np.int32), trimmed)
