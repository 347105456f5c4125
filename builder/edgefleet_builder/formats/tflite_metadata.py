"""Reads what a TFLite file's TFLITE_METADATA and appended ZIP archive say of the model.

The numbers of the fields are those of TFLite Support's metadata_schema.fbs.
"""

import struct
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flatbuffers import number_types
from flatbuffers.table import Table

from edgefleet_builder.formats.tflite_file import name_of, read_model
from edgefleet_common.errors import InputError, TooLargeError

SUBGRAPHS = 3  # Of the model.
INPUTS, OUTPUTS = 2, 3  # Of a subgraph.
CONTENT, PROCESS_UNITS, FILES = 3, 4, 6  # Of a tensor.
AUDIO = 4  # A type of a content's properties, which lie as a process unit's options do.
SAMPLE_RATE = 0
FILE_NAME, FILE_TYPE = 0, 2
OPTIONS_TYPE, OPTIONS = 0, 1  # Of a process unit.
MEAN, STD = 0, 1
NORMALISATION = 1  # A type of options.
LABEL_FILES = (2, 3)  # Types of file: names along an axis, and names of values.
MAX_LABELS_BYTES = 16 * 2**20
MAX_ENTRIES = 4096  # The most that are read from one list.


@dataclass(frozen=True)
class TfliteMetadata:
    labels: str = ""  # The text of the first output's file that has one.
    mean: tuple[float, ...] = ()  # For pixels from 0 to 255.
    std: tuple[float, ...] = ()
    sample_rate: int | None = None


def read_metadata(path: Path) -> TfliteMetadata:
    model = read_model(path)
    entry = next((it for it in model.metadata or () if name_of(it) == "TFLITE_METADATA"), None)
    if entry is None:
        return TfliteMetadata()
    try:
        data = bytes(model.buffers[entry.buffer].data)
        graphs = _tables(Table(data, struct.unpack_from("<I", data)[0]), SUBGRAPHS)[:1]
        inputs, outputs = ([it for g in graphs for it in _tables(g, f)] for f in (INPUTS, OUTPUTS))
        return TfliteMetadata(_labels(path, outputs), *_normalisation(inputs), _sample_rate(inputs))
    except (
        struct.error,
        TypeError,
        ValueError,
        IndexError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise InputError(f"The metadata in {path} is damaged. Export the model again.") from error


def _labels(path: Path, outputs: list[Any]) -> str:
    """Returns the text of the first label file, or "" if a tool has dropped the archive.

    A tensor's further files are translations.
    """
    files = (file for tensor in outputs for file in _tables(tensor, FILES))
    file = next((it for it in files if _byte(it, FILE_TYPE) in LABEL_FILES), None)
    if file is None or not zipfile.is_zipfile(path):
        return ""
    name = file.String(file.Pos + _offset(file, FILE_NAME)).decode()
    with zipfile.ZipFile(path) as archive:
        if name not in archive.namelist():
            return ""
        if archive.getinfo(name).file_size > MAX_LABELS_BYTES:
            raise TooLargeError(f"{name} in {path} is past the limit of 16 MiB for labels.")
        return archive.read(name).decode("utf-8-sig")


def _normalisation(inputs: list[Any]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    for unit in (unit for tensor in inputs[:1] for unit in _tables(tensor, PROCESS_UNITS)):
        if _byte(unit, OPTIONS_TYPE) == NORMALISATION:
            options = _table(unit, OPTIONS)
            mean, std = _floats(options, MEAN) or (0.0,), _floats(options, STD) or (1.0,)
            if min(std) <= 0:
                raise ValueError("a deviation must be above zero")
            return mean, std
    return (), ()


def _sample_rate(inputs: list[Any]) -> int | None:
    content = _table(inputs[0], CONTENT) if inputs and _offset(inputs[0], CONTENT) else None
    if content is None or _byte(content, OPTIONS_TYPE) != AUDIO:
        return None
    properties = _table(content, OPTIONS)
    return int(properties.GetSlot(4 + 2 * SAMPLE_RATE, 0, number_types.Uint32Flags)) or None


def _table(table: Any, field: int) -> Any:
    return Table(table.Bytes, table.Indirect(table.Pos + _offset(table, field)))


def _offset(table: Any, field: int) -> int:
    return int(table.Offset(4 + 2 * field))


def _byte(table: Any, field: int) -> int:
    return int(table.GetSlot(4 + 2 * field, 0, number_types.Uint8Flags))


def _element_offsets(table: Any, field: int) -> range:
    """Returns the offset of each element of a list whose elements have four bytes."""
    if not (offset := _offset(table, field)):
        return range(0)
    start = table.Vector(offset)
    return range(start, start + 4 * min(table.VectorLen(offset), MAX_ENTRIES), 4)


def _tables(table: Any, field: int) -> list[Any]:
    return [Table(table.Bytes, table.Indirect(place)) for place in _element_offsets(table, field)]


def _floats(table: Any, field: int) -> tuple[float, ...]:
    return tuple(
        table.Get(number_types.Float32Flags, place) for place in _element_offsets(table, field)
    )
