"""Runs in the ultralytics environment: FOLDER NETWORK... (such as yolov8n-seg)

Draws shapes, and trains each network on them from its YAML for a few minutes. FOLDER/seg, /pose
or /obb then holds `model.pt`, `model.onnx` and a YOLO data set, whose `val` was never trained on.
The loop is our own, because the package's trainer downloads a font and needs more packages.
"""

import math
import os
import sys
import time
from pathlib import Path

OUT = Path(sys.argv[1]).absolute()
OUT.mkdir(parents=True, exist_ok=True)
os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(OUT)}

import cv2  # noqa: E402
import numpy as np  # noqa: E402
import torch  # noqa: E402
import yaml  # noqa: E402
from ultralytics import YOLO, settings  # noqa: E402
from ultralytics.cfg import get_cfg  # noqa: E402
from ultralytics.data.augment import LetterBox  # noqa: E402
from ultralytics.nn.tasks import OBBModel, PoseModel, SegmentationModel  # noqa: E402
from ultralytics.utils import ops  # noqa: E402

SIDE, BATCH, STEPS, RATE = 96, 8, int(os.environ.get("STEPS", "1100")), 2e-3
SPLITS = {"train": 64, "val": 200}  # The saved `train` is for calibration. Training draws its own.
NAMES = {"seg": ["disc", "triangle", "bar"], "pose": ["figure"], "obb": ["bar", "oval"]}
MODELS = {"seg": SegmentationModel, "pose": PoseModel, "obb": OBBModel}
TASKS = {"seg": "segment", "pose": "pose", "obb": "obb"}
JOINTS = ["head", "left_hand", "right_hand", "left_foot", "right_foot"]
FIGURE = np.array([(0, -0.9), (0.8, -0.25), (-0.8, -0.25), (0.5, 0.8), (-0.5, 0.8)])
SQUARE = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])


def ring(count):
    angles = np.arange(count) * 2 * math.pi / count
    return np.stack([np.cos(angles), np.sin(angles)], axis=1)


def turned(points, angle):
    cos, sin = math.cos(angle), math.sin(angle)
    return points @ np.array([(cos, sin), (-sin, cos)])


def draw(kind, random):
    """Returns a picture, and each thing's class and points: outline, keypoints or corners."""
    width, height = (192, 144) if random.random() < 0.7 else (144, 192)
    patches = random.integers(0, 70, (3, 4, 3), np.uint8)
    picture, things, taken = cv2.resize(patches, (width, height)), [], []
    for _ in range(random.integers(2, 9)):
        radius = random.uniform(24, 44)
        centre = random.uniform(radius + 4, np.array([width, height]) - radius - 4)
        if any(np.hypot(*(centre - other)) < radius + reach for other, reach in taken):
            continue
        taken.append((centre, radius))
        number = int(random.integers(len(NAMES[kind])))
        colour = random.integers(110, 256, 3).tolist()
        if kind == "pose":
            limbs = FIGURE + random.uniform(-0.12, 0.12, FIGURE.shape)
            points = turned(limbs, random.uniform(-0.4, 0.4)) * radius + centre
            for joint in points.round().astype(int).tolist():
                cv2.line(picture, centre.round().astype(int).tolist(), joint, colour, 5)
            cv2.circle(picture, points[0].round().astype(int).tolist(), 6, colour, -1)
        else:
            angle, thin = random.uniform(0, 2 * math.pi), (0.92, random.uniform(0.25, 0.38))
            if kind == "seg":
                outline = points = (ring(24) * 0.8, ring(3), SQUARE * thin)[number]
            else:
                outline, points = (SQUARE, ring(24))[number] * thin, SQUARE * thin
                colour[2 * number] = 30  # Bars and ovals are alike at this size.
            outline, points = (turned(it, angle) * radius + centre for it in (outline, points))
            cv2.fillPoly(picture, [((outline - 0.5) * 16).astype(np.int32)], colour, shift=4)
        things.append((number, points))
    return picture, things


def box_around(points, margin):
    low, high = points.min(axis=0) - margin, points.max(axis=0) + margin
    return np.concatenate([(low + high) / 2, high - low])


def save_data(folder, kind):
    random = np.random.default_rng(1)
    for split, count in SPLITS.items():
        for part in ("images", "labels"):
            (folder / part / split).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            picture, things = draw(kind, random)
            size, lines = np.array(picture.shape[1::-1]), []
            for number, points in things:
                values = (points / size).ravel()
                if kind == "pose":
                    seen = np.column_stack([points / size, np.full(len(points), 2)])
                    values = [*box_around(points, 4) / np.tile(size, 2), *seen.ravel()]
                lines.append(" ".join([str(number), *(f"{it:.6g}" for it in values)]) + "\n")
            cv2.imwrite(str(folder / "images" / split / f"{index:03}.png"), picture)
            (folder / "labels" / split / f"{index:03}.txt").write_text("".join(lines))
    table = {"train": "images/train", "val": "images/val", "names": dict(enumerate(NAMES[kind]))}
    if kind == "pose":
        table |= {"kpt_shape": [5, 3], "flip_idx": [0, 2, 1, 4, 3], "kpt_names": {0: JOINTS}}
    (folder / "data.yaml").write_text(yaml.safe_dump(table, sort_keys=False))


def new_batch(kind, random):
    """Returns fresh pictures and their truths, as the package's loss takes them."""
    pictures, masks, rows, joints = [], np.zeros((BATCH, SIDE, SIDE), np.uint8), [], []
    for index in range(BATCH):
        picture, things = draw(kind, random)
        scale = SIDE / max(picture.shape)
        shift = (SIDE - np.array(picture.shape[1::-1]) * scale) / 2
        pictures.append(LetterBox((SIDE, SIDE), auto=False)(image=picture)[..., ::-1])
        for place, (number, given) in enumerate(things, 1):
            points = given * scale + shift
            box = box_around(points, 4 * scale if kind == "pose" else 0) / SIDE
            if kind == "obb":
                (box,) = ops.xyxyxyxy2xywhr(points.reshape(1, 8).astype(np.float32))
                box = box / [SIDE, SIDE, SIDE, SIDE, 1]
            elif kind == "seg":
                outline = ((points - 0.5) * 16).astype(np.int32)
                cv2.fillPoly(masks[index], [outline], place, shift=4)
            else:
                joints.append(np.column_stack([points / SIDE, np.full(len(points), 2)]))
            rows.append((index, number, *box))
    table = torch.tensor(rows, dtype=torch.float32)
    return {
        "img": torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2) / 255,
        "batch_idx": table[:, 0],
        "cls": table[:, 1:2],
        "bboxes": table[:, 2:],
        "masks": torch.from_numpy(masks[:, 2::4, 2::4].copy()).float(),
        "keypoints": torch.from_numpy(np.array(joints, np.float32)),
    }


def train(network, kind):
    torch.manual_seed(0)
    extra = {"data_kpt_shape": (len(JOINTS), 3)} if kind == "pose" else {}
    model = MODELS[kind](f"{network}.yaml", nc=len(NAMES[kind]), verbose=False, **extra)
    model.args, model.names = get_cfg(), dict(enumerate(NAMES[kind]))
    if kind == "pose":
        model.kpt_shape, model.kpt_names = [len(JOINTS), 3], {0: JOINTS}
    model = model.to(memory_format=torch.channels_last).train()
    weights = [it for it in model.parameters() if it.requires_grad]
    optimiser = torch.optim.AdamW(weights, RATE, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, RATE, STEPS, pct_start=0.1)
    random = np.random.default_rng(0)
    for step in range(STEPS):
        loss, parts = model(new_batch(kind, random))
        optimiser.zero_grad()
        loss.sum().backward()
        optimiser.step()
        schedule.step()
        if step % 50 == 0:
            print(network, step, f"{time.process_time():.0f} s", parts, flush=True)
    model.criterion, model.task = None, TASKS[kind]
    return model.to(memory_format=torch.contiguous_format).eval()


settings.update(sync=False)
torch.set_num_threads(1)
cv2.setNumThreads(1)
for name in sys.argv[2:]:
    suffix = name.rpartition("-")[2]
    save_data(home := OUT / suffix, suffix)
    saved = {"model": train(name, suffix), "train_args": {"imgsz": SIDE, "task": TASKS[suffix]}}
    torch.save(saved, home / "model.pt")
    YOLO(home / "model.pt").export(format="onnx", imgsz=SIDE, simplify=False)
