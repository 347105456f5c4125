"""Finds sound that cannot hold speech. Whisper would make up words for it."""

from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from edgefleet_targets.sound.features import Samples
from edgefleet_targets.sound.spec import AudioSpec

FAINTEST = 1e-4  # Three steps of 16 bits.
LEAST_FRAMES = 100  # A word that fills a shorter clip may change as little as a hum does.
SMOOTHED_FRAMES, GROUPS = 10, 8
LEAST_RISE_DB = 6
PITCHED, PURE = 0.45, 0.97  # Shares of a frame's power that repeat, and that lie in one peak.
PEAK_BINS, VOICED_FRAMES = 5, 3
PAUSE_STEPS = 16  # Of 20 ms.
LIKELY, DOUBTFUL = 0.6, -1.0  # As OpenAI's own program has them.
FEW_TOKENS, UNSURE = 12, -0.5
SURE_ENOUGH = -0.7


def is_faint(samples: Samples) -> bool:
    return not samples.size or float(np.ptp(samples)) < 2 * FAINTEST


def steady_frames(features: Samples, audio: AudioSpec) -> int:
    """How many frames pass before some range of pitches rises above its usual level.

    In hiss, hum or the noise of a fan, none does.
    """
    inner = features[:, 2:-2]  # The frames at each end hold the click of the cut.
    if inner.shape[1] < LEAST_FRAMES:
        return 0
    groups = np.array([it.mean(axis=0) for it in np.array_split(inner, GROUPS)]) * audio.std[0]
    levels = sliding_window_view(groups, SMOOTHED_FRAMES, axis=1).mean(axis=2)
    rises = (levels - np.percentile(levels, 20, axis=1, keepdims=True)).max(axis=0) > LEAST_RISE_DB
    return int(rises.argmax() if rises.any() else features.shape[1])


def is_steady(features: Samples, audio: AudioSpec) -> bool:
    return bool(steady_frames(features, audio) == features.shape[1])


def has_voice(samples: Samples, rate: int) -> bool:
    """Whether some of the sound has a voice's pitch. A click has none, and a beep no overtones."""
    if samples.size < (length := rate // 25):
        return False
    frames = sliding_window_view(samples, length)[:: length // 2]
    frames = (frames - frames.mean(axis=1, keepdims=True)) * np.hanning(length)
    power = np.abs(np.fft.rfft(frames, 2 * length)) ** 2
    echoes = np.fft.irfft(power)
    is_pitched = echoes[:, rate // 400 : rate // 70].max(axis=1) > PITCHED * echoes[:, 0]
    is_near_peak = abs(np.arange(power.shape[1]) - power.argmax(axis=1)[:, None]) <= PEAK_BINS
    is_tone = (power * is_near_peak).sum(axis=1) > PURE * power.sum(axis=1)
    return int((is_pitched & ~is_tone).sum()) >= max(VOICED_FRAMES, int(is_tone.sum()) // 4)


def pause_in(samples: Samples, first: int, last: int, rate: int) -> int:
    """The middle of the quietest moment between two samples."""
    step = rate // 50
    part = samples[first : last - (last - first) % step]
    energies = np.square(part).reshape(-1, step).sum(axis=1)
    quietest = int(sliding_window_view(energies, PAUSE_STEPS).sum(axis=1).argmin())
    return first + (quietest + PAUSE_STEPS // 2) * step


def is_made_up(
    no_speech: float,
    mean_logprob: float,
    tokens: int,
    is_voiced: Callable[[], bool],
    *,
    is_again: bool = False,
) -> bool:
    """Whether the model thinks that nobody speaks, and doubts its own text.

    It gives clear speech a chance of 0.9 too, so that alone is not enough. What it makes up for
    a click or a beep is short, such as "Thank you." With `is_again`, it has already passed over
    this sound once, so doubt alone is enough. It doubts any lone word, so a voice keeps those.
    """
    if is_again and mean_logprob < SURE_ENOUGH:
        return True
    if tokens > FEW_TOKENS:
        return no_speech > LIKELY and mean_logprob < DOUBTFUL
    return no_speech > LIKELY and mean_logprob < UNSURE and not is_voiced()
