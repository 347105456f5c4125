"""The `[audio]` table that `init` writes, and its trial of the usual settings on recordings."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import product
from pathlib import Path
from statistics import fmean

from edgefleet_builder.checks.image_settings import pipeline_with
from edgefleet_builder.checks.sound_settings import RATES
from edgefleet_builder.data.files import SOUNDS, sample_files
from edgefleet_builder.job import Job
from edgefleet_builder.source import Source
from edgefleet_builder.spec import UNSET
from edgefleet_builder.spec.sound import audio_spec, sound_axes
from edgefleet_builder.spec.sound_libraries import Table
from edgefleet_common.errors import InputError, ModelError
from edgefleet_targets.sound.decoding import Sound, decode_sound
from edgefleet_targets.sound.spec import AudioSpec
from edgefleet_targets.tasks import Predictions
from edgefleet_targets.tensors import TensorInfo

SOUND_NAMES = re.compile(r"waveform|audio|mfcc|spectrogram|(?<![a-z])(log)?mel|^input_values$")
LEAST_SAMPLES = 1000  # In a waveform.
FEATURE_KEYS = ("features", "library", "n_fft", "hop_length", "n_mels")
FRAMINGS = (400, 200), (256, 128), (512, 128), (512, 256), (1024, 256), (1024, 512), (2048, 512)
FRAMINGS_MS = (25, 10), (32, 10), (30, 20), (40, 20)
LIBRARIES: tuple[Table, ...] = (
    {"library": "librosa"},
    {"library": "librosa", "ref": "max"},
    {"library": "torchaudio"},
    {"library": "torchaudio", "log_mels": True},
    {"library": "tensorflow"},
)
ROUNDS = (10, 24), (40, 6), (200, 1)  # Samples, and the settings that go on.
TRIED_SECONDS = 10  # Of each sample.
WORKS = 0.8  # Of its answers are right. A wrong setting may well get half of them.


@dataclass(frozen=True)
class SoundDraft:
    keys: Table = field(default_factory=dict)
    notes: tuple[str, ...] = ()


def draft_sound(source: Source, data: Path | None) -> SoundDraft:
    """What the model shows of its sound. It has no keys unless the model takes sound."""
    info, rate = source.inputs[0], source.config.sample_rate
    sizes = [info.shape[it] for it in sound_axes(info, 1) or sound_axes(info, 2)]
    is_long = len(sizes) == 2 or any(not 0 < it < LEAST_SAMPLES for it in sizes)
    is_real = info.dtype.startswith("float") or info.quantisation
    if not (len(source.inputs) == 1 and is_long and is_real):
        return SoundDraft()
    if not (rate or (_names_sounds(data) if data else SOUND_NAMES.search(info.name.lower()))):
        return SoundDraft()
    keys: Table = {"sample_rate": rate or UNSET}
    keys |= dict.fromkeys(FEATURE_KEYS if len(sizes) == 2 else (), UNSET)
    keys |= {"duration": UNSET} if -1 in sizes else {}
    note = "From what the model's maker recorded." if rate else "The model does not record these."
    return SoundDraft(keys, (note,))


def first_trial(draft: SoundDraft, source: Source) -> Table:
    """Any settings that fit the model, so that its data can be read."""
    for table in _fitting(draft, source.inputs[0]).values():
        return table
    raise InputError(
        f"The data is sound, but no usual features fit the input {source.inputs[0]}. "
        "Run `init` without --data, and write [audio] from the model's training code."
    )


def try_settings(draft: SoundDraft, job: Job) -> SoundDraft:
    """Fills in the keys if labels show that a usual setting works."""
    if UNSET not in draft.keys.values() or "duration" in draft.keys:
        return draft
    if not job.metric.labelled or job.truths.has_one_class:
        return _with_note(draft, "Only samples with labels, of several classes, could show them.")
    tables, trials = _fitting(draft, job.source.inputs[0]), _Trials(job)
    left, order = list(tables), job.truths.mixed_order(len(job.evaluation.samples))
    for count, kept in ROUNDS:
        tracked = job.progress.track(left, f"trying settings on {count} samples")
        ratings = {it: trials.closeness(it, order[:count]) for it in tracked}
        left = sorted(ratings, key=ratings.__getitem__, reverse=True)[:kept]
    share, picks = trials.share_right(left[0], order[:count]), len(order[:count])
    said = f"The best of {len(tables)} usual settings got {share:.0%} of {picks} samples right"
    if share < WORKS:
        return _with_note(draft, f"{said}, which settles nothing.")
    return SoundDraft(tables[left[0]], (f"{said}.", "It may differ from the training code's."))


def _with_note(draft: SoundDraft, note: str) -> SoundDraft:
    return replace(draft, notes=(*draft.notes, note))


def _names_sounds(data: Path) -> bool:
    if data.is_dir():
        return len(sample_files(data, SOUNDS)) > len(sample_files(data))
    with suppress(OSError), data.open("rb") as file:
        start = file.read(2**16).replace(b"\0", b"").decode("latin-1").lower()
        is_text = data.suffix.lower() not in (".npy", ".npz")
        return is_text and bool(re.search(rf"\w({'|'.join(map(re.escape, SOUNDS))})\b", start))
    return False


def _fitting(draft: SoundDraft, info: TensorInfo) -> dict[AudioSpec, Table]:
    found: dict[AudioSpec, Table] = {}
    rate = draft.keys["sample_rate"]
    for table in _usual_tables(RATES if rate == UNSET else [rate], info):
        table |= {"duration": 1} if "duration" in draft.keys else {}
        with suppress(InputError):
            found.setdefault(audio_spec(table, info, Path()), table)
    return found


def _usual_tables(rates: Sequence[int], info: TensorInfo) -> Iterator[Table]:
    sizes = sorted(info.shape[it] for it in sound_axes(info, 2))
    if sound_axes(info, 1):
        for rate in rates:
            yield from ({"sample_rate": rate}, {"sample_rate": rate, "normalize": "standard"})
        return
    bands: list[Table] = [{"features": "log-mel", "n_mels": it} for it in sizes]
    bands += [
        {"features": "mfcc", "n_mels": n, "n_mfcc": it} for n in (40, 128) for it in sizes[:1]
    ]
    for rate, library, band in product(rates[:3], LIBRARIES, bands):
        timed = ((rate * length // 1000, rate * hop // 1000) for length, hop in FRAMINGS_MS)
        is_tensorflow = library["library"] == "tensorflow"
        keys = ("frame_length", "frame_step") if is_tensorflow else ("n_fft", "hop_length")
        for framing in (*timed, *FRAMINGS):
            yield {"sample_rate": rate} | library | band | dict(zip(keys, framing, strict=True))


class _Trials:
    def __init__(self, job: Job) -> None:
        self._job, self._task = job, job.reference.task
        self._sounds = cache(self._read)

    def closeness(self, audio: AudioSpec, picks: Sequence[int]) -> float:
        return -fmean(self._task.distance(*it) for it in self._pairs(audio, picks))

    def share_right(self, audio: AudioSpec, picks: Sequence[int]) -> float:
        shares = (self._task.agreement(*it) for it in self._pairs(audio, picks))
        return fmean([it for it in shares if it is not None] or [0])

    def _pairs(
        self, audio: AudioSpec, picks: Sequence[int]
    ) -> Iterator[tuple[Predictions, Predictions]]:
        job, pipeline = self._job, pipeline_with(self._job, audio)
        for index in picks:
            truth = job.task.true_answer(job.truths, index, job.labels, (0, 0)) or []
            given = pipeline.input.prepare(self._sounds(index, audio.sample_rate))
            try:
                yield truth, pipeline.answer(given)
            except ModelError:  # Features far out of range may overflow.
                yield truth, []

    def _read(self, index: int, rate: int) -> Sound:
        sample = self._job.evaluation.samples[index]
        content = sample.read()
        assert isinstance(content, bytes)
        try:
            samples = decode_sound(content, rate).samples
        except InputError as error:
            raise InputError(f"{sample.name}: {error}") from error
        return Sound(samples[: TRIED_SECONDS * rate].copy(), rate)
