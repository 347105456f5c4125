"""Looks at the data for a fixed camera, and keeps the evaluation data out of training."""

import numpy as np
from numpy.typing import NDArray

from edgefleet_builder.data.samples import Dataset, Sample
from edgefleet_builder.job import Job
from edgefleet_common.errors import InputError
from edgefleet_targets.likeness import duplicates, fingerprint
from edgefleet_targets.preprocess import Frame

MOST_SCENES = 8
MOST_LOOKED_AT = 400
MOST_TRAINED_ON = 20_000
SAME_CELL = 0.35  # In deviations of each picture's own cells.
SAME_BACKGROUND = 0.6  # Of the cells. The rest may be whatever passes by.
COVERED = 0.8  # Of the pictures.
LEAST_IN_A_SCENE = 4


def frame_of(job: Job, sample: Sample) -> Frame:
    try:
        frame: Frame = job.reference.input.decode(sample.read())
    except InputError as error:
        raise InputError(f"{sample.name}: {error}") from error
    return frame


def unseen_samples(job: Job, data: Dataset) -> list[Sample]:
    """The samples of which the evaluation data holds no copy, and no near copy."""
    track = job.progress.track
    judged = b"".join(
        fingerprint(frame_of(job, it))
        for it in track(job.evaluation.samples, "looking for duplicates")
    )
    return [
        it
        for it in track(data.shuffled()[:MOST_TRAINED_ON], "looking for duplicates")
        if not duplicates(fingerprint(frame_of(job, it)), judged).any()
    ]


def scenes_in(job: Job) -> int:
    """How many fixed views the evaluation data shows. 0 if its pictures are of all sorts."""
    samples = job.evaluation.shuffled()[:MOST_LOOKED_AT]
    prints = [np.frombuffer(fingerprint(frame_of(job, it)), np.uint8) for it in samples]
    return count_scenes(np.array(prints, np.float32)) or int(job.spec.shrink.one_scene)


def count_scenes(cells: NDArray[np.float32]) -> int:
    """Counts the backgrounds that cover most of the pictures, each given as a row of grey cells."""
    cells = cells - np.median(cells, axis=1, keepdims=True)
    cells /= cells.std(axis=1, keepdims=True) + 1e-6
    alike = np.array([(abs(cells - it) <= SAME_CELL).mean(axis=1) for it in cells])
    alike, left = alike >= SAME_BACKGROUND, np.ones(len(cells), bool)
    for count in range(1, MOST_SCENES + 1):
        scene = max(alike & left, key=np.count_nonzero)
        if scene.sum() < min(LEAST_IN_A_SCENE, len(cells)):
            break
        left &= ~scene
        if left.mean() <= 1 - COVERED:
            return count
    return 0
