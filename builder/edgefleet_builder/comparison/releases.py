"""Compares a new release with an earlier one, by running that one on the new one's data."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from edgefleet_builder.checks.image_settings import usual_settings
from edgefleet_builder.comparison.recorder import Recorder, recorded_samples
from edgefleet_builder.job import Job, prepare
from edgefleet_builder.opening import open_job
from edgefleet_builder.progress import Progress, Step
from edgefleet_common.durable import AnyPath
from edgefleet_common.errors import InputError, ModelError, UnavailableError
from edgefleet_ota.comparison import Comparison, agreement
from edgefleet_ota.comparison.agreement import Correction, Shares
from edgefleet_ota.comparison.contract import Side, is_comparable, other_settings
from edgefleet_ota.comparison.recorded import RecordedAnswers, compact
from edgefleet_ota.comparison.verdict import FRAMING, compare, least_gain, worst
from edgefleet_ota.formats import decode
from edgefleet_ota.release import Artifact, read_release
from edgefleet_targets.pipeline import Pipeline, PipelineSpec

TRIED_SAMPLES = 200
FIRST_ROUND_SAMPLES = 24  # Where the releases differ most. Only the best settings go on.
FINALISTS = 2

Trial = tuple[PipelineSpec, Path | None]  # With its tokenizer.


def compare_releases(
    spec: AnyPath,
    release: AnyPath,
    earlier: Iterable[AnyPath],
    *,
    allow_pickle: bool = False,
    progress: Callable[[Step], None] | None = None,
) -> list[Comparison]:
    """Compares `release`, the folder that was built from `spec`, with each earlier one.

    Each result is that of the release's worst artifact.
    """
    artifacts = list(read_release(Path(release)).values())
    if not (folders := list(map(Path, earlier))):
        return []
    with tempfile.TemporaryDirectory(prefix="edgefleet-") as scratch:
        job = open_job(Path(spec), Path(scratch), Progress(progress), allow_pickle=allow_pickle)
        return [_compare(job, read_release(it).values(), artifacts) for it in folders]


def _compare(job: Job, earlier: Iterable[Artifact], artifacts: list[Artifact]) -> Comparison:
    # Prefer the same target, which loses the same to quantisation. Or else take the lowest rank.
    targets = {it.manifest.target.name for it in artifacts}
    old = min(
        earlier, key=lambda it: (it.manifest.target.name not in targets, it.manifest.target.rank)
    )
    old.verify()
    job.progress.subject = "comparison"
    runs = job.has_data and is_comparable(_side(old), _side(artifacts[0]))
    answers = _run(job, old) if runs else None
    trial = cache(lambda: _setting_that_agrees_better(job, old, answers)) if answers else None
    ours = ((it, _recorded(it) or (_run(job, it) if answers else None)) for it in artifacts)
    return worst(
        compare(_side(old), _side(new), (answers or _recorded(old), recorded), trial)
        for new, recorded in ours
    )


def _run(job: Job, artifact: Artifact) -> RecordedAnswers | None:
    """Records an artifact's answers. Returns None if it cannot run here, or takes no sample."""
    try:
        pipeline, _ = artifact.open(on_cpu=True)
    except (UnavailableError, ModelError):
        return None
    recorder = Recorder(job)
    for index in job.progress.track(
        recorded_samples(job), f"answering with {artifact.manifest.version}"
    ):
        try:
            given = prepare(pipeline, job.evaluation.samples[index])
            recorder.add(index, pipeline.answer(given), given.geometry)
        except (InputError, ModelError):  # The new release may be the fix for that.
            continue
    return recorder.answers if recorder.answers.samples else None


def _side(artifact: Artifact) -> Side:
    return Side(artifact.manifest, artifact.labels())


def _recorded(artifact: Artifact) -> RecordedAnswers | None:
    file = artifact.manifest.recorded_answers
    if file is None or not (path := artifact.release / file.path).is_file():
        return None
    return decode(path.read_bytes(), RecordedAnswers, "recorded answers")


def _setting_that_agrees_better(
    job: Job, old: Artifact, answers: RecordedAnswers
) -> Correction | None:
    """Looks for a setting with which the new model agrees clearly better with the old release."""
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
    differing = sorted(by_share, key=by_share.__getitem__)[:FIRST_ROUND_SAMPLES]
    trials = job.progress.track(list(_trials(job, old)), "trying other settings")
    first_round = [(sum(filter(None, shares(it, differing))), it) for it in trials]
    finalists = [it for _, it in sorted(first_round, key=lambda it: -it[0])[:FINALISTS]]
    tried = [(shares(it, everywhere), it) for it in finalists]
    for other, (spec, tokenizer) in sorted(tried, key=lambda it: -(agreement.mean_of(it[0]) or 0)):
        lines = other_settings(spec, job.reference.spec)
        if agreement.is_clearly_higher(other, own, least_gain(lines)):
            named = [*lines.values(), *["the old tokenizer"] * (tokenizer != job.tokenizer)]
            return agreement.correction(" and ".join(named), other, own)
    return None


def _trials(job: Job, old: Artifact) -> Iterator[Trial]:
    """Yields the settings to try: the old release's own, and then the common ones."""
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
