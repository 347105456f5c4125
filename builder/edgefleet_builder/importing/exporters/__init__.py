"""Exporters to ONNX, one for each kind of source.

They run in their framework's environment, without Edgefleet. Each has `export(request)`, which
writes MODEL and returns example inputs with the framework's outputs. If the framework has its own
preprocessing, `predict(request)` answers samples with it.
"""

import json
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

MODEL = Path("made", "model.onnx")
OPSET = 18
USUAL_SIDE = 224
PROBE_COLOURS = ((0, 0, 0), (255, 255, 255), (255, 0, 0))  # They show scaling and colour order.

Example = tuple[list[Any], list[Any]]  # Inputs and outputs, each in the order of the export's.


@dataclass(frozen=True)
class ExportRequest:
    source: str
    size: list[int] | None
    allow_pickle: bool


@dataclass(frozen=True)
class PredictRequest:
    source: str
    samples: list[str]  # Files: pictures, or JSON with a text.
    size: list[int] | None
    max_length: int | None
    output: dict[str, Any]  # The spec's thresholds.


class UnsupportedModelError(Exception):
    """The model cannot be exported. The message is written for the user."""


def explain(error: Exception) -> str:
    """Puts a failure in one line. A framework's advice to install a package cannot be followed."""
    text = " ".join(str(error).split())
    if isinstance(error, UnsupportedModelError):
        return text
    if not isinstance(error, ImportError) and "pip install" not in text:
        return f"{type(error).__name__}: {text}"
    named = re.search(r"(?:pip install (?:-\S+ )*|No module named )['\"]?([\w-]+)", text)
    package = f"the package {named[1]}" if named else "a package"
    return (
        f"it needs {package}, which Edgefleet's exporter does not have. Export it to ONNX in your "
        "own environment, and give that file."
    )


def stay_offline() -> None:
    """Turns off downloads and GPUs. Call it before a framework is imported."""
    os.environ.update(HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES="", KERAS_BACKEND="tensorflow")
    os.environ.update(
        YOLO_AUTOINSTALL="false", YOLO_OFFLINE="true", YOLO_CONFIG_DIR=str(Path.cwd())
    )


def load_pictures(request: PredictRequest) -> list[Any]:
    """Loads the samples upright and in RGB, and adds a picture of each of PROBE_COLOURS."""
    from PIL import Image, ImageOps

    opened = (ImageOps.exif_transpose(Image.open(file)) for file in request.samples)
    plain = [Image.new("RGB", (USUAL_SIDE, USUAL_SIDE), colour) for colour in PROBE_COLOURS]
    return [picture.convert("RGB") for picture in opened] + plain


def centre_levels(tensors: list[Any]) -> NDArray[Any]:
    """Returns the middle pixel of each input, whose channels come before its rows."""
    return np.array([np.asarray(it[0, :, it.shape[2] // 2, it.shape[3] // 2]) for it in tensors])


def random_input(
    shape: tuple[int | None, ...], dtype: str, request: ExportRequest, batch: int
) -> NDArray[Any]:
    """Makes a random input. An open size is the batch if it is first, or else a picture's side."""
    sides = iter(request.size or ())
    sizes = [size or (next(sides, USUAL_SIDE) if at else batch) for at, size in enumerate(shape)]
    values = np.random.RandomState(batch).random_sample(sizes)
    # An integer may be an index or a mask, for which only 0 and 1 are surely valid.
    return np.asarray(values if dtype.startswith("float") else values > 0.5, dtype)


def answer_request(main: Callable[[dict[str, Any]], None]) -> None:
    """Gives `main` what request.json holds, offline. On a failure it exits with the cause."""
    stay_offline()
    try:
        main(json.loads(Path("request.json").read_bytes()))
    except Exception as error:  # noqa: BLE001 - Transformers has many of its own.
        sys.exit(explain(error))
