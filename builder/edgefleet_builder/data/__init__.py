"""Reads calibration and evaluation data, in each form in which people keep it."""

import contextlib
from pathlib import Path

from edgefleet_builder.data import (
    arrays,
    documents,
    field,
    folders,
    mask_files,
    sounds,
    texts,
    videos,
    voc,
    yolo,
)
from edgefleet_builder.data.files import check_count, sample_files
from edgefleet_builder.data.paths import choose_split
from edgefleet_builder.data.samples import Dataset
from edgefleet_builder.spec import Spec, locate
from edgefleet_builder.tasks import build_task
from edgefleet_common.errors import InputError


def read_dataset(
    spec: Spec, folder: Path, role: str, scratch: Path, *, text: bool = False, masks: bool = False
) -> Dataset | None:
    """Reads a data set in any form. `role` is calibration or evaluation.

    With `masks`, its labels may be mask images.
    """
    written = getattr(spec.data, role)
    if written is None:
        return None
    takes_pictures = spec.audio is None and not text
    if takes_pictures and (frames := videos.read_video(written, folder, role, scratch)):
        return frames
    path = locate(written, folder, f"the {role} data")
    if from_the_field := field.read_field(path, spec, role):
        return from_the_field
    truth = build_task(spec.task).truth or build_task(spec.task).reads_values
    if spec.audio is not None:
        return sounds.read_sounds(path, spec, folder, role, scratch)
    if text:
        return texts.read_texts(path, labelled=role == "evaluation" and bool(truth))

    def read(*, labelled: bool) -> Dataset:
        offset = spec.data.label_offset
        found = mask_files.read_masked(path, role, offset, labelled=labelled) if masks else None
        found = found or _read_form(spec, path, folder, role, scratch, labelled)
        if masks and labelled:
            found = mask_files.from_table(found, [folder], offset)
            mask_files.refuse_unmatched(found)
        return _checked(found, role, path)

    if role == "calibration" and not (spec.data.evaluation or spec.labels):
        with contextlib.suppress(InputError):  # Its annotations may name the model's classes.
            return read(labelled=truth == "boxes" or path.is_file())
    return read(labelled=role == "evaluation" and bool(truth))


def _checked(dataset: Dataset, role: str, path: Path) -> Dataset:
    if sounds.holds_sounds(dataset):
        raise InputError(f"{path} holds sound. Add [audio] to the spec, with its sample_rate.")
    if not dataset.samples:
        raise InputError(f"The {role} data, {path}, holds no pictures or arrays.")
    check_count(len(dataset.samples), path)
    return dataset


def _read_form(
    spec: Spec, path: Path, folder: Path, role: str, scratch: Path, labelled: bool
) -> Dataset:
    images = [locate(spec.data.images, folder, "the images")] if spec.data.images else []
    task = build_task(spec.task)
    wanted = task if labelled else None
    match "folder" if path.is_dir() else path.suffix.lower():
        case "folder":
            return folders.read_folder(path, role, task, labelled=labelled)
        case ".yaml" | ".yml":
            return yolo.read_yaml(path, role, labelled=labelled)
        case ".txt" if voc.is_split_list(path):
            root = images[0] if images else path.absolute().parents[2]
            inner, pictures = choose_split(root, sample_files(root), role, has_classes=False)
            return folders.read_split(path, inner, pictures, path, wanted)
        case ".txt" if task.truth == "boxes":
            return folders.read_split(path, path.parent, yolo.listed_pictures(path), None, wanted)
        case suffix if suffix in documents.SUFFIXES:
            roots = [*images, folder] if suffix in documents.TABLES else images
            return documents.read_listing(path, roots, role, labelled=labelled)
        case ".npz" | ".npy":
            return arrays.read_arrays(path, scratch / role, values=task.reads_values)
        case _:
            raise InputError(
                f"{path} is not a form of data that can be read. Use a folder, a video, or a .csv, "
                ".json, .jsonl, .xml, YOLO .yaml or .npz file. Unpack an archive first."
            )
