"""Data for a model of text: lines, a table, JSON lines, or a folder of files."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Literal

from edgefleet_builder.data import studio
from edgefleet_builder.data.files import check_count, plain_heading, read_document, sample_files
from edgefleet_builder.data.paths import choose_split
from edgefleet_builder.data.records import label_in, read_records
from edgefleet_builder.data.samples import Dataset, Label, Sample
from edgefleet_builder.data.table import cell, label_reader
from edgefleet_common.errors import InputError
from edgefleet_common.text_files import parse_headed_table, read_text
from edgefleet_targets.inputs.text import encode_text

TEXT_HEADINGS = ("text", "sentence", "review", "content", "message", "commenttext")


def read_texts(path: Path, *, labelled: bool) -> Dataset:
    """Reads a data set of texts. Labels are read only if they are wanted."""
    names: list[str] = []
    found: Iterable[Sample]
    match "folder" if path.is_dir() else path.suffix.lower():
        case "folder":
            found = _files(path, "evaluation" if labelled else "calibration")
        case ".txt":
            found = (_sample(where, line, None) for where, line in _lines(path))
        case ".csv" | ".tsv":
            found, names = _table(path, labelled)
        case ".jsonl":
            found = (_record(where, fields) for where, fields in read_records(path))
        case ".json":
            found = _studio(path, read_document(path), labelled)
        case _:
            raise InputError(f"{path} is not text. Use a folder, or a .txt, .csv or .jsonl file.")
    samples: list[Sample] = []
    for sample in found:
        samples.append(sample if labelled else Sample(sample.name, sample.read))
        check_count(len(samples), path)
    if not samples:
        raise InputError(f"{path} holds no text.")
    if odd := [it for it in samples if (it.label is None) != (samples[0].label is None)]:
        raise InputError(f"Only one of {samples[0].name} and {odd[0].name} has a label.")
    folders: Literal["classes"] | None = "classes" if path.is_dir() and samples[0].label else None
    return Dataset(path, samples, {name: name for name in names}, folders=folders)


def _sample(where: str, text: str, label: Label | None) -> Sample:
    return Sample(where, partial(encode_text, text), label)


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line := line.strip():
            yield f"{path}, line {number}", line


def _files(folder: Path, role: str) -> Iterator[Sample]:
    """Yields a sample for each text file. With several folders inside, each is a class."""
    top, files = choose_split(folder, sample_files(folder, (".txt",)), role, has_classes=True)
    tables = sample_files(folder, (".csv", ".tsv", ".jsonl")) if role == "evaluation" else []
    if tables and all(file.parent == top for file in files):
        raise InputError(f"{tables[0]} may hold labels. Name it as the data, or move it away.")
    classes = {file: file.relative_to(top).parts[0] for file in files if file.parent != top}
    classes = classes if len(set(classes.values())) > 1 else {}
    return (Sample(str(file), partial(_read_file, file), classes.get(file)) for file in files)


def _read_file(path: Path) -> bytes:
    return encode_text(read_text(path).strip())


def _record(where: str, fields: dict[str, Any]) -> Sample:
    return _sample(where, _text_in(fields, where), label_in(fields, where))


def _text_in(fields: dict[str, Any], where: str) -> str:
    plain = {plain_heading(key): value for key, value in fields.items()}
    try:
        (text, *_) = (plain[key] for key in TEXT_HEADINGS if isinstance(plain.get(key), str))
        text.encode()
    except ValueError as error:
        raise InputError(f'{where} should be like {{"text": "...", "label": "..."}}.') from error
    if not text.strip():
        raise InputError(f"{where} has no text.")
    return str(text.strip())


def _studio(path: Path, document: Any, labelled: bool) -> Iterator[Sample]:
    for task in studio.read_tasks(path, document, labelled=labelled, inputs=TEXT_HEADINGS):
        yield _sample(task.where, _text_in(task.data, task.where), task.label)


def _table(path: Path, labelled: bool) -> tuple[Iterable[Sample], list[str]]:
    table = parse_headed_table(
        read_text(path), path, lambda it: plain_heading(it) in TEXT_HEADINGS, strict=True
    )
    if table is None:
        raise InputError(f"{path} has no column headed 'text'. Add a header, such as text,label.")
    header, rows = table
    headings = list(map(plain_heading, header))
    text_column = next(headings.index(it) for it in TEXT_HEADINGS if it in headings)
    if studio.is_export(header):
        return _studio(path, studio.records_in(header, rows), labelled), []
    read_label, names = label_reader(path, header, rows, text_column) if labelled else (None, [])
    samples = []
    for line, cells in rows:
        where = f"{path}, line {line}"
        if any(cells[len(header) :]):
            raise InputError(f"{where} has extra cells. Put quotes around a text with a comma.")
        label = read_label(cells, where) if read_label else None
        samples.append(_sample(where, cell(cells, text_column, f"{where} has no text"), label))
    return samples, names
