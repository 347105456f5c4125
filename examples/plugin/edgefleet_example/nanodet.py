"""For each stride NanoDet gives class probabilities and a histogram of each side's distance."""

import numpy as np

from edgefleet.plugins import Candidates, ModelError, Tensors

BINS = 8


def decode(outputs: Tensors, size: tuple[int, int], least: float) -> Candidates:
    boxes, scores = [], []
    for stride in (8, 16, 32):
        columns = -(-size[1] // stride)
        cells = columns * -(-size[0] // stride)
        pair = [it.reshape(cells, -1) for it in outputs.values() if it.shape[-2:-1] == (cells,)]
        pair.sort(key=lambda it: it.shape[1] == 4 * BINS)
        if len(pair) != 2 or pair[1].shape[1] != 4 * BINS:
            raise ModelError(f"NanoDet's decoder finds no scores and distances at stride {stride}.")
        likely = np.flatnonzero(pair[0].max(axis=1) > least)
        logits = pair[1][likely].reshape(-1, 4, BINS)
        shares = np.exp(logits - logits.max(axis=2, keepdims=True))
        distances = shares @ np.arange(BINS) / shares.sum(axis=2) * stride
        centres = (np.column_stack([likely % columns, likely // columns]) + 0.5) * stride
        boxes.append(np.hstack([centres - distances[:, :2], centres + distances[:, 2:]]))
        scores.append(pair[0][likely])
    found = np.concatenate(scores)
    corners = np.concatenate(boxes).astype(np.float32)
    return Candidates(corners, found.max(axis=1), found.argmax(axis=1), found.shape[1])
