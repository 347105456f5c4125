"""The data as each model of a program sees it: after the Python steps, as tiles, or as crops.

Each model is calibrated, checked and scored on that, and not on what callers send.
"""

import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.random import RandomState
from PIL import Image

from edgefleet_builder.data.samples import Dataset, Sample
from edgefleet_builder.data.shapes import Window as Shares
from edgefleet_builder.data.truths import Truths
from edgefleet_builder.job import Job
from edgefleet_builder.metrics import Observation
from edgefleet_builder.metrics.boxes import SIDE
from edgefleet_common.errors import InputError, ModelError
from edgefleet_targets.inputs.arrays import Arrays
from edgefleet_targets.inputs.text import encode_text
from edgefleet_targets.preprocess.frames import Frame, crop_frame
from edgefleet_targets.preprocess.preprocessor import to_rgb
from edgefleet_targets.programs import MAIN, TILE, Item, Program, StepSpec, read_options
from edgefleet_targets.programs.crop import CropOptions
from edgefleet_targets.programs.tile import TileOptions, Window

WANTED_TILES, LEAST_TILES_OF_A_PICTURE = 200, 2
WANTED_CROPS, MOST_CROPS_OF_A_PICTURE = 400, 8
MOSTLY_VISIBLE = 0.6  # With less of an object in a tile, to find or to miss it does not count.


def as_main_sees_it(job: Job, steps: Sequence[StepSpec], code: Mapping[str, ModuleType]) -> Job:
    job = replace(job, progress=job.progress.within(MAIN))
    before = [it for it in steps if it.is_before]
    tiles = next((read_options(it, TileOptions) for it in steps if it.kind == TILE), None)
    if not (job.has_data and (before or tiles)):
        return job
    views = _Views(job, Program({MAIN: job.reference}, before, code), tiles)
    evaluation, truths = views.of(job.evaluation, job.truths)
    calibration = job.calibration and (
        evaluation if job.calibration is job.evaluation else views.of(job.calibration, Truths())[0]
    )
    return replace(job, calibration=calibration, evaluation=evaluation, truths=truths)


def write_crops(job: Job, data: Dataset, earlier: Program, step: StepSpec) -> Path | None:
    """Writes what a step would crop from the data into a new folder. None if there is nothing."""
    options, folder, count = read_options(step, CropOptions), job.new_folder(), 0
    for sample in job.progress.track(data.shuffled(), f"cropping for {step.part}"):
        item = _after(earlier, sample)
        for _, box in list(options.chosen(item.predictions))[:MOST_CROPS_OF_A_PICTURE]:
            picture = Image.fromarray(to_rgb(crop_frame(item.decoded, box)))
            picture.save(folder / f"crop-{count:03}.png", compress_level=1)
            count += 1
        if count >= WANTED_CROPS:
            break
    return folder if count else None


def _after(program: Program, sample: Sample) -> Item:
    try:
        item = program.read(sample.read())
        if program.steps:
            program.answer(item)
    except (InputError, ModelError) as error:
        raise InputError(f"{sample.name}: {error}") from error
    return item


class _Views:
    """Its samples are made again at each reading, so that they take no room."""

    def __init__(self, job: Job, before: Program, tiles: TileOptions | None) -> None:
        self._job, self._before, self._tiles = job, before, tiles

    def of(self, data: Dataset, truths: Truths) -> tuple[Dataset, Truths]:
        if self._tiles is None:
            changed = [replace(it, read=partial(self._read, it)) for it in data.samples]
            return replace(data, samples=changed), truths
        each = max(LEAST_TILES_OF_A_PICTURE, WANTED_TILES // len(data.samples))
        samples, boxes, shapes = [], [], []
        for at, sample in enumerate(self._job.progress.track(data.samples, "cutting tiles")):
            true = truths.boxes[at] if truths.boxes else np.zeros((0, 6))
            tiles = list(self._tiles_of(sample, true, int(data.digests[at][:8], 16)))
            for window, part, rows in sorted(tiles, key=lambda it: not len(it[2]))[:each]:
                name = f"{sample.name}#{','.join(map(str, window))}"
                samples.append(replace(sample, name=name, read=partial(self._read, sample, window)))
                boxes.append(rows[:, :6])
                if truths.shapes:
                    shapes.append([truths.shapes[at][int(it)].within(part) for it in rows[:, 6]])
        truths = replace(truths, boxes=truths.boxes and boxes, shapes=truths.shapes and shapes)
        return replace(data, samples=samples), truths

    def _tiles_of(
        self, sample: Sample, true: Observation, seed: int
    ) -> Iterator[tuple[Window, Shares, Observation]]:
        """Yields the tiles in an order that depends only on the picture, with their true boxes."""
        image, (height, width) = self._job.reference.spec.image, self._decoded(sample)[:2]
        assert image is not None
        assert self._tiles is not None
        windows = self._tiles.windows(image.size, height, width)
        for at in RandomState(seed).permutation(len(windows)):
            limits = np.array(windows[at]) * SIDE / (width, height, width, height)
            yield windows[at], tuple((limits / SIDE).tolist()), _within(true, limits)

    def _decoded(self, sample: Sample) -> Any:
        if self._before.steps:
            return _after(self._before, sample).decoded
        try:
            return self._before.main.input.decode(sample.read())
        except InputError as error:
            raise InputError(f"{sample.name}: {error}") from error

    def _read(self, sample: Sample, window: Window | None = None) -> Arrays:
        decoded = self._decoded(sample)
        if not isinstance(decoded, Frame):
            arrays: Arrays = encode_text(decoded) if isinstance(decoded, str) else decoded
            return arrays
        picture = Image.fromarray(to_rgb(crop_frame(decoded, window) if window else decoded))
        picture.save(file := io.BytesIO(), "BMP")
        return file.getvalue()


def _within(true: Observation, limits: Observation) -> Observation:
    """The true boxes as a tile shows them, each followed by its row's number in `true`.

    One that is mostly outside is marked as a crowd.
    """
    low, high = np.tile(limits[:2], 2), np.tile(limits[2:], 2)
    cut = true[:, :4].clip(low, high)
    shown, whole = (np.prod(it[:, 2:4] - it[:, :2], axis=1) for it in (cut, true))
    is_crowd = (true[:, 4] > 0) | (shown < MOSTLY_VISIBLE * whole)
    rows = np.column_stack(
        [(cut - low) * SIDE / (high - low), is_crowd, true[:, 5], np.arange(len(true))]
    )
    visible: Observation = rows[shown > 0].astype(np.float32)
    return visible
