"""Works out the pipeline of a model of plain tensors, and the batch of any model.

A model takes its samples one at a time, in a fixed batch, or with no batch axis.
"""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import msgspec

from edgefleet_builder.source import Source
from edgefleet_builder.spec import Spec
from edgefleet_builder.tasks import build_task
from edgefleet_common.errors import InputError
from edgefleet_targets.inputs.arrays import Arrays, to_inputs
from edgefleet_targets.pipeline import PipelineSpec
from edgefleet_targets.pipeline_spec import with_batch_of_one
from edgefleet_targets.tensors import TensorInfo, Tensors


def tensor_pipeline(spec: Spec, path: Path, source: Source, sample: Tensors | None) -> PipelineSpec:
    """Returns the pipeline. Open dimensions other than the batch take their sizes from a sample."""
    inputs = []
    for info in source.inputs:
        if -1 in info.shape[1:]:
            if sample is None:
                raise InputError(f"The input {info} has open sizes. Give [data] to settle them.")
            shape = (info.shape[0], *sample[info.name].shape[1:])
            info = msgspec.structs.replace(info, shape=shape)
        if sample and _is_one_sample(sample[info.name].shape, info, source.outputs):
            info = msgspec.structs.replace(info, shape=sample[info.name].shape)
        inputs.append(info)
    output = build_task(spec.task).output_spec(spec, path, source)
    batch = _batch_of_tensors(source, sample, is_raw=build_task(spec.task).is_raw)
    return PipelineSpec(
        task=spec.task, inputs=tuple(inputs), outputs=source.outputs, output=output, batch=batch
    )


def batch_of(info: TensorInfo, *, rank: int) -> int:
    """Returns the value of `PipelineSpec.batch`, for an input whose samples have `rank` axes."""
    return 0 if len(info.shape) == rank else max(1, info.shape[0])


def fit_sample(content: Arrays, inputs: tuple[TensorInfo, ...]) -> Tensors:
    """Fits a sample to the inputs: as a whole, or else as one row of their fixed batch."""
    try:
        return to_inputs(content, inputs)
    except InputError:
        if _shared_rows(inputs) > 1:
            with contextlib.suppress(InputError):
                return to_inputs(content, with_batch_of_one(inputs))
        raise


def _batch_of_tensors(source: Source, sample: Tensors | None, *, is_raw: bool) -> int:
    """Returns the fixed batch, or 1 if the first axis is not a batch.

    A sample shows which it is. Without one, a row of output for each row of input does.
    """
    rows = _shared_rows(source.inputs)
    if sample:
        return rows if all(value.shape[:1] == (1,) for value in sample.values()) else 1
    answers = source.outputs[0].shape
    return rows if not is_raw and len(answers) > 1 and answers[0] == rows else 1


def _is_one_sample(shape: tuple[int, ...], info: TensorInfo, outputs: Sequence[TensorInfo]) -> bool:
    """Whether an open first axis, such as time, gets one answer and so is not a batch."""
    return info.shape[:1] == (-1,) and shape[0] > 1 and outputs[0].shape[:1] != (-1,)


def _shared_rows(inputs: Sequence[TensorInfo]) -> int:
    sizes = {info.shape[0] if info.shape else 1 for info in inputs}
    return max(1, sizes.pop()) if len(sizes) == 1 else 1
