"""Sound as a model's input: a file of any length, cut into windows, each with its features."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from edgefleet_common.errors import InputError
from edgefleet_targets.inputs import NO_TEXT, Input, Looks, Port, Prepared
from edgefleet_targets.pipeline_spec import PipelineSpec
from edgefleet_targets.sound.decoding import Sound, checked, decode_sound, load_av
from edgefleet_targets.sound.features import Features, Samples
from edgefleet_targets.sound.windows import combined, window_at, window_starts
from edgefleet_targets.tasks import Predictions
from edgefleet_targets.tensors import Tensors

CLIPPED = 0.99
SILENCE_DB = -96


@dataclass(frozen=True, kw_only=True)
class PreparedSound(Prepared):
    loudest: Samples  # The window that `tensors` are of.


class SoundInput(Input):
    def __init__(self, spec: PipelineSpec, ports: Sequence[Port], tokenizer: Path | None) -> None:
        super().__init__(spec, ports, tokenizer)
        assert spec.audio is not None
        load_av()
        self._audio, self._features = spec.audio, Features(spec.audio)

    def decode(self, given: Any, pixel_format: str = "rgb") -> Sound:
        return read_sound(given, self._audio.sample_rate)

    def prepare(self, decoded: Sound) -> PreparedSound:
        audio = self._audio
        samples = decoded.at_rate(audio.sample_rate).samples
        starts = window_starts(samples.size, audio.length, audio.step)
        windows = [window_at(samples, start, audio.length) for start in starts]
        loudest = max(windows, key=_energy) if len(windows) > 1 else windows[0]
        makers = [partial(self._tensors, it) for it in windows] if len(windows) > 1 else []
        return PreparedSound(self._tensors(loudest), None, windows=makers, loudest=loudest.copy())

    def combine(self, windows: Iterable[Tensors]) -> Tensors:
        return combined(self.spec, windows)

    def draw(self, decoded: Sound, answer: Predictions) -> Image.Image:
        from edgefleet_targets.sound.spectrogram import spectrogram  # With it come the fonts.

        return spectrogram(decoded.at_rate(self._audio.sample_rate).samples, self._audio)

    def looks(self, prepared: Prepared) -> Looks | None:
        if not isinstance(prepared, PreparedSound):
            return None
        return sound_looks(prepared.loudest, self._audio.sample_rate)

    def _tensors(self, window: Samples) -> Tensors:
        source = self.spec.sample_inputs[0]
        values = source.from_real(self._features(window).reshape(source.least_shape))
        return self.adopt({source.name: values}).tensors


def read_sound(given: Any, rate: int) -> Sound:
    """Takes a file, or an array of samples at the model's own rate."""
    if isinstance(given, Sound):
        return given
    if isinstance(given, bytes | bytearray | memoryview):
        return decode_sound(given, rate)
    if isinstance(given, str):
        raise InputError(NO_TEXT)
    if isinstance(given, dict) and len(given) == 1:
        (given,) = given.values()
    if not isinstance(given, np.ndarray) or given.dtype.kind != "f" or given.squeeze().ndim > 1:
        raise InputError("This model takes sound: a file, or one channel of floats, -1 to 1.")
    return checked(Sound(given.astype(np.float32).ravel(), rate))


def sound_looks(samples: Samples, rate: int) -> Looks:
    """A window's loudness, pitch and clipping, on scales that suit a summary's bins.

    A bin of loudness is then 3 dB. The pitch is that of a tone that changes as quickly.
    """
    energy = _energy(samples - samples.mean()) + 1e-20
    decibels = 10 * math.log10(energy / samples.size)
    turn = math.asin(min(1, math.sqrt(_energy(np.diff(samples)) / energy) / 2))
    clipped = np.count_nonzero(np.abs(samples) >= CLIPPED) / samples.size
    hertz = turn / math.pi * rate
    return (max(0, decibels - SILENCE_DB) / 6) ** 2, hertz / 32, float(1000 * clipped)


def _energy(samples: Samples) -> float:
    return float(np.einsum("i,i", samples, samples))  # Not `dot`, whose library starts threads.
