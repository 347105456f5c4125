"""Exports an Ultralytics checkpoint."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from PIL import Image
from torch.utils._pytree import tree_leaves
from ultralytics import YOLO
from ultralytics.utils import ASSETS

from . import MODEL, Example, ExportRequest, PredictRequest, centre_levels, load_pictures

TOOLS = ("ultralytics", "torch")


def export(request: ExportRequest) -> list[Example]:
    copy = shutil.copyfile(request.source, "checkpoint.pt")  # The export is written beside it.
    yolo = YOLO(copy)
    size = {"imgsz": request.size} if request.size else {}
    Path(yolo.export(format="onnx", simplify=False, **size)).rename(MODEL)
    graph = onnx.load(MODEL).graph
    _, _, height, width = (it.dim_value for it in graph.input[0].type.tensor_type.shape.dim)
    # A detector sees nothing in noise, so this is a photo that comes with the package.
    photo = Image.open(ASSETS / "bus.jpg").resize((width, height))
    given = torch.from_numpy(np.array(photo)).permute(2, 0, 1)[None].contiguous() / 255
    with torch.no_grad():
        outputs = tree_leaves(YOLO(copy).model.float().eval()(given))
    if yolo.task == "semantic":  # Its export gives each pixel's class, and its model gives logits.
        logits = torch.nn.functional.interpolate(outputs[0], (height, width), mode="bilinear")
        outputs = [logits.argmax(1) if logits.shape[1] > 1 else (logits[:, 0] > 0).long()]
    return [([given], outputs[: len(graph.output)])]  # The rest are for training.


def predict(request: PredictRequest) -> dict[str, Any]:
    """Answers the samples with Ultralytics' own predictor.

    With `rect` off, it pads to the export's size, and not to the nearest stride.
    """
    yolo = YOLO(shutil.copyfile(request.source, "checkpoint.pt"))
    pictures, count, output = load_pictures(request), len(request.samples), request.output
    options = {"conf": output["score_threshold"], "iou": output["iou_threshold"]}
    options |= {"max_det": output["max_detections"], "imgsz": request.size, "rect": False}
    options |= {"mode": "predict", "save": False, "verbose": False, "retina_masks": True}
    predictor = yolo.task_map[yolo.task]["predictor"](overrides=options)
    predictor.setup_model(yolo.model, verbose=False)
    # Warming up imports torchvision, which fails beside a PyTorch that is built for the CPU alone.
    predictor.done_warmup = True
    arrays = {}
    for index, picture in enumerate(pictures[:count]):
        (result,) = predictor(picture)
        if result.probs is not None:
            arrays[f"output{index}"] = result.probs.data[None].numpy()
        elif yolo.task == "semantic":
            arrays[f"classes{index}"] = result.semantic_mask.data.numpy()
        elif (turned := result.obb) is not None:
            arrays[f"found{index}"] = torch.cat([turned.xyxy, turned.data[:, -2:]], 1).numpy()
            arrays[f"corners{index}"] = turned.xyxyxyxy.numpy()
        else:
            arrays[f"found{index}"] = result.boxes.data.numpy()
        for at, pixels in enumerate(() if result.masks is None else result.masks.data.numpy() > 0):
            changes = np.diff(pixels.ravel(order="F"), prepend=False, append=False)
            arrays[f"edges{index}.{at}"] = np.flatnonzero(changes)
        if result.keypoints is not None:
            points = result.keypoints.data
            scored = torch.cat([points, torch.ones_like(points)], -1)[..., :3]  # Some have none.
            arrays[f"keypoints{index}"] = scored.numpy()
    plain = [predictor.preprocess([np.array(it)[..., ::-1].copy()]) for it in pictures[count:]]
    return arrays | {"levels": centre_levels(plain)}
