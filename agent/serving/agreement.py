"""How far two releases agree on one input. No I/O."""

from collections.abc import Sequence

import numpy as np

from device_targets.pipeline import Pipeline
from device_targets.tasks import Prediction
from device_targets.tasks.boxes import match
from device_targets.tasks.detection import likeness

LEAST_OVERLAP = 0.5


def agreement(
    pipeline: Pipeline, old: Sequence[Prediction], new: Sequence[Prediction]
) -> float | None:
    """From 0 to 1, or None where neither found anything, which is no evidence."""
    if not old or not new:
        return 0.0 if old or new else None
    if pipeline.spec.task == "classification":
        # Either, because a release may rename its classes or put them in another order.
        return float(old[0].index == new[0].index or old[0].label == new[0].label)
    if pipeline.spec.task == "detection":
        a, b = (
            np.array([(*(it.box or (0,) * 4), it.score, it.index) for it in boxes], np.float64)
            for boxes in (old, new)
        )
        return 2 * len(list(match(likeness(a, b), LEAST_OVERLAP))) / (len(old) + len(new))
    return 1 - pipeline.task.distance(old, new)
