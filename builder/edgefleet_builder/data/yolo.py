"""YOLO data: pictures, each with a text file of its boxes, and perhaps a `data.yaml`."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from edgefleet_builder.data.files import read_document, sample_files
from edgefleet_builder.data.keypoint_names import names_by_class
from edgefleet_builder.data.labels import read_labels
from edgefleet_builder.data.paths import (
    PICTURE_FOLDERS,
    AnnotationFinder,
    FileFinder,
    best_split,
    split_of,
)
from edgefleet_builder.data.samples import Dataset, file_sample
from edgefleet_builder.data.unread import refuse_unread_files
from edgefleet_builder.data.yolo_lines import evident_keypoints, read_boxes, stated_keypoints
from edgefleet_common.errors import InputError
from edgefleet_common.text_files import read_text

USUAL_NAME_FILES = ("data.yaml", "dataset.yaml", "classes.txt", "obj.names")
NAME_FILES = (*USUAL_NAME_FILES, "data.yml", "classes.names", "_darknet.labels", "notes.json")
YAML = (".yaml", ".yml")


def read_pictures(path: Path, pictures: Sequence[Path]) -> Dataset | None:
    """Reads pictures with their text files, or gives None if none has one."""
    files = _label_files(pictures)
    if (first := next(filter(None, files), None)) is None:
        return None
    listing = _names_file(first, path)
    data = _dataset(path, pictures, files, read_labels(listing) if listing else [], listing)
    return data if listing and _is_digested(listing, path) else replace(data, digested_names={})


def read_yaml(path: Path, role: str, *, labelled: bool) -> Dataset:
    document = read_document(path)
    table = document if isinstance(document, dict) else {}
    split = best_split([str(key) for key in table if table[key]], role)
    if split is None:
        raise InputError(f"{path} has no `train` or `val` entry that says where pictures are.")
    entries = table[split]
    roots = [path.parent / str(table.get("path") or ""), path.parent]
    listed = entries if isinstance(entries, list) else [entries]
    places, pictures = [_find_split(str(entry), roots, path) for entry in listed], []
    for place in places:
        pictures += sample_files(place) if place.is_dir() else listed_pictures(place)
    if not labelled:
        return Dataset(path, [file_sample(picture) for picture in pictures])
    names = read_labels(path) if "names" in table else []
    if not any(files := _label_files(pictures)):
        for place in filter(Path.is_dir, places):
            refuse_unread_files(place, pictures, split)
    return _dataset(path, pictures, files, names, path)


def _find_split(entry: str, roots: Sequence[Path], path: Path) -> Path:
    written = entry.replace("\\", "/")
    # Roboflow writes ../valid/images for a folder that lies beside the file.
    for place in (root / name for root in roots for name in (written, written.removeprefix("../"))):
        if place.exists():
            return place
    raise InputError(f"{path} names {entry!r}, which is not in {roots[0]}.")


def listed_pictures(path: Path) -> list[Path]:
    lines, finder = enumerate(read_text(path).splitlines(), 1), FileFinder([path.parent])
    return [finder.find(name.strip(), f"{path}, line {n}") for n, name in lines if name.strip()]


def _names_file(label_file: Path, given: Path) -> Path | None:
    """Finds the file of class names, from the root above the folders for labels and splits."""
    places = [label_file.parent]
    for place in label_file.parents:
        is_inner = place.name.lower() in ("labels", "images") or best_split(
            [place.name], "evaluation"
        )
        if not is_inner and given.absolute() not in place.parents:
            break
        places.append(place.parent)
    places = [given, *places] if given.is_dir() else [given.parent, *places]
    files = (place / name for place in places for name in NAME_FILES)
    if usual := next((file for file in files if file.is_file() and _lists_names(file)), None):
        return usual
    for place in places:
        named = (it for it in sorted(place.glob("[!.]*")) if it.suffix in (*YAML, ".names"))
        if others := [it for it in named if it.is_file() and _lists_data_names(it)]:
            if len({tuple(read_labels(it)) for it in others}) > 1:
                raise InputError(
                    f"{' and '.join(map(str, others))} list different classes for {given}. "
                    "Name the right one as `evaluation`, or move the others away."
                )
            return others[0]
    return None


def _lists_names(file: Path) -> bool:
    if file.suffix not in YAML:
        return True
    document = read_document(file)
    return not isinstance(document, dict) or "names" in document or not _has_splits(document)


def _lists_data_names(file: Path) -> bool:
    """Whether a YAML file lists a data set's classes.

    A project's folder holds other YAML files too.
    """
    if file.suffix not in YAML:
        return True
    with contextlib.suppress(InputError):
        document = read_document(file)
        return isinstance(document, dict) and "names" in document and _has_splits(document)
    return False


def _has_splits(document: dict[object, object]) -> bool:
    return any(split_of(str(key)) for key in document)


def _is_digested(listing: Path, given: Path) -> bool:
    """Whether a file of names counts in the data set's digest.

    Stored releases know a data set by a digest that covers only the names in these places.
    """
    folder = (given if given.is_dir() else given.parent).absolute()
    root = next((it.parent for it in (folder, folder.parent) if it.name == "images"), folder)
    places = (folder, root, root / "labels")
    return listing.name in USUAL_NAME_FILES and listing.absolute().parent in places


def _dataset(
    path: Path,
    pictures: Sequence[Path],
    files: Sequence[Path | None],
    names: Sequence[str],
    listing: Path | None,
) -> Dataset:
    """Builds the data set.

    A picture without a text file shows nothing. If none has one, there are no labels.
    """
    labelled = any(files)
    stated = stated_keypoints(listing) if listing and listing.suffix.lower() in YAML else None
    keypoints = stated or evident_keypoints(list(filter(None, files)))
    samples = [
        file_sample(
            picture, boxes=(read_boxes(file, keypoints) if file else ()) if labelled else None
        )
        for picture, file in zip(pictures, files, strict=True)
    ]
    numbered = {str(index): name for index, name in enumerate(names)}
    given = read_document(listing).get("kpt_names") if listing and stated else None
    first, points = next(filter(None, files), None), names_by_class(given, list(numbered))
    return Dataset(path, samples, numbered, annotation=first, keypoint_names=points)


def _label_files(pictures: Sequence[Path]) -> list[Path | None]:
    finder = AnnotationFinder()
    return [finder.first(_label_places(picture)) for picture in pictures]


def _label_places(picture: Path) -> list[Path]:
    beside = picture.absolute().with_suffix(".txt")
    found = re.fullmatch("(.*)/images/(.*)", beside.as_posix(), re.IGNORECASE)
    places = [Path(f"{found[1]}/labels", found[2])] if found else []
    places += [beside, beside.parent / "labels" / beside.name]
    if beside.parent.name.lower() in PICTURE_FOLDERS:
        places.append(beside.parent.with_name("labels") / beside.name)
    return places
