"""Works out the pipeline of a model of sound, from `[audio]` and the shape of the model's input."""

from pathlib import Path

import msgspec

from edgefleet_builder.source import Source
from edgefleet_builder.spec import Spec, how_to_accept
from edgefleet_builder.spec.sound_libraries import (
    Table,
    in_own_words,
    library_defaults,
    without_idle_keys,
)
from edgefleet_builder.tasks import build_task
from edgefleet_common.errors import InputError
from edgefleet_common.toml import convert_table
from edgefleet_targets.pipeline import PipelineSpec
from edgefleet_targets.sound.spec import MAX_WINDOW_SECONDS, AudioSpec
from edgefleet_targets.tensors import TensorInfo

WAVEFORM_KEYS = {
    "sample_rate", "length", "duration", "overlap", "combine", "features", "normalize", "mean",
    "std",
}  # fmt: skip


def sound_pipeline(spec: Spec, path: Path, source: Source) -> PipelineSpec:
    task, info, stated = build_task(spec.task), source.inputs[0], source.config.sample_rate
    if spec.input is not None or spec.text or spec.steps or task.needs_pictures:
        raise InputError(
            f"{path}: a model of sound has no [input], [text] or [[steps]], and finds no boxes."
        )
    if len(source.inputs) > 1 or not (info.dtype.startswith("float") or info.quantisation):
        raise InputError(
            f"The model takes {', '.join(map(str, source.inputs))}, and a model of sound takes one "
            "tensor of real numbers. Remove [audio], and give its data as a .npz file."
        )
    audio = audio_spec(spec.audio or {}, info, path, stated)
    if stated not in (None, audio.sample_rate) and "other-processing" not in spec.checks.accept:
        raise InputError(
            f"{path} has sample_rate = {audio.sample_rate}, but the model's own metadata says "
            f"{stated}. Correct the spec. {how_to_accept('other-processing')}"
        )
    is_waveform, shape = audio.features == "waveform", list(info.shape)
    axes = sound_axes(info, 1 if is_waveform else 2)
    for axis, size in zip(axes, [audio.length] if is_waveform else audio.shape, strict=True):
        shape[axis] = size
    return PipelineSpec(
        task=spec.task,
        inputs=(msgspec.structs.replace(info, shape=tuple(shape)),),
        outputs=source.outputs,
        audio=audio,
        batch=max(1, shape[0]) if axes[0] else 0,
        output=task.output_spec(spec, path, source),
    )


def sound_axes(info: TensorInfo, count: int) -> list[int]:
    """Returns the input's axis of time, or its two of features. Empty if it has another number."""
    first = len(info.shape) > count  # Then that is the batch.
    axes = [axis for axis, size in enumerate(info.shape) if axis >= first and size != 1]
    return axes if len(axes) == count else []


def audio_spec(
    written: Table, info: TensorInfo, path: Path, stated_rate: int | None = None
) -> AudioSpec:
    table = ({"sample_rate": stated_rate} if stated_rate else {}) | in_own_words(written)
    library, duration = table.pop("library", None), table.pop("duration", None)
    is_waveform = table.get("features", "waveform") == "waveform" and library != "whisper"
    of_features = table.keys() & set(AudioSpec.__struct_fields__) - WAVEFORM_KEYS
    if is_waveform and (key := min(of_features, default=library and "library")):
        raise InputError(f'{path}: audio.{key} needs features = "mel", "log-mel" or "mfcc".')
    sizes = [info.shape[axis] for axis in sound_axes(info, 1 if is_waveform else 2)]
    if not sizes:
        wanted = "one channel of samples" if is_waveform else "one channel of bands and frames"
        raise InputError(f"The input {info} is not {wanted}. Correct `features` under [audio].")
    said = table.get("time_first")
    table = table if is_waveform else without_idle_keys(library_defaults(library, table) | table)
    if not isinstance(rate := table.get("sample_rate"), int):
        raise InputError(f"{path}: [audio] needs the sample_rate that the model was trained on.")
    if duration is not None:
        is_number = isinstance(duration, int | float) and 0 < duration <= MAX_WINDOW_SECONDS
        if "length" in table or not is_number:
            raise InputError(
                f"{path}: give either audio.length, in samples, or audio.duration, in seconds up "
                f"to {MAX_WINDOW_SECONDS}."
            )
        table["length"] = round(duration * rate)

    def converted(**keys: object) -> AudioSpec:
        return convert_table(keys | table, AudioSpec, path, "audio.")

    frames = sizes[0]
    if not is_waveform:
        probe = converted(length=min(8192, MAX_WINDOW_SECONDS * rate))
        table["time_first"] = _is_time_first(probe, sizes, info, said)
        frames = sizes[not table["time_first"]]
    if "length" not in table and frames < 0:
        raise InputError(
            f"The input {info} leaves the sound's length open. Under [audio] in {path}, set "
            "duration to the seconds that the model should hear at once."
        )
    audio = converted(length=frames if is_waveform else _length_for(probe, frames))
    if frames not in (-1, audio.frames):
        raise InputError(
            f"{path}: {audio.seconds:g} s at {rate} Hz make {audio.frames} "
            f"{'samples' if is_waveform else 'frames'}, but the model's input is {info}. Check "
            "[audio] against its training."
        )
    return audio


def _is_time_first(audio: AudioSpec, sizes: list[int], info: TensorInfo, said: object) -> bool:
    orders = [audio.time_first] + [not audio.time_first] * (said is None)
    for size in (audio.bands, -1):
        for time_first in (it for it in orders if sizes[it] == size):
            if size > 0 or sizes[not time_first] < 0 or said is not None:
                return time_first
    key = "n_mfcc" if audio.features == "mfcc" else "n_mels"
    raise InputError(
        f"[audio] makes {audio.bands} bands, but the model's input is {info}. Set {key} as in its "
        "training."
    )


def _length_for(audio: AudioSpec, frames: int) -> int:
    """Several lengths make so many frames. The roundest in seconds is the likeliest."""
    hop, rate = audio.hop_length, audio.sample_rate
    least = (frames - 1 + audio.drop_last) * hop + audio.frame_length - 2 * audio.padding
    rounded = (-(-least // unit) * unit for unit in (rate, rate // 2, rate // 10, 1))
    return max(1, next(it for it in rounded if it < least + hop))
