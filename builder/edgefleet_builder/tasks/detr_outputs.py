"""Tells which of a DETR's outputs are to be read, and how its logits become scores."""

import re
from collections.abc import Sequence

import numpy as np

from edgefleet_builder.source import Source
from edgefleet_common.errors import ModelError
from edgefleet_targets.tensors import Tensors

LEAST_QUERIES, MOST_QUERIES = 10, 2000
OVERHANG = 0.02  # Of a sigmoid that was quantised.


def is_ultralytics_detr(source: Source) -> bool:
    metadata = source.contents.metadata
    named = "RTDETR" in metadata.get("head", "") or re.search(
        r"rt-?detr", metadata.get("description", ""), re.IGNORECASE
    )
    return source.ultralytics_task == "detect" and bool(named)


def detr_outputs(source: Source, outputs: Tensors) -> list[str]:
    """Names the logits and the boxes; or the labels, boxes and scores. Empty if it has neither."""
    names = {name: source.output_name(name) for name in outputs}
    sets = {n: it for n, it in outputs.items() if it.ndim == 3 and len(it) == 1}
    boxes = _only([n for n, it in sets.items() if it.shape[2] == 4], names, r"^(pred_)?box|^dets")
    if boxes is None or not LEAST_QUERIES <= outputs[boxes].shape[1] <= MOST_QUERIES:
        return []
    queries = outputs[boxes].shape[:2]
    if len(flat := [n for n, it in outputs.items() if it.shape == queries]) == 2:
        whole = [name for name in flat if outputs[name].dtype.kind in "iu"]
        labels = _only(whole or flat, names, r"label|class")
        return [labels, boxes, *(it for it in flat if it != labels)] if labels else []
    wide = [n for n, it in sets.items() if it.shape[:2] == queries and n != boxes]
    logits = _only(wide, names, r"^(pred_)?logits|^labels")
    return [logits, boxes] if logits else []


def contradiction(seen: Sequence[Tensors]) -> str | None:
    """Why the outputs, in the pipeline's order, are not a DETR's."""
    first = list(seen[0].values())
    if len(first) > 2 or any(it.ndim != 3 for it in first):
        return None
    boxes = np.concatenate([list(it.values())[-1][0, :, :4] for it in seen])
    advice = "Export it as its maker does."
    # Some makers move a box by an offset, which may take it a little past the picture.
    if np.median(boxes) > 1 or np.median(boxes) < 0:
        return f"its boxes are not centres and sizes from 0 to 1. {advice}"
    if len(first) == 2 and all(_are_shares(next(iter(it.values()))) for it in seen):
        return f"its scores lie between 0 and 1, so they are not logits. {advice}"
    return None


def shown_softmax(seen: Sequence[Tensors]) -> bool | None:
    """Whether the last class stands for no object, if the logits show that.

    Most queries find nothing. Either that class then wins, or all logits are below zero.
    """
    logits = np.concatenate([next(iter(it.values()))[0] for it in seen])
    last_wins = (logits.argmax(axis=1) == logits.shape[1] - 1).mean() > 0.5
    if np.median(logits.max(axis=1)) > 0:
        return True if last_wins and logits.shape[1] > 1 else None
    return False if not last_wins or logits.shape[1] == 1 else None


def settle_softmax(
    asked: bool | None, source: Source, seen: Sequence[Tensors], *, trusted: bool
) -> bool:
    """Takes the spec's word, unless the model says otherwise. Raises ModelError."""
    if len(seen[0]) != 2:
        return False  # It gives scores.
    known = source.config.detr_softmax
    known = shown_softmax(seen) if known is None else known
    if asked is None:
        if known is None:
            raise ModelError(
                "Nothing shows how its logits become scores. Under [output], set softmax = true "
                "if its last class stands for no object, as in DETR and YOLOS, or false if each "
                "class has a sigmoid, as in RT-DETR and RF-DETR."
            )
        return known
    if known not in (None, asked) and not trusted:
        fact = "Its last class stands for no object" if known else "Each class has a sigmoid"
        raise ModelError(f"{fact}. Set softmax = {str(known).lower()} under [output].")
    return asked


def _only(found: Sequence[str], names: dict[str, str], pattern: str) -> str | None:
    found = found if len(found) == 1 else [it for it in found if re.search(pattern, names[it])]
    return found[0] if len(found) == 1 else None


def _are_shares(values: np.ndarray) -> bool:
    return bool(values.min() >= 0 and values.max() <= 1 + OVERHANG)
