"""A table of paths and labels, as a program or a spreadsheet saves it."""

import contextlib
import csv
import io
import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from builder.data.files import check_count, is_sample, read_text
from builder.data.samples import Dataset, file_sample
from device_targets.errors import InputError

SEPARATORS = ",;\t| "
LABEL_HEADINGS = ("label", "labels", "class", "classname", "classid", "category", "target", "y")
ROWS_TO_JUDGE = 50

Row = tuple[int, list[str]]  # With its line number.


def read_table(path: Path, roots: Sequence[Path]) -> Dataset:
    """A relative path starts from the first of `roots` in which the file exists."""
    rows = _rows(path)
    start = next((i for i, (_, cells) in enumerate(rows) if any(map(is_sample, cells))), None)
    if start is None:
        raise InputError(f"{path} names no picture or array. Each row should hold path,label.")
    header = rows[start - 1][1] if start else []
    path_column = [is_sample(it) for it in rows[start][1]].index(True)
    column = label_column(path, header, rows[start:], path_column)
    check_count(len(rows), path)
    samples = []
    for line, cells in rows[start:]:
        if cells == header or cells[0].startswith("#"):
            continue
        where = f"{path}, line {line}"
        name = cell(cells, path_column, f"{where} has no path")
        if column is not None and any(cells[max(len(header), column + 1) :]):
            raise InputError(f"{where} has extra cells. Put quotes around a label with a comma.")
        label = None if column is None else cell(cells, column, f"{where} has no label")
        samples.append(file_sample(find_file(name, roots, where), label))
    return Dataset(path, samples)


def find_file(name: str, roots: Sequence[Path], where: str) -> Path:
    for root in roots:
        with contextlib.suppress(OSError):  # Such as a name that is too long.
            if (path := root / name.replace("\\", "/")).is_file():
                return path
    raise InputError(f"{where} names {name!r}, which is not a file in {roots[0]}.")


def _rows(path: Path) -> list[Row]:
    text = read_text(path)

    def split(separator: str, limit: int | None = None) -> list[Row]:
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        rows = ((reader.line_num, [it.strip() for it in cells]) for cells in reader)
        return list(islice((row for row in rows if any(row[1])), limit))

    def merit(separator: str) -> tuple[int, int]:
        """Rows in which a file's name comes out whole, and then those with more beside it."""
        rows = [cells for _, cells in split(separator, ROWS_TO_JUDGE) if any(map(is_sample, cells))]
        return len(rows), sum(len(cells) > 1 for cells in rows) if separator != " " else 0

    try:
        return split(max(SEPARATORS, key=merit))
    except csv.Error as error:
        raise InputError(f"{path} is not a table that can be read: {error}.") from error


def plain_heading(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold())


def label_column(path: Path, header: list[str], rows: list[Row], path_column: int) -> int | None:
    headings = list(map(plain_heading, header))
    for wanted in LABEL_HEADINGS:
        if wanted in headings and headings.index(wanted) != path_column:
            return headings.index(wanted)
    used = {i for _, cells in rows for i, it in enumerate(cells) if it} - {path_column}
    if len(used) > 1:
        raise InputError(f"{path} has several columns. Head the one with the classes 'label'.")
    return min(used, default=None)


def cell(cells: list[str], column: int, complaint: str) -> str:
    if column >= len(cells) or not cells[column]:
        raise InputError(f"{complaint}: {', '.join(cells)[:80]!r}.")
    return cells[column]
