"""For each stride, the face detector YuNet gives two scores, and a box as offsets from its cell."""

import numpy as np

from edgefleet.plugins import Candidates, ModelError, Tensors


def decode(outputs: Tensors, size: tuple[int, int], least: float) -> Candidates:
    boxes, scores = [], []
    for stride in (8, 16, 32):
        try:
            face, thing, box = (outputs[f"{it}_{stride}"][0] for it in ("cls", "obj", "bbox"))
        except KeyError as error:
            raise ModelError(f"YuNet's decoder finds no output {error}.") from error
        score = np.sqrt(face.clip(0, 1) * thing.clip(0, 1)).ravel()
        likely = np.flatnonzero(score > least)
        rows, columns = np.divmod(likely, size[1] // stride)
        centres = (np.column_stack([columns, rows]) + box[likely, :2]) * stride
        halves = np.exp(box[likely, 2:]) * stride / 2
        boxes.append(np.hstack([centres - halves, centres + halves]))
        scores.append(score[likely])
    found = np.concatenate(scores)
    return Candidates(np.concatenate(boxes).astype(np.float32), found, np.zeros(len(found), int), 1)
