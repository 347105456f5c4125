"""What `init` tells of a model of rows."""

import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from edgefleet_builder.data.arrays import TARGETS
from edgefleet_builder.data.readings import readings_at
from edgefleet_builder.graph.scores import BOUNDED, ScoreGraph
from edgefleet_builder.source import Source
from edgefleet_builder.spec.rows import has_named_inputs, output_size
from edgefleet_common.errors import InputError
from edgefleet_targets.rows.spec import RowsSpec


def is_classical(source: Source) -> bool:
    operators = source.contents.operators
    return has_named_inputs(source) or any(it.startswith("ai.onnx.ml.") for it in operators)


def rows_keys(rows: RowsSpec | None) -> dict[str, Any]:
    if rows is None:
        return {}
    series = {"window": rows.window, "layout": rows.layout} if rows.window > 1 else {}
    return {"columns": list(rows.columns)} | series


def holds_quantities(data: Path, source: Source) -> bool:
    """Whether the data's labels are fractions, one for each of the model's raw outputs."""
    if ScoreGraph(source.path).kind(source.outputs[0].name) in BOUNDED:
        return False
    count, labels = output_size(source), np.zeros((1, 0))
    with suppress(InputError, OSError, ValueError, zipfile.BadZipFile):
        if data.suffix.lower() == ".npz":
            with np.load(data) as arrays:
                labels = next((arrays[it] for it in ("labels", *TARGETS) if it in arrays), labels)
        elif table := readings_at(data):
            numeric = list(filter(table.is_numeric, table.names))
            if len(numeric) >= count + source.inputs[0].least_shape[-1]:
                labels = table.numbers(numeric[-count:])
    if labels.dtype.kind != "f" or labels.shape[1:] != (count,):
        return False
    is_soft = np.allclose(labels.sum(axis=1), 1)
    return bool((labels != np.rint(labels)).any(axis=0).all()) and not is_soft
