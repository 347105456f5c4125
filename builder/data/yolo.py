"""YOLO data: pictures, each with a text file of its boxes, and perhaps a `data.yaml`."""

from collections.abc import Sequence
from pathlib import Path

from builder.data.files import read_document, read_text, sample_files
from builder.data.labels import read_labels
from builder.data.samples import Box, Dataset, file_sample
from builder.data.table import find_file
from device_targets.errors import InputError

SPLITS = {"calibration": ("train", "val", "valid"), "evaluation": ("val", "valid", "test")}
NAME_FILES = ("data.yaml", "dataset.yaml", "classes.txt", "obj.names")
MAX_COORDINATE = 1.5  # Boxes may overhang the picture. Beyond this they are in pixels.


def read_folder(folder: Path, role: str) -> Dataset:
    """`folder` is the root of a data set, one of its splits, or a folder of pictures."""
    places = [folder / "images" / split for split in SPLITS[role]]
    places += [folder / split / "images" for split in SPLITS[role]]
    inner = next((place for place in (*places, folder / "images") if place.is_dir()), folder)
    return _dataset(folder, sample_files(inner), _names_near(folder))


def read_yaml(path: Path, role: str) -> Dataset:
    document = read_document(path)
    table = document if isinstance(document, dict) else {}
    entries = next((table[split] for split in SPLITS[role] if table.get(split)), None)
    if entries is None:
        raise InputError(f"{path} has no `{SPLITS[role][0]}` entry that says where pictures are.")
    roots = [path.parent / str(table.get("path") or ""), path.parent]
    pictures = []
    for entry in entries if isinstance(entries, list) else [entries]:
        place = _find_split(str(entry), roots, path)
        pictures += sample_files(place) if place.is_dir() else _listed(place)
    return _dataset(path, pictures, read_labels(path) if "names" in table else [])


def read_list(path: Path) -> Dataset:
    return _dataset(path, _listed(path), _names_near(path.parent))


def _find_split(entry: str, roots: Sequence[Path], path: Path) -> Path:
    written = entry.replace("\\", "/")
    # Roboflow writes ../valid/images for a folder that lies beside the file.
    for place in (root / name for root in roots for name in (written, written.removeprefix("../"))):
        if place.exists():
            return place
    raise InputError(f"{path} names {entry!r}, which is not in {roots[0]}.")


def _listed(path: Path) -> list[Path]:
    lines = enumerate(map(str.strip, read_text(path).splitlines()), 1)
    return [find_file(name, [path.parent], f"{path}, line {n}") for n, name in lines if name]


def _names_near(folder: Path) -> list[str]:
    parts = folder.absolute().parts
    root = Path(*parts[: -parts[::-1].index("images") - 1]) if "images" in parts[-2:] else folder
    files = [place / name for place in (folder, root, root / "labels") for name in NAME_FILES]
    return next((read_labels(file) for file in files if file.is_file()), [])


def _dataset(path: Path, pictures: Sequence[Path], names: Sequence[str]) -> Dataset:
    """A picture without a text file shows nothing. If none has one, there are no labels."""
    files = [_label_file(picture) for picture in pictures]
    labelled = any(files)
    samples = [
        file_sample(picture, boxes=(_boxes(file) if file else ()) if labelled else None)
        for picture, file in zip(pictures, files, strict=True)
    ]
    return Dataset(path, samples, {str(index): name for index, name in enumerate(names)})


def _label_file(picture: Path) -> Path | None:
    beside = picture.absolute().with_suffix(".txt")
    before, found, after = beside.as_posix().rpartition("/images/")
    places = [Path(before, "labels", after)] if found else []
    return next((place for place in (*places, beside) if place.is_file()), None)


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
    return Box(str(int(label)), (x - w / 2, y - h / 2, x + w / 2, y + h / 2))
