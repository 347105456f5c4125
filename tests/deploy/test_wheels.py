"""Wheels for both processors. cibuildwheel needs an engine, so this takes its steps by hand."""

import os
import sys
from pathlib import Path

import pytest

from edgefleet import pack_agent
from tests.builder.environments import side
from tests.deploy.files import extras_of
from tests.support.checkout import PROJECT, copy_checkout
from tests.support.processes import call

CHECK = Path(__file__).with_name("wheel_check.py")
PROCESSORS = ("x86_64", "aarch64")
PIP = [sys.executable, "-m", "pip"]


def test_cibuildwheel_would_build_for_both_processors(tool):
    listed = call(
        [tool("cibuildwheel"), "--print-build-identifiers", "--platform=linux"], cwd=PROJECT
    )
    assert set(listed.stdout.split()) == {
        f"{python}-manylinux_{processor}"
        for python in ("cp310", "cp311", "cp312", "cp313", "cp314")
        for processor in PROCESSORS
    }


@pytest.mark.slow
@pytest.mark.parametrize("version", ["3.10", "3.13"])
def test_a_wheel_installs_with_no_compiler_and_packs_as_a_release(tool, tmp_path, version):
    wheel = _build(tool, tmp_path, python := tool(f"python{version}"), "x86_64")
    (manifest,) = pack_agent([wheel], tmp_path / "release")
    assert manifest.platform == f"cp{version.replace('.', '')}-x86-64"

    call([python, "-m", "venv", "--without-pip", tmp_path / "device"])
    programs = tmp_path / "device/bin"
    bare = {"env": {"PATH": str(programs)}, "cwd": tmp_path / "device"}
    install = ["install", "--no-compile", "--only-binary=:all:", f"{wheel}[onnxruntime]"]
    call(PIP, "--python", programs / "python", *install, **bare)
    assert call([programs / "python", CHECK], **bare).stdout.startswith("x86_64")
    assert "x86-cpu" in call([programs / "edgefleet-agent", "probe"], **bare).stdout


@pytest.mark.slow
def test_a_cross_compiled_wheel_runs_under_emulation(require, tool, tmp_path):
    root, compiler = side(require, "arm64"), tool("aarch64-linux-gnu-gcc")
    python = (root / "usr/bin/python3").resolve()
    cross = {
        "CC": f"{compiler} -I{root}/usr/include/{python.name} -idirafter {root}/usr/include",
        "LDSHARED": f"{compiler} -shared",
        "_PYTHON_HOST_PLATFORM": "linux-aarch64",
        "SETUPTOOLS_EXT_SUFFIX": ".so",  # Or it would be named for this processor.
    }
    wheel = _build(tool, tmp_path, sys.executable, "aarch64", cross)
    install = ["install", "--no-deps", "--platform=manylinux2014_aarch64", wheel]
    call(PIP, *install, "--target", tmp_path / "device")
    emulated = [tool("qemu-aarch64"), "-cpu", "cortex-a72", "-L", root, python]
    env = {"PYTHONHOME": f"{root}/usr", "PYTHONPATH": f"{tmp_path}/device:{root}/wheels"}
    assert call(emulated, CHECK, env=env).stdout.startswith("aarch64")


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["agent", "server", "builder"])
def test_each_stage_has_wheels_at_its_pins_on_arm64(tool, stage):
    pinned = _resolve(tool, "3.11", "aarch64-manylinux_2_36", extras_of(stage), "constraints.txt")
    pins = (PROJECT / "constraints.txt").read_text().lower().replace("_", "-").replace(".", "-")
    assert {it.replace(".", "-") for it in pinned} <= set(pins.split())


@pytest.mark.slow
@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize("python", ["3.10", "3.14"])
def test_all_that_a_device_needs_has_wheels(tool, python, processor):
    """glibc 2.35 is JetPack 6's."""
    assert _resolve(tool, python, f"{processor}-manylinux_2_35", "onnxruntime,litert,camera")


def _build(tool, folder, python, processor, env=None):
    """Auditwheel gives it the tag of the oldest glibc that has all that it needs."""
    source = copy_checkout(folder / "source")
    call([tool("uv"), "build", "--python", python, "--out-dir", folder / "built", source], env=env)
    (built,) = folder.glob("built/*.whl")
    path = f"{Path(tool('patchelf')).parent}:{os.environ['PATH']}"
    call([tool("auditwheel"), "repair", "--wheel-dir", folder, built], env={"PATH": path})
    (wheel,) = folder.glob("*.whl")
    assert f"manylinux2014_{processor}" in wheel.name
    return wheel


def _resolve(tool, python, platform, extras, constraints=None):
    command = [tool("uv"), "pip", "compile", "--only-binary=:all:", "--no-header", "--no-annotate"]
    command += [
        "--python",
        sys.executable,
        "--python-version",
        python,
        "--python-platform",
        platform,
    ]
    command += [f"--constraints={constraints}"] if constraints else []
    return call(command, f"--extra={extras}", "pyproject.toml", cwd=PROJECT).stdout.split()
