"""Reads a file that lists many pictures, whichever tool wrote it."""

from collections.abc import Sequence
from pathlib import Path

from edgefleet_builder.data import coco, cvat, records, studio, table
from edgefleet_builder.data.files import read_document, read_xml
from edgefleet_builder.data.samples import Dataset

TABLES = (".csv", ".tsv", ".txt")
SUFFIXES = (*TABLES, ".json", ".jsonl", ".xml")


def read_listing(path: Path, roots: Sequence[Path], role: str, *, labelled: bool) -> Dataset:
    """Reads a file of annotations.

    `roots` are where else the pictures may be, than beside the file or in `images` there.
    """
    suffix, images = path.suffix.lower(), path.parent / "images"
    if suffix in TABLES:
        return table.read_table(path, [path.parent, *roots, images], labelled=labelled)
    if suffix == ".jsonl":
        return records.read_pictures(path, [path.parent, *roots, images], labelled=labelled)
    roots = [*roots, images, path.parent]
    if suffix == ".xml":
        return cvat.read_cvat(path, read_xml(path), roots, role)
    if isinstance(document := read_document(path), list):
        return studio.read_pictures(path, document, roots, labelled=labelled)
    return coco.read_coco(path, document, roots)
