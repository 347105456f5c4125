"""Named readings as a model's input: one row, or a window of them, as JSON or as arrays."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from edgefleet_common.errors import InputError, TooLargeError
from edgefleet_common.wording import quote_some
from edgefleet_targets.inputs import Looks, Port, Prepared
from edgefleet_targets.inputs.arrays import ArrayInput, to_inputs
from edgefleet_targets.pipeline_spec import PipelineSpec
from edgefleet_targets.preprocess import Frame, Geometry
from edgefleet_targets.rows.drawing import draw_readings
from edgefleet_targets.rows.spec import RowsSpec, find_names
from edgefleet_targets.tasks import Predictions
from edgefleet_targets.tensors import Tensors

MAX_JSON_BYTES = 16 * 2**20
ARRAY_FILES = (b"\x93NUMPY", b"PK\x03\x04")
LEVELS_IN_A_DEVIATION = 20  # So that a summary's bins reach to 12 deviations.

Table = NDArray[np.float64]  # A row for each moment, and a column for each name.


class RowInput(ArrayInput):
    looks_are_distances = True

    def __init__(self, spec: PipelineSpec, ports: Sequence[Port], tokenizer: Path | None) -> None:
        super().__init__(spec, ports, tokenizer)
        assert spec.rows is not None
        self.rows, self._inputs = spec.rows, spec.sample_inputs
        self._mean, self._std = np.array(spec.rows.mean), np.array(spec.rows.std)
        self._centres, self._spreads = (
            np.array([getattr(it, key) for it in spec.rows.usual]) for key in ("centre", "spread")
        )

    def decode(self, given: Any, pixel_format: str = "rgb") -> Table:
        if isinstance(given, bytes | bytearray | memoryview):
            is_arrays = bytes(given[:6]).startswith(ARRAY_FILES)
            given = super().decode(given) if is_arrays else self._parse(bytes(given))
        elif isinstance(given, str | Frame):
            raise InputError(_how_to_send(self.rows))
        return to_table(given, self.rows)

    def prepare(self, decoded: Any) -> Prepared:
        with np.errstate(over="ignore"):
            table = (decoded - self._mean) / self._std
        tensors, start = {}, 0
        for info in self._inputs:
            width = math.prod(info.least_shape) // self.rows.window
            block, start = table[:, start : start + width], start + width
            block = block.T if self.rows.layout == "columns-first" else block
            tensors[info.name] = block.reshape(info.least_shape)
        return self.adopt(to_inputs(tensors, self._inputs))

    def looks(self, prepared: Prepared) -> Looks | None:
        """How far the least usual column lies from its usual readings."""
        if not (varies := self._spreads > 0).any() or prepared.real is None:
            return None
        window, blocks = self.rows.window, prepared.real.values()
        table = np.hstack([_as_rows(it, window, self.rows.layout) for it in blocks])
        apart = (table * self._std + self._mean - self._centres)[:, varies] / self._spreads[varies]
        furthest = float(np.abs(apart).mean(axis=0).max())
        return (LEVELS_IN_A_DEVIATION * min(furthest, 1e6),)

    def inspect(self, batch: Tensors) -> tuple[Geometry | None, Looks | None]:
        first = self.split(to_inputs(batch, self.spec.inputs), always=True)[0]
        return None, self.looks(self.adopt(first))

    def draw(self, decoded: Any, answer: Predictions) -> Image.Image:
        return draw_readings(self.rows.columns, decoded, self.rows.usual)

    def _parse(self, data: bytes) -> Any:
        if len(data) > MAX_JSON_BYTES:
            raise TooLargeError(f"The JSON is past the limit of {MAX_JSON_BYTES >> 20} MiB.")
        try:
            return msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"))
        except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
            raise InputError(f"{error}. {_how_to_send(self.rows)}") from error


def to_table(given: Any, rows: RowsSpec) -> Table:
    """Reads a mapping of columns, a list of rows by name, or one array in the model's order."""
    if isinstance(given, list | tuple) and given and all(isinstance(it, Mapping) for it in given):
        _check_length(len(given), rows)
        return np.vstack([_by_name(it, rows, 1) for it in given])
    if isinstance(given, Mapping):
        (name, first), *others = given.items() or [("", None)]
        is_whole = isinstance(first, np.ndarray) and not others and name not in rows.columns
        if not is_whole:
            return _by_name(given, rows, rows.window)
        given = first
    if not isinstance(given, np.ndarray):
        raise InputError(_how_to_send(rows))
    sides = (rows.window, len(rows.columns))[:: -1 if rows.layout == "columns-first" else 1]
    fitting = ([it for it in sides if it > 1], [math.prod(sides)])
    if [it for it in given.shape if it != 1] not in fitting:
        raise InputError(f"An array of shape {list(given.shape)} does not fit {list(sides)}.")
    if given.dtype.kind not in "biuf" or not np.isfinite(given).all():
        raise InputError("The array should hold finite numbers.")
    return _as_rows(given, rows.window, rows.layout)


def encode_table(table: Table, rows: RowsSpec) -> bytes:
    """As a request carries it. The order of the columns leaves no trace."""
    columns = (table[0] if rows.window == 1 else table.T).tolist()
    return msgspec.json.encode(dict(zip(rows.columns, columns, strict=True)), order="sorted")


def _by_name(given: Mapping[str, Any], rows: RowsSpec, length: int) -> Table:
    found = find_names(rows.columns, map(str, given))
    if missing := [name for name, it in zip(rows.columns, found, strict=True) if it is None]:
        raise InputError(f"The input lacks {quote_some(missing)}. {_how_to_send(rows)}")
    table = np.empty((length, len(found)))
    for at, name in enumerate(found):
        cells = given[str(name)]
        cells = cells.ravel().tolist() if isinstance(cells, np.ndarray | np.generic) else cells
        cells = cells if isinstance(cells, list | tuple) else [cells]
        if len(cells) != length:
            raise InputError(
                f"The column {name!r} has {len(cells)} values, and the model takes {length}."
            )
        if not all(isinstance(it, int | float) and abs(it) < 1e300 for it in cells):
            raise InputError(f"The column {name!r} should hold finite numbers, without quotes.")
        table[:, at] = cells
    return table


def _check_length(length: int, rows: RowsSpec) -> None:
    if length != rows.window:
        raise InputError(f"This is {length} rows, and the model takes {rows.window} at a time.")


def _as_rows(values: NDArray[Any], window: int, layout: str) -> Table:
    turned = layout == "columns-first"
    return np.asarray(values.reshape(-1, window).T if turned else values.reshape(window, -1), float)


def _how_to_send(rows: RowsSpec) -> str:
    value = "a number" if rows.window == 1 else f"a list of {rows.window} numbers"
    return f"Send a JSON object with {value} for each of {quote_some(rows.columns)}."
