"""Refuses annotations that no reader took, so that pictures never pass as unlabelled."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from edgefleet_builder.data import documents
from edgefleet_builder.data.files import sample_files
from edgefleet_builder.data.paths import PICTURE_FOLDERS, split_of
from edgefleet_common.errors import InputError

FOREIGN = (".xlsx", ".xls", ".ods", ".parquet", ".tfrecord", ".record", ".mat")
SUFFIXES = (*documents.SUFFIXES, *FOREIGN)
ANNOTATING = re.compile(r"label|annot|truth|metadata|^(ann|gt|xmls?)$", re.IGNORECASE)
WHOLE_SETS = ("annotations.xml", "gt.txt")  # Of a video, from CVAT and MOT. They name no picture.


def refuse_unread_files(folder: Path, pictures: Sequence[Path], split: str | None = None) -> None:
    """Raises an error for annotations near the pictures that were not read.

    `split` is that of the pictures. What belongs to another is passed over.
    """
    names = {name for picture in pictures for name in (picture.stem, picture.name)}
    for file in _files_near(folder, split_of(split or "")):
        suffix = file.suffix.lower()
        is_inside = file.is_relative_to(folder)
        if is_inside and suffix != ".txt" and file.is_file() and not file.stat().st_size:
            raise InputError(f"{file} is empty. Export the annotations again, or move it away.")
        is_foreign = suffix in FOREIGN and (ANNOTATING.search(file.stem) or split_of(file.stem))
        if file.stem in names or is_foreign or file.name.lower() in WHOLE_SETS:
            raise InputError(
                f"{file} seems to annotate a picture, in a form or a place that is not known. "
                "Export the data as CSV, COCO, YOLO or Pascal VOC, or move such files away."
            )


def _files_near(folder: Path, split: str | None) -> Iterator[Path]:
    """Lists the files in a folder and, beside one such as `images`, in those such as `labels`."""
    place, tops = folder.absolute(), [folder]
    for pictures in (it for it in (place, place.parent) if it.name.lower() in PICTURE_FOLDERS):
        tops += [it for it in sorted(pictures.parent.glob("*/")) if ANNOTATING.search(it.name)]
    for top in tops:
        for file in sample_files(top, SUFFIXES):
            words = [*file.relative_to(top).parts[:-1], *re.split(r"[\W_]", file.stem)]
            if not split or all(split_of(it) in (None, split) for it in words):
                yield file
