"""Runs in the ultralytics environment: FOLDER. Saves an RT-DETR with random weights.

Beside it goes what Ultralytics' own predictor finds in FOLDER/picture.png.
"""

import sys
from pathlib import Path

import numpy as np
import torch
import yaml
from PIL import Image
from ultralytics import RTDETR

folder = Path(sys.argv[1])
backbone = [[-1, 1, "Conv", [16, 3, 2]] for _ in range(5)]
head = [[[2, 3, 4], 1, "RTDETRDecoder", ["nc", 32, 30, 2, 2, 1, 32]]]
design = {"nc": 3, "backbone": backbone, "head": head}
(folder / "rtdetr.yaml").write_text(yaml.safe_dump(design))
torch.manual_seed(0)
detector = RTDETR(str(folder / "rtdetr.yaml"))
model = detector.model.eval()
model.names = dict(enumerate(["nut", "bolt", "washer"]))
with torch.no_grad():
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            weight.normal_(0, (2 / weight[0].numel()) ** 0.5)
        elif "score_head" in name:
            weight.fill_(-1.5)
torch.save({"model": model, "train_args": {"imgsz": 128}}, folder / "rtdetr.pt")
options = {"conf": 0.25, "imgsz": 128, "mode": "predict", "save": False, "verbose": False}
predictor = detector.task_map["detect"]["predictor"](overrides=options)
predictor.setup_model(model, verbose=False)
predictor.done_warmup = True
(result,) = predictor(Image.open(folder / "picture.png"))
np.save(folder / "rtdetr.npy", result.boxes.data.numpy())
