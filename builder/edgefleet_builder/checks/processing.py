"""Compares the spec's processing with that of the model's maker, from a file to its answer.

For a checkpoint, its framework gives the maker's answers. Otherwise the source model gives them,
with the settings that its metadata or configuration states.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from edgefleet_builder.checks.image_settings import changed_keys, changed_lines, pipeline_with
from edgefleet_builder.errors import RefusedError
from edgefleet_builder.importing.exporters import PROBE_COLOURS
from edgefleet_builder.importing.frameworks import FRAMEWORKS, predict_with_framework
from edgefleet_builder.job import Job, prepare
from edgefleet_builder.spec import how_to_accept
from edgefleet_builder.spec.pictures import picture_pipeline
from edgefleet_common.errors import InputError
from edgefleet_common.units import as_toml
from edgefleet_targets.inputs.text import MAX_CHARACTERS, encode_text
from edgefleet_targets.preprocess import ImageSpec
from edgefleet_targets.tasks import Predictions

SAMPLES = 24
# Limits on the mean distance between answers. Another crop moves them without being wrong.
OTHER_GEOMETRY, OTHER_LEVELS, OTHER_TOKENS = 0.4, 0.05, 0.02
MAX_SAMPLE_DEVIATION = 0.5  # The largest standard deviation of one sample's distance.
SAME_LEVEL = 0.02  # Of the way from black to white.
LEVEL_KEYS = ("color", "range", "mean", "std")


@dataclass(frozen=True)
class _MakerAnswers:
    """The answers that the maker's own processing gives."""

    maker: str
    answers: Sequence[Predictions]
    levels: NDArray[Any] | None  # What the model gets for a pixel of each of PROBE_COLOURS.


def check_processing(job: Job, score: float) -> Iterator[str]:
    """Raises InputError if the answers differ greatly. Yields a warning for a skipped check."""
    if "other-processing" in job.spec.checks.accept:
        return
    files, stated, expected = _files(job), _stated_image(job), None
    kind = job.source.origin.kind
    has_processing = job.tokenizer or stated
    if kind in FRAMEWORKS and has_processing and files and not job.task.is_raw:
        job.progress.say(f"comparing with {FRAMEWORKS[kind]}")
        try:
            predicted = predict_with_framework(job.source, job.reference, files)
            expected = _MakerAnswers(FRAMEWORKS[kind], predicted.answers, predicted.levels)
        except RefusedError as error:
            yield f"The processing was not compared with the framework's own. {error}"
    if expected is None:
        _require_supported_config(job)
        if not files or stated is None or stated == job.reference.spec.image:
            return
        pipeline = pipeline_with(job, stated)
        answers = [pipeline.predict(file) for file in files]
        expected = _MakerAnswers("the model's maker", answers, _levels(stated))
    _compare(job, score, files, expected, stated)


def _require_supported_config(job: Job) -> None:
    for setting, key in job.source.config.unsupported.items() if job.reference.spec.image else ():
        if key not in (job.spec.input or {}):
            problem = f"The image processor's configuration has {setting}, which is not supported."
            advice = f"Set {key} under [input] to what comes nearest."
            if key is None:
                advice = f"Check [input] against it. {how_to_accept('other-processing')}"
            raise InputError(f"{problem} {advice}")


def _compare(
    job: Job, score: float, files: list[bytes], expected: _MakerAnswers, stated: ImageSpec | None
) -> None:
    image, distance = job.reference.spec.image, job.reference.task.distance
    pairs = zip(expected.answers, map(job.reference.predict, files), strict=True)
    distances = [distance(a, b) for a, b in pairs if a or b] or [0.0]
    if image is None:
        moved, limit = max(distances), OTHER_TOKENS
        advice = "Use the checkpoint's own tokenizer, and texts that fit into max_length."
    else:
        same = expected.levels is None or _same_levels(_levels(image), expected.levels)
        moved = float(np.mean(distances))
        limit = (
            OTHER_GEOMETRY + MAX_SAMPLE_DEVIATION / len(distances) ** 0.5 if same else OTHER_LEVELS
        )
        if same and job.task.is_raw:  # Its outputs may be maps, which move with the picture.
            return
        advice = _advice(image, stated, expected, same_levels=same)
    if moved > limit and not _scores_as_well_as_stated(job, score, stated):
        raise InputError(
            f"The answers differ by {moved:.0%} from those with the processing of "
            f"{expected.maker}, on {len(files)} samples. {advice} "
            f"{how_to_accept('other-processing')}"
        )


def _advice(
    image: ImageSpec, stated: ImageSpec | None, expected: _MakerAnswers, *, same_levels: bool
) -> str:
    if (
        stated
        and expected.levels is not None
        and not _same_levels(_levels(stated), expected.levels)
    ):
        black, white, red = expected.levels
        keys = {"range": [0, 1], "mean": -black / (white - black), "std": 1 / (white - black)}
        lines = [f"{key} = {as_toml(np.round(it, 5).tolist())}" for key, it in keys.items()]
        lines += [f'color = "{"rgb" if red[0] != black[0] else "bgr"}"'] * (len(red) == 3)
    elif stated and not same_levels:
        levels = {key: it for key, it in changed_keys(image, stated).items() if key in LEVEL_KEYS}
        lines = changed_lines(image, msgspec.structs.replace(image, **levels))
    else:
        lines = changed_lines(image, stated)
    return f"That processing has {' and '.join(lines)}." if lines else "Check resize under [input]."


def _scores_as_well_as_stated(job: Job, score: float, stated: ImageSpec | None) -> bool:
    """Whether labels show that the spec's settings score as well as those that they override."""
    if not job.metric.labelled or stated in (None, job.reference.spec.image):
        return False
    pipeline, metric = pipeline_with(job, stated), job.metric
    samples = job.progress.track(job.evaluation.samples, "scoring the maker's settings")
    inputs = (prepare(pipeline, sample) for sample in samples)
    seen = (metric.observe(pipeline.outputs(it), it.geometry) for it in inputs)
    return score >= metric.score((it, it) for it in seen).score - job.spec.budget.max_drop


def _stated_image(job: Job) -> ImageSpec | None:
    """Returns the preprocessing that the model states for its pictures, or None."""
    image, source = job.reference.spec.image, job.source
    stated = job.task.stated_picture(source).keys() - {"size"} or source.config.scaling
    if image is None or not stated:
        return None
    keys = {"size": list(image.size), "scaled_jpeg": image.scaled_jpeg}
    bare = msgspec.structs.replace(job.spec, input=keys)
    return picture_pipeline(bare, Path(source.origin.location), source).image


def _files(job: Job) -> list[bytes]:
    """Returns the samples to compare, as files.

    With texts, the last one is all the others joined, to show where a long text is cut.
    """
    if not (job.tokenizer or (job.reference.spec.image and job.evaluation.holds_pictures)):
        return []
    samples = job.evaluation.samples[:: -(-len(job.evaluation.samples) // SAMPLES)]
    files = [it for it in (sample.read() for sample in samples) if isinstance(it, bytes)]
    if job.tokenizer:
        joined = " ".join(msgspec.json.decode(file)["text"] for file in files)
        files.append(encode_text(joined[:MAX_CHARACTERS]))
    return files


def _levels(image: ImageSpec) -> NDArray[Any]:
    pixels = np.array(PROBE_COLOURS)[:, :: -1 if image.color == "bgr" else 1] / 255
    pixels = pixels[:, : image.channels]
    low, high = image.range
    levels: NDArray[Any] = (low + pixels * (high - low) - image.mean) / image.std
    return levels


def _same_levels(ours: NDArray[Any], expected: NDArray[Any]) -> bool:
    """Whether two settings scale the probe colours alike.

    One channel has no colour order to show, so red is then left out.
    """
    rows = len(PROBE_COLOURS) if ours.shape[1] == 3 else 2
    margin = SAME_LEVEL * np.abs(expected[1] - expected[0]).max()
    return bool(np.abs(ours - expected)[:rows].max() <= margin)
