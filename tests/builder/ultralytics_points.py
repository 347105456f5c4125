"""Runs in the ultralytics environment: CHECKPOINT OUT PICTURES [--free] [--validate DATA]

Saves, for a model of poses or oriented boxes, the raw output and the package's own answer for each
picture. With --validate, also its validator's mAP.
"""

import argparse
import os
import sys
from pathlib import Path
from types import ModuleType

parser = argparse.ArgumentParser()
for argument in ("checkpoint", "out", "pictures", "--validate"):
    parser.add_argument(argument, type=Path)
parser.add_argument("--free", action="store_true")
parser.add_argument("--size", type=int, nargs=2)
ASKED = parser.parse_args()
HOME = ASKED.out.absolute().parent
os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(HOME)}

import cv2  # noqa: E402
import numpy as np  # noqa: E402
import torch  # noqa: E402
from ultralytics import YOLO, settings  # noqa: E402
from ultralytics.nn.autobackend import AutoBackend  # noqa: E402
from ultralytics.utils import USER_CONFIG_DIR  # noqa: E402

settings.update(sync=False)
torch.set_num_threads(1)
(USER_CONFIG_DIR / "Arial.ttf").touch()  # Or else it would download one, for plots.
AutoBackend.warmup = lambda *_, **__: None  # It imports a torchvision that need not match.

yolo, arrays = YOLO(ASKED.checkpoint), {}
common = {"iou": 0.45, "rect": False, "verbose": False, "nms": False if ASKED.free else None}
options = common | {"imgsz": ASKED.size, "conf": 0.25, "mode": "predict", "save": False}
predictor = yolo.task_map[yolo.task]["predictor"](overrides=options)
predictor.setup_model(yolo.model, verbose=False)
for path in sorted(ASKED.pictures.glob("*.png")):
    (result,) = predictor(picture := cv2.imread(str(path)))
    with torch.no_grad():
        given = predictor.preprocess([picture])
        arrays[f"input/{path.name}"], raw = given, predictor.model(given)
    arrays[f"output/{path.name}"] = raw[0] if isinstance(raw, list | tuple) else raw
    if yolo.task == "obb":
        parts = result.obb.data[:, -2:], result.obb.xyxyxyxy.flatten(1)
    else:
        parts = result.boxes.data[:, -2:], result.boxes.xyxy, result.keypoints.data.flatten(1)
    arrays[f"answer/{path.name}"] = torch.cat(parts, 1)
if ASKED.validate:
    more = {"imgsz": max(ASKED.size), "plots": False, "workers": 0, "project": str(HOME)}
    more |= {"data": str(ASKED.validate), "mode": "val", "task": yolo.task}
    sys.modules["torchvision"] = ModuleType("unused")  # Without it, the package has its own NMS.
    validator = yolo.task_map[yolo.task]["validator"](args=common | more)
    del sys.modules["torchvision"]
    validator(model=YOLO(ASKED.checkpoint).model)
    scores = validator.metrics
    arrays["map"] = 100 * (scores.pose if yolo.task == "pose" else scores.box).map
np.savez(ASKED.out, **{name: np.asarray(it) for name, it in arrays.items()})
