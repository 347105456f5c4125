"""The task `ocr` on the device: reads a line of text from a CTC model's [1, steps, classes].

Class 0 is the blank, and the others are the characters of the option `alphabet`.
"""

from difflib import SequenceMatcher
from typing import ClassVar

import numpy as np

from edgefleet.plugins import (
    Geometry,
    ModelError,
    Prediction,
    Predictions,
    Signals,
    Task,
    Tensors,
    require_finite,
)


class Ocr(Task):
    columns = ("Text", "Score")
    default_options: ClassVar = {"alphabet": "0123456789abcdefghijklmnopqrstuvwxyz"}

    def decode(self, outputs: Tensors, geometry: Geometry | None) -> list[Prediction]:
        return self.read(self.probabilities(outputs))

    def probabilities(self, outputs: Tensors) -> np.ndarray:
        require_finite(outputs)
        logits, classes = next(iter(outputs.values())), len(self.options["alphabet"]) + 1
        if logits.ndim != 3 or logits.shape[2] != classes:
            raise ModelError(
                f"Its output is {list(logits.shape)}, and the alphabet needs [1, steps, {classes}]."
            )
        shares = np.exp(logits[0] - logits[0].max(axis=1, keepdims=True))
        return shares / shares.sum(axis=1, keepdims=True)

    def read(self, probabilities: np.ndarray) -> list[Prediction]:
        best = probabilities.argmax(axis=1)
        starts = np.flatnonzero((best != 0) & (np.diff(best, prepend=0) != 0))
        text = "".join(self.options["alphabet"][index - 1] for index in best[starts])
        scores = [round(float(it), 4) for it in probabilities[starts].max(axis=1)]
        return (
            [Prediction(0, text, min(scores), extra={"character_scores": scores})] if text else []
        )

    def distance(self, expected: Predictions, got: Predictions) -> float:
        texts = (answer[0].label if answer else "" for answer in (expected, got))
        return 1 - SequenceMatcher(None, *texts).ratio()

    def signals(self, answer: Predictions) -> Signals:
        return Signals(found=sum(len(it.label) for it in answer))
