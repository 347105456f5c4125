"""Plans the C pass for each picture and runs it."""

from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from edgefleet_common.errors import InputError
from edgefleet_targets.pipeline_spec import ImageSpec, Layout
from edgefleet_targets.preprocess import _native
from edgefleet_targets.preprocess.colour import colour_plan, level_table
from edgefleet_targets.preprocess.files import decode_frame
from edgefleet_targets.preprocess.frames import Frame, split_frame
from edgefleet_targets.preprocess.geometry import Filter, Geometry, make_filter, place
from edgefleet_targets.tensors import Quantisation

Picture = bytes | bytearray | memoryview | NDArray[np.uint8] | Frame
_Plan = tuple[Geometry, tuple[int, int], list[tuple[Filter, Filter]]]

DTYPES = ("float32", "float16", "uint8", "int8", "int16", "int32")
LOOKED_AT_ROWS = 24


def available_kernels() -> tuple[str, ...]:
    """The kernels that this processor can run, fastest first. All give the same bytes."""
    return _native.kernels()


class Preprocessor:
    """Turns a picture into a model's input, with a batch of one. Threads may share one.

    It takes the keys of a spec's `[input]` table, and those that describe the model's tensor.
    """

    def __init__(
        self,
        *,
        layout: Layout = "nchw",
        dtype: str = "float32",
        quantisation: Quantisation | None = None,
        kernel: str | None = None,
        **keys: Any,
    ) -> None:
        self.spec = _checked_spec(keys)
        self.kernel = kernel or available_kernels()[0]
        _check_choice("kernel", self.kernel, available_kernels())
        _check_choice("layout", layout, ("nchw", "nhwc"))
        _check_choice("dtype", dtype, DTYPES)
        self._table = level_table(self.spec, dtype, quantisation)
        self._plan = lru_cache(maxsize=8)(self._make_plan)
        self._planar = layout == "nchw"
        channels, size = self.spec.channels, self.spec.size
        self.shape = (1, channels, *size) if self._planar else (1, *size, channels)

    def __call__(
        self, picture: Picture, pixel_format: str = "rgb", yuv: str = "bt601"
    ) -> NDArray[Any]:
        """`picture` is the bytes of a file, or a uint8 frame in `pixel_format`."""
        return self.with_geometry(picture, pixel_format, yuv)[0]

    def with_geometry(
        self, picture: Picture, pixel_format: str = "rgb", yuv: str = "bt601"
    ) -> tuple[NDArray[Any], Geometry]:
        frame = self.to_frame(picture, pixel_format)
        shapes = tuple(plane.subsampling for plane in frame.planes)
        geometry, corner, filters = self._plan(frame.height, frame.width, shapes)
        planes = [
            (it.samples, it.picks, *two) for it, two in zip(frame.planes, filters, strict=True)
        ]
        matrix, picks = colour_plan(frame.space, self.spec.color, yuv)
        tensor = np.empty(self.shape, self._table.dtype)
        _native.run(
            self.kernel, planes, matrix, picks, self._table, self.spec.pad, corner, self._planar,
            tensor[0],
        )  # fmt: skip
        return tensor, geometry

    def looks(self, tensor: NDArray[Any], geometry: Geometry) -> tuple[float, float, float]:
        """The mean, the deviation, and the mean step between neighbours, in levels of 255.

        They come from a few rows of the middle channel, without the padding.
        """
        channel = self.spec.channels // 2
        plane = tensor[0, channel] if self._planar else tensor[0, :, :, channel]
        (top, height), (left, width) = (
            (max(0, axis.offset), len(axis.visible)) for axis in (geometry.y, geometry.x)
        )
        rows = plane[top : top + height : 1 + height // LOOKED_AT_ROWS, left : left + width]
        black, white = float(self._table[channel, 0]), float(self._table[channel, 255])
        levels = (rows.astype(np.float32).ravel() - black) * (255 / ((white - black) or 1))
        mean = float(levels.sum()) / levels.size
        deviation = max(0, float(levels @ levels) / levels.size - mean**2) ** 0.5
        return mean, deviation, float(np.abs(levels[1:] - levels[:-1]).sum()) / levels.size

    def to_frame(self, picture: Picture, pixel_format: str = "rgb") -> Frame:
        """Decodes a file. An array is only described, not copied."""
        if isinstance(picture, Frame):
            return picture
        if not isinstance(picture, bytes | bytearray | memoryview):
            return split_frame(np.asarray(picture), pixel_format)
        if pixel_format != "rgb":
            raise InputError(f"Give a {pixel_format} frame as an array. Bytes are a file.")
        return decode_frame(picture, self._excess_scale if self.spec.scaled_jpeg else None)

    def _excess_scale(self, height: int, width: int) -> float:
        geometry = place(self.spec, height, width)
        return min(axis.source / axis.resized for axis in (geometry.y, geometry.x))

    def _make_plan(
        self, height: int, width: int, subsamplings: tuple[tuple[int, int], ...]
    ) -> _Plan:
        geometry, name = place(self.spec, height, width), self.spec.filter
        filters = [
            (make_filter(name, geometry.y, down), make_filter(name, geometry.x, across))
            for down, across in subsamplings
        ]
        return geometry, (max(0, geometry.y.offset), max(0, geometry.x.offset)), filters


def to_rgb(frame: Frame) -> NDArray[np.uint8]:
    """A copy of a frame's pixels, of shape (height, width, 3)."""
    plane = frame.planes[0]
    if frame.space != "yuv" and plane.subsampling == (1, 1):
        if plane.picks == b"\0\1\2":
            return plane.samples[:, :, :3].copy()
        return plane.samples.take(list(plane.picks * (3 // len(plane.picks))), axis=2)
    return resized_rgb(frame, frame.height, frame.width)


def resized_rgb(frame: Frame, height: int, width: int) -> NDArray[np.uint8]:
    """A frame's pixels, stretched to the shape (height, width, 3)."""
    pixels: NDArray[np.uint8] = _converter(height, width)(frame, yuv=frame.yuv)[0]
    return pixels


@lru_cache(maxsize=4)
def _converter(height: int, width: int) -> Preprocessor:
    return Preprocessor(size=(height, width), range=(0, 255), layout="nhwc", dtype="uint8")


def _checked_spec(keys: dict[str, Any]) -> ImageSpec:
    for key in keys:
        _check_choice("setting", key, ImageSpec.__struct_fields__)
    plain = {key: np.asarray(value).tolist() for key, value in keys.items()}
    for key in {"mean", "std"} & plain.keys():
        plain[key] = np.ravel(plain[key]).tolist()
    try:
        return msgspec.convert(plain, ImageSpec)
    except msgspec.ValidationError as error:
        raise InputError(f"Wrong preprocessing settings: {error}.") from error


def _check_choice(what: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"Unknown {what} {value!r}. Choose from {', '.join(choices)}.")
