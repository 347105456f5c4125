"""How far a batch of outputs lies from the source's answers."""

from typing import Any

import torch
from torch.nn import functional

from . import Loss

TEMPERATURE = 2
TINY = 1e-7
CELLS_FOR_A_BOX = 8
BOX_WEIGHT = 5


def distance(loss: Loss, outputs: list[Any], answers: Any, grid: Any) -> Any:
    """`grid` is each cell's column, row and stride for YOLOX, and else the width and height."""
    if loss == "values":
        parts = answers.split([it[0].numel() for it in outputs], dim=1)
        return sum(
            functional.mse_loss(got.flatten(1), wanted) / (wanted.var() + TINY)
            for got, wanted in zip(outputs, parts, strict=True)
        )
    if loss in ("logits", "probabilities"):
        pair = (outputs[0].flatten(1), answers)
        return _of_classes(*(it if loss == "logits" else (it + TINY).log() for it in pair))
    return _of_boxes(*_candidates(loss, outputs[0], grid), answers.view(len(answers), -1, 6))


def _of_classes(got: Any, wanted: Any) -> Any:
    """The divergence, and the error of all logits, which says much more about each picture."""
    ours, theirs = ((it / TEMPERATURE).log_softmax(1) for it in (got, wanted))
    divergence = functional.kl_div(ours, theirs, reduction="batchmean", log_target=True)
    centred = [it - it.mean(1, keepdim=True) for it in (got, wanted)]
    return TEMPERATURE**2 * divergence + functional.mse_loss(*centred)


def _candidates(loss: Loss, table: Any, grid: Any) -> tuple[Any, Any]:
    """Each cell's corners in pixels, and its score for each class."""
    table = table.transpose(1, 2) if loss == "yolov8" else table
    centres, sides = table[..., :2], table[..., 2:4]
    scores = table[..., 4:] if loss == "yolov8" else table[..., 4:5] * table[..., 5:]
    if loss == "yolox":
        centres = (centres + grid[:, :2]) * grid[:, 2:]
        sides = sides.clamp(max=10).exp() * grid[:, 2:]
    elif table[..., :4].max() < 4:  # From 0 to 1.
        centres, sides = centres * grid, sides * grid
    return torch.cat([centres - sides / 2, centres + sides / 2], dim=-1), scores


def _of_boxes(boxes: Any, scores: Any, answers: Any) -> Any:
    """Gives each of the source's boxes to the cells that come nearest to it already.

    The best of them learns the source's score, the next ones less, and all other cells zero.
    """
    answers = answers[:, : max(1, int((answers[..., 4] > 0).sum(1).max()))]
    classes = answers[..., 5].long()
    with torch.no_grad():  # Picture, box, cell.
        overlaps = _overlap(answers[:, :, None, :4], boxes[:, None])
        own = scores.transpose(1, 2).gather(1, classes[..., None].expand_as(overlaps))
        fit = overlaps**4 * (own + 0.01).sqrt()
        best, cells = fit.topk(min(CELLS_FOR_A_BOX, fit.shape[2]), dim=2)
        weights = answers[..., 4:5] * best / (best[..., :1] + 1e-20)
        places = (cells * scores.shape[2] + classes[..., None]).flatten(1)
        wanted = scores.new_zeros(len(scores), scores[0].numel())
        wanted.scatter_reduce_(1, places, weights.flatten(1), "amax")
    chosen = boxes.gather(1, cells.flatten(1)[..., None].expand(-1, -1, 4))
    missed = 1 - _overlap(answers[:, :, None, :4], chosen.view(*cells.shape, 4))
    of_scores = functional.binary_cross_entropy(
        scores.flatten(1).clamp(TINY, 1 - TINY), wanted, reduction="sum"
    )
    return (of_scores + BOX_WEIGHT * (weights * missed).sum()) / weights.sum().clamp(min=1)


def _overlap(a: Any, b: Any) -> Any:
    inner = torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2])
    shared = inner.clamp(min=0).prod(-1)
    first, second = ((it[..., 2:] - it[..., :2]).prod(-1) for it in (a, b))
    return shared / (first + second - shared + TINY)
