"""Draws a sound: its wave above, and its spectrogram below."""

import msgspec
import numpy as np
from PIL import Image, ImageDraw

from edgefleet_targets.sound.features import Features, Samples
from edgefleet_targets.sound.spec import AudioSpec
from edgefleet_targets.sound.windows import window_at

WIDTH, WAVE_HEIGHT, HEIGHT = 640, 80, 360
MOST_WINDOWS = 160  # Of a longer clip, so many stand for all.
_SHADES = np.array([(8, 8, 32), (72, 24, 112), (184, 56, 96), (248, 144, 32), (252, 248, 176)])


def spectrogram(samples: Samples, audio: AudioSpec) -> Image.Image:
    """Shows the model's own features. For a model of waveforms, it shows a log-mel."""
    count, shown = -(-samples.size // audio.length), _shown(audio)
    features, picks = Features(shown), np.linspace(0, count - 1, min(count, MOST_WINDOWS))
    parts = (features(window_at(samples, int(n) * audio.length, shown.length)) for n in picks)
    width = -(-WIDTH // len(picks))
    values = np.hstack([np.asarray(_resized(it, width, len(it))) for it in parts])
    if audio.features == "mfcc":  # The first coefficient would drown the others.
        values = values - np.median(values, axis=1, keepdims=True)
    low, high = np.percentile(values, [1, 99.9])
    levels = _resized((values[::-1] - low) / (high - low or 1), WIDTH, HEIGHT - WAVE_HEIGHT)
    steps = np.linspace(0, 1, len(_SHADES))
    colours = np.dstack([np.interp(np.asarray(levels), steps, it) for it in _SHADES.T])
    image = Image.new("RGB", (WIDTH, HEIGHT), (24, 24, 28))
    image.paste(Image.fromarray(colours.astype(np.uint8)), (0, WAVE_HEIGHT))
    _draw_wave(ImageDraw.Draw(image), samples, count * audio.length, audio.sample_rate)
    return image


def _shown(audio: AudioSpec) -> AudioSpec:
    if audio.features != "waveform":
        features = "log-mel" if audio.features == "mel" else audio.features
        return msgspec.structs.replace(audio, features=features, time_first=False)
    size = min(8192, audio.sample_rate // 32)
    return AudioSpec(
        sample_rate=audio.sample_rate,
        length=max(audio.length, size),
        features="log-mel",
        n_fft=size,
        win_length=size,
        hop_length=max(1, size // 4),
        n_mels=64,
    )


def _resized(values: Samples, width: int, height: int) -> Image.Image:
    given = Image.fromarray(np.ascontiguousarray(values, np.float32))
    return given.resize((width, height), Image.Resampling.BOX)


def _draw_wave(pen: ImageDraw.ImageDraw, samples: Samples, span: int, rate: int) -> None:
    peak, middle = max(-float(samples.min()), float(samples.max()), 1e-5), WAVE_HEIGHT / 2
    for x in range(WIDTH):
        if (part := samples[x * span // WIDTH : (x + 1) * span // WIDTH + 1]).size:
            top, bottom = (middle * (1 - 0.9 * float(it) / peak) for it in (part.max(), part.min()))
            pen.line([(x, top), (x, bottom)], (120, 190, 255))
    facts = f"{samples.size / rate:.2f} s, peak {20 * np.log10(peak):.0f} dB"
    pen.text(
        (WIDTH - 6, 4), facts, "white", anchor="ra", font_size=16, stroke_width=2, stroke_fill=0
    )
