"""Builds a spec that has steps. Each model is built as a lone one is, and then all as a program."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from edgefleet_builder.data.samples import Sample
from edgefleet_builder.job import Job, prepare
from edgefleet_common.errors import InputError, ModelError
from edgefleet_targets.preprocess import Geometry
from edgefleet_targets.programs import Program
from edgefleet_targets.tasks import Predictions


@dataclass(frozen=True)
class Chain:
    """A spec with all its models. One without steps is a chain of one."""

    whole: Job  # With the data as callers would send it.
    models: Mapping[str, Job]  # By part, each with the data as that model sees it.
    program: Program  # Of the source models.
    code: Mapping[str, Path] = field(default_factory=dict)
    # By part: whole pictures, with true boxes that have that part's classes.
    labelled_parts: Mapping[str, Job] = field(default_factory=dict)


def answer_sample(program: Program, sample: Sample) -> tuple[Predictions, Geometry | None]:
    if not program.steps:
        given = prepare(program.main, sample)
        return program.main.answer(given), given.geometry
    try:
        geometry = (item := program.read(sample.read())).prepared.geometry
        return program.answer(item), geometry
    except InputError as error:
        raise InputError(f"{sample.name}: {error}") from error
    except ModelError as error:
        raise ModelError(f"The program fails on {sample.name}. {error}") from error
