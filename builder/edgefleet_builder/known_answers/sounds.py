"""Generates sounds that hold nothing of the user's: voices, tones, noises and knocks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.random import RandomState
from numpy.typing import NDArray

from edgefleet_targets.sound.decoding import Sound, encode_wav
from edgefleet_targets.sound.spec import AudioSpec

Array = NDArray[Any]

LEVELS_DB = -40, -6  # Of the peak.
HISS_DB = -60, -35  # Under the peak. No microphone gives pure silence.
FORMANTS = (250, 900), (800, 2400), (2200, 3400)  # Hertz.


def draw_sound(audio: AudioSpec, seeds: Sequence[int]) -> bytes:
    """A WAV file of one window. One in four has another rate, and so tests the resampler too."""
    first, rate = RandomState(seeds[0]), audio.sample_rate
    rate = rate if seeds[0] % 4 else 22_050 if rate == 16_000 else 16_000
    count = max(2, audio.length * rate // audio.sample_rate - (rate != audio.sample_rate))
    times, total = np.arange(count) / rate, np.zeros(count)
    for place, random in enumerate(map(RandomState, seeds[1:])):
        make = (_voice, _voice, _tone, _noise, _knocks)[random.randint(5)]
        part = make(random, times, rate) * _envelope(random, count)
        total += _at_peak(part, random.uniform(-30, 0) if place else 0)
    total += _at_peak(first.standard_normal(count), first.uniform(*HISS_DB))
    return encode_wav(Sound(_at_peak(total, first.uniform(*LEVELS_DB)).astype(np.float32), rate))


def _voice(random: RandomState, times: Array, rate: int) -> Array:
    """Harmonics of a gliding pitch, under formants that move from one vowel to another."""
    pitch = _spread(random, 90, 260) * _path(random, times, 0.85, 1.15)
    phase = 2 * np.pi * np.cumsum(pitch) / rate
    formants = [_path(random, times, *it) for it in FORMANTS]
    total = np.zeros(times.size)
    for n in range(1, int(min(rate / 2, 3800) / pitch.max()) + 1):
        gain = sum(1 / (1 + ((n * pitch - it) / 80) ** 2) for it in formants)
        total += gain * np.sin(n * phase) / n**0.5
    return total


def _tone(random: RandomState, times: Array, rate: int) -> Array:
    """A beep, a whistle or a siren."""
    wobble = random.choice([0, 0.02, 0.3]) * np.sin(2 * np.pi * _spread(random, 0.5, 8) * times)
    phase = 2 * np.pi * np.cumsum(_spread(random, 60, rate / 6) * (1 + wobble)) / rate
    return np.asarray(np.tanh(random.choice([0.1, 1, 4]) * np.sin(phase)))


def _noise(random: RandomState, times: Array, rate: int) -> Array:
    octaves = np.log2((np.fft.rfftfreq(times.size, 1 / rate) + 1) / _spread(random, 80, rate / 2))
    spectrum = np.fft.rfft(random.standard_normal(times.size))
    return np.fft.irfft(spectrum / (1 + (octaves / _spread(random, 0.2, 4)) ** 4), times.size)


def _knocks(random: RandomState, times: Array, rate: int) -> Array:
    ring = (_tone if random.rand() < 0.5 else _noise)(random, times, rate)
    since = times % _spread(random, 0.03, 0.6)
    return np.asarray(ring * np.exp(-since / _spread(random, 0.003, 0.1)))


def _envelope(random: RandomState, count: int) -> Array:
    """Steady, or one burst. That begins early, as a short clip does in its window."""
    if random.rand() < 0.4:
        return np.ones(count)
    start, length = random.uniform(0, 0.7) ** 2, random.uniform(0.2, 0.6)
    return np.asarray(np.sin(np.pi * ((np.linspace(0, 1, count) - start) / length).clip(0, 1)))


def _path(random: RandomState, times: Array, low: float, high: float) -> Array:
    corners = np.arange(0, times[-1] + 0.2, 0.2)
    return np.asarray(np.interp(times, corners, random.uniform(low, high, corners.size)))


def _spread(random: RandomState, low: float, high: float) -> float:
    return float(low * (high / low) ** random.rand())


def _at_peak(samples: Array, decibels: float) -> Array:
    return np.asarray(samples * 10 ** (decibels / 20) / max(np.abs(samples).max(), 1e-12))
