"""A generator's predictions are its likeliest next tokens. Unlike sampled text, they repeat."""

from collections import Counter
from collections.abc import Callable, Hashable

from edgefleet_targets.preprocess import Geometry
from edgefleet_targets.tasks import Prediction, Predictions, Task, require_finite
from edgefleet_targets.tensors import Tensors

IDS, PIECES, CHANCES = "ids", "pieces", "probabilities"  # The outputs.
END = "<end>"  # The label of any token that ends an answer.


class Generation(Task):
    has_truths = False
    columns = ("Next token", "Probability")

    @property
    def is_recorded(self) -> bool:
        """Only its answers to the known prompts are, and those hold nothing of the user's."""
        return True

    def decode(self, outputs: Tensors, geometry: Geometry | None) -> list[Prediction]:
        require_finite({CHANCES: outputs[CHANCES]})
        rows = zip(*(outputs[it].tolist() for it in (IDS, PIECES, CHANCES)), strict=True)
        return [Prediction(index, piece, round(chance, 5)) for index, piece, chance in rows]

    def distance(self, expected: Predictions, got: Predictions) -> float:
        return 1 - _overlap(expected, got, lambda it: (it.index, it.label == END))

    def agreement(self, old: Predictions, new: Predictions) -> float | None:
        """By their text, as two releases may number their tokens differently."""
        return _overlap(old, new, lambda it: it.label)

    def cells(self, prediction: Prediction) -> tuple[str, ...]:
        return repr(prediction.label), f"{prediction.score:.3f}"


def _overlap(a: Predictions, b: Predictions, key: Callable[[Prediction], Hashable]) -> float:
    """The share of their probability that two lists give to the same tokens."""
    sides: list[Counter[Hashable]] = [Counter(), Counter()]
    for side, answer in zip(sides, (a, b), strict=True):
        for it in answer:
            side[key(it)] += round(it.score * 1e6)
    return (sides[0] & sides[1]).total() / max(sides[0].total(), sides[1].total(), 1)
