"""A score that rises as an input is less like normal ones, and whether it passes a threshold."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec
import numpy as np

from edgefleet_common.errors import InputError, ModelError
from edgefleet_targets.preprocess import Geometry
from edgefleet_targets.tasks import GIVEN, Prediction, Predictions, Signals, Task, require_finite
from edgefleet_targets.tensors import Tensors

VERDICTS = ("normal", "anomalous")
HIGH, LOW, RECONSTRUCTION = SCORES = ("high", "low", "reconstruction")  # What shows an anomaly.


class _Reply(msgspec.Struct):
    score: float
    anomalous: bool


class Anomaly(Task):
    reply_key = ""
    columns = ("Verdict", "Score")
    # The build settles the first two, unless the spec does, and adds the normal scores' `spread`.
    default_options: ClassVar[Mapping[str, Any]] = {
        "score": "",
        "threshold": math.nan,
        "false_alarms": 0.01,
    }

    @property
    def is_recorded(self) -> bool:
        return True

    @property
    def reads_input(self) -> bool:
        return bool(self.options["score"] == RECONSTRUCTION)

    def decode(self, outputs: Tensors, geometry: Geometry | None) -> list[Prediction]:
        score = self.score(outputs)
        return [verdict(score, score > self.options["threshold"])]

    def score(self, outputs: Tensors) -> float:
        require_finite(outputs)
        name, raw = next(iter(outputs.items()))
        values = raw.astype(np.float64).ravel()
        if values.size != (outputs[GIVEN].size if self.reads_input else 1):
            wanted = "a reconstruction of the input" if self.reads_input else "one score"
            raise ModelError(f"The output {name!r} {list(raw.shape)} is not {wanted}.")
        if self.reads_input:
            with np.errstate(over="ignore"):
                values = np.square(values - outputs[GIVEN].ravel()).mean(keepdims=True)
            require_finite({name: values})
        return float(f"{-values[0] if self.options['score'] == LOW else values[0]:.9g}")

    def distance(self, expected: Predictions, got: Predictions) -> float:
        """The difference of the scores. Far from the threshold, only their ratio counts."""
        if not (expected and got):
            return float(bool(expected or got))
        return min(1.0, abs(self._margin(expected[0]) - self._margin(got[0])))

    def agreement(self, old: Predictions, new: Predictions) -> float | None:
        """Only the verdicts count, because two models' scores need not share a scale."""
        return float([it.label for it in old[:1]] == [it.label for it in new[:1]])

    def signals(self, answer: Predictions) -> Signals:
        if not answer:
            return Signals()
        return Signals((answer[0].index, 1 / (1 + math.exp(-abs(self._margin(answer[0]))))))

    def reply(self, answer: Predictions) -> object:
        if not answer:
            return None
        return {"score": answer[0].score, "anomalous": answer[0].label == VERDICTS[1]}

    def read_reply(self, reply: object) -> Predictions:
        given = msgspec.convert(reply, _Reply)
        return [verdict(given.score, given.anomalous)]

    def read_truth(self, given: object) -> Predictions:
        """Only the verdict counts. Nobody knows a true score."""
        said = given.get("anomalous") if isinstance(given, dict) else given
        said = said.strip().casefold() if isinstance(said, str) else said
        if said not in (*VERDICTS, False, True):
            raise InputError('The truth is "normal" or "anomalous", or else false or true.')
        return [verdict(1.0, said in (VERDICTS[1], True))]

    def cells(self, prediction: Prediction) -> tuple[str, ...]:
        return prediction.label, f"{prediction.score:.4g}"

    def _margin(self, prediction: Prediction) -> float:
        apart = (prediction.score - self.options["threshold"]) / self.options.get("spread", 1.0)
        return math.asinh(apart)


def verdict(score: float, is_anomalous: bool) -> Prediction:
    return Prediction(int(is_anomalous), VERDICTS[is_anomalous], score)
