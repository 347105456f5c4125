"""Works out the model's input and output handling from the spec and the model itself."""

from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from edgefleet_builder.batches import (
    batch_of,
    batch_of_tensors,
    is_one_sample,
    is_picture_without_batch,
)
from edgefleet_builder.source import Source
from edgefleet_builder.spec import Spec
from edgefleet_builder.spec.text import text_spec
from edgefleet_builder.tasks import build_task
from edgefleet_common.errors import InputError
from edgefleet_common.toml import convert_table
from edgefleet_targets.pipeline import PipelineSpec
from edgefleet_targets.preprocess import ImageSpec, Layout
from edgefleet_targets.tensors import TensorInfo, Tensors

SCALING_KEYS = {"range", "mean", "std"}


def asked_size(spec: Spec, path: Path) -> tuple[int, int] | None:
    """An exporter needs it before there is a model to check the rest of `[input]` against."""
    if (size := (spec.input or {}).get("size")) is None:
        return None
    return convert_table({"size": _as_meant("size", size)}, ImageSpec, path, "input.").size


def image_layout(info: TensorInfo) -> Layout | None:
    """None unless the input's shape suggests a picture."""
    is_plain = len(info.shape) == 3 and not is_picture_without_batch(info.shape)
    return None if is_plain else _possible_layout(info)


def _possible_layout(info: TensorInfo) -> Layout | None:
    if len(info.shape) not in (3, 4):
        return None
    first, _, last = info.shape[-3:]
    if first == 3 or (first == 1 and last != 3):
        return "nchw"
    return "nhwc" if last in (1, 3) else "nchw" if first == -1 else None


def image_size(info: TensorInfo, layout: Layout) -> tuple[int, int, int]:
    """Channels, height and width. An open one is -1."""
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


def text_pipeline(spec: Spec, path: Path, source: Source, tokenizer: Path) -> PipelineSpec:
    if spec.input is not None or build_task(spec.task).needs_pictures:
        raise InputError(f"{path}: this model takes text, so it has no [input] and finds no boxes.")
    return PipelineSpec(
        task=spec.task,
        inputs=source.inputs,
        outputs=source.outputs,
        text=text_spec(spec, source, tokenizer),
        batch=batch_of(source.inputs[0], rank=1),
        output=build_task(spec.task).output_spec(spec, path, source),
    )


def tensor_pipeline(spec: Spec, path: Path, source: Source, sample: Tensors | None) -> PipelineSpec:
    """Open dimensions, but for the batch, take their sizes from a sample."""
    inputs = []
    for info in source.inputs:
        if -1 in info.shape[1:]:
            if sample is None:
                raise InputError(f"The input {info} has open sizes. Give [data] to settle them.")
            shape = (info.shape[0], *sample[info.name].shape[1:])
            info = msgspec.structs.replace(info, shape=shape)
        if sample and is_one_sample(sample[info.name].shape, info, source.outputs):
            info = msgspec.structs.replace(info, shape=sample[info.name].shape)
        inputs.append(info)
    output = build_task(spec.task).output_spec(spec, path, source)
    batch = batch_of_tensors(source, sample, is_raw=build_task(spec.task).is_raw)
    return PipelineSpec(
        task=spec.task, inputs=tuple(inputs), outputs=source.outputs, output=output, batch=batch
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
    table |= {key: _as_meant(key, value) for key, value in (spec.input or {}).items()}
    if "size" not in table:
        raise InputError(
            f"The input {info} leaves the picture's size open. "
            f"Add size = [height, width] under [input] in {path}."
        )
    if _wants_raw_pixels(info, table):
        low = int(np.iinfo(info.dtype).min) if info.quantisation else 0
        table["range"] = info.to_real(np.array([low, low + 255])).tolist()
    return convert_table(table, ImageSpec, path, "input.")


def _as_meant(key: str, value: Any) -> Any:
    if isinstance(value, str):
        word = value.strip().lower()
        return {"grey": "gray", "centre": "center"}.get(word, word)
    if isinstance(value, int | float) and key in ("size", "mean", "std"):
        return [value] * (2 if key == "size" else 1)
    return value


def _wants_raw_pixels(info: TensorInfo, table: dict[str, Any]) -> bool:
    """An integer input takes the pixels as they are, unless the spec normalises them."""
    normalised = table.keys() & {"mean", "std"} or table.get("range", [0, 255]) != [0, 255]
    return not normalised and info.dtype in (("uint8", "int8") if info.quantisation else ("uint8",))
