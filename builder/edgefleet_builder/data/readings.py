"""Data for a model of rows: a table with named columns, or arrays. Each sample becomes JSON."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from edgefleet_builder.data.arrays import read_arrays
from edgefleet_builder.data.field import read_field
from edgefleet_builder.data.files import ARRAYS, is_sample
from edgefleet_builder.data.samples import Dataset, Label, Sample, as_label
from edgefleet_builder.spec import Spec, locate
from edgefleet_builder.tasks import build_task
from edgefleet_common.errors import InputError
from edgefleet_common.text_files import read_text
from edgefleet_targets.inputs.arrays import decode_arrays
from edgefleet_targets.inputs.rows import Table, encode_table, to_table
from edgefleet_targets.rows.spec import RowsSpec
from edgefleet_targets.rows.tables import SUFFIXES, Readings, read_readings

MAX_SAMPLES, MAX_MEASURED_VALUES = 20_000, 2**22
LOOKED_AT = 4096  # Characters.


def readings_at(path: Path) -> Readings | None:
    """Reads a table of readings. None for other data, such as a table that lists files."""
    if path.suffix.lower() not in SUFFIXES or path.is_dir():
        return None
    words = re.split(r"[\s,;|\"']", read_text(path)[:LOOKED_AT])
    return None if any(map(is_sample, words)) else read_readings(path)


def read_rows(spec: Spec, rows: RowsSpec, folder: Path, role: str, scratch: Path) -> Dataset | None:
    if (written := getattr(spec.data, role)) is None:
        return None
    path = locate(written, folder, f"the {role} data")
    if from_the_field := read_field(path, spec, role):
        return replace(
            from_the_field, samples=[_as_json(it, rows) for it in from_the_field.samples]
        )
    if path.suffix.lower() in ARRAYS:
        data = read_arrays(path, scratch / role, values=build_task(spec.task).reads_values)
        samples = [replace(it, read=partial(_from_arrays, it, rows)) for it in data.samples]
        if not samples:
            raise InputError(f"The {role} data, {path}, holds no rows.")
        return replace(data, samples=samples[:: -(-len(samples) // MAX_SAMPLES)])
    if (table := readings_at(path)) is None:
        raise InputError(f"A model of rows takes a .csv, .tsv or .npz file, and not {path}.")
    table = table.oldest_first() if rows.window > 1 else table
    values = table.numbers(rows.columns)
    if len(values) < rows.window:
        raise InputError(f"{path} has {len(values)} rows, and a window needs {rows.window}.")
    labels = _labels(spec, table, is_needed=role == "evaluation")
    ends = range(rows.window, len(values) + 1)
    samples = [
        Sample(
            f"{path}#line {table.rows[end - 1].line}",
            partial(encode_table, values[end - rows.window : end], rows),
            _window_label(spec, labels[end - rows.window : end]) if labels else None,
        )
        for end in ends[:: -(-len(ends) // MAX_SAMPLES)]
    ]
    return Dataset(path, samples)


def tables_of(data: Dataset, rows: RowsSpec) -> NDArray[np.float64]:
    """The readings of samples from all over the data, each as a table."""
    step = len(data.samples) * rows.window * len(rows.columns) // MAX_MEASURED_VALUES + 1
    return np.array([table_of(it, rows) for it in data.samples[::step]])


def table_of(sample: Sample, rows: RowsSpec) -> Table:
    content = sample.read()
    assert isinstance(content, bytes)
    return to_table(msgspec.json.decode(content), rows)


def _as_json(sample: Sample, rows: RowsSpec) -> Sample:
    """A caller may have sent its readings as a file of arrays."""
    is_arrays = sample.name.endswith(ARRAYS)
    return replace(sample, read=partial(_from_arrays, sample, rows)) if is_arrays else sample


def _from_arrays(sample: Sample, rows: RowsSpec) -> bytes:
    try:
        given = sample.read()
        if isinstance(given, bytes):
            given = decode_arrays(given)
        return encode_table(to_table(given, rows), rows)
    except InputError as error:
        raise InputError(f"{sample.name}: {error}") from error


def _labels(spec: Spec, table: Readings, *, is_needed: bool) -> list[Label] | None:
    names = spec.data.targets
    if not names or not (is_needed or table.has(names)):
        return None
    if spec.task == "regression":
        return [as_label(row) for row in table.numbers(names).tolist()]
    return [as_label(row) for row in zip(*map(table.texts, names), strict=True)]


def _window_label(spec: Spec, labels: Sequence[Label]) -> Label:
    """That of its last row. One anomalous row, though, makes a whole window anomalous."""
    if spec.task == "anomaly" and len(labels) > 1:
        return as_label(sorted(set(map(str, labels))))
    return labels[-1]
