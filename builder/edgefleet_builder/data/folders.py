"""Reads a folder: chooses its split, and finds the annotations that belong to its pictures.

Annotations that are found are read or refused, never passed over.
"""

import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from edgefleet_builder.data import documents, table, voc, yolo
from edgefleet_builder.data.files import is_sample, sample_files
from edgefleet_builder.data.paths import (
    PICTURE_FOLDERS,
    UPLOAD_PREFIX,
    best_split,
    choose_split,
    split_of,
)
from edgefleet_builder.data.samples import Dataset, file_sample
from edgefleet_builder.data.unread import refuse_unread_files
from edgefleet_builder.tasks import BuildTask
from edgefleet_common.errors import InputError
from edgefleet_common.text_files import MAX_TEXT_MB

OTHER_FACTS = re.compile(  # Files that name pictures, and do not label them.
    r"credits?|attributions?|licen[cs]es?|readme.*|.*(sums|checksum|md5|sha\d+)", re.IGNORECASE
)
WORD = re.compile(r"""[^\s"'/\\,;|<>=?]+""")


def read_folder(folder: Path, role: str, task: BuildTask, *, labelled: bool) -> Dataset:
    has_classes = task.truth != "boxes"
    inner, pictures = choose_split(folder, sample_files(folder), role, has_classes=has_classes)
    split = voc.split_list(inner, role) if _is_picture_folder(inner) else None
    listed = best_split((it.stem for it in folder.glob("*.txt")), role)
    if listed and not (has_classes or split or _split_name(folder, inner)):  # As Darknet has it.
        pictures = yolo.listed_pictures(folder / f"{listed}.txt")
    return read_split(folder, inner, pictures, split, task if labelled else None)


def read_split(
    path: Path, inner: Path, pictures: list[Path], split: Path | None, task: BuildTask | None
) -> Dataset:
    """Reads one split. `inner` holds the pictures, and `split` is VOC's list of those to use.

    Without a task, no labels are looked for.
    """
    pictures = voc.listed_pictures(split, pictures) if split else pictures
    plain = Dataset(path, [file_sample(picture) for picture in pictures])
    if task is None or not pictures:
        return plain
    if task.truth == "boxes":
        found = _from_own_files(path, pictures) or _from_listing(path, inner, pictures, task)
    else:
        if split and (listed := voc.read_classes(path, split, pictures)):
            return listed
        by_folder = _class_folders(path, inner, pictures)
        if by_folder and by_folder.folders == "classes":
            return _overruling_listing(by_folder, inner, pictures) or by_folder
        found = _from_listing(path, inner, pictures, task)
        if task.is_raw:  # Boxes and masks say nothing of outputs whose meaning is not known.
            return found if found and any(it.label for it in found.samples) else by_folder or plain
        found = found or by_folder or _from_own_files(path, pictures)
    if found is None:
        refuse_unread_files(path, pictures, _split_name(path, inner))
    return found or plain


def _split_name(path: Path, inner: Path) -> str | None:
    return next(filter(split_of, (inner.name, *inner.parts[len(path.parts) :])), None)


def _class_folders(path: Path, inner: Path, pictures: Sequence[Path]) -> Dataset | None:
    names = {it: it.relative_to(inner).parts[0] for it in pictures if it.parent != inner}
    if len(set(names.values())) < 2:
        return None
    is_sure = inner == path or split_of(inner.name)  # Or else they may be days, or cameras.
    if loose := [it for it in pictures if it not in names]:
        if not is_sure or any(_listings(path, inner, pictures)):
            return None
        raise InputError(f"{loose[0]} lies outside the class folders. Move it into one, or away.")
    samples = [file_sample(it, name) for it, name in names.items()]
    return Dataset(path, samples, folders="classes" if is_sure else "perhaps classes")


def _overruling_listing(by_folder: Dataset, inner: Path, pictures: list[Path]) -> Dataset | None:
    """Finds a file of labels that shows that the folders are not classes."""
    folders = {sample.name: sample.label for sample in by_folder.samples}
    for file in _listings(by_folder.path, inner, pictures):
        is_table = file.suffix.lower() in documents.TABLES
        if is_table and not table.heads_labels(file):  # Such as credits.
            continue
        try:
            found = _restricted(file, inner, pictures)
        except InputError:
            if is_table or "annot" in file.name.lower():
                raise
            continue
        pairs = {(folders[it.name], it.label) for it in found.samples if it.label}
        if any(len(set(side)) < len(pairs) for side in zip(*pairs, strict=True)):
            return found
    return None


def _from_own_files(path: Path, pictures: Sequence[Path]) -> Dataset | None:
    return yolo.read_pictures(path, pictures) or voc.read_pictures(path, pictures)


def _from_listing(path: Path, inner: Path, pictures: list[Path], task: BuildTask) -> Dataset | None:
    files = list(_listings(path, inner, pictures))
    splits = {file: next(filter(split_of, re.split(r"[\W_]", file.stem)), "") for file in files}
    chosen = _split_name(path, inner) or best_split(splits.values(), "evaluation")
    if chosen:
        files = [it for it in files if split_of(splits[it]) == split_of(chosen)] or files
    files = [it for it in files if it.name.startswith(task.coco_files)] or files
    found = [it for file in files if (it := _restricted(file, inner, pictures)).labelled]
    if len(found) > 1:
        raise InputError(
            f"Both {found[0].path} and {found[1].path} label the pictures in {inner}. "
            "Name the right one as `evaluation`."
        )
    return next(iter(found), None)


def _restricted(file: Path, inner: Path, pictures: Sequence[Path]) -> Dataset:
    """Keeps what a file says of these pictures. It may cover other splits too."""
    try:
        data = documents.read_listing(file, [inner], "evaluation", labelled=True)
    except InputError as error:
        raise InputError(f"{error} If that file holds no labels, move it away.") from error
    names = {os.path.realpath(picture): str(picture) for picture in pictures}
    known = ((it, names.get(os.path.realpath(it.name))) for it in data.samples)
    return replace(data, samples=[replace(it, name=name) for it, name in known if name])


def _listings(path: Path, inner: Path, pictures: Sequence[Path]) -> Iterator[Path]:
    """Finds the files, in the folder or just above a folder of pictures, that name any of them."""
    names = {_last_word(it.name) for it in pictures}
    stems, own = {it.stem for it in pictures}, split_of(_split_name(path, inner) or "")
    for file in _nearby(path):
        folders = file.parent.parts[len(path.parts) :]
        is_of_another = own and any(split_of(it) not in (None, own) for it in folders)
        if is_of_another or file.stem in stems or OTHER_FACTS.fullmatch(file.stem):
            continue
        if _mentions(file, names, stems):
            yield file


def _nearby(folder: Path) -> list[Path]:
    files, place = sample_files(folder, documents.SUFFIXES), folder.absolute()
    roots = [it.parent for it in (place, place.parent) if it.name.lower() in PICTURE_FOLDERS]
    places = [*roots, *(it / "annotations" for it in roots)]
    places += [place.parent / "annotations"] if split_of(place.name) else []
    outer = (file for it in places if it.is_dir() for file in sorted(it.iterdir()))
    return files + [it for it in outer if it.suffix.lower() in documents.SUFFIXES and it.is_file()]


def _mentions(file: Path, names: set[str], stems: set[str]) -> bool:
    try:
        with file.open("rb") as opened:
            text = opened.read(MAX_TEXT_MB * 2**20).replace(b"\0", b"").decode(errors="replace")
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from error
    seen = set()
    is_table = file.suffix.lower() in (".csv", ".tsv")
    for match in WORD.finditer(text):
        if is_sample(match[0]) and _last_word(unquote(match[0])) in names:
            return True
        if is_table and match[0] in stems:
            seen.add(match[0])
    return 2 * len(seen) > len(stems)  # A table that leaves out the suffixes.


def _last_word(name: str) -> str:
    """Returns the end of a file's name that is the same in JSON, which escapes all but ASCII."""
    return UPLOAD_PREFIX.sub("", WORD.findall(json.dumps(name))[-1])


def _is_picture_folder(folder: Path) -> bool:
    return any(
        part.lower() in PICTURE_FOLDERS for part in folder.absolute().parts[-voc.MAX_DEPTH :]
    )
