"""Writes a first spec for a model, from what the model shows of itself and from sample data.

What neither shows is written as UNSET, which a build refuses.
"""

import contextlib
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, count
from pathlib import Path
from typing import Any

import jinja2
import msgspec

from edgefleet_builder.importing import find_source, import_source
from edgefleet_builder.importing.remote import is_remote
from edgefleet_builder.job import Job
from edgefleet_builder.opening import make_job
from edgefleet_builder.progress import Progress, Step
from edgefleet_builder.source import Source
from edgefleet_builder.spec import UNSET, Data, Output, Spec, locate
from edgefleet_builder.spec.pictures import image_layout, image_size
from edgefleet_builder.spec.rows_draft import holds_quantities, is_classical, rows_keys
from edgefleet_builder.spec.setting_search import choose_settings
from edgefleet_builder.spec.sound_draft import SoundDraft, draft_sound, first_trial, try_settings
from edgefleet_builder.spec.text import takes_tokens
from edgefleet_builder.tasks import Draft, build_task, recognise_task
from edgefleet_common.errors import InputError
from edgefleet_common.units import as_toml
from edgefleet_targets.chat.spec import GENERATION
from edgefleet_targets.speech.spec import TRANSCRIPTION
from edgefleet_targets.tasks import TASKS

UNKNOWN_SIDE = 224
PICTURE_KEYS = (
    "size", "resize", "crop_fraction", "anchor", "pad", "filter", "color", "range", "mean", "std",
)  # fmt: skip


@dataclass(frozen=True)
class DraftResult:
    task: str
    unset: tuple[str, ...]  # Keys of `[input]` or `[audio]` that the user must fill in.


def write_draft(
    model: str | Path,
    path: Path,
    *,
    data: Path | None = None,
    labels: Path | None = None,
    allow_pickle: bool = False,
    progress: Callable[[Step], None] | None = None,
) -> DraftResult:
    """Writes a first spec to `path`.

    The model's own labels are written beside it, unless `labels` names a file.
    """
    if path.exists():
        raise InputError(f"{path} already exists. Name another file with --out.")
    written, reporter = str(model), Progress(progress)
    model_file = find_source(written, Path(), reporter)
    named = {"name": _name(written), "source": _source(written, path)}
    if model_file.is_transcriber:
        from edgefleet_builder.transcription.draft import render_transcriber

        _write(path, render_transcriber(_template("transcriber"), model_file, named, data, path))
        return DraftResult(TRANSCRIPTION, ())
    if model_file.is_language_model:
        from edgefleet_builder.generation.draft import render_draft

        _write(path, render_draft(_template("generator"), model_file, named, data, path, reporter))
        return DraftResult(GENERATION, ())
    source = import_source(written, Path(), reporter, allow_pickle=allow_pickle)
    sound = draft_sound(source, data)
    size = None if sound.keys else _picture_size(source)
    name = recognise_task(source, size)
    if (
        data
        and not (size or sound.keys)
        and name == "classification"
        and holds_quantities(data, source)
    ):
        name = "regression"
    task = build_task(name)
    draft = task.draft(source, size)
    picture = _known_picture_keys(source, size, draft) if size else {}
    spec = Spec(
        name=_name(written),
        version="1.0.0",
        source=_source(written, path),
        task=name,
        labels=str(locate(str(labels), Path(), "the labels")) if labels else None,
        output=msgspec.convert({key: value for key, value, _ in draft.output}, Output),
    )
    rows = None
    if data and sound.keys:
        spec, sound = _with_sounds(spec, source, data, sound, reporter)
    elif data and not picture:
        with _trial_job(spec, source, data, reporter) as job:
            labelled = str(data) if job.metric.labelled else None
            found = Data(str(data), labelled, target=job.spec.data.target)
            spec, rows = msgspec.structs.replace(spec, data=found), job.reference.spec.rows
    elif data:
        spec, picture, draft = _with_data(spec, source, data, picture, draft, reporter)
    has_classes = TASKS.find(name).has_classes
    own_labels = source.config.labels if has_classes and not labels else []
    listed = "".join(f"{label}\n" for label in own_labels)
    labels = _unused_labels_path(path, spec.name, listed) if own_labels else labels
    text = _template("draft").render(
        source=source,
        spec=spec,
        task=task,
        draft=draft,
        has_classes=has_classes,
        labels=labels and os.path.relpath(labels, path.parent),
        data=data and os.path.relpath(data, path.parent),
        picture={key: picture[key] for key in PICTURE_KEYS if key in picture},
        sound=sound,
        rows=rows_keys(rows),
        may_take_rows=not (picture or sound.keys) and (task.reads_values or is_classical(source)),
        takes_text=takes_tokens(source) and not task.is_raw,
        tasks=TASKS.names(),
        unset=UNSET,
    )
    if labels and own_labels and not labels.exists():
        _write(labels, listed)
    _write(path, text)
    keys = {key: picture.get(key) for key in PICTURE_KEYS} | sound.keys
    return DraftResult(name, tuple(key for key, value in keys.items() if value == UNSET))


def _source(written: str, spec: Path) -> str:
    return written if is_remote(written) else os.path.relpath(written, spec.parent)


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Use --out.") from error


def _unused_labels_path(spec: Path, name: str, labels: str) -> Path:
    """Finds a path for the labels. An existing file may hold those of an earlier model."""
    suffixes = chain([""], (f"-{number}" for number in count(2)))
    files = (spec.with_name(f"{name}-labels{suffix}.txt") for suffix in suffixes)
    return next(it for it in files if not it.exists() or _contains(it, labels))


def _contains(file: Path, text: str) -> bool:
    with contextlib.suppress(OSError, UnicodeDecodeError):
        return file.read_text("utf-8") == text
    return False


def _template(name: str) -> jinja2.Template:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters["toml"] = as_toml
    return templates.get_template(f"{name}.toml.j2")


def _name(written: str) -> str:
    if is_remote(written):
        parts = re.split(r"/+|@", written)
        stem = parts[2] if written.lower().startswith("hf") else parts[1]
    else:
        path = Path(os.path.abspath(written))  # noqa: PTH100 - A link keeps its own name.
        stem = path.name if path.is_dir() else path.stem
    return re.sub(r"[^A-Za-z0-9._+-]+", "-", stem).strip("._+-")[:64] or "model"


def _picture_size(source: Source) -> tuple[int, int] | None:
    """Returns the size of the model's picture, or None if it takes none.

    One channel with very unequal sides is a spectrogram.
    """
    layout = image_layout(source.inputs[0]) if len(source.inputs) == 1 else None
    if layout is None:
        return None
    channels, *size = image_size(source.inputs[0], layout)
    if min(size) < 0:
        size = source.stated_size or [UNKNOWN_SIDE] * 2
    elif channels == 1 and max(size) > 2 * min(size):
        return None
    return size[0], size[1]


def _known_picture_keys(source: Source, size: tuple[int, int], draft: Draft) -> dict[str, Any]:
    info = source.inputs[0]
    layout = image_layout(info)
    assert layout is not None
    channels, *sides = image_size(info, layout)
    picture = {"resize": UNSET, "color": UNSET, "range": UNSET} | draft.picture
    picture.pop("size", None)
    if min(sides) < 0 or (source.checkpoint and source.config.detr_softmax is not None):
        picture["size"] = size if source.stated_size else UNSET
    if channels == 1:
        picture["color"] = "gray"
    if info.dtype in ("uint8", "int8") and not source.config.has_scaling:
        del picture["range"]  # It takes the pixels as they are.
    return picture


@contextlib.contextmanager
def _trial_job(spec: Spec, source: Source, data: Path, progress: Progress) -> Iterator[Job]:
    trial = msgspec.structs.replace(spec, data=Data(calibration=str(data), evaluation=str(data)))
    with tempfile.TemporaryDirectory(prefix="edgefleet-") as scratch:
        try:
            job = make_job(trial, Path("the spec"), source, Path(scratch), progress)
        except InputError as error:
            advice = "`init` takes class names as --labels, and without --data it tries nothing."
            raise InputError(f"{error} No spec was written: {advice}") from error
        yield job


def _with_sounds(
    spec: Spec, source: Source, data: Path, sound: SoundDraft, progress: Progress
) -> tuple[Spec, SoundDraft]:
    trial = msgspec.structs.replace(spec, audio=first_trial(sound, source))
    with _trial_job(trial, source, data, progress) as job:
        found = Data(str(data), str(data) if job.metric.labelled else None)
        return msgspec.structs.replace(spec, data=found), try_settings(sound, job)


def _with_data(
    spec: Spec,
    source: Source,
    data: Path,
    picture: dict[str, Any],
    draft: Draft,
    progress: Progress,
) -> tuple[Spec, dict[str, Any], Draft]:
    known = {key: value for key, value in picture.items() if value != UNSET}
    if picture.get("size") == UNSET:
        known["size"] = [UNKNOWN_SIDE] * 2
    trial = msgspec.structs.replace(spec, input=known)
    with _trial_job(trial, source, data, progress) as job:
        found = Data(str(data), str(data) if job.metric.labelled else None)
        if not source.config.has_scaling:
            evidence = choose_settings(job, {key for key in picture if picture[key] == UNSET})
            picture, draft = picture | evidence.keys, replace(draft, evidence=evidence.summary)
            found = msgspec.structs.replace(found, label_offset=evidence.label_offset)
    return msgspec.structs.replace(spec, data=found), picture, draft
