"""The side environments that `.ci/builder-setup` installs, and caches that share them."""

import os
import subprocess
from pathlib import Path

import pytest

from edgefleet_builder.importing.frameworks import environment
from edgefleet_targets.profiles import builtin_targets

ROOT = Path(__file__).parents[2]
SIDE = ROOT / ".venv" / "side"
# The targets whose tools can be installed without accepting anybody's terms.
FREE_TARGETS = [name for name, it in builtin_targets().items() if it.backend != "rknn"]


def side(require, name):
    require((SIDE / name / "recipe").exists(), f"{name}, from .ci/builder-setup --slow")
    return SIDE / name


def framework(name):
    """The interpreter of an exporter's environment, which is installed if need be."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EDGEFLEET_CACHE", str(SIDE))
        return environment(name)


def new_cache(folder):
    """With no builds in it. An environment is installed once for all tests."""
    (SIDE / "environments").mkdir(parents=True, exist_ok=True)
    (folder / "environments").symlink_to(SIDE / "environments")
    return str(folder)


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def trained_on_shapes(kind):
    """The folder of Ultralytics' seg, pose or obb network with its data. Training takes minutes."""
    folder = Path(os.environ.get("EDGEFLEET_TEST_SHAPES", SIDE / "shapes"))
    if not (folder / kind / "model.onnx").exists():
        script = Path(__file__).with_name("ultralytics_shapes.py")
        run(framework("ultralytics"), "-I", script, folder, f"yolov8n-{kind}")
    return folder / kind
