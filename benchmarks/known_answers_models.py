"""The models of the benchmark of known answers, each with a spec and the target to build."""

import re
from pydoc_data.topics import topics

from tests.builder import real_models
from tests.builder.models import write_spec

SST2 = "hf://distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def _unlabelled(data):
    """Known answers need no labels, and any INT8 artifact will do."""
    return {
        "data": {"calibration": str(data / "photos/calibration.csv")},
        "budget": {"min_agreement": 0.6},
    }


def resnet18(data, folder):
    return real_models.resnet18(data, folder, **_unlabelled(data))


def mobilenet_v1(data, folder):
    return real_models.mobilenet(data, folder, **_unlabelled(data))


def mobilenet_v2(data, folder):
    source = str(data / "models/mobilenet_v2_1.0_224_quant.tflite")
    picture = {"resize": "crop", "crop_fraction": 0.875}
    return real_models.mobilenet(data, folder, source=source, input=picture, **_unlabelled(data))


def ssd(data, folder):
    return write_spec(
        folder / "model.toml",
        task="detection",
        source=str(data / "models/ssd_mobilenet_v1_quant.tflite"),
        labels=str(data / "models/ssd_labels.txt"),
        output={"decoder": "ssd"},
        data={"calibration": str(data / "coco/images")},
    )


def distilbert(data, folder):
    """With sentences from Python's own reference."""
    found = re.findall(r"[A-Z][a-z ,'-]{30,200}\.", " ".join(" ".join(topics.values()).split()))
    (folder / "texts.txt").write_text("\n".join(sorted(set(found))[::6]))
    table = {"data": {"calibration": "texts.txt"}, "budget": {"min_agreement": 0.9}}
    return write_spec(folder / "model.toml", task="classification", source=SST2, **table)


MODELS = {
    "resnet18": (resnet18, "x86-cpu"),
    "mobilenet-v1": (mobilenet_v1, "arm-litert"),
    "mobilenet-v2": (mobilenet_v2, "arm-litert"),
    "ssd": (ssd, "arm-litert"),
    "yolox": (real_models.yolox, "x86-cpu"),
    "distilbert": (distilbert, "x86-cpu"),
}
