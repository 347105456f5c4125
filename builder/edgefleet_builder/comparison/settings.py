"""Looks for a setting with which the new model would agree clearly better with the old release."""

from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from edgefleet_builder.checks.settings import usual_settings
from edgefleet_builder.comparison.recorder import recorded_samples
from edgefleet_builder.job import Job, prepare
from edgefleet_common.errors import InputError, ModelError, UnavailableError
from edgefleet_ota.comparison import agreement
from edgefleet_ota.comparison.agreement import Correction, Shares
from edgefleet_ota.comparison.contract import Side, other_settings
from edgefleet_ota.comparison.recorded import RecordedAnswers, compact
from edgefleet_ota.comparison.verdict import FRAMING, least_gain
from edgefleet_ota.release import Artifact
from edgefleet_targets.pipeline import Pipeline, PipelineSpec

TRIED_SAMPLES = 200
SIFTED_SAMPLES = 24  # Of those on which they differ. A setting that mends few is tried no further.
FINALISTS = 2

Trial = tuple[PipelineSpec, Path | None]  # With its tokenizer.


def setting_that_agrees_better(
    job: Job, old: Artifact, answers: RecordedAnswers
) -> Correction | None:
    old_task, task = Side(old.manifest, old.labels()).task, job.reference.task
    wanted = {
        index: agreement.with_new_names(old_task, task, answers.samples[key].answer)
        for index, key in list(recorded_samples(job).items())[:TRIED_SAMPLES]
        if key in answers.samples
    }

    def shares(trial: Trial, places: list[int]) -> Shares:
        try:
            pipeline = Pipeline(trial[0], job.labels, job.source.runtime, trial[1])
            got = (pipeline.answer(prepare(pipeline, job.evaluation.samples[i])) for i in places)
            return [
                task.agreement(wanted[i], compact(it)) for i, it in zip(places, got, strict=True)
            ]
        except (InputError, ModelError, UnavailableError):  # Pixels far out of range may overflow.
            return [0.0] * len(places)

    job.progress.say("trying other settings")
    own = shares((job.reference.spec, job.tokenizer), everywhere := list(wanted))
    if (agreement.mean_of(own) or 0) > 1 - agreement.LEAST_GAIN:
        return None
    by_share = {at: share for at, share in zip(everywhere, own, strict=True) if share is not None}
    differing = sorted(by_share, key=by_share.__getitem__)[:SIFTED_SAMPLES]
    trials = job.progress.track(list(_trials(job, old)), "trying other settings")
    mended = [(sum(filter(None, shares(it, differing))), it) for it in trials]
    finalists = [it for _, it in sorted(mended, key=lambda it: -it[0])[:FINALISTS]]
    tried = [(shares(it, everywhere), it) for it in finalists]
    for other, (spec, tokenizer) in sorted(tried, key=lambda it: -(agreement.mean_of(it[0]) or 0)):
        lines = other_settings(spec, job.reference.spec)
        if agreement.is_clearly_higher(other, own, least_gain(lines)):
            named = [*lines.values(), *["the old tokenizer"] * (tokenizer != job.tokenizer)]
            return agreement.correction(" and ".join(named), other, own)
    return None


def _trials(job: Job, old: Artifact) -> Iterator[Trial]:
    """The old release's own settings first, and then the usual ones."""
    ours, theirs = job.reference.spec, old.manifest.pipeline
    specs = []
    if ours.image and theirs.image and ours.image.channels == theirs.image.channels:
        for keys in (("color",), ("color", "range", "mean", "std"), FRAMING):
            changes = {key: getattr(theirs.image, key) for key in keys}
            specs.append(replace(ours, image=replace(ours.image, **changes)))
    if ours.image:
        specs += [replace(ours, image=image) for image in usual_settings(ours.image)]
    if ours.text and theirs.text:
        specs.append(replace(ours, text=replace(ours.text, max_length=theirs.text.max_length)))
    reading = {"decoder": theirs.output.decoder, "pooling": theirs.output.pooling}
    specs.append(replace(ours, output=replace(ours.output, **reading)))
    for at, spec in enumerate(specs):
        if spec != ours and spec not in specs[:at]:
            yield spec, job.tokenizer
    if (file := old.manifest.tokenizer) and (path := old.release / file.path).read_bytes() != (
        job.tokenizer_file
    ):
        yield ours, path
