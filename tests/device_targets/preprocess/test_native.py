"""The C code under sanitizers, and the NEON kernels on an emulated ARM processor."""

import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import edgefleet_targets
from edgefleet_targets.preprocess import available_kernels

HERE = Path(__file__).parent
PACKAGE = Path(edgefleet_targets.__file__).parent
NATIVE = PACKAGE / "preprocess/native"
KERNELS = sorted(set(NATIVE.glob("*.c")) - {NATIVE / "binding.c"})
STRICT = ["-std=c11", "-Wall", "-Wextra", "-Werror", f"-I{NATIVE}"]
SANITIZE = ["-O1", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def checked_kernels(output):
    return tuple(re.findall(r"^(\w+): [1-9]\d+ cases agree$", output, re.MULTILINE))


@pytest.fixture
def asan(require):
    require(shutil.which("gcc"), "gcc")
    library = run("gcc", "-print-file-name=libasan.so").strip()
    require(Path(library).is_file(), "gcc's sanitizer libraries")
    return library


@pytest.mark.usefixtures("asan")
def test_kernels_agree_under_sanitizers(tmp_path):
    run("gcc", *STRICT, *SANITIZE, *KERNELS, HERE / "kernel_check.c", "-o", tmp_path / "check")
    assert checked_kernels(run(tmp_path / "check")) == available_kernels()


@pytest.mark.slow
def test_python_tests_pass_with_a_sanitized_extension(asan, tmp_path):
    copy = tmp_path / "edgefleet_targets"
    shutil.copytree(PACKAGE, copy, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    extension, headers = copy / "preprocess/_native.so", f"-I{sysconfig.get_path('include')}"
    for folder in (copy / "preprocess", copy / "tasks"):
        flags = [*STRICT, *SANITIZE, headers, "-shared", "-fPIC"]
        run("gcc", *flags, *folder.glob("native/*.c"), "-o", folder / "_native.so")
    script = (
        "import sys, pytest; from edgefleet_targets.preprocess import _native;"
        "print(_native.__file__); sys.exit(pytest.main(sys.argv[1:]))"
    )
    tests = [HERE / "test_preprocessor.py", HERE / "test_binding.py"]
    tests.append(HERE.parent / "tasks/test_segmentation.py")
    output = run(
        *(sys.executable, "-c", script, "-q", "-s", "-p", "no:cacheprovider", *tests),
        cwd=tmp_path,
        env=os.environ
        | {"LD_PRELOAD": asan, "ASAN_OPTIONS": "detect_leaks=0", "PYTHONMALLOC": "malloc"},
    )
    assert str(extension) in output


def test_neon_kernels_agree_under_emulation(require, tmp_path):
    compiler = require(shutil.which("aarch64-linux-gnu-gcc"), "gcc-aarch64-linux-gnu")
    qemu = require(shutil.which("qemu-aarch64"), "qemu-user")
    check = tmp_path / "check"
    run(compiler, *STRICT, "-O3", "-static", *KERNELS, HERE / "kernel_check.c", "-o", check)
    assert checked_kernels(run(qemu, "-cpu", "cortex-a53", check)) == ("neon", "scalar")


if platform.machine() == "x86_64":

    def test_a_processor_without_avx2_gets_the_scalar_kernels(require, tmp_path):
        qemu = require(shutil.which("qemu-x86_64"), "qemu-user")
        run("gcc", *STRICT, "-O3", *KERNELS, HERE / "kernel_check.c", "-o", tmp_path / "check")
        assert checked_kernels(run(qemu, "-cpu", "Nehalem", tmp_path / "check")) == ("scalar",)
