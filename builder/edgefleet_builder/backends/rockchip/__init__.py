"""The back end that compiles ONNX for a Rockchip NPU, and scores it on Rockchip's simulator.

The toolkit keeps the ranges of a model in Q/DQ form, and computes its float layers in FP16. So the
recipes are those of any ONNX target, and a CPU can run the file from which the NPU's was made.
"""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
import onnx

from edgefleet_builder.backends import Backend, Built, Recipe, Simulated
from edgefleet_builder.backends.onnx_runtime import OnnxBackend, require_onnx
from edgefleet_builder.backends.onnx_runtime.weights import graph_to_quantise
from edgefleet_builder.backends.rockchip import toolkit
from edgefleet_builder.backends.rockchip.restating import restate
from edgefleet_builder.errors import RefusedError
from edgefleet_builder.graph.portable import make_portable
from edgefleet_builder.job import Job
from edgefleet_common.errors import InputError
from edgefleet_targets.profiles import Target
from edgefleet_targets.runtimes.rknn import CHIPS, Signature, signature_file

COMPILED_FROM = "for_toolkit.onnx"
# A row of the compiler's table of layers: its kind and its processor.
_LAYER = re.compile(r"^D RKNN: \[\S+\] \d+ +(\S+) +\S+ +(NPU|CPU|GPU) ", re.MULTILINE)
_HEAVY = re.compile("conv(?!ert)|gemm|matmul|attention|lstm|gru", re.IGNORECASE)
_ENDS = ("InputOperator", "OutputOperator")


def open_backend(job: Job, target: Target) -> Backend:
    require_onnx(job)
    if not job.source.is_float:
        raise RefusedError("Only a float model can be compiled for RKNN. Give that as the source.")
    if others := [it for it in job.source.inputs if not it.dtype.startswith("float")]:
        raise RefusedError(f"This target takes only float inputs, unlike {others[0]}.")
    return RknnBackend(job, target)


class RknnBackend(OnnxBackend):
    def __init__(self, job: Job, target: Target) -> None:
        super().__init__(job, target)
        self._chip = str(target.needs.accelerator)  # So that no other chip is given the file.
        if self._chip not in (chips := sorted({*CHIPS.values()})):
            raise InputError(f"In {target.name}, needs.accelerator must be one of {chips}.")
        job.progress.say("preparing Rockchip's toolkit")
        self._python = toolkit.environment()

    def write(self, recipe: Recipe, folder: Path) -> Built:
        # The toolkit makes FP16 itself, from FP32.
        built = super().write(recipe if recipe.quantises else Recipe("fp32"), folder)
        source = graph_to_quantise(self.job, recipe.equalise).load()
        restate(model := onnx.load(built.files[0]), make_portable(source, self.target.limits))
        onnx.save(model, folder / COMPILED_FROM)
        return built if recipe.quantises else super().write(recipe, folder)

    def compile(self, built: Built) -> Built:
        self.job.progress.say("compiling with Rockchip's toolkit")
        plain, signature = built.files[0], self._signature(built)
        source, compiled = plain.with_name(COMPILED_FROM), plain.with_suffix(".rknn")
        notes = check_placement(toolkit.compile_model(self._python, source, self._chip, compiled))
        signature_file(compiled).write_bytes(msgspec.json.encode(signature))
        start = partial(toolkit.simulate, self._python, source, signature)
        simulated = Simulated.of(built, f"Rockchip's simulator ({toolkit.NAME})", start)
        files = compiled, signature_file(compiled)
        return replace(built, files=files, stand_in=plain, twin=simulated, notes=notes)

    def _signature(self, built: Built) -> Signature:
        """Runs the model once, as its file may leave the outputs' shapes open."""
        runtime = built.open(self.job)[0].runtime
        given = runtime.infer({it.name: np.zeros(it.shape, it.dtype) for it in runtime.inputs})
        outputs = (
            msgspec.structs.replace(it, shape=given[it.name].shape) for it in runtime.outputs
        )
        return Signature(self._chip, runtime.inputs, tuple(outputs))


def check_placement(log: str) -> tuple[str, ...]:
    """Checks that the NPU gets the work, and returns notes for the report.

    The compiler gives the CPU whatever the NPU cannot take, and the device then says nothing.
    """
    layers = [(kind, on) for kind, on in _LAYER.findall(log) if kind not in _ENDS]
    left = [kind for kind, on in layers if on != "NPU"]
    if len(left) == len(layers):
        raise RefusedError("Rockchip's compiler gives the NPU no part of the model.")
    if heavy := next(filter(_HEAVY.search, left), None):
        raise RefusedError(f"Rockchip's compiler leaves the model's {heavy} layers on the CPU.")
    kinds = ", ".join(sorted(set(left)))
    return (f"{len(left)} of {len(layers)} operators run on the CPU: {kinds}.",) if left else ()
