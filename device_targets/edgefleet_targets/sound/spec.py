"""How sound becomes a model's input, as data. Reading it needs no NumPy."""

import math
from typing import Annotated, Literal

import msgspec

LEAST_RATE, MOST_RATE = 1000, 384_000
MAX_WINDOW_SECONDS = 60
MAX_VALUES = 2**22  # In one window's samples, and in its features.

Size = Annotated[int, msgspec.Meta(ge=1, le=8192)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e6)]


class AudioSpec(msgspec.Struct, frozen=True, kw_only=True):
    """The `[audio]` table of a spec, with its library's defaults written out."""

    sample_rate: Annotated[int, msgspec.Meta(ge=LEAST_RATE, le=MOST_RATE)]
    length: Annotated[int, msgspec.Meta(ge=1, le=MAX_VALUES)]  # Of a window, in samples.
    overlap: Annotated[float, msgspec.Meta(ge=0, le=0.95)] = 0.5  # Of one window with the next.
    combine: Literal["auto", "mean", "max"] = "auto"  # How windows make one answer.
    features: Literal["waveform", "mel", "log-mel", "mfcc"] = "waveform"

    n_fft: Size = 400
    win_length: Size = 400
    hop_length: Size = 160
    window: Literal["hann", "hamming"] = "hann"  # Both periodic.
    center: bool = True
    pad_mode: Literal["constant", "reflect"] = "constant"
    frame: Literal["n_fft", "win_length"] = "n_fft"  # Which of them is a frame's length.
    drop_last: bool = False  # The last frame.
    power: Literal[1, 2] = 2

    n_mels: Annotated[int, msgspec.Meta(ge=1, le=512)] = 80
    fmin: Amount = 0
    fmax: Amount = 0  # 0 is half the sample rate.
    mel_scale: Literal["slaney", "htk", "tensorflow"] = "slaney"
    norm: Literal["slaney", "none"] = "slaney"
    stretch_bins: bool = False  # With an odd n_fft too, the last bin counts as half the rate.

    log: Literal["db", "amplitude-db", "ln"] = "db"
    log_offset: Amount = 0  # Added first. Then what is under `amin` is raised to it.
    amin: Annotated[float, msgspec.Meta(ge=1e-30, le=1e6)] = 1e-10
    ref: Literal["one", "max"] = "one"
    top_db: Amount = 0  # 0 is no limit.
    n_mfcc: Annotated[int, msgspec.Meta(ge=1, le=512)] = 13
    dct: Literal["ortho", "tensorflow"] = "ortho"

    normalize: Literal["none", "peak", "standard"] = "none"  # See `Features`.
    mean: tuple[float, ...] = (0.0,)  # One for all bands, or one for each.
    std: tuple[float, ...] = (1.0,)
    time_first: bool = False  # The model takes frames by bands, and not bands by frames.

    def __post_init__(self) -> None:
        if self.seconds > MAX_WINDOW_SECONDS:
            raise ValueError(f"a window lasts at most {MAX_WINDOW_SECONDS} s")
        if {len(self.mean), len(self.std)} - {1, self.bands}:
            raise ValueError(f"mean and std have one value, or one for each of {self.bands} bands")
        if not all(map(math.isfinite, (*self.mean, *self.std))) or min(self.std) <= 0:
            raise ValueError("mean and std must be finite, and std above zero")
        if self.features != "waveform":
            self._check_features()

    def _check_features(self) -> None:
        if self.win_length > self.n_fft:
            raise ValueError("win_length must not be above n_fft")
        if not self.fmin < self.highest_hertz <= self.sample_rate / 2:
            raise ValueError("fmin must be under fmax, and that at most half the sample_rate")
        if self.features == "mfcc" and self.n_mfcc > self.n_mels:
            raise ValueError("n_mfcc must not be above n_mels")
        if self.frames < 1 or self.length <= self.padding:
            raise ValueError("the window is shorter than one frame")
        if self.frames * self.n_mels > MAX_VALUES:
            raise ValueError(f"a window has at most {MAX_VALUES:,} features")

    @property
    def seconds(self) -> float:
        return self.length / self.sample_rate

    @property
    def step(self) -> int:
        """From one window to the next, in samples."""
        return max(1, round(self.length * (1 - self.overlap)))

    @property
    def highest_hertz(self) -> float:
        return self.fmax or self.sample_rate / 2

    @property
    def frame_length(self) -> int:
        return self.n_fft if self.frame == "n_fft" else self.win_length

    @property
    def padding(self) -> int:
        """At each end of a window."""
        return self.frame_length // 2 * self.center

    @property
    def frames(self) -> int:
        if self.features == "waveform":
            return self.length
        room = self.length + 2 * self.padding - self.frame_length
        return 1 + room // self.hop_length - self.drop_last

    @property
    def bands(self) -> int:
        return {"waveform": 1, "mfcc": self.n_mfcc}.get(self.features, self.n_mels)

    @property
    def shape(self) -> tuple[int, int]:
        return (self.frames, self.bands) if self.time_first else (self.bands, self.frames)
