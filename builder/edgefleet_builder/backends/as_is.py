"""The back end that keeps the source's numbers: for the reference, or for a quantised source."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import onnx

from edgefleet_builder.backends import Backend, Built, Recipe
from edgefleet_builder.graph.portable import fix_inputs, load_with_weights, make_portable
from edgefleet_builder.job import Job
from edgefleet_builder.source import reference_target
from edgefleet_targets.profiles import Target


def open_backend(job: Job, target: Target) -> Backend:
    return AsIs(job, reference_target(job.source.format, target))


class AsIs(Backend):
    @property
    def precisions(self) -> Sequence[str]:
        return (self.job.source.contents.precision,)

    def write(self, recipe: Recipe, folder: Path) -> Built:
        source, limits = self.job.source, self.target.limits
        path = folder / f"model.{source.format}"
        contents = source.contents
        too_new = (contents.opset or 0) > (limits.opset or 99) or (contents.ir_version or 0) > (
            limits.ir_version or 99
        )
        too_open = limits.static_shapes and contents.open_inputs
        if too_new or too_open or contents.other_files:
            model = load_with_weights(source.path)
            fix_inputs(model, self.job.reference.spec, one_sample=limits.static_shapes)
            onnx.save(make_portable(model, limits), path)
        else:
            shutil.copyfile(source.path, path)
        return Built(self.target, (path,))
