"""Chooses the samples that the report's page shows. They never go into `report.json`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from edgefleet_builder.cache import BuildCache
from edgefleet_builder.job import Job, prepare
from edgefleet_builder.known_answers.cases import shorten_answer
from edgefleet_builder.output import artifacts_in
from edgefleet_builder.report.cards import Card, CardMaker, describe_input
from edgefleet_common.errors import EdgefleetError
from edgefleet_ota.release import Artifact
from edgefleet_targets.pipeline import Pipeline
from edgefleet_targets.tasks import Prediction, Predictions

COMPARED, SHOWN, WORST = 200, 12, 8

Answer = tuple[tuple[Prediction, ...], tuple[int, int]]  # With a picture's height and width.


@dataclass(frozen=True)
class Section:
    title: str
    note: str
    cards: Sequence[Card] = ()


def sample_sheet(job: Job, release: Path, *, rebuild: bool) -> list[Section]:
    """Returns the page's sections of samples. `release` holds this build's artifacts."""
    sheet = _Sheet(job, rebuild)
    return [sheet.inputs(), sheet.against_labels(), *sheet.against_artifacts(release)]


class _Sheet:
    def __init__(self, job: Job, rebuild: bool) -> None:
        self._job, self._rebuild, self._cache = job, rebuild, BuildCache(job)
        self._card = CardMaker(job)
        digests = job.evaluation.digests
        self._picks = sorted(range(len(digests)), key=digests.__getitem__)[:COMPARED]
        self._samples = [job.evaluation.samples[index] for index in self._picks]
        answers = self._answers("source", lambda: job.reference)
        self._source = [answer for answer, _ in answers]
        self._sizes = [size for _, size in answers]

    def inputs(self) -> Section:
        shown = list(zip(self._samples, self._source, strict=True))[:SHOWN]
        cards = [self._card(sample, {"source": answer}) for sample, answer in shown]
        return Section("Inputs as the model sees them", describe_input(self._job), cards)

    def against_labels(self) -> Section:
        job, title = self._job, "Where the source differs most from the labels"
        truths = [
            job.task.true_answer(job.truths, index, job.labels, size)
            for index, size in zip(self._picks, self._sizes, strict=True)
        ]
        if None in truths:
            return Section(title, "Not judged: there are no labels to compare its answers with.")
        return self._worst(title, ("labels", [it or [] for it in truths]), ("source", self._source))

    def against_artifacts(self, release: Path) -> Iterator[Section]:
        for name, manifest in artifacts_in(release).items():
            if manifest.model_files[0].sha256 == self._job.source.digest:
                continue
            section = Section(
                f"Where {name} differs most from the source", "Not judged: it does not run here."
            )
            key = (manifest.target, manifest.model_files)
            with contextlib.suppress(EdgefleetError):
                answers = self._answers(key, partial(_open, Artifact(release, manifest)))
                theirs = (name, [answer for answer, _ in answers])
                section = self._worst(section.title, ("source", self._source), theirs)
            yield section

    def _worst(self, title: str, *sides: tuple[str, Sequence[Predictions]]) -> Section:
        task, gaps = self._job.reference.task, {}
        for at, (right, got) in enumerate(zip(sides[0][1], sides[1][1], strict=True)):
            agreement = task.agreement(right, got)
            if agreement is not None and agreement < 1:
                gaps[at] = (1 - agreement, task.distance(right, got), len(right) + len(got))
        worst = sorted(gaps, key=gaps.__getitem__, reverse=True)[:WORST]
        cards = [self._card(self._samples[at], {n: it[at] for n, it in sides}) for at in worst]
        note = f"They differ on {len(gaps)} of the {len(self._samples)} samples compared here."
        return Section(title, note, cards)

    def _answers(self, key: object, open_pipeline: Callable[[], Pipeline]) -> list[Answer]:
        if not self._rebuild and (found := self._cache.restore(("sheet", key), list[Answer])):
            return found
        pipeline, answers = open_pipeline(), []
        for sample in self._job.progress.track(self._samples, "comparing answers"):
            given = prepare(pipeline, sample)
            size = (given.geometry.y.source, given.geometry.x.source) if given.geometry else (0, 0)
            answers.append((shorten_answer(pipeline.answer(given)), size))
        if self._job.keeps_answers:
            self._cache.store(("sheet", key), answers)
        return answers


def _open(artifact: Artifact) -> Pipeline:
    return artifact.open(on_cpu=True)[0]
