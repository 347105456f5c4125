"""Runs in the ultralytics environment: FOLDER NAME...

Saves and exports each model with random weights. Also saves that package's own input and
detections for FOLDER/picture.png. A name that ends in -free gets the NMS-free head.
"""

import sys
from pathlib import Path

import cv2
import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from ultralytics import YOLO
from ultralytics.data.augment import LetterBox
from ultralytics.utils import nms, ops

SIZE = (128, 160)


def export(folder, name):
    torch.manual_seed(0)
    yolo, free = YOLO(f"{name.removesuffix('-free')}.yaml"), name.endswith("-free")
    model = yolo.model
    model.names = {index: f"thing {index}" for index in range(model.model[-1].nc)}
    picture = cv2.imread(str(folder / "picture.png"))
    boxed = LetterBox(SIZE, auto=False)(image=picture)[..., ::-1].copy()
    given = torch.from_numpy(boxed).permute(2, 0, 1)[None] / 255
    enliven(model, given)
    torch.save({"model": model, "train_args": {"imgsz": 128}}, folder / f"{name}.pt")
    path = yolo.export(format="onnx", imgsz=SIZE, simplify=False, nms=False if free else None)
    Path(path).rename(folder / f"{name}.onnx")
    if yolo.task == "detect":
        model.end2end = free
        (found,) = nms.non_max_suppression(
            model(given)[0], 0.25, 0.45, end2end=free, max_time_img=60
        )
        found[:, :4] = ops.scale_boxes(SIZE, found[:, :4], picture.shape)
        np.savez(folder / f"{name}.npz", input=given.numpy(), found=found.numpy())
    elif yolo.task == "segment" and free:
        model.end2end = True
        table, maps = tree_leaves(model(given))[:2]
        found = table[0, table[0, :, 4] > 0.25]
        boxes = ops.scale_boxes(SIZE, found[:, :4], picture.shape)
        masks = ops.process_mask_native(maps[0], found[:, 6:], boxes, picture.shape[:2])
        np.savez(folder / f"{name}.npz", input=given.numpy(), masks=masks.numpy())


def enliven(model, given):
    """A new model's activations die away and its scores start near zero, so it finds nothing."""
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            module.bias.fill_(1.0)  # Nearly linear, so that rounding does not grow with depth.
        elif isinstance(module, torch.nn.Conv2d) and module.bias is not None:
            module.bias.fill_(-3.0 if "cv3" in name else 1.0)
    model.train()(torch.cat([given, given.flip(2), given.flip(3), given.flip(1)]))
    model.eval()


with torch.no_grad():
    for wanted in sys.argv[2:]:
        export(Path(sys.argv[1]), wanted)
