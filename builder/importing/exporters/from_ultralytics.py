"""An Ultralytics checkpoint."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import torch
from PIL import Image
from torch.utils._pytree import tree_leaves
from ultralytics import YOLO
from ultralytics.utils import ASSETS

from . import MODEL, Probe, Request

TOOLS = ("ultralytics", "torch")


def export(request: Request) -> list[Probe]:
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
    return [([given], outputs[: len(graph.output)])]  # The rest are for training.
