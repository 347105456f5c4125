"""How the user's samples look, so that a device can tell an input that is unlike them."""

import numpy as np

from edgefleet_builder.job import Job, prepare
from edgefleet_ota.comparison import FEWEST_SAMPLES

RARE = 0.01  # The share that is left out at each end.
MARGIN = 0.1  # Of each end's own value.
LEAST_MARGIN = 1.0  # In levels of 255, for a fixed camera whose pictures hardly differ.


def usual_looks(job: Job) -> tuple[tuple[float, float], ...]:
    """The range of each measure. Empty if the samples are too few, or have no such measures."""
    pipeline, samples = job.reference, job.search_samples if job.has_data else []
    if len(samples) < FEWEST_SAMPLES or not pipeline.input.looks(prepare(pipeline, samples[0])):
        return ()
    looks = np.array([pipeline.input.looks(prepare(pipeline, it)) for it in samples])
    ends = np.quantile(looks, [RARE, 1 - RARE], axis=0)
    ends += np.maximum(MARGIN * abs(ends), LEAST_MARGIN) * [[-1], [1]]
    if pipeline.input.looks_are_distances:
        ends[0] = 0
    return tuple((low, high) for low, high in ends.T.round(1).tolist())
