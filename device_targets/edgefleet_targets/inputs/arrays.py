"""Plain tensors as a model's input: arrays, or the bytes of a .npy or .npz file."""

import io
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from edgefleet_common.errors import InputError, TooLargeError
from edgefleet_targets.inputs import NO_TEXT, Input, Prepared
from edgefleet_targets.preprocess import Frame
from edgefleet_targets.tensors import TensorInfo, Tensors

MAX_BYTES = 256 * 2**20

Arrays = bytes | bytearray | memoryview | NDArray[Any] | Mapping[str, ArrayLike]


class ArrayInput(Input):
    def decode(self, given: Any, pixel_format: str = "rgb") -> Arrays:
        if isinstance(given, str):
            raise InputError(NO_TEXT)
        if isinstance(given, Frame):
            raise InputError("This model takes tensors, not a picture.")
        return decode_arrays(given) if isinstance(given, bytes | bytearray | memoryview) else given

    def prepare(self, decoded: Arrays) -> Prepared:
        samples = self.split(to_inputs(decoded, self.spec.sample_inputs), always=True)
        if len(samples) > 1:
            raise InputError(f"This is a batch of {len(samples)}. Predict one sample at a time.")
        return self.adopt(samples[0])


def encode_arrays(tensors: Tensors) -> bytes:
    """A compressed .npz file. The same tensors always give the same bytes."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, value in tensors.items():
            member = io.BytesIO()
            np.save(member, value)
            archive.writestr(
                zipfile.ZipInfo(f"{name}.npy"), member.getvalue(), zipfile.ZIP_DEFLATED
            )
    return file.getvalue()


def to_inputs(given: Arrays, inputs: Sequence[TensorInfo]) -> Tensors:
    """The model's inputs, by name. A sole array needs no name, and one sample no batch axis."""
    if isinstance(given, bytes | bytearray | memoryview):
        given = decode_arrays(given)
    named = dict(given) if isinstance(given, Mapping) else {"": given}
    if len(named) == len(inputs) == 1:
        named = {inputs[0].name: next(iter(named.values()))}
    if missing := [info for info in inputs if info.name not in named]:
        raise InputError(
            f"No array is given for the input {missing[0]}. Name each as the model does."
        )
    return {info.name: _fit(np.asarray(named[info.name]), info) for info in inputs}


def decode_arrays(data: bytes | bytearray | memoryview) -> NDArray[Any] | Tensors:
    try:
        loaded = np.load(io.BytesIO(data))
        if isinstance(loaded, np.ndarray):
            return loaded
        if sum(member.file_size for member in loaded.zip.infolist()) <= MAX_BYTES:
            return dict(loaded)
    except Exception as error:  # NumPy, zipfile and zlib each raise their own for a damaged file.
        raise InputError("This model takes tensors. Send a .npy or .npz file.") from error
    raise TooLargeError(f"The arrays are past the limit of {MAX_BYTES >> 20} MiB.")


def _fit(value: NDArray[Any], info: TensorInfo) -> NDArray[Any]:
    if value.dtype.kind not in "biuf" or not np.isfinite(value).all():
        raise InputError(f"The input {info} takes finite numbers.")
    if not info.fits(value.shape):
        if not info.fits((1, *value.shape)):
            raise InputError(f"An array of shape {list(value.shape)} does not fit {info}.")
        value = value[None]
    if value.size == 0:
        raise InputError(f"The array for {info} is empty.")
    if value.dtype.kind == "f" and info.quantisation:
        return info.from_real(value)
    with np.errstate(all="ignore"):
        cast = np.asarray(value, info.dtype, order="C")
    if not (np.isfinite(cast) if cast.dtype.kind == "f" else cast == value).all():
        raise InputError(f"The array holds values that the input {info} cannot store.")
    return cast
