"""Records a model's answers to the evaluation data, together with the true answers."""

from edgefleet_builder.job import Job
from edgefleet_ota.comparison.recorded import (
    MAX_RECORDED,
    Recorded,
    RecordedAnswers,
    compact,
    sample_key,
)
from edgefleet_targets.preprocess import Geometry
from edgefleet_targets.tasks import Predictions


def recorded_samples(job: Job) -> dict[int, str]:
    """Returns the key of each sample to record, by its index.

    Samples are chosen by their hashes, so two builds pick much the same ones.
    """
    places = {sample_key(digest): at for at, digest in enumerate(job.evaluation.digests)}
    return {places[key]: key for key in sorted(places)[:MAX_RECORDED]}


class Recorder:
    def __init__(self, job: Job) -> None:
        self._job, self._keys = job, recorded_samples(job)
        self._samples: dict[str, Recorded] = {}

    @property
    def answers(self) -> RecordedAnswers:
        return RecordedAnswers(samples=self._samples, truths_by_name=self._job.truths.by_name)

    def wants(self, index: int) -> bool:
        return index in self._keys

    def add(self, index: int, answer: Predictions, geometry: Geometry | None) -> None:
        job, size = self._job, (geometry.y.source, geometry.x.source) if geometry else (0, 0)
        truth = job.task.true_answer(job.truths, index, job.labels, size)
        self._samples[self._keys[index]] = Recorded(
            compact(answer), None if truth is None else compact(truth)
        )
