"""Makes the report's cards. Each shows one sample as the model sees it, with answers to it."""

import base64
import io
import textwrap
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePath

import numpy as np
from PIL import Image

from edgefleet_builder.data.samples import Sample
from edgefleet_builder.job import Job, prepare
from edgefleet_targets.drawing import Canvas, is_placed
from edgefleet_targets.inputs import Prepared
from edgefleet_targets.inputs.picture import picture_tensor
from edgefleet_targets.inputs.text import load_tokenizer
from edgefleet_targets.preprocess.geometry import Axis, Geometry
from edgefleet_targets.tasks import Predictions

LONGEST_SIDE, JPEG_QUALITY = 320, 80
SHOWN_PREDICTIONS, SHOWN_BOXES, SHOWN_VALUES, SHOWN_CHARACTERS = 3, 30, 6, 400
BGR_NOTE = (
    " The model is given blue first, so red and blue look exchanged here. That is right only if it"
    " was trained on BGR, as with OpenCV."
)


@dataclass(frozen=True)
class ShownAnswer:
    author: str
    lines: list[str]
    picture: str | None = None  # A JPEG, in Base64. Not if the answer before has the same.


@dataclass(frozen=True)
class Card:
    name: str
    answers: list[ShownAnswer]
    text: str | None = None  # The input, where it cannot be drawn.


def describe_input(job: Job) -> str:
    spec = job.reference.spec
    if spec.text:
        return f"Each text is shown as its tokens. The model gets the first {spec.text.max_length}."
    if spec.rows:
        return "Each column is drawn over a band, which is its usual range in the calibration data."
    if audio := spec.audio:
        shown = (
            "a log-mel" if audio.features == "waveform" else f"the model's {audio.features} input"
        )
        return (
            f"Each sound is shown as its wave, above {shown}. The model hears "
            f"{audio.seconds:.3g} s at a time, at {audio.sample_rate:,} Hz. Silence fills up "
            "a shorter clip."
        )
    if not (image := spec.image):
        return "Each input is shown by its range and its first values."
    low, high = ((np.array(image.range)[:, None] - image.mean) / image.std).tolist()
    return (
        f"After the {image.resize} to {image.size[1]} by {image.size[0]} pixels. The model gets "
        f"values from {min(low):.3g} to {max(high):.3g}.{BGR_NOTE if image.color == 'bgr' else ''}"
    )


class CardMaker:
    def __init__(self, job: Job) -> None:
        self._pipeline = job.reference
        self._tokenizer = load_tokenizer(job.tokenizer) if job.tokenizer else None

    def __call__(self, sample: Sample, answers: Mapping[str, Predictions]) -> Card:
        """Makes a sample's card. The keys of `answers` say who gave each one."""
        given = prepare(self._pipeline, sample)
        pictures = [self._picture(sample, given, it) for it in answers.values()]
        shown = [
            ShownAnswer(author, self._lines(answer), None if picture == before else picture)
            for (author, answer), picture, before in zip(
                answers.items(), pictures, [None, *pictures], strict=False
            )
        ]
        name = PurePath(sample.name).name
        if any(pictures):
            return Card(name, shown)
        return Card(name, shown, self._tokens(given) if self._tokenizer else _values(given))

    def _lines(self, answer: Predictions) -> list[str]:
        if any(it.box for it in answer):
            counts = Counter(it.label for it in answer).most_common()
            return [", ".join(f"{count} {label}" for label, count in counts)]
        cells = map(self._pipeline.task.cells, answer[:SHOWN_PREDICTIONS])
        return [" ".join(row) for row in cells] or ["nothing"]

    def _picture(self, sample: Sample, given: Prepared, answer: Predictions) -> str | None:
        if given.geometry:
            picture: Image.Image | None = self._as_seen(given, given.geometry, answer)
        else:
            kind = self._pipeline.input
            picture = kind.draw(kind.decode(sample.read()), answer)
        if picture is None:
            return None
        picture.thumbnail((2 * LONGEST_SIDE, 2 * LONGEST_SIDE))
        picture.save(file := io.BytesIO(), "JPEG", quality=JPEG_QUALITY)
        return base64.b64encode(file.getvalue()).decode()

    def _as_seen(self, given: Prepared, geometry: Geometry, answer: Predictions) -> Image.Image:
        """Draws the input tensor itself. Its first channel is red, whichever colour it holds."""
        spec = self._pipeline.spec
        assert spec.image is not None
        values = spec.inputs[0].to_real(picture_tensor(spec, given)[0])
        values = values.transpose(1, 2, 0) if spec.layout == "nchw" else values
        low, high = spec.image.range
        levels = (values * np.array(spec.image.std) + spec.image.mean - low) * (255 / (high - low))
        pixels = np.broadcast_to(np.rint(levels).clip(0, 255), (*spec.image.size, 3))
        longest = max(spec.image.size)
        scale = (
            LONGEST_SIDE / longest
            if answer and is_placed(answer[0])
            else min(1, LONGEST_SIDE / longest)
        )
        view = Geometry(_scaled(geometry.y, scale), _scaled(geometry.x, scale))
        picture = Image.fromarray(pixels.astype(np.uint8)).resize((view.x.output, view.y.output))
        Canvas(picture, view).predictions(answer[:SHOWN_BOXES], spec.output)
        return picture

    def _tokens(self, given: Prepared) -> str:
        text = self._pipeline.spec.text
        assert text is not None
        assert self._tokenizer is not None
        ids = next(given.tensors[name] for name, role in text.roles.items() if role == "ids")
        tokens = map(self._tokenizer.id_to_token, ids.ravel()[: given.tokens].tolist())
        return textwrap.shorten(" ".join(tokens), SHOWN_CHARACTERS)


def _values(given: Prepared) -> str:
    return "\n".join(
        f"{name}, {float(value.min()):.4g} to {float(value.max()):.4g}: "
        + " ".join(f"{number:.4g}" for number in value.ravel()[:SHOWN_VALUES].tolist())
        for name, value in given.tensors.items()
    )


def _scaled(axis: Axis, scale: float) -> Axis:
    resized, output = (max(1, round(it * scale)) for it in (axis.resized, axis.output))
    return Axis(axis.source, resized, round(axis.offset * scale), output)
