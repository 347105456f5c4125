"""ResNet-18 and photos, for the benchmarks that need a real model."""

import os
import shutil
import sys
from pathlib import Path

import edgefleet
from edgefleet.demo.resnet18 import write_resnet18
from edgefleet_ota.release import RESERVE_FOLDER

_SPEC = """
name = "resnet18"
version = "{version}"
source = "{version}.onnx"
task = "classification"
[input]
resize = "crop"
crop_fraction = 0.875
mean = [0.485, 0.456, 0.406]
std = [0.229, 0.224, 0.225]
[data]
calibration = "{version}-photos"
[budget]
min_agreement = 0.5  # Accuracy is not what these benchmarks measure.
"""


def photos():
    folder = os.environ.get("EDGEFLEET_TEST_DATA")
    if not folder:
        sys.exit("This benchmark needs EDGEFLEET_TEST_DATA. See docs/development.md.")
    return Path(folder).resolve() / "photos"


def build_release(folder, version, targets, *, first_photo=0, previous=None, reserve=False):
    """From `VERSION.onnx` in the folder, which is by default the pretrained model.

    Without its reserve, a device has nothing to time beside what is being measured.
    """
    if not (folder / f"{version}.onnx").exists():
        write_resnet18(folder / f"{version}.onnx")
    (folder / f"{version}-photos").mkdir()
    for photo in sorted(photos().glob("calibration/*"))[first_photo:][:32]:
        (folder / f"{version}-photos" / photo.name).symlink_to(photo)
    (spec := folder / f"{version}.toml").write_text(_SPEC.format(version=version))
    if not edgefleet.build(spec, targets, folder / version, previous=previous).passed:
        sys.exit(f"The build of {version} was refused.")
    if not reserve:
        shutil.rmtree(folder / version / RESERVE_FOLDER, ignore_errors=True)
    return folder / version
