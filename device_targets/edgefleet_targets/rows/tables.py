"""Reads a table of named readings, as loggers, programs and spreadsheets save one."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edgefleet_common.errors import InputError
from edgefleet_common.text_files import ROWS_TO_JUDGE, Row, Score, parse_table, read_text
from edgefleet_common.wording import quote_some
from edgefleet_targets.rows import times
from edgefleet_targets.rows.spec import find_names, plain_name

SUFFIXES = (".csv", ".tsv")
TOTALS = re.compile(r"(sub|grand ?)?totals?:?|sum|average|mean", re.IGNORECASE)
COMMENT = re.compile(r"#(?![A-Z/0]+[!?]?$)")  # A spreadsheet's #N/A or #DIV/0! is none.
FLAGS = {"true": "1", "false": "0"}
_SPACES = str.maketrans("\u2212", "-", " \xa0\u202f\u2009'\u2019")
_SOME_NUMBER = re.compile(r"[+-]?[.,]?[0-9][0-9.,]*([eE][+-]?[0-9]+)?")
_EITHER = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")  # A thousand, or a little over one.
_NUMBER = {
    mark: re.compile(
        rf"[+-]?([0-9]*|[1-9][0-9]{{0,2}}([{group}][0-9]{{3}})+)([{mark}][0-9]*)?([eE][+-]?[0-9]+)?"
    )
    for mark, group in (".,", ",.")
}


@dataclass(frozen=True)
class Readings:
    path: Path
    names: list[str]
    rows: list[Row]

    def place(self, wanted: Sequence[str]) -> list[int]:
        """The place of each column. Raises InputError if one is missing, or is there twice."""
        found = find_names(wanted, self.names)
        if missing := [name for name, it in zip(wanted, found, strict=True) if it is None]:
            raise InputError(
                f"{self.path} has no column {quote_some(missing)}, only {quote_some(self.names)}."
            )
        if twice := [it for it in found if it and self.names.count(it) > 1]:
            raise InputError(f"{self.path} has two columns named {twice[0]!r}. Rename one.")
        return [self.names.index(str(it)) for it in found]

    def has(self, wanted: Sequence[str]) -> bool:
        return None not in find_names(wanted, self.names)

    def is_numeric(self, name: str) -> bool:
        """Whether most of the column's first cells are numbers."""
        at = self.names.index(name)
        cells = [it.cells[at] for it in self.rows[:ROWS_TO_JUDGE]]
        return 2 * sum(map(_is_number, cells)) > len(cells)

    def texts(self, name: str) -> list[str]:
        (at,) = self.place([name])
        return [row.cells[at] for row in self.rows]

    def numbers(self, names: Sequence[str]) -> NDArray[np.float64]:
        """A column for each name. Its decimal mark is the one that it, or else the others, show."""
        columns = [[_bare(row.cells[at]) for row in self.rows] for at in self.place(names)]
        marks = [set(map(_decimal_mark, cells)) - {""} for cells in columns]
        table = np.empty((len(self.rows), len(names)))
        for at, cells in enumerate(columns):
            shown = marks[at] or set().union(*marks)
            table[:, at] = [
                self._number(cell, shown, row.line, names[at])
                for cell, row in zip(cells, self.rows, strict=True)
            ]
        return table

    def oldest_first(self) -> "Readings":
        """Goes by the columns that are named as times, or else by a first one that holds dates."""
        places = [at for at, name in enumerate(self.names) if times.is_time(name)]
        places = places or [0] * times.is_moment(self.rows[0].cells[0])
        places.sort(key=lambda at: "date" not in plain_name(self.names[at]))
        order = times.oldest_first([[row.cells[at] for row in self.rows] for at in places])
        return replace(self, rows=[self.rows[at] for at in order]) if order else self

    def _number(self, cell: str, marks: set[str], line: int, name: str) -> float:
        where = f"{self.path}, line {line}: the column {name!r}"
        if _EITHER.fullmatch(cell) and len(marks) != 1 and "," in cell:
            raise InputError(
                f"{where} has {cell}, in which the comma may mark decimals or thousands. "
                "Save the table with decimal points, and with no mark for thousands."
            )
        mark = next(iter(marks)) if len(marks) == 1 else _decimal_mark(cell) or "."
        if _SOME_NUMBER.fullmatch(cell) and _NUMBER[mark].fullmatch(cell):
            value = float(cell.replace("," if mark == "." else ".", "").replace(mark, "."))
            if math.isfinite(value):
                return value
        problem = f"has {cell[:40]!r}, which is not a number" if cell else "is empty"
        raise InputError(f"{where} {problem}. Correct the cell, or remove its row.")


def read_readings(path: Path) -> Readings:
    """The header is the fullest row above the numbers. A title and a row of units are left out."""
    rows = parse_table(read_text(path), path, _rank)
    if (found := _header(rows[:ROWS_TO_JUDGE])) is None:
        raise InputError(
            f"{path} should have a row of column names, and rows of numbers below it. A name "
            "cannot be a number, so write x0 for 0."
        )
    header, start = found
    names, kept, classes = header.cells, [], _classes(rows[start:])
    for line, cells in rows[start:]:
        is_total = TOTALS.fullmatch(next(filter(None, cells))) and cells[0] not in classes
        if cells == names or is_total or COMMENT.match(cells[0]):
            continue
        if any(cells[len(names) :]):
            raise InputError(
                f"{path}, line {line}, has {len(cells)} cells for {len(names)} columns. A decimal "
                "comma needs quotes, or semicolons between the cells."
            )
        kept.append(Row(line, (cells + [""] * len(names))[: len(names)]))
    if not kept:
        raise InputError(f"{path} has no rows of readings.")
    return Readings(path, [names[0].removeprefix("#").strip(), *names[1:]], kept)


def _classes(rows: Sequence[Row]) -> set[str]:
    """The words that recur in a first column of words. Such an `average` is no total."""
    counts = Counter(it.cells[0] for it in rows)
    if any(not word or any(map(str.isdigit, word)) for word in counts):
        return set()
    return {word for word, count in counts.items() if count > 1 and "total" not in word.lower()}


def _header(rows: Sequence[Row]) -> tuple[Row, int] | None:
    """Finds the header, and the place of the first row of readings."""
    for at, row in enumerate(rows):
        widest = max((len(it.cells) for it in rows[at:]), default=0)
        above = [it for it in rows[:at] if not _has_numbers(it) and 2 * _filled(it) >= widest]
        if _has_numbers(row) and above:
            return max(above, key=_filled), at
    return None


def _rank(rows: list[Row]) -> Score:
    """The right separator leaves the most numbers in rows as wide as the header."""
    header, start = _header(rows) or (None, 0)
    fitting = [it for it in rows[start:] if not header or len(it.cells) == len(header.cells)]
    numbers = sum(_is_number(cell) for it in fitting for cell in it.cells)
    return bool(header and len(header.cells) > 1), numbers


def _has_numbers(row: Row) -> bool:
    return any(map(_is_number, row.cells))


def _filled(row: Row) -> int:
    return sum(map(bool, row.cells))


def _bare(cell: str) -> str:
    bare = cell.translate(_SPACES)
    return bare if _SOME_NUMBER.fullmatch(bare) else FLAGS.get(cell.lower(), cell)


def _is_number(cell: str) -> bool:
    bare = _bare(cell)
    return bool(_SOME_NUMBER.fullmatch(bare)) and any(it.fullmatch(bare) for it in _NUMBER.values())


def _decimal_mark(cell: str) -> str:
    """The only decimal mark with which the cell is a number, if there is just one."""
    fitting = [mark for mark, number in _NUMBER.items() if number.fullmatch(cell)]
    return fitting[0] if len(fitting) == 1 else ""
