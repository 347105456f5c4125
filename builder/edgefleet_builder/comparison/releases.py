"""Holds a new release against an earlier one, by running that on the new one's data."""

import tempfile
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

from edgefleet_builder.comparison.recorder import Recorder, recorded_samples
from edgefleet_builder.comparison.settings import setting_that_agrees_better
from edgefleet_builder.job import Job, prepare
from edgefleet_builder.opening import open_job
from edgefleet_builder.progress import Progress, Step
from edgefleet_builder.release import AnyPath
from edgefleet_common.errors import InputError, ModelError, UnavailableError
from edgefleet_ota.comparison import Comparison
from edgefleet_ota.comparison.contract import Side, is_comparable
from edgefleet_ota.comparison.recorded import RecordedAnswers
from edgefleet_ota.comparison.verdict import compare, worst
from edgefleet_ota.formats import decode
from edgefleet_ota.release import Artifact, read_release


def compare_releases(
    spec: AnyPath,
    release: AnyPath,
    earlier: Iterable[AnyPath],
    *,
    allow_pickle: bool = False,
    progress: Callable[[Step], None] | None = None,
) -> list[Comparison]:
    """`release` is the folder that was built from `spec`. Its worst artifact stands for it."""
    artifacts = list(read_release(Path(release)).values())
    if not (folders := list(map(Path, earlier))):
        return []
    with tempfile.TemporaryDirectory(prefix="edgefleet-") as scratch:
        job = open_job(Path(spec), Path(scratch), Progress(progress), allow_pickle=allow_pickle)
        return [_compare(job, read_release(it).values(), artifacts) for it in folders]


def _compare(job: Job, earlier: Iterable[Artifact], artifacts: list[Artifact]) -> Comparison:
    # The same target loses the same to quantising. Failing that, the plainest.
    targets = {it.manifest.target.name for it in artifacts}
    old = min(
        earlier, key=lambda it: (it.manifest.target.name not in targets, it.manifest.target.rank)
    )
    old.verify()
    job.progress.subject = "comparison"
    runs = job.has_data and is_comparable(_side(old), _side(artifacts[0]))
    answers = _run(job, old) if runs else None
    trial = cache(lambda: setting_that_agrees_better(job, old, answers)) if answers else None
    ours = ((it, _recorded(it) or (_run(job, it) if answers else None)) for it in artifacts)
    return worst(
        compare(_side(old), _side(new), (answers or _recorded(old), recorded), trial)
        for new, recorded in ours
    )


def _run(job: Job, artifact: Artifact) -> RecordedAnswers | None:
    """None if this machine cannot run it, or it takes none of the samples."""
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
        except (InputError, ModelError):  # The new release may be the mend for that.
            continue
    return recorder.answers if recorder.answers.samples else None


def _side(artifact: Artifact) -> Side:
    return Side(artifact.manifest, artifact.labels())


def _recorded(artifact: Artifact) -> RecordedAnswers | None:
    file = artifact.manifest.recorded_answers
    if file is None or not (path := artifact.release / file.path).is_file():
        return None
    return decode(path.read_bytes(), RecordedAnswers, "recorded answers")
