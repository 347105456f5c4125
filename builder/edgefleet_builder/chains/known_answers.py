"""Chooses the known answers of a whole program, with their tolerances.

Each model's own known answers tie it to its source. These show that a device joins the models as
the builder did, so they are the built program's own answers, on inputs where those are steady.
"""

import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
from numpy.random import RandomState
from PIL import Image

from edgefleet_builder.errors import RefusedError
from edgefleet_builder.job import Job, prepare
from edgefleet_builder.known_answers.cases import MAX_BOXES, shorten_answer
from edgefleet_builder.known_answers.pictures import smallest_file
from edgefleet_builder.known_answers.synthetic import input_generator, seeds_for
from edgefleet_builder.known_answers.tolerances import (
    CASE_SLACK,
    DISTURBED_LEVELS,
    MAX_TOLERANCE,
    MEAN_SLACK,
    NEAR,
    WIDE_FACTOR,
)
from edgefleet_common.errors import InputError, ModelError
from edgefleet_targets.programs import MODEL, TILE, Program, StepSpec, read_options
from edgefleet_targets.programs.answers import shortened
from edgefleet_targets.programs.tile import TileOptions
from edgefleet_targets.tasks import Predictions

CASES, FURTHER_INPUTS = 4, 8
LONGEST_SIDE = 1920


@dataclass(frozen=True)
class ProgramCases:
    cases: list[tuple[bytes, Predictions]]
    max_distance: float
    max_mean_distance: float
    idle_steps: list[StepSpec]  # Without one of these, a device would still pass.


def choose_program_cases(
    job: Job, program: Program, inputs: Sequence[bytes], *, on_cpu: bool
) -> ProgramCases:
    """`inputs` are those of the main model's known answers."""
    job.progress.say("choosing the program's known answers")
    tried = _tried(job, program, _candidates(job, program, inputs))
    distance = program.metrics.distance

    def flaws(case: tuple[bytes, Predictions]) -> tuple[bool, bool, bool, float]:
        answer, unsteady = case[1], _disturbed_distance(program, case, seed=0)
        return distance(answer, []) < 0.99, unsteady > NEAR, len(answer) > MAX_BOXES, unsteady

    cases = sorted(tried, key=flaws)[:CASES]
    # Other noise than chose them, or the limits would be too tight.
    runs = [[_disturbed_distance(program, it, seed=seed) for it in cases] for seed in (1, 2, 3)]
    mean_limit = min(WIDE_FACTOR * max(map(fmean, runs)) + 2 * MEAN_SLACK[on_cpu], MAX_TOLERANCE)
    case_limit = min(WIDE_FACTOR * max(map(max, runs)) + 2 * CASE_SLACK, MAX_TOLERANCE)

    def passes(other: Program) -> bool:
        seen = [_distance(other, answer, content) for content, answer in cases]
        return fmean(seen) <= mean_limit and max(seen) <= case_limit

    steps = [it for it in program.steps if it.kind != MODEL]
    idle = [it for it in steps if passes(_without(program, it))]
    return ProgramCases(cases, round(case_limit, 3), round(mean_limit, 3), idle)


def _candidates(job: Job, program: Program, inputs: Sequence[bytes]) -> list[bytes]:
    """A tiled program gets four pictures side by side, so that it has tiles to merge."""
    generate = input_generator(job.reference.spec, job.tokenizer, {})
    tiles = next((read_options(it, TileOptions) for it in program.steps if it.kind == TILE), None)
    if not (tiles and (image := job.reference.spec.image)):
        return [
            *inputs,
            *(generate(seeds_for(n)) for n in range(FURTHER_INPUTS * bool(program.code))),
        ]
    high, wide = (min(it, LONGEST_SIDE) for it in tiles.tile_size(image.size))
    down, across = (int(it * (1 - tiles.overlap)) for it in (high, wide))
    mosaics = []
    for first in range(len(inputs)):
        mosaic = Image.new("RGB", (across + wide, down + high))
        for n, corner in enumerate([(across, down), (0, down), (across, 0), (0, 0)]):
            mosaic.paste(_picture(inputs[(first + n) % len(inputs)]).resize((wide, high)), corner)
        mosaics.append(smallest_file(mosaic))
    return mosaics


def _tried(job: Job, program: Program, inputs: Sequence[bytes]) -> list[tuple[bytes, Predictions]]:
    errors: list[Exception] = []

    def answered(contents: Sequence[bytes]) -> Iterator[tuple[bytes, Predictions]]:
        for content in dict.fromkeys(contents):
            try:
                yield content, shorten_answer(shortened(program.answer_known(content)))
            except (InputError, ModelError) as error:
                errors.append(error)

    if found := list(answered(inputs)):
        return found
    if geometry := prepare(job.reference, job.evaluation.samples[0]).geometry:
        size = geometry.x.source, geometry.y.source  # A step may take only the camera's size.
        found = list(answered([smallest_file(_picture(it).resize(size)) for it in inputs]))
    if not found:
        raise RefusedError(f"The program fails on every input tried as a known answer. {errors[0]}")
    return found


def _disturbed_distance(program: Program, case: tuple[bytes, Predictions], *, seed: int) -> float:
    """How far the noise of another processor may move an answer."""
    given: Any = case[0]
    if program.main.spec.image:
        pixels = np.asarray(_picture(given))
        noise = np.rint(RandomState(seed).normal(0, DISTURBED_LEVELS, pixels.shape))
        given = (pixels + noise).clip(0, 255).astype(np.uint8)
    return _distance(program, case[1], given)


def _distance(program: Program, expected: Predictions, given: Any) -> float:
    with suppress(InputError, ModelError):
        return program.metrics.distance(expected, program.answer_known(given))
    return 1.0


def _without(program: Program, step: StepSpec) -> Program:
    instead = [StepSpec(MODEL)] * (step.kind == TILE)
    steps = [each for it in program.steps for each in (instead if it is step else [it])]
    return Program(program.parts, steps, program.code)


def _picture(content: bytes) -> Image.Image:
    return Image.open(io.BytesIO(content)).convert("RGB")
