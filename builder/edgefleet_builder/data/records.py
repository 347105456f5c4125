"""JSON lines: an object for each sample, with its input and its labels."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from edgefleet_builder.data.files import is_sample, parse_json, plain_heading
from edgefleet_builder.data.paths import FileFinder
from edgefleet_builder.data.samples import Dataset, Label, as_label, file_sample
from edgefleet_builder.data.table import LABEL_HEADINGS
from edgefleet_common.errors import InputError
from edgefleet_common.text_files import read_text


def read_records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each line's object, with its place for messages."""
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            fields = parse_json(line, where := f"{path}, line {number}")
            if not isinstance(fields, dict):
                raise InputError(f'{where} should be like {{"text": "...", "label": "..."}}.')
            yield where, fields


def label_in(fields: dict[str, Any], where: str) -> Label | None:
    plain = {plain_heading(key): value for key, value in fields.items()}
    value = next((plain[key] for key in LABEL_HEADINGS if plain.get(key) is not None), None)
    values = value if isinstance(value, list) else [value]
    if any(isinstance(it, list | dict) for it in values):
        raise InputError(f"{where} should have a class, or a list of classes, as its label.")
    return None if value is None else as_label(it for it in values if it != "")


def read_pictures(path: Path, roots: Sequence[Path], *, labelled: bool) -> Dataset:
    finder, samples = FileFinder(roots), []
    for where, fields in read_records(path):
        name = next((it for it in fields.values() if isinstance(it, str) and is_sample(it)), None)
        label = label_in(fields, where) if labelled else None
        if name is None or (labelled and label is None and len(fields) > 1):
            raise InputError(f'{where} should be like {{"file_name": "a.jpg", "label": "..."}}.')
        samples.append(file_sample(finder.find(name, where), label))
    return Dataset(path, samples)
