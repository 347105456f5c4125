"""Recordings: a folder of them, perhaps by class, or a table that names them."""

from pathlib import Path

from edgefleet_builder.data import arrays, documents, folders
from edgefleet_builder.data.files import ARRAYS, SOUNDS, check_count, sample_files
from edgefleet_builder.data.paths import choose_split
from edgefleet_builder.data.samples import Dataset
from edgefleet_builder.spec import Spec, locate
from edgefleet_builder.tasks import build_task
from edgefleet_common.errors import InputError

SOUND_FOLDERS = ("audio", "clips", "wav", "wavs", "recordings")  # Beside a table, or one above.


def read_sounds(path: Path, spec: Spec, folder: Path, role: str, scratch: Path) -> Dataset:
    task = build_task(spec.task)
    labelled = role == "evaluation" and bool(task.truth)
    if path.is_dir():
        inner, files = choose_split(path, sample_files(path, SOUNDS), role, has_classes=True)
        data = folders.read_split(path, inner, files, None, task if labelled else None)
    elif path.suffix.lower() in ARRAYS:
        data = arrays.read_arrays(path, scratch / role)
    elif path.suffix.lower() in documents.SUFFIXES:
        roots = [locate(spec.data.images, folder, "the sounds")] if spec.data.images else []
        near = [it / name for it in path.absolute().parents[:2] for name in SOUND_FOLDERS]
        roots += [path.parent, folder, *filter(Path.is_dir, near)]
        data = documents.read_listing(path, roots, role, labelled=labelled)
    else:
        raise InputError(f"{path} is no folder of sounds, and no table of them. Name one.")
    if not data.samples:
        raise InputError(f"The {role} data, {path}, holds no {', '.join(SOUNDS[:4])} or like file.")
    check_count(len(data.samples), path)
    return data


def holds_sounds(data: Dataset) -> bool:
    """Whether data that was read as pictures or arrays is sound."""
    if data.samples:
        return data.samples[0].name.lower().endswith(SOUNDS)
    return data.path.is_dir() and bool(sample_files(data.path, SOUNDS))
