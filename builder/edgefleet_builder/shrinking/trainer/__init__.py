"""Prunes and trains a model with PyTorch. It runs in that environment, and imports nothing of ours.

It reads `model.onnx` and the examples from the working folder, and writes its results there.
"""

from dataclasses import dataclass
from typing import Literal

Loss = Literal["logits", "probabilities", "values", "yolox", "yolov5", "yolov8"]

RATIOS = (0.125, 0.25, 0.375, 0.5, 0.625, 0.75)  # Of the channels, to remove.


@dataclass(frozen=True)
class Request:
    loss: Loss
    pictures: int  # The examples are made of them in turn.
    examples: int
    outputs: list[str]  # In the order of the answers.
    fixed_layers: list[str]
    deadline: float  # Since the epoch.
