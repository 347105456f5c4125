"""Compares two answers of a program, with the fields that its steps add to each prediction."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from statistics import fmean
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from edgefleet_targets.tasks import Prediction, Predictions, Task
from edgefleet_targets.tasks.boxes import match, overlaps

SAME_OBJECT = 0.5
KEPT_NUMBERS = 64  # Of a long list in a field, such as an embedding.
LEAST_WEIGHT = 0.25  # So that a box just over the threshold counts for little.

Pair = tuple[Predictions, Predictions]


class AnswerMetrics:
    def __init__(self, main: Task, parts: Mapping[str, Task]) -> None:
        self._main, self._parts = main, parts

    def distance(self, expected: Predictions, got: Predictions) -> float:
        """The main task's distance or that of the added fields, whichever is greater."""
        if not expected and not got:
            return 0.0
        expected, got = shortened(expected), shortened(got)
        moved = weight = 0.0
        for a, b in matched(expected, got):
            if names := {*(a.extra or ()), *(b.extra or ())}:
                share = max(a.score - self._main.threshold, 0) if self._main.has_classes else 1
                moved += share * max(self._field_distance(it, a, b) for it in names)
                weight += share
        return max(self._main.distance(expected, got), moved / max(weight, LEAST_WEIGHT))

    def agreement(self, old: Predictions, new: Predictions) -> float | None:
        """The main task's agreement, in which a match counts as far as its fields agree."""
        share, fields = self._main.agreement(old, new), self.field_agreement(old, new)
        return share if share is None or fields is None else share * fields

    def field_agreement(
        self, old: Predictions, new: Predictions, *, of_parts: bool = True
    ) -> float | None:
        """How far the old answer's added fields are kept. None if no match has any."""
        shares = [
            min(self._field_agreement(name, a, b) for name in names)
            for a, b in matched(old, new)
            if (names := [it for it in a.extra or () if of_parts or it not in self._parts])
        ]
        return fmean(shares) if shares else None

    def part_pairs(
        self, name: str, old: Predictions, new: Predictions
    ) -> Iterator[tuple[Prediction, Pair]]:
        """Yields each box of the new answer that both have given to a part, with its answers."""
        for a, b in matched(old, new):
            was, now = self.part_answer(name, a), self.part_answer(name, b)
            if was is not None and now is not None:
                yield b, (was, now)

    def part_answer(self, name: str, prediction: Prediction) -> Predictions | None:
        """None if the field is not there, or a Python step has put something else in it."""
        with suppress(KeyError, msgspec.ValidationError):
            return self._parts[name].read_reply((prediction.extra or {})[name])
        return None

    def _field_distance(self, name: str, a: Prediction, b: Prediction) -> float:
        was, now = self.part_answer(name, a), self.part_answer(name, b)
        if was and now is not None:
            return self._parts[name].distance(was, now)
        return _value_distance((a.extra or {}).get(name), (b.extra or {}).get(name))

    def _field_agreement(self, name: str, a: Prediction, b: Prediction) -> float:
        was, now = self.part_answer(name, a), self.part_answer(name, b)
        if was is None or now is None:
            return 1 - self._field_distance(name, a, b)
        share = self._parts[name].agreement(was, now)
        return 1.0 if share is None else share


def matched(old: Predictions, new: Predictions) -> list[tuple[Prediction, Prediction]]:
    """Pairs the predictions that have the same label and, if they have boxes, the same place."""
    if not (old and new and any(it.extra for it in (*old, *new))):
        return []
    margin = np.array([-0.5, -0.5, 0.5, 0.5])
    a, b = (np.array([it.box or (0, 0, 0, 0) for it in side]) + margin for side in (old, new))
    alike = np.array([[x.label == y.label for y in new] for x in old])
    return [(old[i], new[j]) for i, j in match(overlaps(a, b) * alike, SAME_OBJECT)]


def shortened(answer: Predictions) -> list[Prediction]:
    """The answer with only those numbers of its added fields that `distance` compares."""
    return [replace(it, extra=_shortened(it.extra)) if it.extra else it for it in answer]


def _shortened(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _shortened(it) for key, it in value.items()}
    if not isinstance(value, list | tuple):
        return value
    if len(value) > KEPT_NUMBERS and all(map(_is_number, value)):
        return [value[it] for it in np.linspace(0, len(value) - 1, KEPT_NUMBERS, dtype=int)]
    return list(map(_shortened, value))


def _value_distance(a: Any, b: Any) -> float:
    """For plain JSON values: the relative error of numbers, and otherwise 0 or 1."""
    if isinstance(a, dict) and isinstance(b, dict):
        return max((_value_distance(it, b.get(key)) for key, it in a.items()), default=0.0)
    if _is_number(a) and _is_number(b):
        a, b = [a], [b]
    if not (isinstance(a, list | tuple) and isinstance(b, list | tuple)):
        return float(a != b)
    if len(a) != len(b) or not a:
        return float(len(a) != len(b))
    if not all(map(_is_number, (*a, *b))):
        return fmean(map(_value_distance, a, b))
    x, y = np.array(a, np.float64), np.array(b, np.float64)
    size = max(float(np.linalg.norm(x)), float(np.linalg.norm(y)))
    return min(1.0, float(np.linalg.norm(x - y)) / size) if size else 0.0


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
