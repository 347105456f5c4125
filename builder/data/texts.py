"""Data for a model of text: lines, a table, JSON lines, or a folder of files."""

import csv
import io
import json
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from builder.data.files import check_count, read_text, sample_files
from builder.data.samples import Dataset, Sample
from builder.data.table import LABEL_HEADINGS, ROWS_TO_JUDGE, Row, cell, label_column, plain_heading
from device_targets.errors import InputError
from device_targets.text import encode_text

SEPARATORS = ",;\t|"
TEXT_HEADINGS = ("text", "sentence", "review", "content", "message")


def read_texts(path: Path, *, labelled: bool) -> Dataset:
    """Labels are read only if they are wanted."""
    match "folder" if path.is_dir() else path.suffix.lower():
        case "folder":
            found = _files(path)
        case ".txt":
            found = (_sample(where, line, None) for where, line in _lines(path))
        case ".csv" | ".tsv":
            found = _table(path, labelled)
        case ".jsonl":
            found = (_record(where, line) for where, line in _lines(path))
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
    return Dataset(path, samples)


def _sample(where: str, text: str, label: str | None) -> Sample:
    return Sample(where, partial(encode_text, text), label)


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line := line.strip():
            yield f"{path}, line {number}", line


def _files(folder: Path) -> Iterator[Sample]:
    """With several folders inside, each is a class."""
    files = sample_files(folder, (".txt",))
    classes = {file: file.relative_to(folder).parts[0] for file in files if file.parent != folder}
    classes = classes if len(set(classes.values())) > 1 else {}
    return (Sample(str(file), partial(_read_file, file), classes.get(file)) for file in files)


def _read_file(path: Path) -> bytes:
    return encode_text(read_text(path).strip())


def _record(where: str, line: str) -> Sample:
    try:
        fields = {plain_heading(key): value for key, value in json.loads(line).items()}
        (text, *_) = (fields[key] for key in TEXT_HEADINGS if isinstance(fields.get(key), str))
        text.encode()
    except (ValueError, AttributeError, RecursionError) as error:
        raise InputError(f'{where} should be like {{"text": "...", "label": "..."}}.') from error
    if not text.strip():
        raise InputError(f"{where} has no text.")
    labels = (str(fields[key]) for key in LABEL_HEADINGS if fields.get(key) is not None)
    return _sample(where, text.strip(), next(labels, None))


def _table(path: Path, labelled: bool) -> Iterator[Sample]:
    content = read_text(path)
    separator = max(SEPARATORS, key=lambda it: len(_header(content, it)[1]))
    start, header = _header(content, separator)
    if not header:
        raise InputError(f"{path} has no column headed 'text'. Add a header, such as text,label.")
    headings = list(map(plain_heading, header))
    text_column = next(headings.index(it) for it in TEXT_HEADINGS if it in headings)
    rows = [row for row in _whole(path, content, separator) if row[0] > start and row[1] != header]
    column = label_column(path, header, rows, text_column) if labelled else None
    for line, cells in rows:
        where = f"{path}, line {line}"
        if any(cells[len(header) :]):
            raise InputError(f"{where} has extra cells. Put quotes around a text with a comma.")
        label = None if column is None else cell(cells, column, f"{where} has no label")
        yield _sample(where, cell(cells, text_column, f"{where} has no text"), label)


def _header(content: str, separator: str) -> Row:
    """The first row that heads a column of texts, or an empty one."""
    for number, line in enumerate(islice(io.StringIO(content), ROWS_TO_JUDGE), 1):
        cells = [it.strip(' \t\n"') for it in line.split(separator)]
        if set(map(plain_heading, cells)) & set(TEXT_HEADINGS):
            return number, cells
    return 0, []


def _whole(path: Path, content: str, separator: str) -> list[Row]:
    """Programs write tabs without quoting, and then a quotation mark belongs to the text."""
    for quoted in (True, False) if separator == "\t" else (True,):
        file = io.StringIO(content)
        reader = csv.reader(
            file,
            delimiter=separator,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=True,
        )
        try:
            rows = [(reader.line_num, [it.strip() for it in cells]) for cells in reader]
        except csv.Error as error:
            problem = f"{path}, line {reader.line_num}, cannot be read: {error}. Check its quotes."
        else:
            return [row for row in rows if any(row[1])]
    raise InputError(problem)
