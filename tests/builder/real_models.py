"""Specs for real models, with the photos in EDGEFLEET_TEST_DATA."""

from edgefleet.demo.resnet18 import write_resnet18
from tests.builder.models import write_spec

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


def photos(data):
    return {role: str(data / f"photos/{role}.csv") for role in ("calibration", "evaluation")}


def resnet18(data, folder, /, **changes):
    write_resnet18(folder / "model.onnx")
    picture = {"resize": "crop", "crop_fraction": 0.95, "filter": "bicubic", **IMAGENET}
    table = {"labels": str(data / "photos/labels.txt"), "input": picture, "data": photos(data)}
    return write_spec(folder / "model.toml", task="classification", **table | changes)


def mobilenet(data, folder, /, **changes):
    table = {
        "source": str(data / "models/mobilenet_v1_0.25_224_float.tflite"),
        "input": {"resize": "crop", "crop_fraction": 0.875, "range": [-1, 1]},
        "data": photos(data) | {"label_offset": 1},
    }
    return write_spec(folder / "model.toml", task="classification", **table | changes)


def deeplab(data, folder, /, **changes):
    """Its file has its labels and normalisation."""
    table = {
        "source": str(data / "models/deeplabv3_257_float.tflite"),
        "data": {"calibration": str(data / "coco/images"), "evaluation": str(data / "coco_masks")},
    }
    return write_spec(folder / "model.toml", task="segmentation", **table | changes)


def yolox(data, folder, /, **changes):
    """Calibrated on photos from another data set, so that none that is scored has been seen."""
    picture = {"resize": "letterbox", "anchor": "top-left", "filter": "linear", "color": "bgr"}
    table = {
        "source": str(data / "models/yolox_nano.onnx"),
        "labels": str(data / "coco/classes.txt"),
        "input": picture | {"range": [0, 255]},
        "output": {"decoder": "yolox"},
        "data": photos(data) | {"evaluation": str(data / "coco/instances.json")},
    }
    return write_spec(folder / "model.toml", task="detection", **table | changes)


def nanodet(data, folder, /, **changes):
    picture = {"resize": "stretch", "filter": "linear", "color": "bgr", "range": [0, 255]}
    table = {
        "source": str(data / "models/nanodet_m_320.onnx"),
        "labels": str(data / "coco/classes.txt"),
        "input": picture | {"mean": [103.53, 116.28, 123.675], "std": [57.375, 57.12, 58.395]},
        "output": {"decoder": "nanodet"},
        "data": photos(data) | {"evaluation": str(data / "coco/instances.json")},
    }
    return write_spec(folder / "model.toml", task="detection", **table | changes)


def movenet(data, folder, /, **changes):
    table = {
        "source": str(data / "models/movenet_lightning_quant.tflite"),
        "data": {"evaluation": str(data / "coco_masks")},
    }
    return write_spec(folder / "model.toml", task="pose", **table | changes)
