"""Compares a new release with an earlier one, by running that one on the new one's data."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from msgspec.structs import replace

from edgefleet_builder.chains import Chain, answer_sample
from edgefleet_builder.chains.opening import open_chain
from edgefleet_builder.checks.image_settings import usual_settings
from edgefleet_builder.checks.sound_settings import usual_sounds
from edgefleet_builder.comparison.recorder import Recorder, recorded_samples
from edgefleet_builder.data.field import Fetch
from edgefleet_builder.job import Job
from edgefleet_builder.progress import Progress, Step
from edgefleet_common.durable import AnyPath
from edgefleet_common.errors import InputError, ModelError, UnavailableError
from edgefleet_ota.comparison import Comparison, agreement
from edgefleet_ota.comparison.agreement import Correction, Shares
from edgefleet_ota.comparison.contract import (
    Side,
    has_other_code,
    is_comparable,
    other_settings,
    with_old_audio,
)
from edgefleet_ota.comparison.programs import changed_parts, compare_programs
from edgefleet_ota.comparison.recorded import Recorded, RecordedAnswers, compact, sample_key
from edgefleet_ota.comparison.verdict import FRAMING, Records, least_gain, worst
from edgefleet_ota.formats import decode
from edgefleet_ota.manifest import Part
from edgefleet_ota.release import Artifact, read_release
from edgefleet_targets.pipeline import Pipeline, PipelineSpec
from edgefleet_targets.programs import MAIN, Program
from edgefleet_targets.programs.answers import shortened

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
    allow_code: bool = False,
    progress: Callable[[Step], None] | None = None,
    fetch: Fetch | None = None,
) -> list[Comparison]:
    """Compares `release`, the folder that was built from `spec`, with each earlier one.

    Each result is that of the release's worst artifact. An earlier release with other Python steps
    is run only with `allow_code`. Otherwise its recorded answers stand in.
    """
    artifacts = list(read_release(Path(release)).values())
    if not (folders := list(map(Path, earlier))):
        return []
    if artifacts[0].manifest.pipeline.chat:
        return [_compare_recorded(read_release(it).values(), artifacts) for it in folders]
    if artifacts[0].manifest.pipeline.speech:
        from edgefleet_builder.transcription.comparing import compare_transcribers

        olds = (list(read_release(it).values()) for it in folders)
        return [compare_transcribers(Path(spec), it, artifacts, Progress(progress)) for it in olds]
    with tempfile.TemporaryDirectory(prefix="edgefleet-") as scratch:
        chain = open_chain(
            Path(spec), Path(scratch), Progress(progress), allow_pickle=allow_pickle, fetch=fetch
        )
        return [_compare(chain, read_release(it).values(), artifacts, allow_code) for it in folders]


def _compare_recorded(earlier: Iterable[Artifact], artifacts: list[Artifact]) -> Comparison:
    """Generators all answer the same known prompts, so neither release need run."""

    def known(artifact: Artifact) -> RecordedAnswers:
        manifest = artifact.manifest
        keys = {it.path: sample_key(it.sha256) for it in manifest.known_answer_files}
        cases = manifest.known_answers.cases
        return RecordedAnswers(samples={keys[it.file]: Recorded(it.predictions) for it in cases})

    return worst(
        compare_programs(_side(old), _side(new), {MAIN: (known(old), known(new))})
        for old in earlier
        for new in artifacts
    )


def _compare(
    chain: Chain, earlier: Iterable[Artifact], artifacts: list[Artifact], allow_code: bool
) -> Comparison:
    # Prefer the same target, which loses the same to quantisation. Or else take the lowest rank.
    targets = {it.manifest.target.name for it in artifacts}
    old = min(
        earlier, key=lambda it: (it.manifest.target.name not in targets, it.manifest.target.rank)
    )
    old.verify()
    was, now = _side(old), _side(artifacts[0])
    may_run = allow_code or not (old.manifest.code and has_other_code(was, now))
    jobs, answers, trials = {}, {}, {}
    for name, sides in {MAIN: (was, now), **changed_parts(was, now)}.items():
        jobs[name] = job = chain.whole if name == MAIN else chain.models[name]
        job.progress.subject = "comparison"
        runs = job.has_data and is_comparable(*sides) and (may_run or name != MAIN)
        answers[name] = found = _run(job, old, name) if runs else None
        if found:
            source = chain.program if name == MAIN else Program({MAIN: job.reference})
            trials[name] = cache(
                partial(_setting_that_agrees_better, job, source, old, sides[0], found)
            )

    def records(new: Artifact, name: str) -> Records:
        # A program's recorded answers lack most of the fields that its steps add.
        ours = (
            None if answers[name] and name == MAIN and new.manifest.steps else _recorded(new, name)
        )
        ours = ours or (_run(jobs[name], new, name) if answers[name] else None)
        return answers[name] or _recorded(old, name), ours

    return worst(
        compare_programs(was, _side(new), {name: records(new, name) for name in jobs}, trials)
        for new in artifacts
    )


def _run(job: Job, artifact: Artifact, part: str) -> RecordedAnswers | None:
    """Records the answers of a whole artifact, or of a further model alone.

    Returns None if it cannot run here, or takes no sample.
    """
    try:
        if part == MAIN:
            program, _ = artifact.open_program(on_cpu=True, allow_code=True)
        else:
            program = Program({MAIN: artifact.open(on_cpu=True, part=part)[0]})
    except (UnavailableError, ModelError):
        return None
    recorder = Recorder(job)
    for index in job.progress.track(
        recorded_samples(job), f"answering with {artifact.manifest.version}"
    ):
        with suppress(InputError, ModelError):  # The new release may be the fix for that.
            answer, geometry = answer_sample(program, job.evaluation.samples[index])
            recorder.add(index, shortened(answer), geometry)
    return recorder.answers if recorder.answers.samples else None


def _side(artifact: Artifact) -> Side:
    return Side.of(artifact.manifest, artifact.labels)


def _recorded(artifact: Artifact, part: str) -> RecordedAnswers | None:
    file = artifact.manifest.all_parts[part].recorded_answers
    if file is None or not (path := artifact.release / file.path).is_file():
        return None
    return decode(path.read_bytes(), RecordedAnswers, "recorded answers")


def _setting_that_agrees_better(
    job: Job, source: Program, old: Artifact, side: Side, answers: RecordedAnswers
) -> Correction | None:
    """Looks for a setting with which the new model agrees clearly better with the old release."""
    old_task, task = side.task, job.reference.task
    wanted = {
        index: agreement.with_new_names(old_task, task, answers.samples[key].answer)
        for index, key in list(recorded_samples(job).items())[:TRIED_SAMPLES]
        if key in answers.samples
    }

    def shares(trial: Trial, places: list[int]) -> Shares:
        try:
            pipeline = Pipeline(trial[0], job.labels, job.source.runtime, trial[1])
            program = source.with_part(MAIN, pipeline)
            got = (answer_sample(program, job.evaluation.samples[i])[0] for i in places)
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
    trials = job.progress.track(list(_trials(job, old, side.model)), "trying other settings")
    first_round = [(sum(filter(None, shares(it, differing))), it) for it in trials]
    finalists = [it for _, it in sorted(first_round, key=lambda it: -it[0])[:FINALISTS]]
    tried = [(shares(it, everywhere), it) for it in finalists]
    for other, (spec, tokenizer) in sorted(tried, key=lambda it: -(agreement.mean_of(it[0]) or 0)):
        lines = other_settings(spec, job.reference.spec)
        if agreement.is_clearly_higher(other, own, least_gain(lines)):
            named = [*lines.values(), *["the old tokenizer"] * (tokenizer != job.tokenizer)]
            return agreement.correction(" and ".join(named), other, own)
    return None


def _trials(job: Job, old: Artifact, model: Part) -> Iterator[Trial]:
    """Yields the settings to try: the old release's own, and then the common ones."""
    ours, theirs = job.reference.spec, model.pipeline
    specs = []
    if ours.image and theirs.image and ours.image.channels == theirs.image.channels:
        for keys in (("color",), ("color", "range", "mean", "std"), FRAMING):
            changes = {key: getattr(theirs.image, key) for key in keys}
            specs.append(replace(ours, image=replace(ours.image, **changes)))
    if ours.image:
        specs += [replace(ours, image=image) for image in usual_settings(ours.image)]
    specs += filter(None, [with_old_audio(ours, theirs)])
    if ours.audio:
        specs += [replace(ours, audio=audio) for audio in usual_sounds(ours.audio)]
    if ours.text and theirs.text:
        specs.append(replace(ours, text=replace(ours.text, max_length=theirs.text.max_length)))
    reading = {"decoder": theirs.output.decoder, "pooling": theirs.output.pooling}
    specs.append(replace(ours, output=replace(ours.output, **reading)))
    for at, spec in enumerate(specs):
        if spec != ours and spec not in specs[:at]:
            yield spec, job.tokenizer
    if (file := model.tokenizer) and (path := old.release / file.path).read_bytes() != (
        job.tokenizer_file
    ):
        yield ours, path
