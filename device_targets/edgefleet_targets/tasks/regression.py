"""One or more quantities. They are the `values` of the answer's only prediction.

Differences are measured against the spread of the model's answers to the calibration data.
"""

from bisect import bisect
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, ClassVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from edgefleet_common.errors import InputError, ModelError
from edgefleet_targets.preprocess import Geometry
from edgefleet_targets.rows.spec import Usual
from edgefleet_targets.tasks import Prediction, Predictions, Signals, Task, require_finite
from edgefleet_targets.tensors import Tensors

# Gates and drift count the band of the first value, as they count a classifier's classes.
BANDS = ("far below usual", "below usual", "usual", "above usual", "far above usual")
EDGES = (-2.5, -0.5, 0.5, 2.5)  # In deviations.
SHOWN_VALUES = 6


class Regression(Task):
    reply_key = "values"
    columns = ("Values",)
    default_options: ClassVar[Mapping[str, Any]] = {"scale": [1.0], "offset": [0.0]}

    @cached_property
    def usual(self) -> list[Usual]:
        return msgspec.convert(self.options.get("usual", []), list[Usual])

    def decode(self, outputs: Tensors, geometry: Geometry | None) -> list[Prediction]:
        return self.read_reply([float(f"{it:.9g}") for it in self.values(outputs).tolist()])

    def values(self, outputs: Tensors) -> NDArray[np.float64]:
        require_finite(outputs)
        name, raw = next(iter(outputs.items()))
        scale, offset = (np.array(self.options[key], float) for key in ("scale", "offset"))
        if not raw.size or {scale.size, offset.size} - {1, raw.size}:
            raise ModelError(f"The output {name!r} has {raw.size} values, unlike scale or offset.")
        values: NDArray[np.float64] = raw.astype(np.float64).ravel() * scale + offset
        require_finite({name: values})
        return values

    def distance(self, expected: Predictions, got: Predictions) -> float:
        """The mean difference, in deviations. Without data, it is relative to the values."""
        a, b = (np.array(it[0].values or () if it else ()) for it in (expected, got))
        if a.shape != b.shape or not a.size:
            return 1.0
        spreads = [it.spread for it in self.usual] if len(self.usual) == a.size else [0] * a.size
        units = np.where(spreads, spreads, np.maximum(np.maximum(abs(a), abs(b)), 1e-30))
        return float(np.minimum(abs(a - b) / units, 1).mean())

    def signals(self, answer: Predictions) -> Signals:
        if not (answer and answer[0].values and self.usual and self.usual[0].spread):
            return Signals()
        apart = (answer[0].values[0] - self.usual[0].centre) / self.usual[0].spread
        # Far from what it was calibrated on, a model is less to be trusted.
        return Signals((bisect(EDGES, apart), 1 / (1 + min(abs(apart) / 4, 1e6) ** 2)))

    def breaks(self, old: Task) -> Iterator[str]:
        for was, now in zip(
            old.usual if isinstance(old, Regression) else (), self.usual, strict=False
        ):
            if was.is_unlike(now):
                yield f"Its answers usually run from {now}, and ran from {was}. Check their units."

    def reply(self, answer: Predictions) -> object:
        return answer[0].values if answer else None

    def read_reply(self, reply: object) -> list[Prediction]:
        return [Prediction(0, "values", 1.0, values=msgspec.convert(reply, tuple[float, ...]))]

    def read_truth(self, given: object) -> Predictions:
        given = given.get(self.reply_key) if isinstance(given, dict) else given
        truth = self.read_reply(given if isinstance(given, list) else [given])
        count = len(truth[0].values or ())
        if not count or (self.usual and count != len(self.usual)):
            raise InputError(f"The truth has {count} values. Give one for each of the model's.")
        return truth

    def cells(self, prediction: Prediction) -> tuple[str, ...]:
        values = prediction.values or ()
        more = f" ... ({len(values)} values)" * (len(values) > SHOWN_VALUES)
        return (" ".join(f"{it:.6g}" for it in values[:SHOWN_VALUES]) + more,)
