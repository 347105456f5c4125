"""Pascal VOC: an XML file for each picture, and lists of the splits in ImageSets/Main."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

from edgefleet_builder.data.files import read_xml
from edgefleet_builder.data.labels import read_labels
from edgefleet_builder.data.paths import AnnotationFinder, best_split
from edgefleet_builder.data.samples import Box, Dataset, as_label, file_sample, picture_size
from edgefleet_common.errors import InputError
from edgefleet_common.text_files import read_text

XML_FOLDERS = ("Annotations", "annotations", "labels", "xml", "xmls")
NAME_FILES = ("labelmap.txt", "classes.txt")
SETS = Path("ImageSets", "Main")
MAX_DEPTH = 3  # Of a picture, below the root of its data set.


def split_list(inner: Path, role: str) -> Path | None:
    """Finds the list in ImageSets that suits the role, given the folder of the pictures."""
    for root in (inner.absolute(), *inner.absolute().parents[:MAX_DEPTH]):
        if split := best_split((it.stem for it in (root / SETS).glob("*.txt")), role):
            return root / SETS / f"{split}.txt"
        if (root / SETS / "default.txt").is_file():  # CVAT's, for a task with no subset.
            return root / SETS / "default.txt"
    return None


def is_split_list(path: Path) -> bool:
    return path.absolute().parent.parts[-2:] == SETS.parts


def listed_pictures(path: Path, pictures: Sequence[Path]) -> list[Path]:
    """Finds the pictures in a list, which gives their paths below one folder with no suffix."""
    by_name = defaultdict(list)
    for picture in pictures:
        parts = picture.with_suffix("").parts
        for depth in range(1, MAX_DEPTH + 1):
            by_name["/".join(parts[-depth:])].append(picture)
    found = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if name := line.strip().strip('"'):
            if name not in by_name:
                raise InputError(f"{path}, line {number} names {name!r}, which has no picture.")
            found.append(min(by_name[name], key=lambda it: len(it.parts)))
    return found


def read_pictures(path: Path, pictures: Sequence[Path]) -> Dataset | None:
    """Reads pictures with their XML files, or gives None if none has one.

    A picture without a file, among others, shows nothing.
    """
    finder = AnnotationFinder()
    files = [finder.first(_xml_places(picture)) for picture in pictures]
    if (first := next(filter(None, files), None)) is None:
        return None
    samples = [
        file_sample(picture, boxes=_boxes(file, picture) if file else ())
        for picture, file in zip(pictures, files, strict=True)
    ]
    listings = (place / name for place in first.parents[:2] for name in NAME_FILES)
    names = next((read_labels(file) for file in listings if file.is_file()), [])
    real = [name for name in names if name != "background"]
    return Dataset(path, samples, {name: name for name in real}, (tuple(names),), first)


def read_classes(path: Path, split: Path, pictures: Sequence[Path]) -> Dataset | None:
    """Reads classes from the lists CLASS_SPLIT.txt, in which 1 marks a picture that shows one."""
    shown, names = defaultdict(list), []
    for file in sorted(split.parent.glob(f"*_{split.name}")):
        rows = [line.strip().rpartition(" ") for line in read_text(file).splitlines()]
        if marked := [name.strip().strip('"') for name, _, mark in rows if mark == "1"]:
            names.append(file.name.removesuffix(f"_{split.name}"))
        for name in marked:
            shown[name].append(names[-1])
    ids = [line.strip().strip('"') for line in read_text(split).splitlines() if line.strip()]
    samples = [file_sample(it, as_label(shown[id])) for it, id in zip(pictures, ids, strict=True)]
    return Dataset(path, samples) if names else None


def _xml_places(picture: Path) -> list[Path]:
    beside = picture.absolute().with_suffix(".xml")
    places = [beside, *(beside.parent / name / beside.name for name in XML_FOLDERS)]
    for top in beside.parents[: min(MAX_DEPTH, len(beside.parents) - 1)]:
        places += [top.with_name(name) / beside.relative_to(top) for name in XML_FOLDERS]
    return places


def _boxes(path: Path, picture: Path) -> tuple[Box, ...]:
    root = read_xml(path)
    if root.tag != "annotation":
        raise InputError(f"{path} is not Pascal VOC, which begins with <annotation>.")
    try:
        sides = (float(root.findtext(f"size/{side}") or 0) for side in ("width", "height"))
        size = picture_size(picture, *sides)
        return tuple(_box(item, size) for item in root.findall("object"))
    except ValueError as error:
        if isinstance(error, InputError):
            raise
        raise InputError(
            f"{path} should give each object a name, and xmin, ymin, xmax and ymax: {error}."
        ) from error


def _box(item: Element, size: tuple[float, float]) -> Box:
    x1, y1, x2, y2 = (
        float(item.findtext(f"bndbox/{key}") or "") for key in ("xmin", "ymin", "xmax", "ymax")
    )
    if not (name := item.findtext("name", "").strip()):
        raise ValueError("an object has no name")
    is_difficult = item.findtext("difficult", "").strip().lower() in ("1", "true")
    return Box.around(name, [(x1, y1), (x2, y2)], size, crowd=is_difficult)
