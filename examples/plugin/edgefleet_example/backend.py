"""Makes the runtime's files. OpenCV cannot describe a model's tensors, so a second file does."""

import shutil
from pathlib import Path
from typing import Any

import msgspec

from edgefleet.plugins import Backend, Built, Recipe, RefusedError


def open_backend(job: Any, target: Any) -> Backend:
    if job.source.format != "onnx":
        raise RefusedError("OpenCV needs an ONNX source.")
    return OpenCvBackend(job, target)


class OpenCvBackend(Backend):
    def write(self, recipe: Recipe, folder: Path) -> Built:
        spec, ports = self.job.reference.spec, folder / "model.ports"
        ports.write_bytes(msgspec.json.encode([spec.inputs, spec.outputs]))
        model = shutil.copyfile(self.job.source.path, folder / "model.onnx")
        return Built(self.target, (ports, model))
