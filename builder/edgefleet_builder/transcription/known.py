"""The known answers: sentences in synthetic voices, which hold nothing of the user's.

The files in `known_speech` were spoken by Flite 2.2, with its voices slt, awb and rms.
"""

from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from edgefleet_ota.known_answers import KnownAnswer, KnownAnswers, output_distance, sketch
from edgefleet_targets.speech.pipeline import SpeechPipeline
from edgefleet_targets.tasks import Prediction
from edgefleet_targets.tasks.transcription import LOGITS

FOLDER = Path(__file__).with_name("known_speech")
SAID = {
    "door.opus": "Please close the door and turn off the light.",
    "paper.opus": "We need more paper in the office by Friday.",
    "water.opus": "The water is too cold for swimming today.",
}
MAX_DISTANCE, MAX_MEAN_DISTANCE = 0.35, 0.12  # Of the words.
LEAST_LIMIT, MOST_LIMIT = 0.1, 0.9  # For the scores of the first word.


@dataclass(frozen=True)
class Heard:
    """What a model makes of each sentence."""

    answers: list[Prediction]
    sketches: list[list[float]]

    @classmethod
    def by(cls, model: SpeechPipeline) -> "Heard":
        outputs = [model.outputs(model.prepare((FOLDER / it).read_bytes())) for it in SAID]
        answers = [replace(model.task.decode(it, None)[0], extra=None) for it in outputs]
        return cls(answers, [sketch(it[LOGITS]) for it in outputs])

    def limit(self, source: "Heard") -> float:
        """Processors round activations differently, by about as much as that rounding costs."""
        return round(max(LEAST_LIMIT, 2 * output_distance(source.sketches, self.sketches)), 3)


def known_answers(heard: Heard, limit: float, paths: list[str]) -> KnownAnswers:
    cases = tuple(
        KnownAnswer(path, (answer,), {LOGITS: tuple(float(f"{it:.5g}") for it in values)})
        for path, answer, values in zip(paths, heard.answers, heard.sketches, strict=True)
    )
    return KnownAnswers(cases, MAX_DISTANCE, MAX_MEAN_DISTANCE, True, {LOGITS: limit})
