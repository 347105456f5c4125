"""The `[input]` table of a spec: how a picture becomes what the model was trained on."""

import math
from typing import Annotated, Literal

import msgspec

MAX_SIDE = 8192

Side = Annotated[int, msgspec.Meta(ge=1, le=MAX_SIDE)]
Layout = Literal["nchw", "nhwc"]
FilterName = Literal["bilinear", "bicubic", "linear"]


class ImageSpec(msgspec.Struct, frozen=True, kw_only=True):
    size: tuple[Side, Side]  # Height, width.
    resize: Literal["stretch", "crop", "letterbox"] = "stretch"
    crop_fraction: Annotated[float, msgspec.Meta(ge=0.01, le=1)] = 1.0
    pad: Annotated[int, msgspec.Meta(ge=0, le=255)] = 114
    anchor: Literal["center", "top-left"] = "center"
    filter: FilterName = "bilinear"
    color: Literal["rgb", "bgr", "gray"] = "rgb"
    range: tuple[float, float] = (0.0, 1.0)
    mean: tuple[float, ...] = (0.0,)  # One for all channels, or one each in the model's order.
    std: tuple[float, ...] = (1.0,)
    scaled_jpeg: bool = False  # Decode a large JPEG at a half, a quarter or an eighth of its size.

    def __post_init__(self) -> None:
        for key, values in (("mean", self.mean), ("std", self.std)):
            if len(values) not in (1, self.channels):
                raise ValueError(
                    f"{key} has {len(values)} values, but {self.color} has {self.channels} channels"
                )
        if not all(map(math.isfinite, (*self.range, *self.mean, *self.std))):
            raise ValueError("range, mean and std must be finite numbers")
        if min(self.std) <= 0:
            raise ValueError("std must be above zero")
        if self.range[0] == self.range[1]:
            raise ValueError("the two ends of range must differ")

    @property
    def channels(self) -> int:
        return 1 if self.color == "gray" else 3
