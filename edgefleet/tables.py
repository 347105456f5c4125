"""Answers each row of a table, or each window of its rows, and draws them all."""

from pathlib import Path

import numpy as np
from PIL import Image

from edgefleet_common.errors import InputError
from edgefleet_targets.drawing import Canvas
from edgefleet_targets.inputs.rows import encode_table
from edgefleet_targets.programs import Program
from edgefleet_targets.rows.drawing import draw_readings
from edgefleet_targets.rows.tables import read_readings
from edgefleet_targets.tasks import Prediction
from edgefleet_targets.tasks.anomaly import Anomaly

DRAWN_VALUES = 4


class AnsweredTable:
    def __init__(self, program: Program, path: Path) -> None:
        rows = program.main.spec.rows
        assert rows is not None
        table = read_readings(path)
        table = table.oldest_first() if rows.window > 1 else table
        self._task, self._rows, self._values = program.main.task, rows, table.numbers(rows.columns)
        if len(self._values) < rows.window:
            raise InputError(
                f"{path} has {len(table.rows)} rows, and a window needs {rows.window}."
            )
        self.answers: dict[int, list[Prediction]] = {}  # By the line of the last row.
        for end, row in enumerate(table.rows[rows.window - 1 :], rows.window):
            try:
                given = encode_table(self._values[end - rows.window : end], rows)
                self.answers[row.line] = list(program.predict(given))
            except InputError as error:
                raise InputError(f"{path}, line {row.line}: {error}") from error

    def draw(self) -> Image.Image:
        """The answers' lanes come first. Anomalies are marked through all of them."""
        start, best = self._rows.window - 1, [it[0] for it in self.answers.values() if it]
        if len(best) < len(self.answers):
            raise InputError("Some rows have no answer, so they cannot be drawn.")
        answered = np.array([(it.values or (it.score,))[:DRAWN_VALUES] for it in best])
        count, is_anomaly = answered.shape[1], isinstance(self._task, Anomaly)
        names = [f"value {at}" for at in range(count)] if best[0].values else ["score"]
        flagged = [start + at for at, it in enumerate(best) if is_anomaly and it.index]
        lanes = np.hstack([np.vstack([np.full((start, count), np.nan), answered]), self._values])
        usual = [*[None] * count, *self._rows.usual]
        image = draw_readings([*names, *self._rows.columns], lanes, usual, flagged)
        said = f"{len(flagged)} anomalous, of " * is_anomaly
        Canvas(image).captions([f"{said}{len(best)} answers"])
        return image
