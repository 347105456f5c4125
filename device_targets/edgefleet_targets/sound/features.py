"""The features of one window of sound. The tables are made here, and `native/mel.c` uses them."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgefleet_targets.sound import _native
from edgefleet_targets.sound.spec import AudioSpec

Samples = NDArray[np.float32]

LOG_SCALES = {"db": 10 / math.log(10), "amplitude-db": 20 / math.log(10), "ln": 1.0}
LEAST_VARIANCE = 1e-7  # As wav2vec 2.0 has it.
_KNEE_HERTZ, _KNEE_MEL = 1000, 15  # Slaney's scale is linear below, and logarithmic above.
_MEL_STEP = math.log(6.4) / 27


class Features:
    """Turns a window into a model's values.

    `normalize = "peak"` scales the samples, and `"standard"` the values, each by that window alone.
    """

    def __init__(self, spec: AudioSpec) -> None:
        self.spec = spec
        self._mean, self._std = (np.array(it, np.float32)[:, None] for it in (spec.mean, spec.std))
        if spec.features == "waveform":
            return
        roots = np.exp(-2j * np.pi * np.arange(spec.n_fft) / spec.n_fft).astype(np.complex64)
        self._fft = _window(spec), roots.view(np.float32).reshape(-1, 2), spec.power == 2
        self._bands = _without_zeros(mel_filters(spec))
        self._dct = _dct(spec) if spec.features == "mfcc" else None
        self._log = 0.0, 0.0, 1.0, 0.0, False
        if spec.features != "mel":
            scale = LOG_SCALES[spec.log]
            self._log = scale, spec.log_offset, spec.amin, spec.top_db, spec.ref == "max"

    def __call__(self, samples: Samples) -> Samples:
        """Takes `length` samples, and gives an array of the spec's `shape`."""
        spec = self.spec
        if spec.normalize == "peak":
            samples = samples / max(np.abs(samples).max(), np.float32(1e-30))
        values = samples[None] if spec.features == "waveform" else self._mel(samples)
        if spec.normalize == "standard":
            values = (values - values.mean()) / np.float32(np.sqrt(values.var() + LEAST_VARIANCE))
        if spec.mean != (0,) or spec.std != (1,):
            values = (values - self._mean) / self._std
        return values.T if spec.time_first else values

    def _mel(self, samples: Samples) -> Samples:
        spec = self.spec
        if count := spec.padding:
            ends = samples[count:0:-1], samples[-2 : -count - 2 : -1]
            if spec.pad_mode == "constant":
                ends = (np.zeros(count, np.float32),) * 2
            samples = np.concatenate([ends[0], samples, ends[1]])
        # Where in the FFT a frame lies changes no magnitude. So the window always comes first.
        start = np.ascontiguousarray(samples[(spec.frame_length - spec.win_length) // 2 :])
        out = np.empty((spec.bands, spec.frames), np.float32)
        _native.mel(start, spec.hop_length, self._fft, self._bands, self._log, self._dct, out)
        return out


def mel_filters(spec: AudioSpec) -> NDArray[np.float64]:
    """A triangle for each band. TensorFlow's sides are straight in mels, the others' in hertz."""
    is_slaney, in_mels = spec.mel_scale == "slaney", spec.mel_scale == "tensorflow"
    low, high = _to_mel(np.array([spec.fmin, spec.highest_hertz], float), is_slaney)
    mels = np.linspace(low, high, spec.n_mels + 2)
    hertz, count = _to_hertz(mels, is_slaney), spec.n_fft // 2 + 1
    last = 0.5 if spec.stretch_bins else (count - 1) / spec.n_fft
    bins = np.linspace(0, last * spec.sample_rate, count)
    edges, bins = (mels, _to_mel(bins, False)) if in_mels else (hertz, bins)
    widths = np.diff(edges)[:, None]
    rising, falling = (bins - edges[:-2, None]) / widths[:-1], (edges[2:, None] - bins) / widths[1:]
    filters: NDArray[np.float64] = np.minimum(rising, falling).clip(0)
    return filters * 2 / (hertz[2:] - hertz[:-2])[:, None] if spec.norm == "slaney" else filters


def _to_mel(hertz: NDArray[Any], is_slaney: bool) -> NDArray[Any]:
    if not is_slaney:
        return np.asarray(2595 * np.log10(1 + hertz / 700))
    above = np.log(np.maximum(hertz / _KNEE_HERTZ, 1)) / _MEL_STEP
    return np.asarray(np.minimum(hertz / _KNEE_HERTZ, 1) * _KNEE_MEL + above)


def _to_hertz(mels: NDArray[Any], is_slaney: bool) -> NDArray[Any]:
    if not is_slaney:
        return np.asarray(700 * (10 ** (mels / 2595) - 1))
    above = np.exp(np.maximum(mels - _KNEE_MEL, 0) * _MEL_STEP)
    return np.asarray(np.minimum(mels / _KNEE_MEL, 1) * _KNEE_HERTZ * above)


def _window(spec: AudioSpec) -> Samples:
    length, level = spec.win_length, 0.5 if spec.window == "hann" else 0.54
    # TensorFlow's window of an odd length is symmetric, even when asked to be periodic.
    period = max(1, length - length % 2) if spec.frame == "win_length" else length
    return np.asarray(level - (1 - level) * np.cos(2 * np.pi * np.arange(length) / period), "f")


def _without_zeros(filters: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    used = filters > 0
    first, count = used.argmax(axis=1), used.sum(axis=1)
    return first.astype(np.int32), count.astype(np.int32), filters[used].astype(np.float32)


def _dct(spec: AudioSpec) -> Samples:
    angles = np.outer(np.arange(spec.n_mfcc), np.arange(spec.n_mels) + 0.5) * np.pi / spec.n_mels
    rows = np.cos(angles) * math.sqrt(2 / spec.n_mels)
    rows[0] /= math.sqrt(2) if spec.dct == "ortho" else 1
    return np.asarray(rows, np.float32)
