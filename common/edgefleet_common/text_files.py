"""Reads users' text files, and tables as programs and spreadsheets save them.

A table does not say what separates its cells. Each separator is therefore tried on the first rows,
and the caller says which reading looks most like the table that it expects.
"""

import csv
import io
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from edgefleet_common.errors import InputError, TooLargeError

MAX_TEXT_MB = 512
SEPARATORS = ",;\t|"
ROWS_TO_JUDGE = 50

Score = tuple[int, ...]


class Row(NamedTuple):
    """A row that is not empty, with the spaces around its cells removed."""

    line: int
    cells: list[str]


def read_text(path: Path, limit_mb: int = MAX_TEXT_MB) -> str:
    form = "CSV UTF-8" if path.suffix.lower() == ".csv" else "UTF-8"  # As spreadsheets name it.
    not_text = f"{path} is not UTF-8 text. Save it as {form}."
    try:
        if path.stat().st_size > limit_mb * 2**20:
            raise TooLargeError(f"{path} is past the limit of {limit_mb} MiB for such a file.")
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(not_text) from error
    if "\0" in text:
        raise InputError(not_text)
    return text


def parse_table(
    text: str,
    where: object,
    score: Callable[[list[Row]], Score],
    *,
    or_spaces: bool = False,
    strict: bool = False,
) -> list[Row]:
    """Splits a table by the separator whose first rows get the highest score.

    `or_spaces` lets spaces separate cells too, if that scores higher in the score's first place.
    `strict` refuses a stray quotation mark, where dropping it would change the user's text.
    """
    scores = {it: score(_first_rows(text, it)) for it in SEPARATORS + " " * or_spaces}
    separator = max(SEPARATORS, key=scores.__getitem__)
    if or_spaces and scores[" "][0] > scores[separator][0]:
        separator = " "
    try:
        return list(_split(text, where, separator, strict=strict))
    except InputError:
        if not (strict and separator == "\t"):
            raise
    # Programs write tabs without quoting, and then a quotation mark belongs to the text.
    return list(_split(text, where, separator, quoted=False))


def parse_headed_table(
    text: str, where: object, is_heading: Callable[[str], bool], *, strict: bool = False
) -> tuple[list[str], list[Row]] | None:
    """Returns a table's header and the rows below it, or None if it has no such header.

    The header is the first row in which `is_heading` knows a cell. A row of one cell may be a
    title, so it counts only if there is no wider one. Repeats of the header are left out.
    """

    def rank(row: Row) -> Score:
        filled = sum(map(bool, row.cells))
        return (filled > 1, -row.line, filled) if any(map(is_heading, row.cells)) else ()

    rows = parse_table(text, where, lambda first: max(map(rank, first), default=()), strict=strict)
    header = max(rows[:ROWS_TO_JUDGE], key=rank, default=None)
    if header is None or not rank(header):
        return None
    return header.cells, [it for it in rows if it.line > header.line and it.cells != header.cells]


def _first_rows(text: str, separator: str) -> list[Row]:
    rows = []
    with suppress(InputError):  # It may be the wrong separator. The right one reports it later.
        for row in islice(_split(text, "", separator), ROWS_TO_JUDGE):
            rows.append(row)
    return rows


def _split(
    text: str, where: object, separator: str, *, strict: bool = False, quoted: bool = True
) -> Iterator[Row]:
    reader = csv.reader(
        io.StringIO(text),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=strict,
    )
    try:
        for cells in reader:
            if any(stripped := [it.strip() for it in cells]):
                yield Row(reader.line_num, stripped)
    except csv.Error as error:
        raise InputError(
            f"{where}, line {reader.line_num}, cannot be read: {error}. Check its quotes."
        ) from error
