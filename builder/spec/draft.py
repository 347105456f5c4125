"""Writes a first spec for a model, from what the model shows of itself."""

import json
import math
import os
import re
from pathlib import Path

import jinja2

from builder.source import Source, open_source
from builder.spec.interface import image_layout, image_size, vendor_settings
from device_targets.errors import InputError

UNKNOWN_SIDE = 224


def write_draft(model: Path, path: Path) -> str:
    """Returns the task that it chose."""
    if path.exists():
        raise InputError(f"{path} already exists. Name another file with --out.")
    source = open_source(model)
    layout = image_layout(source.inputs[0]) if len(source.inputs) == 1 else None
    channels, *size = image_size(source.inputs[0], layout) if layout else (0, 0, 0)
    takes_pictures = layout is not None and _is_like_a_picture(channels, size)
    task, decoder = _guess_task(source, size if takes_pictures else None)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters["toml"] = lambda value: json.dumps(value, ensure_ascii=False)
    text = templates.get_template("draft.toml.j2").render(
        source=source,
        path=os.path.relpath(model, path.parent),
        name=re.sub(r"[^A-Za-z0-9._+-]+", "-", model.stem).strip("._+-")[:64] or "model",
        task=task,
        decoder=decoder,
        takes_pictures=takes_pictures,
        open_size=min(size) < 0 and (source.trained_size or [UNKNOWN_SIDE] * 2),
        settings={
            "resize": "stretch",
            "filter": "bilinear",
            "color": "gray" if channels == 1 else "rgb",
        }
        | vendor_settings(source),
    )
    try:
        path.write_text(text, "utf-8")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Use --out.") from error
    return task


def _is_like_a_picture(channels: int, size: list[int]) -> bool:
    """One channel with very unequal sides is more often a spectrogram."""
    return channels != 1 or min(size) < 0 or max(size) <= 2 * min(size)


def _guess_task(source: Source, size: list[int] | None) -> tuple[str, str | None]:
    shapes = [info.shape for info in source.outputs]
    if source.undecodable_task:
        return "tensor", None
    if size and (decoder := _guess_decoder(source, shapes[0], size)):
        return "detection", decoder
    scores = len(shapes) == 1 and math.prod(shapes[0][1:]) == max(shapes[0][1:], default=0) > 1
    return "classification" if scores else "tensor", None


def _guess_decoder(source: Source, shape: tuple[int, ...], size: list[int]) -> str | None:
    if source.ultralytics_task == "detect":
        return "yolov8"
    if "custom.TFLite_Detection_PostProcess" in source.contents.operators:
        return "ssd"
    cells = sum((size[0] // stride) * (size[1] // stride) for stride in (8, 16, 32))
    match shape:
        case (_, rows, _) if rows in (cells, 3 * cells):
            return "yolox" if rows == cells else "yolov5"
        case (_, _, columns) if columns in (cells, 6):
            return "yolov8"
    return None
