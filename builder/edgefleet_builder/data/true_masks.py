"""Turns annotations into masks of a picture's size."""

from functools import lru_cache

import numpy as np

from edgefleet_builder.data.shapes import WHOLE, Shape
from edgefleet_builder.data.truths import Truths
from edgefleet_targets.tasks import Mask, masks
from edgefleet_targets.tasks.masks import Size
from edgefleet_targets.tasks.segmentation.runs import NO_CLASS, ClassRuns


@lru_cache(maxsize=4096)  # Each artifact and each other setting is scored on the same ones.
def true_mask(shape: Shape, size: Size) -> Mask:
    """Polygons are filled as COCO's own tools fill them."""
    from faster_coco_eval.core import mask as coco

    height, width = size
    if runs := shape.runs:
        window = None if runs.window == WHOLE else np.multiply(runs.window, runs.size[::-1] * 2)
        return masks.resized(runs.mask(), size, None if window is None else window.tolist())
    if not shape.polygons:
        return masks.encode(np.zeros(0, np.int64), size)
    flat = [(np.clip(it, -8, 9) * (width, height)).ravel().tolist() for it in shape.polygons]
    return Mask(size, coco.merge(coco.frPyObjects(flat, height, width))["counts"].decode())


def true_classes(truths: Truths, sample: int, size: Size) -> ClassRuns:
    """Each pixel's class. The smaller of two annotations lies on top, and a crowd has NO_CLASS.

    Pixels that none covers are the background or, if the model has none, have NO_CLASS too.
    """
    assert truths.boxes is not None
    assert truths.shapes is not None
    rows, found = truths.boxes[sample], [true_mask(it, size) for it in truths.shapes[sample]]
    rest = NO_CLASS if truths.background is None else truths.background
    starts = np.unique(np.concatenate([[0], *map(masks.edges_of, found)]))
    classes = np.full(len(starts), rest)
    for at in sorted(range(len(found)), key=lambda it: -masks.area(found[it])):
        is_crowd, number = rows[at, 4:6].tolist()
        covered = masks.covers(masks.edges_of(found[at]), starts)
        classes[covered] = NO_CLASS if is_crowd else max(int(number), NO_CLASS)
    return ClassRuns.of(starts, classes, size)
