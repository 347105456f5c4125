"""Reads devices and their labels from a CSV file, as spreadsheets save it."""

import csv
import io
import re
from pathlib import Path

import msgspec

from edgefleet_common.errors import InputError, TooLargeError
from edgefleet_ota.formats import NAME_PATTERN, NAME_RULE
from edgefleet_ota.messages import LABELS_RULE, Labels

MAX_BYTES = 16 * 2**20
NAME_HEADINGS = ("name", "device", "device_name", "hostname")
LINES_ABOVE_THE_HEADER = 20

Row = tuple[int, list[str]]  # With its line number.


def read_device_table(path: Path) -> dict[str, dict[str, str]]:
    """Labels by name. Each column but the name's is a label, and an empty cell changes nothing."""
    (_, header), *rows = _from_the_header(path)
    keys = [_key(cell) for cell in header]
    at = next(keys.index(heading) for heading in NAME_HEADINGS if heading in keys)
    if twice := [key for key in keys if key and keys.count(key) > 1]:
        raise InputError(f"{path} has two columns named {twice[0]}.")
    devices: dict[str, dict[str, str]] = {}
    for line, cells in rows:
        if cells == header or cells[0].startswith("#"):
            continue
        where, name = f"{path}, line {line}", "".join(cells[at : at + 1])
        if name.lower() in ("total", "totals", "sum") and line == rows[-1][0]:
            continue
        if not re.fullmatch(NAME_PATTERN, name):
            raise InputError(f"{where}: {name!r} is not a device's name. Use {NAME_RULE}.")
        labels = _labels(where, keys, cells, at)
        if devices.setdefault(name, labels) != labels:
            raise InputError(f"{where} lists {name} again, with other labels.")
    if not devices:
        raise InputError(f"{path} lists no device.")
    return devices


def _labels(where: str, keys: list[str], cells: list[str], name_column: int) -> dict[str, str]:
    filled = [at for at, cell in enumerate(cells) if cell and at != name_column]
    if any(at >= len(keys) or not keys[at] for at in filled):
        raise InputError(
            f"{where} has a cell under no heading. Quote a value that holds the separator."
        )
    labels = {keys[at]: cells[at] for at in filled}
    try:
        msgspec.convert(labels, Labels)
    except msgspec.ValidationError:
        raise InputError(f"{where}: {LABELS_RULE}") from None
    return labels


def _from_the_header(path: Path) -> list[Row]:
    if path.stat().st_size > MAX_BYTES:
        raise TooLargeError(f"{path} is past the limit of {MAX_BYTES >> 20} MiB.")
    try:
        text = path.read_text("utf-8-sig")
        readings = [_split(text, separator) for separator in ",;\t|"]
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None
    except csv.Error as error:
        raise InputError(f"{path} is not a CSV file: {error}.") from error
    tables = [
        rows[at:]
        for rows in readings
        for at, (_, cells) in enumerate(rows[:LINES_ABOVE_THE_HEADER])
        if set(map(_key, cells)) & set(NAME_HEADINGS)
    ]
    if not tables:
        raise InputError(f"{path} needs a header row with a column called name.")
    return max(tables, key=lambda rows: sum(map(bool, rows[0][1])))


def _split(text: str, separator: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return [row for row in rows if any(row[1])]


def _key(heading: str) -> str:
    return "_".join(heading.lower().split())
