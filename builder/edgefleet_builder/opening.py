"""Reads a spec with its model and data, and checks them against each other."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from edgefleet_builder.data import read_dataset
from edgefleet_builder.data.classes import class_names, label_count, with_named_ids
from edgefleet_builder.data.readings import read_rows
from edgefleet_builder.data.samples import Dataset
from edgefleet_builder.data.truths import Truths, read_truths
from edgefleet_builder.importing import import_source
from edgefleet_builder.job import Job, prepare
from edgefleet_builder.known_answers.synthetic import synthetic_dataset
from edgefleet_builder.progress import Progress
from edgefleet_builder.source import Source
from edgefleet_builder.spec import UNSET, Spec, read_spec
from edgefleet_builder.spec.pictures import (
    image_layout,
    picture_pipeline,
    size_in_spec,
)
from edgefleet_builder.spec.rows import rows_pipeline, settle_rows
from edgefleet_builder.spec.sound import sound_pipeline
from edgefleet_builder.spec.tensors import fit_sample, tensor_pipeline
from edgefleet_builder.spec.text import find_tokenizer, text_pipeline
from edgefleet_builder.tasks import BUILD_TASKS, build_task
from edgefleet_common.errors import InputError, ModelError
from edgefleet_common.toml import suggestion
from edgefleet_targets.pipeline import Pipeline, PipelineSpec
from edgefleet_targets.tensors import Tensors

CHECKED_SAMPLES = 16
MOST_CHECKED_SAMPLES = 64
SAMPLES_WITHOUT_DATA = 32


def open_job(path: Path, scratch: Path, progress: Progress, *, allow_pickle: bool = False) -> Job:
    return open_spec(read_spec(path), path, scratch, progress, allow_pickle=allow_pickle)


def open_spec(
    spec: Spec, path: Path, scratch: Path, progress: Progress, *, allow_pickle: bool
) -> Job:
    """Opens the spec's own model, and not its steps."""
    _require_settings(spec, path)
    size, raw = size_in_spec(spec, path), build_task(spec.task).is_raw
    source = import_source(
        spec.source, path.parent, progress, size=size, allow_pickle=allow_pickle, raw=raw
    )
    return make_job(spec, path, source, scratch, progress)


def _require_settings(spec: Spec, path: Path) -> None:
    if unset := [key for key, value in (spec.audio or {}).items() if value == UNSET]:
        raise InputError(
            f"{path} leaves {', '.join(unset)} under [audio] unset, because the model does not say "
            f'how it was trained. Replace each "{UNSET}" with what its training code has.'
        )
    if unset := [key for key, value in (spec.input or {}).items() if value == UNSET]:
        raise InputError(
            f"{path} leaves {', '.join(unset)} under [input] unset, because the model does not say "
            f'how it was trained. Replace each "{UNSET}", or let `edgefleet init MODEL --data '
            "PATH` write a spec by trying the usual settings on your samples."
        )


def make_job(spec: Spec, path: Path, source: Source, scratch: Path, progress: Progress) -> Job:
    """Makes the job for a spec and its opened source. Its paths start from the folder of `path`."""
    task, folder = build_task(spec.task), path.parent
    progress.say("reading the model and the data")
    if not task.can_read(source):
        raise _other_task(source)
    tokenizer = find_tokenizer(spec, folder, source)
    masks = task.takes_mask_images(spec, source)
    rows = None
    if not (tokenizer or task.needs_pictures) and spec.input is None and spec.audio is None:
        spec, rows = settle_rows(spec, path, source)
    elif spec.rows is not None:
        raise InputError(f"{path} has [rows], but its model takes pictures, sound or text.")
    calibration, evaluation = (
        read_rows(spec, rows, folder, role, scratch)
        if rows
        else read_dataset(spec, folder, role, scratch, text=bool(tokenizer), masks=masks)
        for role in ("calibration", "evaluation")
    )
    has_truths, evaluation = evaluation and task.truth, evaluation or calibration
    if spec.audio is not None:
        pipeline = sound_pipeline(spec, path, source)
    elif rows:
        pipeline = rows_pipeline(spec, path, source, rows, calibration or evaluation)
    elif tokenizer:
        pipeline = text_pipeline(spec, path, source, tokenizer)
    else:
        pipeline = _pipeline_spec(spec, path, source, evaluation)
    evaluation = evaluation or synthetic_dataset(pipeline, SAMPLES_WITHOUT_DATA, tokenizer)
    trial = Pipeline(pipeline, (), source.runtime, tokenizer)
    ordered = _order_outputs(spec, trial, source, evaluation, label_count(spec, folder, source))
    trial = Pipeline(ordered, (), source.runtime, tokenizer)
    pipeline, classes = _settle_outputs(spec, trial, source, evaluation)
    _check_longest_text(trial, evaluation)
    settled = Pipeline(pipeline, (), source.runtime, tokenizer)
    labels = class_names(spec, folder, source, evaluation, classes, settled)
    labels = labels or task.usual_labels(pipeline.output, classes)
    truths = Truths()
    if has_truths:
        evaluation = with_named_ids(evaluation, spec, folder)
        evaluation = replace(evaluation, used_shape=task.true_shape(pipeline.output))
    output, evaluation = task.fit_to_labels(pipeline.output, evaluation, labels)
    pipeline = msgspec.structs.replace(pipeline, output=output)
    if has_truths:
        multi_label = pipeline.output.multi_label
        truths = read_truths(evaluation, spec, labels, classes, multi_label=multi_label)
    reference = Pipeline(pipeline, labels, source.runtime, tokenizer)
    given = (labels, tokenizer, calibration, evaluation, truths)
    return task.fitted(Job(spec, source, reference, *given, scratch, progress))


def _other_task(source: Source) -> InputError:
    problem = f"{source.origin.location} is a model for {source.undecodable_task}"
    for name in BUILD_TASKS.names():
        if source.ultralytics_task in build_task(name).ultralytics_tasks:
            return InputError(f'{problem}. Set task = "{name}".')
    return InputError(
        f"{problem}, which Edgefleet cannot decode. Export a YOLO detection model, or use "
        'task = "tensor" for its raw outputs.'
    )


def _pipeline_spec(spec: Spec, path: Path, source: Source, data: Dataset | None) -> PipelineSpec:
    task = build_task(spec.task)
    seems_visual = not task.is_raw and image_layout(source.inputs[0]) is not None
    pictures = data.holds_pictures if data else seems_visual
    if pictures or spec.input is not None or task.needs_pictures:
        return picture_pipeline(spec, path, source)
    try:
        sample = fit_sample(data.samples[0].read(), source.inputs) if data else None
    except InputError as error:
        raise InputError(f"{data.path if data else path}: {error}") from error
    return tensor_pipeline(spec, path, source, sample)


def _order_outputs(
    spec: Spec, trial: Pipeline, source: Source, data: Dataset, labels: int
) -> PipelineSpec:
    """Puts the outputs to read first, because every agent reads outputs by their position."""
    outputs, names = {info.name: info for info in source.outputs}, spec.output.tensors
    task = build_task(spec.task)
    if unknown := [name for name in names if name not in outputs]:
        raise InputError(
            f"The model has no output {unknown[0]!r}. {suggestion(unknown[0], outputs)}"
        )
    seen = _sample_outputs(trial, data, MOST_CHECKED_SAMPLES)
    try:
        first = names or task.outputs_to_read(source, trial.spec, seen, labels)
    except ModelError as error:
        raise InputError(f"{source.origin.location} does not suit the spec. {error}") from error
    ordered = {name: outputs[name] for name in first} | outputs
    kept = tuple(ordered.values())[
        : task.outputs_kept(trial.spec.output, len(first)) if first else None
    ]
    return msgspec.structs.replace(trial.spec, outputs=kept)


def _sample_outputs(trial: Pipeline, data: Dataset, count: int) -> Iterator[Tensors]:
    """Yields outputs from all over the data, whose first samples may be alike or show nothing."""
    for sample in data.samples[:: -(-len(data.samples) // count)]:
        yield trial.outputs(prepare(trial, sample).one_window())


def _settle_outputs(
    spec: Spec, trial: Pipeline, source: Source, data: Dataset
) -> tuple[PipelineSpec, int | None]:
    try:
        seen = list(_sample_outputs(trial, data, CHECKED_SAMPLES))
        output, classes = build_task(spec.task).resolve_output(spec, source, trial, seen)
    except ModelError as error:
        raise InputError(f"{source.origin.location} does not suit the spec. {error}") from error
    return msgspec.structs.replace(trial.spec, output=output), classes


def _check_longest_text(trial: Pipeline, data: Dataset) -> None:
    """Checks that the model takes `max_length` tokens.

    On a device, a failure on a caller's long text would count against the release.
    """
    if not (text := trial.spec.text):
        return
    given = prepare(trial, data.samples[0])
    longest = {
        name: np.resize(value.ravel()[: given.tokens], (1, text.max_length))
        for name, value in given.tensors.items()
    }
    try:
        trial.outputs(trial.input.adopt(longest))
    except ModelError as error:
        raise InputError(
            f"The model fails on {text.max_length} tokens. Under [text], set max_length to the "
            "number of positions that it was trained with."
        ) from error
