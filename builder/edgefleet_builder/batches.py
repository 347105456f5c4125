"""Tells how a model takes its samples: one at a time, in a fixed batch, or with no batch axis."""

import contextlib
from collections.abc import Sequence

from edgefleet_builder.source import Source
from edgefleet_common.errors import InputError
from edgefleet_targets.inputs.arrays import Arrays, to_inputs
from edgefleet_targets.pipeline_spec import with_batch_of_one
from edgefleet_targets.tensors import TensorInfo, Tensors

LEAST_SIDE = 16


def batch_of(info: TensorInfo, *, rank: int) -> int:
    """As `PipelineSpec.batch`, for an input whose samples have `rank` axes."""
    return 0 if len(info.shape) == rank else max(1, info.shape[0])


def is_picture_without_batch(shape: tuple[int, ...]) -> bool:
    """Of a shape with three axes. A batch of readings from a sensor often has a 3 in it too."""
    first, middle, last = shape
    if first == 3:
        return min(middle, last) >= LEAST_SIDE or middle == last == -1
    return last == 3 and min(first, middle) >= LEAST_SIDE and middle <= 2 * first


def fit_sample(content: Arrays, inputs: tuple[TensorInfo, ...]) -> Tensors:
    """A sample of plain tensors fills the inputs whole, or else one row of their fixed batch."""
    try:
        return to_inputs(content, inputs)
    except InputError:
        if _shared_rows(inputs) > 1:
            with contextlib.suppress(InputError):
                return to_inputs(content, with_batch_of_one(inputs))
        raise


def batch_of_tensors(source: Source, sample: Tensors | None, *, is_raw: bool) -> int:
    """A sample shows whether the first axis is a batch. Without one, rows of answers do."""
    rows = _shared_rows(source.inputs)
    if sample:
        return rows if all(value.shape[:1] == (1,) for value in sample.values()) else 1
    answers = source.outputs[0].shape
    return rows if not is_raw and len(answers) > 1 and answers[0] == rows else 1


def is_one_sample(shape: tuple[int, ...], info: TensorInfo, outputs: Sequence[TensorInfo]) -> bool:
    """Whether rows along an open first axis, such as time, get one answer and so are no batch."""
    return info.shape[:1] == (-1,) and shape[0] > 1 and outputs[0].shape[:1] != (-1,)


def _shared_rows(inputs: Sequence[TensorInfo]) -> int:
    sizes = {info.shape[0] if info.shape else 1 for info in inputs}
    return max(1, sizes.pop()) if len(sizes) == 1 else 1
