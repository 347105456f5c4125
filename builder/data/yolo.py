"""YOLO data: pictures, each with a text file of its boxes, and perhaps a `data.yaml`."""

from collections.abc import Sequence
from pathlib import Path

from builder.data.files import read_document, read_text, sample_files
from builder.data.labels import read_labels
from builder.data.paths import PICTURE_FOLDERS, FileFinder, best_split
from builder.data.samples import Box, Dataset, file_sample
from device_targets.errors import InputError

NAME_FILES = (
    *("data.yaml", "dataset.yaml", "data.yml", "classes.txt", "obj.names", "classes.names"),
    *("_darknet.labels", "notes.json"),
)
MAX_COORDINATE = 1.5  # Boxes may overhang the picture. Beyond this they are in pixels.


def read_pictures(path: Path, pictures: Sequence[Path]) -> Dataset | None:
    """None if no picture has a text file."""
    first = next(filter(None, map(_label_file, pictures)), None)
    return _dataset(path, pictures, _names_near(first, path)) if first else None


def read_yaml(path: Path, role: str, *, labelled: bool) -> Dataset:
    document = read_document(path)
    table = document if isinstance(document, dict) else {}
    split = best_split([str(key) for key in table if table[key]], role)
    if split is None:
        raise InputError(f"{path} has no `train` or `val` entry that says where pictures are.")
    entries = table[split]
    roots = [path.parent / str(table.get("path") or ""), path.parent]
    pictures = []
    for entry in entries if isinstance(entries, list) else [entries]:
        place = _find_split(str(entry), roots, path)
        pictures += sample_files(place) if place.is_dir() else listed_pictures(place)
    if not labelled:
        return Dataset(path, [file_sample(picture) for picture in pictures])
    return _dataset(path, pictures, read_labels(path) if "names" in table else [])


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


def _names_near(label_file: Path, given: Path) -> list[str]:
    """From the root of the data set, which is above its folders for labels and splits."""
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
    return next((read_labels(file) for file in files if file.is_file()), [])


def _dataset(path: Path, pictures: Sequence[Path], names: Sequence[str]) -> Dataset:
    """A picture without a text file shows nothing. If none has one, there are no labels."""
    files = [_label_file(picture) for picture in pictures]
    labelled = any(files)
    samples = [
        file_sample(picture, boxes=(_boxes(file) if file else ()) if labelled else None)
        for picture, file in zip(pictures, files, strict=True)
    ]
    numbered = {str(index): name for index, name in enumerate(names)}
    return Dataset(path, samples, numbered, annotation=next(filter(None, files), None))


def _label_file(picture: Path) -> Path | None:
    beside = picture.absolute().with_suffix(".txt")
    before, found, after = beside.as_posix().rpartition("/images/")
    places = [Path(before, "labels", after)] if found else []
    places += [beside, beside.parent / "labels" / beside.name]
    if beside.parent.name.lower() in PICTURE_FOLDERS:
        places.append(beside.parent.with_name("labels") / beside.name)
    return next((place for place in places if place.is_file()), None)


def _boxes(path: Path) -> tuple[Box, ...]:
    boxes = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if words := line.partition("#")[0].split():
            try:
                boxes.append(_box([float(word) for word in words]))
            except ValueError as error:
                raise InputError(
                    f"{path}, line {number} should hold a class's number, then x, y, width and "
                    f"height from 0 to 1, not {line.strip()[:80]!r}."
                ) from error
    return tuple(boxes)


def _box(numbers: list[float]) -> Box:
    label, *values = numbers
    if not label.is_integer() or not all(abs(value) <= MAX_COORDINATE for value in values):
        raise ValueError("out of range")
    if len(values) >= 6 and len(values) % 2 == 0:  # An outline, as labelling tools export.
        xs, ys = values[::2], values[1::2]
        return Box(str(int(label)), (min(xs), min(ys), max(xs), max(ys)))
    x, y, w, h = values
    if min(w, h) < 0:
        raise ValueError("negative size")
    return Box(str(int(label)), (x - w / 2, y - h / 2, x + w / 2, y + h / 2))
