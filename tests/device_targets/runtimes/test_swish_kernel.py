import shutil
from pathlib import Path

import edgefleet_targets
from tests.builder.environments import run

NATIVE = Path(edgefleet_targets.__file__).with_name("runtimes") / "native"
SOURCES = [NATIVE / "swish.c", Path(__file__).with_name("swish_check.c"), f"-I{NATIVE}"]
FLAGS = ["-std=c11", "-Wall", "-Wextra", "-Werror", "-ffinite-math-only", "-fno-trapping-math"]


def test_each_width_is_within_its_stated_error_under_sanitizers(require, tmp_path):
    sanitize = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    compiler = require(shutil.which("gcc"), "gcc")
    run(compiler, *FLAGS, *sanitize, *SOURCES, "-lm", "-o", tmp_path / "check")
    assert run(tmp_path / "check").strip() == "216 cases, 0 wrong"


def test_so_is_neon(require, tmp_path):
    compiler = require(shutil.which("aarch64-linux-gnu-gcc"), "gcc-aarch64-linux-gnu")
    qemu = require(shutil.which("qemu-aarch64"), "qemu-user")
    run(compiler, *FLAGS, "-O3", "-static", *SOURCES, "-lm", "-o", tmp_path / "check")
    assert run(qemu, tmp_path / "check").strip() == "216 cases, 0 wrong"
