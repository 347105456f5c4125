"""A table of paths and labels, as a program or a spreadsheet saves it."""

import ast
import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path

from edgefleet_builder.data import studio
from edgefleet_builder.data.files import check_count, is_sample, plain_heading
from edgefleet_builder.data.matching import as_flag
from edgefleet_builder.data.paths import FileFinder
from edgefleet_builder.data.samples import Dataset, Label, as_label, file_sample
from edgefleet_common.errors import InputError
from edgefleet_common.text_files import Row, Score, parse_table, read_text

LABEL_HEADINGS = (
    *("label", "labels", "class", "classname", "classid", "category", "target", "y"),
    *("classes", "categories", "tags"),
)
ROW_HEADINGS = ("", "id", "index", "unnamed0")  # Of a column that only counts the rows.
BOX_HEADINGS = {"xmin", "x1", "bbox", "bboxx", "xtl"}
ROBOFLOW_TABLE = "_classes.csv"

LabelReader = Callable[[list[str], str], Label | None]  # Given a row's cells, and where it is.


def read_table(path: Path, roots: Sequence[Path], *, labelled: bool = True) -> Dataset:
    """Reads a table of files and labels.

    A relative path starts from the first of `roots` in which the file exists.
    """
    header, rows = _body(path)
    if studio.is_export(header):
        return studio.read_pictures(path, studio.records_in(header, rows), roots, labelled=labelled)
    if labelled and BOX_HEADINGS.intersection(map(plain_heading, header)):
        raise InputError(f"{path} is a table of boxes. Export them as COCO, YOLO or Pascal VOC.")
    path_column = [is_sample(it) for it in rows[0].cells].index(True)
    read_label, names = label_reader(path, header, rows, path_column) if labelled else (None, [])
    finder, samples = FileFinder(roots), []
    for line, cells in rows:
        where = f"{path}, line {line}"
        name = cell(cells, path_column, f"{where} has no path")
        label = read_label(cells, where) if read_label else None
        samples.append(file_sample(finder.find(name, where), label))
    others = (tuple(header[1:]),) if path.name == ROBOFLOW_TABLE else ()
    return Dataset(path, samples, {name: name for name in names}, others)


def heads_labels(path: Path) -> bool:
    """Whether a table says that it holds labels, and not other facts of its files."""
    try:
        header = _body(path)[0]
    except InputError:
        return False
    is_export = path.name == ROBOFLOW_TABLE or studio.is_export(header)
    return is_export or any(plain_heading(it) in LABEL_HEADINGS for it in header)


def label_reader(
    path: Path, header: list[str], rows: list[Row], input_column: int
) -> tuple[LabelReader | None, list[str]]:
    """Makes a reader of labels from one column, or from a column of 0 and 1 for each class.

    In the second case it also returns those classes.
    """
    headings = dict(enumerate(map(plain_heading, header)))
    headings.pop(input_column, None)
    headed = [i for wanted in LABEL_HEADINGS for i, it in headings.items() if it == wanted]
    used = sorted({i for _, cells in rows for i, it in enumerate(cells) if it} - {input_column})
    flagged = {i for _, cells in rows for i, it in enumerate(cells) if as_flag(it) is not None}
    flags = [i for i in used if i in flagged and headings.get(i, "") not in ROW_HEADINGS]
    are_flags = len(flags) > 1 and all(
        as_flag(cells[i] or "0") is not None for _, cells in rows for i in flags if i < len(cells)
    )
    if path.name == ROBOFLOW_TABLE or (are_flags and not headed):
        names = {i: header[i] for i in flags if headings[i] != "unlabeled"}
        return lambda cells, where: _flagged(names, len(header), cells, where), [*names.values()]
    if not headed and len(used) > 1:
        raise InputError(
            f"{path} has several columns. Head the one with the classes 'label' or, with a column "
            "for each class, write only 0 and 1 in them."
        )
    column = next(iter(headed or used), None)
    if column is None:
        return None, []
    if column not in used:
        raise InputError(
            f"{path} has no label in its column {header[column]!r}. Fill or remove it."
        )

    def read(cells: list[str], where: str) -> Label:
        if any(cells[max(len(header), column + 1, input_column + 1) :]):
            raise InputError(f"{where} has extra cells. Put quotes around a label with a comma.")
        return _label_in(cells[column] if column < len(cells) else "")

    return read, []


def cell(cells: list[str], column: int, complaint: str) -> str:
    if column >= len(cells) or not cells[column]:
        raise InputError(f"{complaint}: {', '.join(cells)[:80]!r}.")
    return cells[column]


def _flagged(names: dict[int, str], width: int, cells: list[str], where: str) -> Label:
    flags = {i: as_flag(cells[i] or "0") if i < len(cells) else None for i in names}
    if None in flags.values() or any(cells[width:]):
        raise InputError(f"{where} should hold 0 or 1 for each class in the header.")
    return as_label(names[i] for i in names if flags[i])


def _label_in(text: str) -> Label:
    """Reads a cell's label, which may be a list as pandas writes one."""
    if text.startswith("[") and text.endswith("]"):
        with contextlib.suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            return as_label(ast.literal_eval(text.replace("' '", "', '")))
    return text or ()


def _body(path: Path) -> tuple[list[str], list[Row]]:
    """Returns the header, if there is one, and the rows of samples."""
    rows = parse_table(read_text(path), path, _score, or_spaces=True)
    check_count(len(rows), path)
    named = (i for i, (_, cells) in enumerate(rows) if _names_a_sample(cells))
    if (start := next(named, None)) is None:
        raise InputError(
            f"{path} names no picture, sound or array. Each row should hold path,label."
        )
    header = rows[start - 1].cells if start else []
    return header, [row for row in rows[start:] if row.cells != header and row.cells[0][:1] != "#"]


def _names_a_sample(cells: list[str]) -> bool:
    return any(map(is_sample, cells)) and not cells[0].startswith("#")


def _score(rows: list[Row]) -> Score:
    """Counts the rows in which a file's name comes out whole, and those with more beside it."""
    named = [cells for _, cells in rows if any(map(is_sample, cells))]
    return len(named), sum(len(cells) > 1 for cells in named)
