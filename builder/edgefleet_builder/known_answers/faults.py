"""Changes an input or an answer as a faulty device would, or adds a healthy one's noise."""

import io
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
from numpy.random import RandomState
from numpy.typing import NDArray
from PIL import Image

from edgefleet_common.errors import InputError
from edgefleet_targets.inputs import Prepared
from edgefleet_targets.inputs.arrays import to_inputs
from edgefleet_targets.inputs.text import pad
from edgefleet_targets.pipeline import Pipeline
from edgefleet_targets.sound.decoding import Sound
from edgefleet_targets.tasks import Prediction, Predictions
from edgefleet_targets.tensors import Tensors

SWAPPED, SCALED = "swapped colour channels", "wrong scaling"
HALF_ROUNDING = 2**-11


def faulty_inputs(pipeline: Pipeline, content: bytes) -> dict[str, Prepared]:
    """Returns the input under each fault that its kind can have, by the fault's name."""
    spec = pipeline.spec
    if spec.image:
        pixels = _pixels(content)
        faults = {SCALED: pixels // 2 + 128}  # What a model of -1 to 1 sees if given 0 to 1.
        if spec.image.color != "gray":
            faults = {SWAPPED: pixels[..., ::-1].copy(), **faults}
        return {name: pipeline.prepare(given) for name, given in faults.items()}
    if spec.rows:
        return _faulty_rows(pipeline, pipeline.input.decode(content))
    if spec.audio:
        samples, rate = pipeline.input.decode(content)
        sounds = {
            "a wrong sample rate": Sound(samples, rate // 2),
            SCALED: Sound(samples / 256, rate),
        }
        return {name: pipeline.input.prepare(it).one_window() for name, it in sounds.items()}
    if spec.text:
        prepared = pipeline.prepare(content)
        for name, role in spec.text.roles.items():
            if role == "ids":
                prepared.tensors[name][..., 1 : prepared.tokens] //= 2
        return {"a wrong tokenizer": prepared}
    inputs = to_inputs(content, spec.sample_inputs)
    halved = {name: value / 2 for name, value in _floats(inputs).items()}
    return {SCALED: pipeline.input.adopt(inputs | halved)} if halved else {}


def noisy_input(pipeline: Pipeline, content: bytes, *, seed: int = 0, levels: float) -> Prepared:
    """Returns the input with a little noise.

    `levels` is the noise's size: in pixel levels for a picture, or else in FP16 roundings.
    """
    random = RandomState(seed)
    if pipeline.spec.image:
        pixels = _pixels(content)
        noisy = pixels + np.rint(random.normal(0, levels, pixels.shape))
        return pipeline.prepare(noisy.clip(0, 255).astype(np.uint8))
    if rows := pipeline.spec.rows:
        table = pipeline.input.decode(content)
        sizes = [it.spread for it in rows.usual] or rows.std
        noise = random.normal(0, levels * HALF_ROUNDING, table.shape) * sizes
        return pipeline.input.prepare(np.where(table == np.rint(table), table, table + noise))
    if pipeline.spec.audio:
        samples, rate = pipeline.input.decode(content)
        noisy = samples * random.normal(1, levels * HALF_ROUNDING, samples.size)
        return pipeline.input.prepare(Sound(noisy.astype(np.float32), rate))
    if text := pipeline.spec.text:  # Masked padding changes nothing but how INT8 rounds.
        prepared = pipeline.prepare(content)
        length = min((prepared.tokens or 0) + seed + 1, text.max_length)
        masked = "mask" in text.roles.values()
        return replace(prepared, tensors=pad(prepared.tensors, text, length if masked else 0))
    inputs = to_inputs(content, pipeline.spec.sample_inputs)
    for name, value in _floats(inputs).items():
        if (value != np.rint(value)).any():  # Whole numbers may be ids, and FP16 holds them.
            inputs[name] = value * random.normal(1, levels * HALF_ROUNDING, value.shape)
    return pipeline.input.adopt(inputs)


def misreadings(answers: Sequence[Predictions]) -> dict[str, Callable[[Prediction], Prediction]]:
    """Returns each way in which a device might misread these answers' points, by its name."""
    found, faults = [it for answer in answers for it in answer], {}
    if any(it.keypoints for it in found):
        faults["keypoints with x and y swapped"] = _transposed
    if any(len(it.keypoints or ()) > 2 for it in found):
        faults["keypoints with left and right swapped"] = _other_handed
    if any(it.corners for it in found):
        faults["a wrong angle"] = _turned_back
    return dict(faults)


def _transposed(it: Prediction) -> Prediction:
    return msgspec.structs.replace(it, keypoints=tuple((y, x, s) for x, y, s in it.keypoints or ()))


def _other_handed(it: Prediction) -> Prediction:
    """Keypoints usually come in pairs of left and right, after one in the middle if any."""
    points = list(it.keypoints or ())
    first = len(points) % 2
    points[first::2], points[first + 1 :: 2] = points[first + 1 :: 2], points[first::2]
    return msgspec.structs.replace(it, keypoints=tuple(points))


def _turned_back(it: Prediction) -> Prediction:
    """Negates the angle, which leaves the upright box as it was."""
    twice_middle = sum(x for x, _ in it.corners or ()) / 2
    return msgspec.structs.replace(
        it, corners=tuple((twice_middle - x, y) for x, y in it.corners or ())
    )


def _faulty_rows(pipeline: Pipeline, table: NDArray[Any]) -> dict[str, Prepared]:
    faults, prepared = {SCALED: table * 2}, {}
    if table.shape[1] > 1:
        faults["swapped columns"] = table[:, ::-1]
    for name, faulty in faults.items():
        with suppress(InputError):  # An input of whole numbers refuses it.
            prepared[name] = pipeline.input.prepare(faulty)
    return prepared


def _floats(inputs: Tensors) -> Tensors:
    return {name: value for name, value in inputs.items() if value.dtype.kind == "f"}


def _pixels(content: bytes) -> NDArray[Any]:
    return np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))
