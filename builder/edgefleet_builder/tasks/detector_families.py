"""The families of detectors that can be recognised, with how their makers prepare a picture."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from edgefleet_builder.source import Source
from edgefleet_builder.spec.pictures import image_layout, image_size
from edgefleet_builder.tasks.detector_outputs import (
    FINAL_COLUMNS,
    decoders_for,
    find_table,
    four_by_shape,
    is_anchor_count,
    is_nanodet,
    is_table,
    without_side_outputs,
)
from edgefleet_builder.tasks.detr_outputs import contradiction, detr_outputs, is_ultralytics_detr
from edgefleet_common.errors import ModelError
from edgefleet_targets.tasks import ORIENTED
from edgefleet_targets.tasks.decoders import Size, grid_cells
from edgefleet_targets.tensors import Tensors


@dataclass(frozen=True)
class Family:
    name: str
    decoder: str
    picture: dict[str, Any]  # The keys of `[input]` that all of its models share.


LETTERBOXED = {"resize": "letterbox", "filter": "linear"}
_CENTRED = LETTERBOXED | {"anchor": "center", "color": "rgb", "range": (0.0, 1.0)}
ULTRALYTICS = Family("Ultralytics", "yolov8", _CENTRED)
ULTRALYTICS_OBB = Family("Ultralytics OBB", ORIENTED, _CENTRED)
YOLOV5 = Family("YOLOv5", "yolov5", _CENTRED)
YOLOV6 = Family("YOLOv6", "yolov5", _CENTRED)
YOLOX = Family(
    "YOLOX", "yolox", LETTERBOXED | {"anchor": "top-left", "color": "bgr", "range": (0.0, 255.0)}
)
SSD = Family("SSD", "ssd", {"resize": "stretch", "color": "rgb"})
_STRETCHED = {"resize": "stretch", "color": "rgb", "range": (0.0, 1.0)}
ULTRALYTICS_DETR = Family("Ultralytics' RT-DETR", "detr", _STRETCHED | {"filter": "linear"})
RT_DETR = Family("RT-DETR", "detr", _STRETCHED)
DETR = Family("a DETR", "detr", {"resize": "stretch", "color": "rgb"})  # Only some normalise.
NANODET = Family(
    "NanoDet",
    "nanodet",
    {"resize": "stretch", "filter": "linear", "color": "bgr", "range": (0.0, 255.0)}
    | {"mean": (103.53, 116.28, 123.675), "std": (57.375, 57.12, 58.395)},
)


def declared_family(source: Source) -> Family | None:
    """The family in the metadata. The yolov5 repository writes a stride and names, but no task."""
    if source.config.detr_softmax is not None:
        return DETR
    if is_ultralytics_detr(source):
        return ULTRALYTICS_DETR
    if source.ultralytics_task == "detect":
        return ULTRALYTICS
    if source.ultralytics_task == "obb":
        return ULTRALYTICS_OBB
    if len(source.outputs[0].shape) == 2:  # It writes the same for its classifiers.
        return None
    metadata = source.contents.metadata
    return YOLOV5 if metadata.keys() >= {"stride", "names"} and "task" not in metadata else None


def family_of(source: Source, size: Size) -> Family | None:
    """Finds the family by the metadata, or else by the graph and its outputs for noise."""
    if declared := declared_family(source):
        return declared
    try:
        outputs = outputs_for_noise(source, size)
        if four_by_shape(without_side_outputs(source, outputs)):
            return SSD
        if is_nanodet(outputs, size):
            return NANODET
        read = {name: outputs[name] for name in detr_outputs(source, outputs)}
        if read and not contradiction([read]):
            return DETR if len(read) == 2 else RT_DETR
        names = find_table(source, size, outputs)
    except ModelError:
        return None
    return _yolo_family(source, size, outputs, names[0]) if names else None


def outputs_for_noise(source: Source, size: Size) -> Tensors:
    """Runs the model on noise. The outputs have a batch of one, whatever the model's is."""
    info, *others = source.inputs
    if others or not (layout := image_layout(info)):
        raise ModelError("It takes more than a picture.")
    channels = 1 if image_size(info, layout)[0] == 1 else 3
    sides = (channels, *size) if layout == "nchw" else (*size, channels)
    noise = np.random.RandomState(0).random_sample((*info.least_shape[:-3], *sides))
    outputs = source.runtime.infer({info.name: info.from_real(noise)})
    real = {it.name: it.to_real(outputs[it.name]) for it in source.outputs}
    return {
        name: np.atleast_1d(it)[:1] if len(info.shape) > 3 else it[None]
        for name, it in real.items()
    }


def _yolo_family(source: Source, size: Size, outputs: Tensors, name: str) -> Family | None:
    table = outputs[name][0]
    decoders, _ = decoders_for([table], size)
    if not decoders or not is_table(outputs[name].shape, size):
        return None
    if decoders[0] == "yolox":
        return YOLOX
    if decoders[0] == "yolov8":  # Many makers give final boxes so.
        return (
            Family("final boxes", "yolov8", {}) if table.shape[1] == FINAL_COLUMNS else ULTRALYTICS
        )
    if not is_anchor_count(len(table), size):
        return None
    if grid_cells(size, len(table)) is None:  # Three anchors for each cell.
        return YOLOV5
    if np.allclose(table[:, 4], 1):  # It has no objectness, and fills that column.
        return YOLOV6
    if source.contents.operators.keys() & {"onnx.Exp", "tflite.EXP"}:
        return replace(YOLOX, name="decoded YOLOX", decoder="yolov5")
    return Family("decoded boxes", "yolov5", {})
