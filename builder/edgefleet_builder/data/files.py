"""What every reader of users' files shares."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import yaml

from edgefleet_common.errors import InputError, TooLargeError
from edgefleet_common.text_files import read_text

PICTURES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".webp",
    ".bmp",
    ".tif",
    ".tiff",
    ".gif",
    ".ppm",
    ".pgm",
)
# No decoder here reads these. They count as samples so that they are named, not passed over.
FOREIGN_PICTURES = (".heic", ".heif", ".avif")
ARRAYS = (".npy", ".npz")
SOUNDS = (".wav", ".flac", ".mp3", ".m4a", ".aac", ".ogg", ".opus", ".aif", ".aiff")
SAMPLES = PICTURES + FOREIGN_PICTURES + ARRAYS
CLUTTER = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")
MAX_SAMPLES = 1_000_000
MAX_YAML_MB = 2


class _AsWritten(yaml.SafeLoader):
    """Keeps names such as `no`, `007` and `1.50`, which YAML would turn into other values."""

    def scalar(self, node: yaml.ScalarNode) -> int | str:
        text: str = node.value
        return int(text) if re.fullmatch("0|[1-9][0-9]{0,17}", text) else text


for _tag in ("bool", "int", "float", "timestamp"):
    _AsWritten.add_constructor(f"tag:yaml.org,2002:{_tag}", _AsWritten.scalar)


def read_document(path: Path) -> Any:
    """Reads a JSON or YAML file."""
    if path.suffix.lower() != ".json":
        return parse_yaml(read_text(path, MAX_YAML_MB), path)
    return parse_json(read_text(path), path)


def parse_json(text: str, where: object) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where} cannot be parsed: {error}.") from error


def parse_yaml(text: str, where: object) -> Any:
    if len(text) > MAX_YAML_MB * 2**20:
        raise TooLargeError(f"{where} is past the limit of {MAX_YAML_MB} MiB for such a file.")
    try:
        return yaml.load(text, _AsWritten)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{where} cannot be parsed: {' '.join(str(error).split())}.") from error


def read_xml(path: Path) -> ElementTree.Element:
    text = read_text(path)
    if "<!ENTITY" in text:
        raise InputError(f"{path} defines XML entities, which no labelling tool does. Remove them.")
    try:
        return ElementTree.fromstring(text.strip())
    except ElementTree.ParseError as error:
        raise InputError(f"{path} cannot be parsed: {error}.") from error


def plain_heading(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold())


def sample_files(folder: Path, suffixes: tuple[str, ...] = SAMPLES) -> list[Path]:
    """Lists a folder's samples at any depth, sorted, without operating systems' own files."""
    found = []
    for path in _walk(folder):
        if path.name.lower().endswith(suffixes):
            found.append(path)
            check_count(len(found), folder)
    return sorted(found)


def prelabel_error(path: Path) -> InputError:
    return InputError(
        f"{path} holds a model's predictions, and not labels. Review them in CVAT, and give its "
        "export to `edgefleet sample import`."
    )


def check_count(count: int, path: Path) -> None:
    if count > MAX_SAMPLES:
        raise TooLargeError(f"{path} holds more than {MAX_SAMPLES:,} samples. Use a part of them.")


def is_sample(name: str) -> bool:
    return name.lower().endswith(SAMPLES + SOUNDS)


def _walk(folder: Path) -> Iterator[Path]:
    seen = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:  # A link that loops.
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(n for n in folders if not n.startswith(".") and n not in CLUTTER)
        yield from (Path(parent, n) for n in files if not n.startswith("."))
