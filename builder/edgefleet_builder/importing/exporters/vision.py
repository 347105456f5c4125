"""Imports torchvision, which timm and Transformers need."""

import sys

import torch


def import_torchvision() -> None:
    """Imports it, also beside a build of PyTorch that its compiled operators do not fit.

    It then fails over one of them, which no export calls.
    """
    try:
        import torchvision
    except RuntimeError:
        for name in [it for it in sys.modules if it.partition(".")[0] == "torchvision"]:
            del sys.modules[name]
        signature = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
        for operator in ("nms", "qnms"):
            torch.library.define(f"torchvision::{operator}", signature)
        import torchvision  # noqa: F401
