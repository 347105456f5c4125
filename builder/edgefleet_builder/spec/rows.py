"""Works out the pipeline of a model of rows, from the spec, the model and the data's header."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from edgefleet_builder.data.field import holds_rows
from edgefleet_builder.data.readings import readings_at, tables_of
from edgefleet_builder.data.samples import Dataset
from edgefleet_builder.metrics.values import usual_of
from edgefleet_builder.source import Source
from edgefleet_builder.spec import Spec, locate
from edgefleet_builder.spec.tensors import tensor_pipeline
from edgefleet_builder.tasks import build_task
from edgefleet_common.errors import InputError, ModelError
from edgefleet_common.toml import convert_table
from edgefleet_common.wording import quote_some
from edgefleet_targets.pipeline import Pipeline, PipelineSpec
from edgefleet_targets.rows.spec import RowsSpec, plain_name
from edgefleet_targets.rows.tables import Readings
from edgefleet_targets.rows.times import is_time
from edgefleet_targets.tensors import TensorInfo

TARGETS = re.compile(r"labels?|targets?|y|class|(is)?(anomal(y|ous)|outlier|fault)")
COUNTERS = re.compile(r"|index|id|row|unnamed\d*")  # pandas leaves its index without a name.
TRIED_ROWS, MOST_TRIED_COLUMNS = 48, 32
HOW_TO_NAME = "Under [rows], list the columns in the order that the model was trained on."


def settle_rows(spec: Spec, path: Path, source: Source) -> tuple[Spec, RowsSpec | None]:
    """Completes `[rows]`, and `target` under `[data]`, if the model takes rows."""
    written = dict.fromkeys(filter(None, (spec.data.evaluation, spec.data.calibration)))
    is_other = build_task(spec.task).is_raw or len(source.inputs[0].shape) > 3
    if spec.rows is None and is_other:
        return spec, None
    found = (readings_at(locate(it, path.parent, "the data")) for it in written)
    tables, table = list(filter(None, found)), dict(spec.rows or {})
    is_named = build_task(spec.task).reads_values and has_named_inputs(source)
    # A caller names its readings in any order, so those from the field cannot show the model's.
    is_named |= any(holds_rows(locate(it, path.parent, "the data")) for it in written)
    if spec.rows is None and not tables and not is_named:
        return spec, None
    if "usual" in table:
        raise InputError(f"{path} has the unknown key rows.usual.")
    if "columns" not in table:
        table["columns"] = _columns(spec, path, source, tables, table)
    rows = _fitted(table, path, source)
    if spec.data.target is None and tables:
        data = msgspec.structs.replace(spec.data, target=_target(spec, source, tables[0], rows))
        spec = msgspec.structs.replace(spec, data=data)
    return spec, rows


def has_named_inputs(source: Source) -> bool:
    """Whether each input is one column, as from a data frame."""
    inputs = source.inputs
    return len(inputs) > 1 and all(
        it.shape[1:] in ((), (1,)) and it.shape[0] <= 1 for it in inputs if it.shape
    )


def rows_pipeline(
    spec: Spec, path: Path, source: Source, rows: RowsSpec, data: Dataset | None = None
) -> PipelineSpec:
    shapes = _shapes(source, rows)
    sample = {it.name: np.zeros(shape) for it, shape in zip(source.inputs, shapes, strict=True)}
    if data:
        columns = tables_of(data, rows).reshape(-1, len(rows.columns)).T
        rows = msgspec.structs.replace(rows, usual=tuple(map(usual_of, columns)))
    return msgspec.structs.replace(tensor_pipeline(spec, path, source, sample), rows=rows)


def output_size(source: Source) -> int:
    """How many values the first output has for one sample. scikit-learn's may not state it."""
    inputs = {it.name: np.zeros(it.least_shape, it.dtype) for it in source.inputs}
    batch = source.inputs[0].least_shape[0] if _has_fixed_batch(source) else 1
    with suppress(ModelError):
        return int(source.runtime.infer(inputs)[source.outputs[0].name].size) // batch
    return math.prod(source.outputs[0].least_shape) // batch


def _has_fixed_batch(source: Source) -> bool:
    first, answer = source.inputs[0].shape, source.outputs[0].shape
    return len(first) > 1 and len(answer) > 1 and first[0] == answer[0] > 1


def _sides(info: TensorInfo, source: Source) -> tuple[int, ...]:
    """An input's shape for one sample, with a batch of 1 if it has a batch."""
    is_batched = info.shape[:1] == (-1,) or _has_fixed_batch(source)
    return (1, *info.shape[1:]) if is_batched else info.shape


def _shapes(source: Source, rows: RowsSpec) -> list[tuple[int, ...]]:
    """Each input's shape for one sample. Open sizes are the window, and then the columns."""
    width = len(rows.columns) if len(source.inputs) == 1 else 1
    shapes = []
    for info in source.inputs:
        sides = _sides(info, source)
        left = [rows.window, width][:: -1 if rows.layout == "columns-first" else 1]
        if sides.count(-1) == 1:
            left = [max(1, rows.window * width // -math.prod(sides))]
        shapes.append(tuple(it if it > 0 else left.pop(0) if left else 1 for it in sides))
    return shapes


def _fitted(table: dict[str, Any], path: Path, source: Source) -> RowsSpec:
    """Fills in the window and the layout, where the model's shape shows them."""
    given = {
        key: [it] if key in ("mean", "std") and not isinstance(it, list) else it
        for key, it in table.items()
    }
    rows = convert_table(given, RowsSpec, path, "rows.")
    sides, width = [_sides(it, source) for it in source.inputs], len(rows.columns)
    takes = f"The model takes {', '.join(map(str, source.inputs))}"
    long = [it for it in sides[0] if it != 1]
    if "window" not in table:
        if any(-1 in it for it in sides) and len(sides[0]) > 2:
            raise InputError(f"{takes}, which leaves its length open. Set window under [rows].")
        size = sum(math.prod(it) for it in sides)
        is_series = len(long) > 1 or width == len(sides)
        rows = msgspec.structs.replace(rows, window=max(1, size // width) if is_series else 1)
    if "layout" not in table and len(long) == 2 and long[0] == width != long[1]:
        rows = msgspec.structs.replace(rows, layout="columns-first")
    shapes = _shapes(source, rows)
    wanted = [rows.window, width][:: -1 if rows.layout == "columns-first" else 1]
    is_turned = (
        len(shapes) == 1 and len(long) == 2 and [it for it in shapes[0] if it != 1] != wanted
    )
    sizes = list(map(math.prod, shapes))
    if is_turned or sum(sizes) != rows.window * width or any(it % rows.window for it in sizes):
        raise InputError(
            f"{takes}, which is not {rows.window} of the {width} columns "
            f"{quote_some(rows.columns)}, {rows.layout}. Correct [rows] in {path}."
        )
    return rows


def _columns(
    spec: Spec, path: Path, source: Source, tables: Sequence[Readings], given: dict[str, Any]
) -> list[str]:
    if has_named_inputs(source):
        return [it.name for it in source.inputs]
    if not tables:
        raise InputError(f"{path} names no columns. {HOW_TO_NAME}")
    # Calibration data often lacks the target, and then shows the columns more clearly.
    table, sides = min(tables, key=lambda it: len(it.names)), _sides(source.inputs[0], source)
    named = spec.data.targets if table.has(spec.data.targets) else ()
    taken = [table.names[at] for at in table.place(named)]
    taken += [it for it in table.names if TARGETS.fullmatch(plain_name(it))] * (not taken)
    numeric = [it for it in table.names if it not in taken and table.is_numeric(it)]
    plain = [it for it in numeric if not _is_bookkeeping(it)]
    long = [it for it in sides if it != 1] or [1]
    window = given.get("window") if isinstance(given.get("window"), int) else None
    widths = (
        long[::-1] if len(long) > 1 else [long[0] // max(window or 1, 1), 1][: 1 if window else 2]
    )
    extra = 0 if taken else output_size(source) if spec.task == "regression" else 1
    found = None
    for width in widths if len(source.inputs) == 1 else ():
        if len(plain) == width:
            found = plain
        elif len(plain) == width + extra:
            found = _without_target(
                spec, path, source, table, plain, given | {"columns": plain[:width]}
            )
        elif len(numeric) == width:
            found = numeric
        if found:
            break
    if not found:
        raise InputError(
            f"The model takes {', '.join(map(str, source.inputs))}, and {table.path} has the "
            f"numbers {quote_some(plain) or 'of no column'}. {HOW_TO_NAME}"
        )
    if any((places := it.place(found)) != sorted(places) for it in tables):
        raise InputError(f"The data's tables have their columns in different orders. {HOW_TO_NAME}")
    return found


def _without_target(
    spec: Spec, path: Path, source: Source, table: Readings, names: list[str], given: dict[str, Any]
) -> list[str]:
    """Leaves out the target: the column that the model predicts best from the rest, or the last."""
    rows = _fitted(given, path, source)
    if spec.task != "regression":
        counts = {it: len(set(table.texts(it))) for it in names}
        target = min(reversed(names), key=counts.__getitem__)
        return [it for it in names if it != target]
    if len(names) != len(rows.columns) + 1 or len(names) > MOST_TRIED_COLUMNS:
        return list(rows.columns)
    model = Pipeline(rows_pipeline(spec, path, source, rows), (), source.runtime)
    values = table.numbers(names)
    ends = np.arange(rows.window, len(values) + 1)[:: len(values) // TRIED_ROWS + 1]

    def error(at: int) -> float:
        rest, wanted = np.delete(values, at, axis=1), values[ends - 1, at]
        with suppress(InputError, ModelError):
            given = (model.input.prepare(rest[end - rows.window : end]) for end in ends)
            got = np.ravel([model.answer(it)[0].values for it in given])
            if wanted.size and wanted.std():
                return min(1.0, float(np.abs(got - wanted).mean() / wanted.std()))
        return 1.0

    place = min(reversed(range(len(names))), key=error)
    return names[:place] + names[place + 1 :]


def _target(spec: Spec, source: Source, table: Readings, rows: RowsSpec) -> tuple[str, ...]:
    """The columns with the true answers: those so named, or else all that the model leaves."""
    used = table.place(rows.columns)
    left = [it for at, it in enumerate(table.names) if at not in used and not _is_bookkeeping(it)]
    if spec.task == "regression":
        left = list(filter(table.is_numeric, left))
    left = [it for it in left if TARGETS.fullmatch(plain_name(it))] or left
    if len(left) == (output_size(source) if spec.task == "regression" else 1):
        return tuple(left)
    if left and spec.data.evaluation:
        raise InputError(
            f"{table.path} has the further columns {quote_some(left)}. Under [data], name those "
            'with the true answers, as target = ["NAME"], or write target = [] if there are none.'
        )
    return ()


def _is_bookkeeping(name: str) -> bool:
    return is_time(name) or bool(COUNTERS.fullmatch(plain_name(name)))
