"""Works out the pipeline of a model of pictures, from the spec and the model itself."""

from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from edgefleet_builder.source import Source
from edgefleet_builder.spec import Spec
from edgefleet_builder.spec.tensors import batch_of
from edgefleet_builder.tasks import build_task
from edgefleet_common.errors import InputError
from edgefleet_common.toml import convert_table
from edgefleet_targets.pipeline import PipelineSpec
from edgefleet_targets.preprocess import ImageSpec, Layout
from edgefleet_targets.tensors import TensorInfo

LEAST_SIDE = 16
SCALING_KEYS = {"range", "mean", "std"}


def size_in_spec(spec: Spec, path: Path) -> tuple[int, int] | None:
    """Reads `size` alone, which an exporter needs before the rest of `[input]` can be checked."""
    if (size := (spec.input or {}).get("size")) is None:
        return None
    return convert_table({"size": _normalised("size", size)}, ImageSpec, path, "input.").size


def image_layout(info: TensorInfo) -> Layout | None:
    """Returns the input's layout, or None unless its shape suggests a picture."""
    is_plain = len(info.shape) == 3 and not _is_picture_without_batch(info.shape)
    return None if is_plain else _possible_layout(info)


def _is_picture_without_batch(shape: tuple[int, ...]) -> bool:
    """Whether a shape with three axes is a picture.

    A batch of readings from a sensor often has a 3 in it too.
    """
    first, middle, last = shape
    if first == 3:
        return min(middle, last) >= LEAST_SIDE or middle == last == -1
    return last == 3 and min(first, middle) >= LEAST_SIDE and middle <= 2 * first


def _possible_layout(info: TensorInfo) -> Layout | None:
    if len(info.shape) not in (3, 4):
        return None
    first, _, last = info.shape[-3:]
    if first == 3 or (first == 1 and last != 3):
        return "nchw"
    return "nhwc" if last in (1, 3) else "nchw" if first == -1 else None


def image_size(info: TensorInfo, layout: Layout) -> tuple[int, int, int]:
    """Returns the channels, height and width. An open size is -1."""
    a, b, c = info.shape[-3:]
    return (a, b, c) if layout == "nchw" else (c, a, b)


def picture_pipeline(spec: Spec, path: Path, source: Source) -> PipelineSpec:
    info = source.inputs[0]
    layout = _possible_layout(info)
    if layout is None or len(source.inputs) > 1:
        raise InputError(
            f"The model takes {', '.join(map(str, source.inputs))}, which is not one picture. "
            "Remove [input], and give its data as a .npz file."
        )
    image = _image_spec(spec, path, source, layout)
    sides = (image.channels, *image.size) if layout == "nchw" else (*image.size, image.channels)
    if not info.fits((*info.shape[:-3], *sides)):
        raise InputError(
            f"{path} asks for a {image.color} picture of size {list(image.size)}, but the model's "
            f"input is {info}. Correct size or color, or leave them out."
        )
    fixed = msgspec.structs.replace(info, shape=(*info.shape[:-3], *sides))
    return PipelineSpec(
        task=spec.task,
        inputs=(fixed,),
        outputs=source.outputs,
        image=image,
        layout=layout,
        batch=batch_of(info, rank=3),
        output=build_task(spec.task).output_spec(spec, path, source),
    )


def _image_spec(spec: Spec, path: Path, source: Source, layout: Layout) -> ImageSpec:
    info = source.inputs[0]
    channels, *size = image_size(info, layout)
    table: dict[str, Any] = {"color": "gray" if channels == 1 else "rgb"}
    table |= build_task(spec.task).stated_picture(source)
    if not SCALING_KEYS & set(spec.input or ()):
        table |= source.config.scaling
    if known := (size if min(size) > 0 else source.stated_size):
        table["size"] = known
    table |= {key: _normalised(key, value) for key, value in (spec.input or {}).items()}
    if "size" not in table:
        raise InputError(
            f"The input {info} leaves the picture's size open. "
            f"Add size = [height, width] under [input] in {path}."
        )
    if _wants_raw_pixels(info, table):
        low = int(np.iinfo(info.dtype).min) if info.quantisation else 0
        table["range"] = info.to_real(np.array([low, low + 255])).tolist()
    return convert_table(table, ImageSpec, path, "input.")


def _normalised(key: str, value: Any) -> Any:
    if isinstance(value, str):
        word = value.strip().lower()
        return {"grey": "gray", "centre": "center"}.get(word, word)
    if isinstance(value, int | float) and key in ("size", "mean", "std"):
        return [value] * (2 if key == "size" else 1)
    return value


def _wants_raw_pixels(info: TensorInfo, table: dict[str, Any]) -> bool:
    """Whether the input takes the pixels as they are: an integer one does, unless normalised."""
    normalised = table.keys() & {"mean", "std"} or table.get("range", [0, 255]) != [0, 255]
    return not normalised and info.dtype in (("uint8", "int8") if info.quantisation else ("uint8",))
