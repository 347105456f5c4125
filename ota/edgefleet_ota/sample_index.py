"""A folder of samples from the field, as `sample export` writes it and the builder reads it.

Its index has a line for each sample. A line's `label` is a truth, and its `predictions` never are.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec

from edgefleet_common.errors import InputError
from edgefleet_ota.formats import FORMAT, Digest, digest_of, digest_of_file
from edgefleet_ota.samples import SampleId, Suffix
from edgefleet_targets.tasks import Prediction

INDEX, SUMMARY = "samples.ndjson", ".edgefleet-export.json"
TRAIN = "train"
SPLIT_FOLDERS = {TRAIN: "train", "validation": "val", "test": "test"}
UNLABELLED, PRELABELS = "unlabelled", "prelabels"
PRELABEL_MARK = "edgefleet_prelabels"  # In a file of predictions that could pass for labels.
SAMPLE_FILE = re.compile(r"[0-9a-f]{16}\.\w+")  # A sample's id and its suffix.
_ANNOTATIONS = (".json", ".jsonl", ".txt", ".csv", ".xml")
_CLUTTER = (".cache", ".db", ".ini")  # Left by training tools and file browsers.


class Entry(msgspec.Struct, frozen=True, kw_only=True):
    id: SampleId
    file: str = ""  # From the index's folder.
    number: int
    device: str
    site: str
    time: float
    version: str
    rule: str
    task: str
    input_kind: str
    suffix: Suffix
    sha256: Digest
    width: int | None
    height: int | None
    limits: tuple[str, ...]  # What the device hid.
    scene: str
    split: Annotated[str, msgspec.Meta(pattern=r"\A(train|validation|test)\Z")]
    state: str
    predictions: tuple[Prediction, ...]
    label: tuple[Prediction, ...] | None
    present: tuple[str, ...] = ()  # The classes of a label that lacks the places its task needs.
    label_source: str
    labelled_by: str
    label_tool: str


class Summary(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    model: str
    layout: str | None = None  # The hash of the finished folder. None while it is written.
    folders: dict[str, str] = {}  # The class of each folder that could not take its name.


def read_index(folder: Path) -> Iterator[Entry]:
    decoder = msgspec.json.Decoder(Entry)
    with (folder / INDEX).open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                yield decoder.decode(line)
            except (msgspec.MsgspecError, UnicodeDecodeError) as error:
                said = f"{folder / INDEX}, line {number} is damaged: {error}."
                raise InputError(f"{said} Export the samples again.") from error


def read_summary(folder: Path) -> Summary | None:
    """Returns None for a folder that is no export."""
    try:
        return msgspec.json.decode((folder / SUMMARY).read_bytes(), type=Summary)
    except (FileNotFoundError, NotADirectoryError, msgspec.MsgspecError):
        return None


def layout_of(folder: Path) -> str:
    """Hashes where the samples lie and what their annotations say, which a user may edit."""
    total = 0
    for top in (*SPLIT_FOLDERS.values(), UNLABELLED):
        for path in walk(folder / top):
            if not path.name.startswith(".") and path.suffix.lower() not in _CLUTTER:
                content = digest_of_file(path) if path.suffix in _ANNOTATIONS else ""
                name = path.relative_to(folder).as_posix().encode(errors="replace")
                total += int(digest_of(name + content.encode()), 16)
    return digest_of(str(total).encode())


def walk(folder: Path) -> Iterator[Path]:
    """Yields the files at any depth, without holding a folder's list."""
    if folder.is_dir():
        with os.scandir(folder) as entries:
            for it in entries:
                yield from walk(Path(it)) if it.is_dir(follow_symlinks=False) else [Path(it)]
