"""Tells which of a detector's outputs is which, and which decoder they need.

The evidence is their shapes, their names in the graph, their types and their values.
"""

import re
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgefleet_builder.source import Source
from edgefleet_builder.tasks import detr_outputs as detr
from edgefleet_common.errors import ModelError
from edgefleet_targets.tasks.decoders import Size, grid_cells, is_builtin, nanodet_levels
from edgefleet_targets.tensors import Tensors

YOLOS = ("yolox", "yolov5", "yolov8")
TABLE_NAMES = r"outputs?0?|predictions?|preds?|detections?|dets"
CLASS_NAMES, SCORE_NAMES = r"class|label|categor", r"score|conf|prob"
SIDE_NAMES = r"raw|anchor|ind(ex|ices)|multiclass"  # Of TensorFlow 2's further outputs.
SSD_OUTPUTS = 4
ANCHORS_PER_CELL = 3  # Of YOLOv5 and v7.
FINAL_COLUMNS = 6  # Corners, score and class.
MOST_OFFSET = 4  # From its cell, in strides, of a usual box that is not yet decoded.
MOST_SHARE = 4  # A box in shares of the picture may overhang it, but not so far.
CORNERS_CORRELATION = 0.7

Table = NDArray[Any]


def outputs_for(
    decoder: str | None, source: Source, size: Size, seen: Iterable[Tensors]
) -> Sequence[str]:
    """The outputs' names, in the order that the decoder reads them. A plugin finds its own."""
    if decoder == "ssd":
        return _four_outputs(source, seen)
    if decoder == "detr" and is_builtin(decoder):
        return detr.detr_outputs(source, next(iter(seen)))
    if decoder in YOLOS and len(source.outputs) > 1:
        return find_table(source, size, next(iter(seen)))
    return ()


def find_table(source: Source, size: Size, outputs: Tensors) -> list[str]:
    """The name of YOLO's table of boxes, if there is one. Raises ModelError if several fit."""
    tables = [name for name, value in outputs.items() if value.ndim == 3 and len(value) == 1]
    whole = [name for name in tables if is_table(outputs[name].shape, size)] or tables
    named = [name for name in whole if re.fullmatch(TABLE_NAMES, source.output_name(name))]
    if len(whole) > 1 and len(named) != 1:
        raise ModelError(
            f"Each of the outputs {', '.join(map(repr, whole))} could be its table of boxes. If "
            'one holds both boxes and scores, name it under [output], as tensors = ["NAME"].'
        )
    return named or whole


def is_table(shape: tuple[int, ...], size: Size) -> bool:
    _, rows, columns = shape
    has_anchors = any(is_anchor_count(count, size) for count in (rows, columns))
    return columns == FINAL_COLUMNS or (has_anchors and min(rows, columns) > 4)


def is_anchor_count(count: int, size: Size) -> bool:
    counts = [count] if count % ANCHORS_PER_CELL else [count, count // ANCHORS_PER_CELL]
    return any(grid_cells(size, it) is not None for it in counts)


def is_nanodet(outputs: Tensors, size: Size) -> bool:
    """Whether each cell has scores, and then logits that are not."""
    levels = nanodet_levels(outputs)
    if not levels or grid_cells(size, sum(len(scores) for scores, _ in levels)) is None:
        return False
    return all(a.min() >= 0 and a.max() <= 1 and b.min() < 0 for a, b in levels)


def without_side_outputs(source: Source, outputs: Tensors) -> Tensors:
    """Drops an SSD's further outputs, such as its raw boxes."""
    if len(outputs) <= SSD_OUTPUTS:
        return outputs
    for name, boxes in outputs.items():
        if re.search(SIDE_NAMES, source.output_name(name)) or boxes.shape[2:] != (4,):
            continue
        kept = {
            other: it
            for other, it in outputs.items()
            if (it.shape in (boxes.shape, boxes.shape[:2]) or it.size == 1)
            and not re.search(SIDE_NAMES, source.output_name(other))
        }
        if four_by_shape(kept):
            return kept
    return outputs


def four_by_shape(outputs: Tensors) -> tuple[str, list[str], str] | None:
    """Finds an SSD's boxes, the two outputs that may be classes or scores, and its count."""
    boxes = [name for name, it in outputs.items() if it.ndim == 3 and it.shape[2] == 4]
    if len(outputs) != SSD_OUTPUTS or len(boxes) != 1:
        return None
    pair = [name for name, it in outputs.items() if it.shape == outputs[boxes[0]].shape[:2]]
    count = [name for name, it in outputs.items() if it.size == 1 and name not in pair]
    return (boxes[0], pair, count[0]) if len(pair) == 2 and count else None


def _four_outputs(source: Source, seen: Iterable[Tensors]) -> Sequence[str]:
    seen = iter(seen)
    first = without_side_outputs(source, next(seen))
    if len(first) > SSD_OUTPUTS:
        raise ModelError(
            f"The decoder ssd reads four of the outputs {', '.join(map(repr, first))}. Name them "
            'under [output], as tensors = ["BOXES", "CLASSES", "SCORES", "COUNT"].'
        )
    if not (found := four_by_shape(first)):
        return ()  # The decoder says that it cannot read them.
    boxes, pair, count = found
    names = {it: source.output_name(it) for it in pair}
    by_name = {it for it in pair if re.search(SCORE_NAMES, names[it])} or {
        it for it in pair if not re.search(CLASS_NAMES, names[it])
    }
    by_type = {it for it in pair if first[it].dtype.kind == "f"}
    by_value = ({it for it in pair if not _is_whole(one[it])} for one in chain([first], seen))
    clues = chain(islice(by_value, 1), [by_type, by_name], by_value)
    if (scores := next((clue.pop() for clue in clues if len(clue) == 1), None)) is None:
        raise ModelError(
            f"Nothing shows which of {pair[0]!r} and {pair[1]!r} holds the classes, and which the "
            "scores, for the decoder ssd. Give [data] in which it finds something, or name the "
            'outputs under [output], as tensors = ["BOXES", "CLASSES", "SCORES", "COUNT"].'
        )
    (classes,) = set(pair) - {scores}
    if [it.name for it in source.outputs] == [scores, boxes, count, classes]:
        return ()  # TensorFlow 2's order, which the decoder reads too.
    return boxes, classes, scores, count


def contradiction(decoder: str | None, size: Size, seen: Sequence[Tensors]) -> str | None:
    """Why the outputs, in the pipeline's order, are not what the decoder takes them for."""
    if decoder == "ssd":
        return next(filter(None, map(_ssd_contradiction, seen)), None)
    if decoder == "detr" and is_builtin(decoder):
        return detr.contradiction(seen)
    tables = [next(iter(outputs.values())) for outputs in seen]
    if decoder not in YOLOS or tables[0].ndim != 3:
        return None
    if all(is_nanodet(outputs, size) for outputs in seen):
        return 'it has histograms of distances. Set decoder = "nanodet" under [output].'
    if problem := _unknown_form([table[0] for table in tables], size):
        return f'{problem}. Export it in a form that a decoder reads, or use task = "tensor".'
    fitting, form = decoders_for([table[0] for table in tables], size)
    if not fitting or decoder in fitting:
        return None
    return f'{form}. Set decoder = "{fitting[0]}" under [output].'


def _unknown_form(tables: Sequence[Table], size: Size) -> str | None:
    """Says what is wrong with tables that have the shape of YOLO's, but other columns."""
    rows, columns = tables[0].shape
    if columns == FINAL_COLUMNS and not is_anchor_count(rows, size):
        fifth, last = np.concatenate(tables)[:, 4:].T
        # Zeros alone may be an empty scene's objectness. If not, it will find nothing.
        is_class = _is_whole(fifth) and fifth.round().any()
        is_class = is_class and ((fifth.round() != 1) & (last > 0)).any()
        return (
            "each row has its class before its score" if is_class and not _is_whole(last) else None
        )
    boxes = tables[0][:, :4].T if is_anchor_count(rows, size) else tables[0][:4]
    if len(boxes) < 4 or not is_anchor_count(boxes.shape[1], size) or not boxes.std(axis=1).all():
        return None
    # A second corner lies beyond the first, and moves with it. A width does neither.
    lies_beyond = (boxes[2:] > boxes[:2]).mean() > 0.99
    if lies_beyond and np.corrcoef(boxes).diagonal(2).min() > CORNERS_CORRELATION:
        is_final = columns == FINAL_COLUMNS and _is_whole(tables[0][:, 5])
        return None if is_final else "its boxes are two corners, not a centre and a size"
    return None


def _ssd_contradiction(outputs: Tensors) -> str | None:
    if not (found := four_by_shape(outputs)):
        return None
    boxes, pair, _ = found
    classes = pair[0 if next(iter(outputs)) == boxes else 1]
    if not _is_whole(outputs[classes]):
        return f"its classes, {classes!r}, are not whole numbers. Check tensors under [output]."
    if outputs[boxes].max(initial=0) > MOST_SHARE:
        return "its boxes are in pixels, not from 0 to 1. Export it as TensorFlow does."
    return None


def decoders_for(tables: Sequence[Table], size: Size) -> tuple[tuple[str, ...], str]:
    """The decoders that read such tables, the usual one first, and why. None if it is unclear."""
    rows, columns = tables[0].shape
    if columns == FINAL_COLUMNS:
        last = np.concatenate(tables)[:, 5]
        if _is_whole(last) and (last.round() != 1).any():  # A lone class may always score 1.
            return ("yolov8",), "each row holds corners, a score and a class"
        if not _is_whole(last) and not is_anchor_count(rows, size):
            return ("yolov5",), "its last column holds scores, not classes"
    if grid_cells(size, columns) is not None and grid_cells(size, rows) is None:
        return ("yolov8", "yolov5"), "it has a column for each cell"
    if columns < FINAL_COLUMNS or not is_anchor_count(rows, size):
        return (), ""
    cells = grid_cells(size, rows)
    if cells is None or _is_decoded(tables[0], cells):
        return ("yolov5",), "its boxes are already decoded"
    if not tables[0][:, :4].any():
        return (), ""
    return ("yolox",), "its boxes are offsets from their cells, and not yet decoded"


def _is_decoded(table: Table, cells: Table) -> bool:
    """Whether the boxes are already decoded.

    In pixels, centres lie far from 0. In shares of the picture, they still follow the grid.
    """
    if np.median(table[:, :2]) > MOST_OFFSET:
        return True
    across = table[:, 0].astype(np.float64)
    if across.std() and np.corrcoef(across, (cells[:, 0] + 0.5) * cells[:, 2])[0, 1] > 0.8:
        return True
    return bool(table[:, :4].min() >= 0 and table[:, :4].max() > 4 * MOST_OFFSET)


def _is_whole(values: Table) -> bool:
    return bool(np.allclose(values, np.round(values), rtol=0, atol=1e-4))
