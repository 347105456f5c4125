"""Reads devices and their labels from a CSV file, as spreadsheets save it."""

import re
from pathlib import Path

import msgspec

from edgefleet_common.errors import InputError
from edgefleet_common.text_files import parse_headed_table, read_text
from edgefleet_ota.formats import NAME_PATTERN, NAME_RULE
from edgefleet_ota.messages import LABELS_RULE, Labels

MAX_MB = 16
NAME_HEADINGS = ("name", "device", "device_name", "hostname")


def read_device_table(path: Path) -> dict[str, dict[str, str]]:
    """Returns each device's labels by its name.

    Each column but the name's is a label, and an empty cell changes nothing.
    """
    table = parse_headed_table(read_text(path, MAX_MB), path, lambda it: _key(it) in NAME_HEADINGS)
    if table is None:
        raise InputError(f"{path} needs a header row with a column called name.")
    header, rows = table
    keys = [_key(cell) for cell in header]
    at = next(keys.index(heading) for heading in NAME_HEADINGS if heading in keys)
    if twice := [key for key in keys if key and keys.count(key) > 1]:
        raise InputError(f"{path} has two columns named {twice[0]}.")
    devices: dict[str, dict[str, str]] = {}
    for line, cells in rows:
        if cells[0].startswith("#"):
            continue
        where, name = f"{path}, line {line}", "".join(cells[at : at + 1])
        if name.lower() in ("total", "totals", "sum") and line == rows[-1].line:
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


def _key(heading: str) -> str:
    return "_".join(heading.lower().split())
