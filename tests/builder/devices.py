"""Other machines on which to prove a release: an emulated ARM board, and one with old runtimes."""

import json
import shutil
from pathlib import Path

import numpy as np

from edgefleet_ota.release import read_release
from tests.builder.environments import run, side
from tests.support.checkout import DEVICE_PACKAGES

CHECK = Path(__file__).with_name("device_check.py")


def on_old_runtimes(require, release, targets):
    python = side(require, "old-runtimes") / "bin/python"
    roots = ":".join(str(it.parent) for it in DEVICE_PACKAGES)
    return json.loads(run(python, CHECK, release, *targets, env={"PYTHONPATH": roots}))


def on_emulated_arm(require, release, targets, scratch):
    python, environment = arm_python(require, scratch)
    return json.loads(run(*python, CHECK, release, *targets, env=environment))


def arm_python(require, scratch):
    """The command and variables that start an aarch64 Python, with a device's packages."""
    root, qemu = side(require, "arm64"), require(shutil.which("qemu-aarch64"), "qemu-user")
    compiler = require(shutil.which("aarch64-linux-gnu-gcc"), "gcc-aarch64-linux-gnu")
    for package in DEVICE_PACKAGES:
        shutil.copytree(package, scratch / package.name, ignore=shutil.ignore_patterns("*.so"))
    python = (root / "usr/bin/python3").resolve()
    flags = ["-O1", "-ffp-contract=off", "-shared", "-fPIC", f"-I{root}/usr/include/{python.name}"]
    flags += ["-idirafter", root / "usr/include"]
    for native in (
        scratch / "edgefleet_targets" / it for it in ("preprocess", "runtimes", "tasks")
    ):
        run(compiler, *flags, *native.glob("native/*.c"), "-o", native / "_native.so")
    environment = {"PYTHONHOME": f"{root}/usr", "PYTHONPATH": f"{scratch}:{root}/wheels"}
    return [qemu, "-cpu", "cortex-a72", "-L", str(root), str(python)], environment


def error_against_this_machine(release, target, result):
    """How far that machine's raw output is from the one that was scored here."""
    artifact = read_release(release)[target]
    pipeline, _ = artifact.open(on_cpu=True)
    sample = (release / artifact.manifest.known_answers.cases[0].file).read_bytes()
    here = next(iter(pipeline.outputs(pipeline.prepare(sample)).values())).ravel()
    return np.linalg.norm(here - result["output"]) / np.linalg.norm(here)
