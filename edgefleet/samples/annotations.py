"""Finds the annotations in a labelling tool's export, and reads them with the builder's readers.

The pictures need not be there, and may have been renamed.
"""

import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import mkdtemp

from edgefleet.samples.model import Model
from edgefleet_builder.data import documents, mask_files, voc, yolo
from edgefleet_builder.data.cvat import is_untouched
from edgefleet_builder.data.files import (
    SAMPLES,
    is_sample,
    read_xml,
    sample_files,
)
from edgefleet_builder.data.folders import OTHER_FACTS, WORD
from edgefleet_builder.data.keypoint_names import in_order_of
from edgefleet_builder.data.paths import NAMES_ONLY, PICTURE_FOLDERS, split_of
from edgefleet_builder.data.samples import Dataset, Sample, file_sample
from edgefleet_builder.data.truths import NO_LABEL_FOLDER
from edgefleet_builder.tasks import build_task
from edgefleet_common.errors import InputError, TooLargeError
from edgefleet_common.text_files import read_text
from edgefleet_ota.sample_index import PRELABELS, UNLABELLED, read_summary

ID = re.compile(r"(?<![0-9a-f])[0-9a-f]{16}(?![0-9a-f])", re.IGNORECASE)
BARE_ID = re.compile(r"(?<![\w.])([0-9a-f]{16})(\.(txt|json|bin))?(?![\w.])", re.IGNORECASE)
MAX_UNPACKED_GIB = 16
LISTINGS = (".json", ".jsonl", ".xml", ".csv", ".tsv")


@dataclass(frozen=True)
class Annotation:
    sample: Sample  # Its `name` is the picture's, as the tool has it.
    class_names: Mapping[str, str]
    tool: str
    picture: Path | None = None  # If it came with the export.
    # Whether a person is known to have given or confirmed it. None where the form does not say.
    is_reviewed: bool | None = None


def read_annotations(path: Path, model: Model, scratch: Path) -> Iterator[Annotation]:
    if not path.exists():
        raise InputError(f"Cannot find {path}.")
    if path.suffix.lower() == ".zip" and path.is_file():
        path = _unpacked(path, scratch)
    path = path.parent if path.suffix.lower() in yolo.YAML else path
    if path.is_dir():
        return _from_folder(path, model, scratch)
    if path.suffix.lower() not in documents.SUFFIXES:
        raise InputError(
            f"{path} is not a form of labels that can be read. Give a folder, or a .zip, .csv, "
            ".json, .jsonl, .xml or YOLO .yaml file."
        )
    return _from_listing(path, {}, model, scratch)


def _unpacked(path: Path, scratch: Path) -> Path:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(it.file_size for it in archive.infolist()) > MAX_UNPACKED_GIB * 2**30:
                raise TooLargeError(
                    f"{path} holds over {MAX_UNPACKED_GIB} GiB. Unpack it yourself."
                )
            archive.extractall(folder := scratch / path.stem)  # Which keeps paths inside it.
    except (zipfile.BadZipFile, RuntimeError, EOFError) as error:
        raise InputError(f"{path} cannot be unpacked: {error}. Export it again.") from error
    folder.mkdir(exist_ok=True)
    return folder


def _from_folder(folder: Path, model: Model, scratch: Path) -> Iterator[Annotation]:
    files = sample_files(folder, (*SAMPLES, *documents.SUFFIXES, ".bin"))
    files = [it for it in files if PRELABELS not in it.relative_to(folder).parts]
    pictures = {it.stem: it for it in files if is_sample(it.name)}
    own = [it for it in files if ID.search(it.stem) or it.stem in pictures]
    listings = [it for it in sorted({*files} - {*own}) if _is_listing(it)]
    kinds = build_task(model.task_name).coco_files
    listings = [it for it in listings if it.name.startswith(kinds)] or listings
    found = [it for file in listings for it in _from_listing(file, pictures, model, scratch)]
    if model.place:
        found += _from_own_files(folder, own, pictures, model)
    elif not any(it.sample.label for it in found):
        found += _from_class_folders(folder, own, model)
    return iter(found)


def _is_listing(file: Path) -> bool:
    if file.suffix.lower() not in LISTINGS or OTHER_FACTS.fullmatch(file.stem):
        return False
    text = read_text(file)
    return _names_files(text) or bool(BARE_ID.search(text))


def _names_files(text: str) -> bool:
    return any(is_sample(it[0]) for it in WORD.finditer(text))


def _from_listing(
    file: Path, pictures: Mapping[str, Path], model: Model, scratch: Path
) -> Iterator[Annotation]:
    text, given = read_text(file), file
    if not _names_files(text):  # It has ids, or the files of texts, which no reader looks for.
        file = Path(mkdtemp(dir=scratch), file.name)
        file.write_text(BARE_ID.sub(r"\1.jpg", text), "utf-8")
    try:
        data = documents.read_listing(file, [NAMES_ONLY], "all", labelled=True)
        data = in_order_of(model.keypoint_names, data)
    except InputError as error:
        raise InputError(str(error).replace(str(file), str(given))) from error
    tool, edited = _tool_of(file, text), set[str]()
    if tool == "CVAT":
        images = read_xml(file).findall("image")
        by_hand = (it for it in images if not is_untouched(it))
        edited = {_base_name(it.get("name", "")) for it in by_hand}
    for it in data.samples:
        path = Path(it.name)
        reviewed = {"CVAT": _base_name(it.name) in edited, "COCO": None}.get(tool, True)
        if tool == "COCO" and it.boxes is None:
            it = replace(it, boxes=())
        picture = path if path.is_file() and path.is_absolute() else pictures.get(path.stem)
        yield Annotation(it, data.class_names, tool, picture, reviewed)


def _tool_of(file: Path, text: str) -> str:
    if file.suffix.lower() == ".json":
        return "Label Studio" if text.lstrip().startswith("[") else "COCO"
    if file.suffix.lower() == ".xml":
        return "CVAT"
    return "Label Studio" if "annotation_id" in text.partition("\n")[0] else "table"


def _from_own_files(
    folder: Path, files: Sequence[Path], pictures: Mapping[str, Path], model: Model
) -> Iterator[Annotation]:
    """Reads the forms with a file for each picture. One without a file is not labelled."""
    found: list[tuple[str, Dataset | None]] = []
    for tool, suffix, read in (
        ("YOLO", ".txt", yolo.read_pictures),
        ("VOC", ".xml", voc.read_pictures),
    ):
        beside = [it.with_suffix(".jpg") for it in files if it.suffix.lower() == suffix]
        found.append((tool, read(folder, beside) if beside else None))
    if model.place == "mask" and not model.task.has_boxes and not read_summary(folder):
        found.append(("masks", mask_files.read_masked(folder, "evaluation", 0, labelled=True)))
    for tool, data in found:
        for it in in_order_of(model.keypoint_names, data).samples if data else ():
            assert data is not None
            yield Annotation(it, data.class_names, tool, pictures.get(Path(it.name).stem))


def _from_class_folders(folder: Path, files: Sequence[Path], model: Model) -> Iterator[Annotation]:
    summary = read_summary(folder)
    renamed = summary.folders if summary else {}
    for file in files:
        name, above = file.parent.name, file.parent.parent.name
        is_plain = split_of(name) or name.lower() in (*PICTURE_FOLDERS, UNLABELLED)
        is_class = name in model.task.labels and not (split_of(name) and above == UNLABELLED)
        label = None if file.parent == folder or (is_plain and not is_class) else name
        sample = file_sample(file, () if label == NO_LABEL_FOLDER else label)
        yield Annotation(sample, renamed, "folders", file, is_reviewed=True)


def _base_name(name: str) -> str:
    return name.replace("\\", "/").rpartition("/")[2]
