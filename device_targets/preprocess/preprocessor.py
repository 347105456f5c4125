"""Plans the C pass for each picture and runs it."""

from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from device_targets.errors import InputError
from device_targets.preprocess import _native
from device_targets.preprocess.colour import colour_plan, level_table
from device_targets.preprocess.files import decode_picture
from device_targets.preprocess.filters import make_filter
from device_targets.preprocess.frames import split_frame
from device_targets.preprocess.geometry import Geometry, place
from device_targets.preprocess.spec import ImageSpec
from device_targets.tensors import Quantisation

Layout = Literal["nchw", "nhwc"]
Picture = bytes | bytearray | memoryview | NDArray[np.uint8]

DTYPES = ("float32", "float16", "uint8", "int8", "int16", "int32")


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
        if isinstance(picture, bytes | bytearray | memoryview):
            if pixel_format != "rgb":
                raise InputError(f"Give a {pixel_format} frame as an array. Bytes are a file.")
            picture = decode_picture(picture)
        frame = split_frame(np.asarray(picture), pixel_format)
        geometry = place(self.spec, frame.height, frame.width)
        planes = [
            (
                plane.samples,
                plane.picks,
                make_filter(self.spec.filter, geometry.y, plane.subsampling[0]),
                make_filter(self.spec.filter, geometry.x, plane.subsampling[1]),
            )
            for plane in frame.planes
        ]
        matrix, picks = colour_plan(frame.space, self.spec.color, yuv)
        corner = (max(0, geometry.y.offset), max(0, geometry.x.offset))
        tensor = np.empty(self.shape, self._table.dtype)
        _native.run(
            self.kernel, planes, matrix, picks, self._table, self.spec.pad, corner, self._planar,
            tensor[0],
        )  # fmt: skip
        return tensor, geometry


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
