"""Tells from a segmentation model's outputs which of them to read, and how."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from edgefleet_builder.source import Source
from edgefleet_builder.spec.pictures import image_layout
from edgefleet_builder.tasks import Size
from edgefleet_common.errors import ModelError
from edgefleet_targets.tensors import Tensors

Layout = Literal["nchw", "nhwc", "classes"]

COARSEST = 16  # Pixels of the input to a cell. A backbone's features are coarser still.
MARGIN = 0.02  # A quantised probability may be a little out.


def table_and_prototypes(outputs: Tensors) -> list[str]:
    """The names of an instance model's two outputs, or none. The shapes may have open sizes."""
    tables, maps = ([n for n, it in outputs.items() if it.ndim == rank] for rank in (3, 4))
    return [*tables, *maps] if len(tables) == len(maps) == 1 else []


def layouts_of(shape: Sequence[int], size: Size) -> list[Layout]:
    """Each order of axes in which an output is a map of the whole input."""

    def fits(high: int, wide: int) -> bool:
        cell = size[0] / max(high, 1)
        return high > 1 and 0.99 <= cell <= COARSEST and abs(size[1] / cell - wide) <= 1

    if len(shape) == 3:
        return ["nchw"] if fits(*shape[1:]) else []
    if len(shape) != 4:
        return []
    sides: dict[Layout, Sequence[int]] = {"nchw": shape[2:], "nhwc": shape[1:3]}
    return [name for name, it in sides.items() if fits(*it)]


def map_to_read(source: Source, outputs: Tensors, size: Size) -> str:
    """The first map of scores, or else of classes. One that only training uses comes last."""
    maps = [name for name, it in outputs.items() if layouts_of(it.shape, size)]
    if not maps:
        raise ModelError(
            f"None of {', '.join(map(str, source.outputs))} is a map of the picture, with scores "
            'or a class for each pixel. Correct the task, or use task = "tensor".'
        )
    return min(
        maps, key=lambda it: ("aux" in source.output_name(it), outputs[it].dtype.kind != "f")
    )


def layout_of(source: Source, seen: Sequence[NDArray[Any]], size: Size) -> Layout:
    """One value for each pixel is a class if it is always whole. Axes in doubt are the input's."""
    if not (found := layouts_of(seen[0].shape, size)):
        raise ModelError(
            f"Its first output, {list(seen[0].shape)}, is not a map of the picture. Name the right "
            'one under [output], as tensors = ["NAME"].'
        )
    own = image_layout(source.inputs[0])
    layout = own if own in found else found[0]
    assert layout is not None
    is_quantised = any(it.quantisation for it in source.outputs)
    is_whole = all((it == np.rint(it)).all() and it.min() >= 0 for it in seen)
    is_lone = channels(seen[0], layout).shape[-1] == 1
    return "classes" if is_lone and is_whole and not is_quantised else layout


def channels(output: NDArray[Any], layout: Layout) -> NDArray[Any]:
    """One sample's output with the classes' axis last."""
    if output.ndim == 3:
        return output[0, ..., None]
    return np.asarray(output[0].transpose(1, 2, 0) if layout == "nchw" else output[0])


def are_shares(maps: Sequence[NDArray[Any]]) -> bool:
    return all(it.min() >= -MARGIN and it.max() <= 1 + MARGIN for it in maps)


def add_up_to_one(maps: Sequence[NDArray[Any]]) -> bool:
    """Takes maps with the classes' axis last. Each quantised class may lose half a step."""
    return all(np.abs(it.sum(axis=-1) - 1).max() <= MARGIN + it.shape[-1] / 512 for it in maps)


def seems_a_picture(values: NDArray[Any]) -> bool:
    """Whether a map for noise is more likely a restored picture, or a depth, than classes."""
    count, low, high = values.shape[-1], float(values.min()), float(values.max())
    if count == 1:
        return low >= 0 and high > 1 + MARGIN and not (values == np.rint(values)).all()
    return count == 3 and not add_up_to_one([values]) and (max(-low, high) < 1.2 or high > 64)
