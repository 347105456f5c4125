"""Instance segmentation: a detector's boxes, each with the mask of its object.

The model gives prototypes, which are maps of the whole input, and for each box a weight for each.
A pixel belongs to the object if it lies in the box, and the weighted sum there is above zero.
"""

from collections.abc import Iterator

import numpy as np

from edgefleet_common.errors import ModelError
from edgefleet_targets.preprocess import Geometry
from edgefleet_targets.tasks import Mask, Prediction, Predictions, label_of, masks, require_finite
from edgefleet_targets.tasks.boxes import Floats
from edgefleet_targets.tasks.decoders import Candidates, yolov8_with_more
from edgefleet_targets.tasks.detection import Detection
from edgefleet_targets.tasks.segmentation import Segmentation
from edgefleet_targets.tasks.segmentation.runs import MOST_RUNS, Grid, Span, upscale
from edgefleet_targets.tensors import Tensors

LEAST_RUNS = 3  # That a mask may have in each column, however many others there are.
SAME_MASK = 0.9  # The overlap from which a match counts in full.
SKETCH_SLACK = 4  # Cells. A thin thing may miss the few that it had in another sketch.


class Instances(Segmentation, Detection):
    columns = (*Detection.columns, "Pixels")

    @property
    def detail(self) -> str:
        return "a mask for each object"

    def decode(self, outputs: Tensors, geometry: Geometry | None) -> list[Prediction]:
        """An object whose mask is empty is left out."""
        found, weights = self.weighted_candidates(outputs, geometry, self.spec.score_threshold)
        assert geometry is not None
        kept = self.kept(found)
        boxes = found.boxes[kept].astype(np.float64)
        boxes[:, ::2] = geometry.x.to_source(boxes[:, ::2])
        boxes[:, 1::2] = geometry.y.to_source(boxes[:, 1::2])
        drawn = _masks(prototypes(outputs, geometry), weights[kept], boxes, geometry)
        rows = found.classes[kept].tolist(), found.scores[kept].tolist(), boxes.round(2).tolist()
        return [
            Prediction(
                n := round(number), label_of(n, self.labels), round(score, 6), (*box,), mask=it
            )
            for number, score, box, it in zip(*rows, drawn, strict=True)
            if it
        ]

    def candidates(self, outputs: Tensors, geometry: Geometry | None, least: float) -> Candidates:
        return self.weighted_candidates(outputs, geometry, least)[0]

    def weighted_candidates(
        self, outputs: Tensors, geometry: Geometry | None, least: float
    ) -> tuple[Candidates, Floats]:
        """The candidates, and each one's weights for the prototypes."""
        if geometry is None:
            raise ModelError("A segmentation model needs a picture as its input.")
        require_finite(outputs)
        size, count = (geometry.y.output, geometry.x.output), len(prototypes(outputs, geometry))
        found, weights, _ = yolov8_with_more(outputs, size, least, count)
        if self.labels and found.class_count not in (None, len(self.labels)):
            raise ModelError(
                f"The model gave {found.class_count} classes for {len(self.labels)} labels."
            )
        return found, weights

    def likeness(self, old: Predictions, new: Predictions, *, strict: bool = False) -> Floats:
        """The overlap of each pair of masks. If strict, it is at most that of their boxes.

        A truth may have only its box, or only its mask.
        """
        alike = super().likeness(old, new)
        alike[[not it.box for it in old]] = alike[:, [not it.box for it in new]] = 1
        for i, j in zip(*alike.nonzero(), strict=True):
            if (a := old[i].mask) is None or (b := new[j].mask) is None:
                is_boxed = bool(old[i].box and new[j].box)
                alike[i, j] *= is_boxed and not (strict and (a or new[j].mask))
            elif masks.BOX_SKETCH not in (a.size, b.size):
                size = masks.least_size([a, b])
                a, b = masks.resized(a, size), masks.resized(b, size)
                alike[i, j] = min(_overlap(a, b), alike[i, j] if strict else 1)
            elif (a := masks.sketch(old[i])) and (b := masks.sketch(new[j])):
                same = _overlap(a, masks.resized(b, a.size), slack=SKETCH_SLACK)
                alike[i, j] = min(same, alike[i, j])
        return alike

    def credit(self, likeness: float) -> float:
        """Most masks overlap their own box by over half, so a mere match says little of them."""
        return min(1.0, likeness / SAME_MASK)

    def rightness(self, truth: Predictions, answer: Predictions) -> float | None:
        judge = self if any(it.mask for it in truth) else Detection(self.spec, self.labels)
        return judge.agreement(truth, answer)

    def cells(self, prediction: Prediction) -> tuple[str, ...]:
        mask = prediction.mask
        return *super().cells(prediction), str(masks.area(mask)) if mask else ""


def prototypes(outputs: Tensors, geometry: Geometry) -> Floats:
    """The second output, as [prototypes, rows, columns]. TFLite has the prototypes last."""
    values = list(outputs.values())
    if len(values) < 2 or values[1].ndim != 4 or len(values[1]) != 1 or not values[1].size:
        shapes = ", ".join(f"{name!r} {list(value.shape)}" for name, value in outputs.items())
        raise ModelError(f"The outputs {shapes} are not a table of boxes and then prototypes.")
    maps, high, wide = np.asarray(values[1][0], np.float32), geometry.y.output, geometry.x.output
    is_first = maps.shape[1] * wide == maps.shape[2] * high
    is_last = maps.shape[0] * wide == maps.shape[1] * high
    return maps.transpose(2, 0, 1) if is_last and not is_first else maps


def _masks(
    maps: Floats, weights: Floats, boxes: Floats, geometry: Geometry
) -> Iterator[Mask | None]:
    _, high, wide = maps.shape
    down, across = Span.seen(geometry.y, high), Span.seen(geometry.x, wide)
    size = geometry.y.source, geometry.x.source
    runs = max(MOST_RUNS / max(float((boxes[:, 2] - boxes[:, 0]).sum()), 1), LEAST_RUNS)
    for own, (left, top, right, bottom) in zip(weights, boxes.tolist(), strict=True):
        y, x = down.within(top, bottom), across.within(left, right)
        rows, columns = y.cells(high), x.cells(wide)
        sums = np.einsum("k,kyx->yx", own, maps[:, rows, columns], order="C")
        grid = Grid((sums > 0).astype(np.uint16), sums.astype(np.float32).ravel(), (1, 0))
        y, x = y.of_cells(rows.start), x.of_cells(columns.start)
        found = upscale(grid, y, x, size, runs * (right - left))
        yield found.mask(1) if found.classes.max() == 1 else None


def _overlap(a: Mask, b: Mask, *, slack: int = 0) -> float:
    shared = masks.shared_area(a, b)
    either = masks.area(a) + masks.area(b) - shared + slack
    return (shared + slack) / either if either else 1.0
