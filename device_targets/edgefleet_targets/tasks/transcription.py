"""A transcriber has one prediction. Its label is the text, and its score the model's confidence."""

from typing import TYPE_CHECKING

import msgspec

from edgefleet_targets.speech.spec import Prompt
from edgefleet_targets.speech.words import word_errors, words_of
from edgefleet_targets.tasks import Prediction, Predictions, Signals, Task
from edgefleet_targets.tensors import Tensors

if TYPE_CHECKING:
    from edgefleet_targets.preprocess import Geometry

# The outputs: a `Transcript`, the geometric mean of its tokens' probabilities, and the first
# window's scores for the first word.
TRANSCRIPT, CONFIDENCE, LOGITS = "transcript", "confidence", "logits"


class Transcription(Task):
    reply_key = ""
    columns = ("Text", "Confidence")

    def decode(self, outputs: Tensors, geometry: "Geometry | None") -> list[Prediction]:
        fields = msgspec.to_builtins(outputs[TRANSCRIPT].item())
        return [
            Prediction(0, fields.pop("text"), round(outputs[CONFIDENCE].item(), 4), extra=fields)
        ]

    def distance(self, expected: Predictions, got: Predictions) -> float:
        """The word errors, as a share of the longer text."""
        a, b = _words(expected), _words(got)
        return word_errors(a, b) / max(len(a), len(b), 1)

    def agreement(self, old: Predictions, new: Predictions) -> float | None:
        return 1 - self.distance(old, new) if _words(old) or _words(new) else None

    def signals(self, answer: Predictions) -> Signals:
        return Signals((0, answer[0].score) if answer and answer[0].label else None)

    def read_truth(self, given: object) -> Predictions:
        """What was really said."""
        return [Prediction(0, msgspec.convert(given, Prompt), 1.0)]

    def reply(self, answer: Predictions) -> object:
        return {"text": answer[0].label, **(answer[0].extra or {})}


def _words(answer: Predictions) -> list[str]:
    return [word for it in answer for word in words_of(it.label)]
