"""The warnings of a build: common mistakes in the data, and what the user should know."""

from collections.abc import Iterator, Sequence

from edgefleet_builder.job import Job
from edgefleet_builder.known_answers.cases import sends_samples
from edgefleet_ota.manifest import Manifest

LEAST_CALIBRATION_SAMPLES = 32
LEAST_SAMPLES_IN_BUDGET = 4


def has_too_few_samples(job: Job) -> bool:
    return 0 < len(job.evaluation.samples) * job.metric.budget / 100 < LEAST_SAMPLES_IN_BUDGET


def data_warnings(job: Job, *, quantising: bool) -> Iterator[str]:
    if job.calibration is None and job.spec.data.evaluation is None:
        yield "The spec names no data, so nothing shows that the model answers correctly."
    yield from job.evaluation.warnings
    if not quantising:
        return
    count, budget = len(job.evaluation.samples), job.metric.budget
    if has_too_few_samples(job):
        yield (
            f"{count} evaluation samples are too few to check a {budget:.3g}-point budget. "
            f"Use at least {round(100 * LEAST_SAMPLES_IN_BUDGET / budget)}."
        )
    if job.calibration is None:
        return
    if job.evaluation is job.calibration:
        yield (
            "The scores are on the calibration data, so they may be too high. "
            "Set [data] evaluation."
        )
    elif shared := len(set(job.calibration.digests) & set(job.evaluation.digests)):
        yield (
            f"Calibration and evaluation overlap: {shared} of {count} evaluation samples are in "
            "both, so the scores may be too high. Evaluate on other samples."
        )
    if len(job.calibration.samples) < LEAST_CALIBRATION_SAMPLES:
        yield f"{len(job.calibration.samples)} calibration samples are few. Use 100 or more."


def field_warnings(job: Job, earlier: Sequence[Manifest]) -> Iterator[str]:
    yield from job.calibration.warnings if job.calibration else ()
    for role, now in job.data_used.items():
        was = earlier[0].data.get(role) if earlier else None
        if now.source and was and was.source and was.sha256 != now.sha256:
            yield (
                f"The {role} samples have changed since {earlier[0].version} was built: "
                f"{now.samples} now, and {was.samples} then, as {was.source}."
            )


def release_warnings(job: Job) -> Iterator[str]:
    if sends_samples(job):
        yield (
            f"Up to {job.spec.known_answers.count} of your own samples are in this release as "
            "known answers, and go to the server and to every device. To keep them here, "
            "remove synthetic = false under [known_answers]."
        )
    if (batch := job.reference.spec.batch) > 1:
        yield (
            f"The model's batch is fixed at {batch}, so one answer takes the time of {batch}. "
            "An export with a batch of 1, or an open one, would be quicker."
        )
