"""Where a picture lands in the model's input, and the way back."""

import math
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from edgefleet_targets.image_spec import ImageSpec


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
