"""Finds the files that a data set names, and the split that suits a role."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from urllib.parse import unquote

from edgefleet_common.errors import InputError

PICTURE_FOLDERS = ("images", "jpegimages", "imgs", "img")
SPLIT = re.compile(
    r"(?:obj_)?(?:(?P<trainval>trainval)|(?P<train>train(?:ing)?|calibration)"
    r"|(?P<val>val(?:id|idation)?|dev|eval(?:uation)?)"
    r"|(?P<test>test(?:ing)?))(?:_?\d{4}|_data|_?set|_images)?",
    re.IGNORECASE,
)
PREFERRED = {
    "calibration": ("train", "trainval", "val", "test"),
    "evaluation": ("val", "test", "trainval", "train"),
}
NAMES_ONLY = Path(os.devnull)  # As a root: the files need not exist, as only their names are used.
UPLOAD_PREFIX = re.compile("^[0-9a-f]{8}(-|__)")  # Label Studio puts it before a file's name.


class FileFinder:
    """Finds a file under each root in turn, as tools write the paths of their own machine."""

    def __init__(self, roots: Sequence[Path]) -> None:
        self._roots = list(dict.fromkeys(roots))
        self._found: dict[Path, str] = {}

    def find(self, name: str, where: str) -> Path:
        written = name.replace("\\", "/").removeprefix("./")
        for path in (root / it for it in _shorter_names(written) for root in self._roots):
            with contextlib.suppress(OSError):  # Such as a name that is too long.
                if path.is_file():
                    break
        else:
            if NAMES_ONLY in self._roots:
                return Path(written)
            raise InputError(f"{where} names {name!r}, which is not a file in {self._roots[0]}.")
        if (other := self._found.setdefault(path, written)) != written:
            raise InputError(
                f"{where} names {name!r}. Both that and {other!r} lead to {path}, so one of them "
                "is missing. Correct the paths."
            )
        return path


class AnnotationFinder:
    """Finds a file however its folders' names and its suffix are capitalised."""

    def __init__(self) -> None:
        self._entries = cache(_entries)
        self._folder = cache(self._find_folder)

    def first(self, places: Iterable[Path]) -> Path | None:
        for place in places:
            if folder := self._folder(place.parent):
                names = self._entries(folder).get(place.name.lower(), ())
                for name in sorted(names, key=lambda it: it != place.name):
                    if name.startswith(place.stem) and (folder / name).is_file():
                        return folder / name
        return None

    def _find_folder(self, folder: Path) -> Path | None:
        if os.path.isdir(folder):  # noqa: PTH112 - Path's raises if the folder is forbidden.
            return folder
        parent = self._folder(folder.parent) if folder.parent != folder else None
        names = self._entries(parent).get(folder.name.lower()) if parent else None
        return parent / names[0] if parent and names else None


def _entries(folder: Path) -> dict[str, list[str]]:
    """Returns a folder's entries by their names in lower case."""
    names = defaultdict(list)
    with contextlib.suppress(OSError):
        for entry in sorted(folder.iterdir()):
            names[entry.name.lower()].append(entry.name)
    return names


def _shorter_names(name: str) -> Iterator[str]:
    yield name
    path = name.partition("?d=")[2] or name.partition("?")[0]  # Of an address.
    for spelling in dict.fromkeys((name, unquote(path))):
        parts = [part for part in spelling.split("/") if part not in ("", ".", "..")]
        yield from ("/".join(parts[start:]) for start in range(len(parts)))
    yield UPLOAD_PREFIX.sub("", unquote(path).rpartition("/")[2])


def split_of(name: str) -> str | None:
    match = SPLIT.fullmatch(name)
    return match.lastgroup if match else None


def best_split(names: Iterable[str], role: str) -> str | None:
    splits = [name for name in sorted(names) if split_of(name)]
    return min(splits, key=lambda it: PREFERRED[role].index(str(split_of(it))), default=None)


def choose_split(
    folder: Path, files: list[Path], role: str, *, has_classes: bool
) -> tuple[Path, list[Path]]:
    """Returns the innermost folder with all the files of the role's split, and those files."""
    while True:
        depth = len(folder.parts)
        children = {file.parts[depth] for file in files if len(file.parts) > depth + 1}
        is_loose = any(len(file.parts) == depth + 1 for file in files)
        kinds = set(filter(None, map(split_of, children)))
        pictures = [name for name in sorted(children) if name.lower() in PICTURE_FOLDERS]
        is_flat = all(len(file.parts) <= depth + 2 for file in files)
        if has_classes and is_flat and not all(map(split_of, children)):
            kinds = set()
        if len(kinds) > 1 or (kinds and not has_classes and not is_loose and not pictures):
            inner = best_split(children, role)
        elif pictures and (not has_classes or (folder / "Annotations").is_dir()):
            inner = pictures[0]  # Masks and previews lie beside it.
        else:
            inner = children.pop() if len(children) == 1 and not is_loose else None
        if inner is None:
            return folder, files
        folder, files = folder / inner, [file for file in files if file.parts[depth] == inner]
