"""A plugin adds an accelerator such as Hailo's: a format of its own, and no way to use a CPU."""

import sys

import msgspec

import edgefleet
from edgefleet.fleet_targets import choose_targets
from edgefleet_builder import build
from edgefleet_ota.known_answers import check_known_answers
from edgefleet_ota.release import read_release
from edgefleet_targets.probe import probe_adapter
from tests.builder import models
from tests.support.plugins import register_plugin

RUNTIME = """
import os
from dataclasses import replace
from edgefleet.plugins import RuntimeInfo, UnavailableError, load_adapter

def accelerators(root):
    return {"chip": os.environ.get("CHIP", "")}

def probe():
    return RuntimeInfo("4.20", {"npu": ("int8",)})

def open_model(request):
    if (request.processor, request.model.suffix) != ("npu", ".hef"):
        raise UnavailableError("It runs only its own files, on its own chip.")
    model = load_adapter("onnxruntime").open_model(replace(request, processor="cpu"))
    model.processor = "npu"
    return model
"""
BACKEND = """
import shutil
from dataclasses import replace
import chip
from edgefleet.plugins import LoadRequest, OnnxBackend, Simulated

class open_backend(OnnxBackend):
    def compile(self, built):
        compiled = shutil.copy(built.files[0], built.files[0].with_suffix(".hef"))
        request = LoadRequest(compiled, "npu")
        twin = Simulated.of(built, "its emulator", lambda: chip.open_model(request))
        return replace(built, files=(compiled,), stand_in=built.files[0], twin=twin)
"""
PROFILE = """
name = "chip"
description = "A plugin's accelerator."
rank = 70
runtime = "chip"
processor = "npu"
stand_in_runtime = "onnxruntime"
precisions = ["int8", "mixed"]
backend = "chip"
needs = { accelerator = "chip" }
"""


def test_it_is_built_found_chosen_and_run_with_a_cpu_behind_it(tmp_path, monkeypatch):
    for group, module, text in (("runtimes", "chip", RUNTIME), ("backends", "maker", BACKEND)):
        (folder := tmp_path / group).mkdir()
        (folder / f"{module}.py").write_text(text)
        register_plugin(folder, f"edgefleet.{group}", distribution=group, chip=module)
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setitem(sys.modules, module, None)
        del sys.modules[module]  # So that it is forgotten afterwards.
    (tmp_path / "runtimes/chip.toml").write_text(PROFILE)
    for name in ("PYTHONPATH", "EDGEFLEET_TARGETS"):
        monkeypatch.setenv(name, str(tmp_path / "runtimes"))
    (report,) = build(
        models.classifier_project(tmp_path), ["chip"], out := tmp_path / "o"
    ).artifacts
    assert (report.precision, report.method) == ("int8", "on its emulator")
    assert edgefleet.Pipeline.open(out).execution.runtime == "onnxruntime"

    monkeypatch.setenv("CHIP", "rev 2")
    found = msgspec.to_builtins(probe_adapter("chip"))
    device = {
        "hardware": {"architecture": "aarch64", "accelerators": found["accelerators"]},
        "runtimes": {"chip": found["runtime"], "onnxruntime": {"version": "1.32"}},
    }
    assert choose_targets([{"capabilities": device}], None) == ["chip"]
    artifact = read_release(out)["chip"]
    for on_cpu, used in ((False, ("chip", "npu")), (True, ("onnxruntime", "cpu"))):
        pipeline, execution = artifact.open(on_cpu=on_cpu)
        assert (execution.runtime, execution.processor) == used
        check_known_answers(artifact.manifest.known_answers, pipeline, out)
