"""Makes the report's cards. Each shows one sample as the model sees it, with answers to it."""

import base64
import io
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import PurePath

import numpy as np
from PIL import Image

from edgefleet_builder.data.samples import Sample
from edgefleet_builder.job import Job, prepare
from edgefleet_targets.inputs import Prepared
from edgefleet_targets.inputs.picture import picture_tensor
from edgefleet_targets.inputs.text import load_tokenizer
from edgefleet_targets.preprocess import Geometry
from edgefleet_targets.tasks import Predictions

LONGEST_SIDE, JPEG_QUALITY = 320, 80
SHOWN_PREDICTIONS, SHOWN_BOXES, SHOWN_VALUES, SHOWN_CHARACTERS = 3, 30, 6, 400
BGR_NOTE = (
    " The model is given blue first, so red and blue look exchanged here. That is right only if it"
    " was trained on BGR, as with OpenCV."
)


@dataclass(frozen=True)
class ShownBox:
    """A box, in percent of the model's input."""

    left: float
    top: float
    width: float
    height: float
    text: str


@dataclass(frozen=True)
class ShownAnswer:
    author: str
    lines: list[str]
    boxes: list[ShownBox]


@dataclass(frozen=True)
class Card:
    name: str
    answers: list[ShownAnswer]
    picture: str | None = None  # A JPEG, in Base64.
    text: str | None = None


def describe_input(job: Job) -> str:
    spec = job.reference.spec
    if spec.text:
        return f"Each text is shown as its tokens. The model gets the first {spec.text.max_length}."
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
        shown = [
            ShownAnswer(author, self._lines(answer), list(_boxes(answer, given.geometry)))
            for author, answer in answers.items()
        ]
        card = Card(PurePath(sample.name).name, shown)
        if given.geometry:
            return replace(card, picture=self._picture(given))
        return replace(card, text=self._tokens(given) if self._tokenizer else _values(given))

    def _lines(self, answer: Predictions) -> list[str]:
        if any(it.box for it in answer):
            counts = Counter(it.label for it in answer).most_common()
            return [", ".join(f"{count} {label}" for label, count in counts)]
        cells = map(self._pipeline.task.cells, answer[:SHOWN_PREDICTIONS])
        return [" ".join(row) for row in cells] or ["nothing"]

    def _picture(self, given: Prepared) -> str:
        """Draws the input tensor itself. Its first channel is red, whichever colour it holds."""
        spec = self._pipeline.spec
        assert spec.image is not None
        values = spec.inputs[0].to_real(picture_tensor(spec, given)[0])
        values = values.transpose(1, 2, 0) if spec.layout == "nchw" else values
        low, high = spec.image.range
        levels = (values * np.array(spec.image.std) + spec.image.mean - low) * (255 / (high - low))
        pixels = np.broadcast_to(np.rint(levels).clip(0, 255), (*spec.image.size, 3))
        picture, file = Image.fromarray(pixels.astype(np.uint8)), io.BytesIO()
        picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
        picture.save(file, "JPEG", quality=JPEG_QUALITY)
        return base64.b64encode(file.getvalue()).decode()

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


def _boxes(answer: Predictions, geometry: Geometry | None) -> Iterator[ShownBox]:
    for prediction in answer[:SHOWN_BOXES]:
        if prediction.box and geometry:
            left, top, right, bottom = (
                100 * (at * axis.resized / axis.source + axis.offset) / axis.output
                for at, axis in zip(prediction.box, (geometry.x, geometry.y) * 2, strict=True)
            )
            score = f" {prediction.score:.2f}" if prediction.score < 1 else ""
            yield ShownBox(left, top, right - left, bottom - top, prediction.label + score)
