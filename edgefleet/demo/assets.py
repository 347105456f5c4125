"""The demo's model, labels, photos and specs."""

import json
import shutil
from importlib.resources import files
from pathlib import Path

from edgefleet.demo.resnet18 import write_resnet18
from edgefleet_targets.privacy import silence_vendors

MODEL = "resnet18"
LABELS_FROM = "microsoft/resnet-50"  # Its configuration names ImageNet's classes.
# Shipped with scikit-image, in the public domain or under CC0. Its `data` module credits each.
PHOTOS = (
    "chelsea.png", "coffee.png", "rocket.jpg", "astronaut.png", "camera.png", "coins.png",
    "brick.png", "grass.png", "gravel.png", "clock_motion.png", "hubble_deep_field.jpg",
    "retina.jpg",
)  # fmt: skip

_NORMALISATION = "mean = [0.485, 0.456, 0.406]\nstd = [0.229, 0.224, 0.225]"
_MISTAKE = 'color = "bgr"'  # Another model's preprocessing.
_SPEC = """\
name = "{name}"
version = "{version}"
source = "resnet18.onnx"
task = "classification"
labels = "labels.txt"

[input]
resize = "crop"
crop_fraction = 0.95
filter = "bicubic"
{normalisation}

[output]
top_k = {top_k}

[data]
calibration = "photos"

[budget]
min_agreement = 0.8  # With a dozen photos, each one is eight points.
"""


def prepare(folder: Path) -> dict[str, Path]:
    """Writes the model, photos and labels, and returns the spec of each version.

    The second version lists fewer classes, and the third has a mistake.
    """
    silence_vendors()
    from huggingface_hub import hf_hub_download

    write_resnet18(folder / "resnet18.onnx")
    (folder / "photos").mkdir()
    for name in PHOTOS:
        shutil.copyfile(str(files("skimage") / "data" / name), folder / "photos" / name)
    named = json.loads(Path(hf_hub_download(LABELS_FROM, "config.json")).read_bytes())["id2label"]
    names = [named[str(index)] for index in range(len(named))]
    (folder / "labels.txt").write_text("\n".join(names), "utf-8")
    specs = {}
    for version in ("1.0.0", "1.1.0", "1.2.0"):
        normalisation = _MISTAKE if version == "1.2.0" else _NORMALISATION
        top_k = 3 if version == "1.1.0" else 5
        specs[version] = folder / f"model-{version}.toml"
        specs[version].write_text(
            _SPEC.format(name=MODEL, version=version, normalisation=normalisation, top_k=top_k)
        )
    return specs
