"""Makes the examples to train on: altered copies of the user's pictures, with the source's answers.

Both models get them through the device's own pipeline, so the trainer knows no preprocessing.
"""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from edgefleet_builder.data.samples import Sample
from edgefleet_builder.job import Job
from edgefleet_builder.shrinking.scenes import frame_of
from edgefleet_builder.shrinking.trainer import Loss
from edgefleet_targets.inputs import Prepared
from edgefleet_targets.preprocess.preprocessor import resized_rgb
from edgefleet_targets.tasks.decoders import grid_cells, is_builtin
from edgefleet_targets.tasks.detection import Detection

FEWEST, MOST_FOR_EACH_SAMPLE, MOST_BYTES = 32, 64, 4 * 2**30
UNALTERED = 0.2
LEAST_SCORE, MOST_BOXES = 0.05, 64  # Weak boxes teach where the threshold lies.
TABLES = ("yolox", "yolov5", "yolov8")


def choose_loss(student: Job) -> Loss:
    spec, output = student.reference.spec, student.reference.spec.output
    shape = spec.outputs[0].shape
    if spec.task == "classification" and not output.multi_label and max(shape) > 1:
        return "logits" if output.softmax else "probabilities"
    if spec.task == "detection" and output.decoder in TABLES and is_builtin(output.decoder):
        assert spec.image is not None
        if output.decoder == "yolox":
            return "yolox"
        if grid_cells(spec.image.size, shape[2]) is not None:
            return "yolov8"
        if output.decoder == "yolov5":
            return "yolov5"
    return "values"


class Examples:
    """An endless, seeded series. The source's small answers are kept, for the next model."""

    def __init__(self, job: Job, samples: Sequence[Sample]) -> None:
        self._job, self.samples = job, samples
        self._answers: dict[int, NDArray[Any]] = {}

    def can_teach(self, student: Job) -> bool:
        """Whether the source's answers fit the student's outputs, which may have another grid."""
        is_alike = student.reference.spec.outputs == self._job.reference.spec.outputs
        return is_alike or choose_loss(student) != "values"

    def write(self, student: Job, folder: Path, seconds: float) -> int:
        """Writes as many as the time allows, and returns their count.

        `student` has the input size to train at, and all the source's layers.
        """
        loss, deadline, count = choose_loss(student), time.monotonic() + seconds, 0
        with (folder / "inputs").open("wb") as inputs, (folder / "answers").open("wb") as answers:
            while count < FEWEST or (
                time.monotonic() < deadline
                and count < MOST_FOR_EACH_SAMPLE * len(self.samples)
                and inputs.tell() + answers.tell() < MOST_BYTES
            ):
                picture = self._picture(count, may_blend=loss in ("logits", "probabilities"))
                given = student.reference.prepare(picture)
                inputs.write(next(iter(given.tensors.values())).astype(np.float16).tobytes())
                answer = self._answer(count, picture, student, given, loss)
                answers.write(answer.astype(np.float32).tobytes())
                count += 1
        return count

    def _answer(
        self, index: int, picture: NDArray[Any], student: Job, given: Prepared, loss: Loss
    ) -> NDArray[Any]:
        source = self._job.reference
        if loss == "values":
            teacher = source if self.can_teach(student) else student.reference
            outputs = teacher.outputs(teacher.prepare(picture))
            return np.concatenate([it.ravel() for it in outputs.values()])
        if index not in self._answers:
            outputs = source.outputs(whole := source.prepare(picture))
            if loss in TABLES:
                weak = {"score_threshold": LEAST_SCORE, "max_detections": MOST_BOXES}
                task = Detection(msgspec.structs.replace(source.spec.output, **weak), ())
                self._answers[index] = task.rows(outputs, whole.geometry)
            else:
                self._answers[index] = next(iter(outputs.values())).ravel().copy()
        return _placed(self._answers[index], given) if loss in TABLES else self._answers[index]

    def _picture(self, index: int, *, may_blend: bool) -> NDArray[np.uint8]:
        random = np.random.RandomState(index)
        picture = self._read(index)
        if random.rand() < UNALTERED:
            return np.asarray(picture)
        picture = _altered(picture, random)
        if may_blend and random.rand() < 0.5:
            other = _altered(self._read(random.randint(len(self.samples))), random)
            picture = Image.blend(picture, other.resize(picture.size), random.uniform(0, 0.5))
        return np.asarray(picture)

    def _read(self, index: int) -> Image.Image:
        frame = frame_of(self._job, self.samples[index % len(self.samples)])
        image = self._job.reference.spec.image
        assert image is not None
        scale = min(1, 2 * max(image.size) / max(frame.height, frame.width))
        sides = (max(1, round(scale * it)) for it in (frame.height, frame.width))
        return Image.fromarray(resized_rgb(frame, *sides))


def _altered(picture: Image.Image, random: np.random.RandomState) -> Image.Image:
    """A part of the picture, of the same shape, perhaps mirrored, and in another light."""
    width, height = (max(1, round(it)) for it in np.multiply(picture.size, random.uniform(0.6, 1)))
    left, top = (
        random.randint(picture.width - width + 1),
        random.randint(picture.height - height + 1),
    )
    picture = picture.crop((left, top, left + width, top + height))
    picture = ImageOps.mirror(picture) if random.rand() < 0.5 else picture
    gains = random.uniform(0.8, 1.15) * random.uniform(0.92, 1.08, (3, 1))
    levels = 255 * gains * np.linspace(0, 1, 256) ** np.exp(random.uniform(-0.4, 0.3))
    return picture.point(levels.clip(0, 255).round().astype(int).ravel().tolist())


def _placed(boxes: NDArray[Any], given: Prepared) -> NDArray[Any]:
    """Moves boxes from the picture's pixels to the input's, and pads them to one length."""
    assert given.geometry is not None
    rows, axes = np.zeros((MOST_BOXES, 6)), (given.geometry.x, given.geometry.y) * 2
    rows[: len(boxes)] = boxes
    rows[:, :4] = rows[:, :4] * [it.resized / it.source for it in axes] + [it.offset for it in axes]
    return rows
