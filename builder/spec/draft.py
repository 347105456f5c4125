"""Writes a first spec for a model, from what the model shows of itself."""

import json
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2

from builder.importing import import_source
from builder.importing.remote import is_remote
from builder.progress import Progress, Step
from builder.source import Source
from builder.spec.interface import image_layout, image_size, usual_pooling, vendor_settings
from builder.spec.text import takes_tokens
from device_targets.errors import InputError

UNKNOWN_SIDE = 224


def write_draft(
    model: str | Path,
    path: Path,
    *,
    allow_pickle: bool = False,
    progress: Callable[[Step], None] | None = None,
) -> str:
    """Returns the task that it chose. Labels from a model's configuration go beside the spec."""
    if path.exists():
        raise InputError(f"{path} already exists. Name another file with --out.")
    written = str(model)
    source = import_source(written, Path(), Progress(progress), allow_pickle=allow_pickle)
    facts, name = _facts(source), _name(written)
    labels = path.with_name(f"{name}-labels.txt") if source.card.labels else None
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters["toml"] = lambda value: json.dumps(value, ensure_ascii=False)
    text = templates.get_template("draft.toml.j2").render(
        source=source,
        path=written if is_remote(written) else os.path.relpath(written, path.parent),
        name=name,
        labels=labels and labels.name,
        **facts,
    )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if labels and not labels.exists():
            labels.write_text("".join(f"{label}\n" for label in source.card.labels), "utf-8")
        path.write_text(text, "utf-8")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Use --out.") from error
    return str(facts["task"])


def _name(written: str) -> str:
    if is_remote(written):
        parts = re.split(r"/+|@", written)
        stem = parts[2] if written.lower().startswith("hf") else parts[1]
    else:
        path = Path(os.path.abspath(written))  # noqa: PTH100 - A link keeps its own name.
        stem = path.name if path.is_dir() else path.stem
    return re.sub(r"[^A-Za-z0-9._+-]+", "-", stem).strip("._+-")[:64] or "model"


def _facts(source: Source) -> dict[str, Any]:
    layout = image_layout(source.inputs[0]) if len(source.inputs) == 1 else None
    channels, *size = image_size(source.inputs[0], layout) if layout else (0, 0, 0)
    takes_pictures = layout is not None and _is_like_a_picture(channels, size)
    task, decoder = _guess_task(source, size if takes_pictures else None)
    plain = {"resize": "stretch", "filter": "bilinear", "color": "gray" if channels == 1 else "rgb"}
    known_size = source.card.input.get("size") or source.trained_size
    return {
        "task": task,
        "decoder": decoder,
        "takes_pictures": takes_pictures,
        "takes_text": takes_tokens(source) and task != "tensor",
        "open_size": min(size) < 0 and (known_size or [UNKNOWN_SIDE] * 2),
        "settings": plain | vendor_settings(source),
        "pooling": usual_pooling(source),
    }


def _is_like_a_picture(channels: int, size: list[int]) -> bool:
    """One channel with very unequal sides is more often a spectrogram."""
    return channels != 1 or min(size) < 0 or max(size) <= 2 * min(size)


def _guess_task(source: Source, size: list[int] | None) -> tuple[str, str | None]:
    shapes = [info.shape for info in source.outputs]
    if source.undecodable_task:
        return "tensor", None
    if source.card.task:
        return source.card.task, None
    if takes_tokens(source) and len(shapes[0]) == 3:
        return "embedding", None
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
