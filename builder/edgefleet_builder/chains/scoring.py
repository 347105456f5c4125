"""Scores a program's final answers, against the program of the source models and against labels."""

from collections.abc import Iterator, Sequence
from statistics import fmean, pstdev

from msgspec.structs import replace

from edgefleet_builder.chains import Chain, answer_sample
from edgefleet_builder.chains.opening import as_input_error
from edgefleet_builder.comparison.recorder import Recorder
from edgefleet_builder.job import Job
from edgefleet_builder.known_answers.cases import shorten_answer
from edgefleet_builder.metrics import Z95
from edgefleet_builder.report import Measure
from edgefleet_common.errors import InputError
from edgefleet_ota.comparison.recorded import RecordedAnswers
from edgefleet_targets.pipeline import Pipeline
from edgefleet_targets.preprocess import Geometry
from edgefleet_targets.programs import MAIN, Program
from edgefleet_targets.programs.answers import shortened
from edgefleet_targets.tasks import Prediction, Predictions, label_of, mask_sketch

ACCURACY, AGREEMENT = "end-to-end accuracy", "end-to-end agreement"
BLAMING_SAMPLES, REPEATED_SAMPLES = 32, 4
UNREPEATABLE = 0.05  # The distance of two runs on the very same input.
RECORDED_BOXES, RECORDED_CLASSES = 8, 3  # With a part's answer, in each sample; of that answer.

Answers = Sequence[tuple[Predictions, Geometry | None]]


class ChainScorer:
    """Runs the source models once, for all targets. Raises InputError if their program fails."""

    def __init__(self, chain: Chain) -> None:
        self._chain, self._job, self._metrics = chain, chain.whole, chain.program.metrics
        with as_input_error():
            self._expected = _answers(chain.whole, chain.program)
            self._expected_of_parts = self._labelled_answers(chain.program)
            self._check_repeatable()
        self.reference = list(self._measures(self._expected, self._expected_of_parts))

    def score(self, program: Program) -> tuple[list[Measure], RecordedAnswers | None]:
        """The first measure is the release's score. Raises ModelError if the program fails."""
        got = _answers(self._job, program)
        return list(self._measures(got, self._labelled_answers(program))), self._recorded(got)

    def harm(self, name: str, model: Pipeline) -> float:
        """How far one built model moves the final answers, on data that no score rests on."""
        source = self._chain.program
        samples = self._job.progress.track(
            self._job.search_samples[:BLAMING_SAMPLES], f"measuring the effect of {name}"
        )
        both = source, source.with_part(name, model)
        return fmean(
            self._metrics.distance(*(answer_sample(it, sample)[0] for it in both))
            for sample in samples
        )

    def warnings(self) -> Iterator[str]:
        for name in sorted(self._chain.models.keys() - {MAIN}):
            if not any(name in (it.extra or ()) for found, _ in self._expected for it in found):
                yield f"No evaluation sample reaches {name!r}, so only its own score judges it."

    def _check_repeatable(self) -> None:
        answered = [at for at, (found, _) in enumerate(self._expected) if found]
        for at in answered[:REPEATED_SAMPLES]:
            again, _ = answer_sample(
                self._chain.program, sample := self._job.evaluation.samples[at]
            )
            if self._metrics.distance(self._expected[at][0], again) > UNREPEATABLE:
                raise InputError(
                    f"The steps give different answers to the same input, {sample.name}, so no "
                    "device could prove them. Leave random values, ids and the time out of them."
                )

    def _labelled_answers(self, program: Program) -> dict[str, Answers]:
        return {name: _answers(job, program) for name, job in self._chain.labelled_parts.items()}

    def _measures(self, got: Answers, of_parts: dict[str, Answers]) -> Iterator[Measure]:
        """Labels count in place of agreement, for all that they describe.

        They may not describe what the user's own steps make of an answer.
        """
        job, steps = self._job, self._chain.program.steps
        pairs = [(a, b) for (a, _), (b, _) in zip(self._expected, got, strict=True)]
        accuracy = _accuracy(ACCURACY, job, self._expected, got) if job.truths.labelled else None
        if accuracy and accuracy.reference:
            yield accuracy
        if any(it.may_rewrite for it in steps) or not (accuracy and accuracy.reference):
            yield _agreement(AGREEMENT, job, [self._metrics.agreement(*it) for it in pairs])
        for name, model in self._chain.models.items():
            if labelled := self._chain.labelled_parts.get(name):
                was, now = (
                    self._renamed(name, it[name]) for it in (self._expected_of_parts, of_parts)
                )
                yield _accuracy(f"{ACCURACY} of {name}", labelled, was, now)
            elif name != MAIN:
                both = (it for pair in pairs for _, it in self._metrics.part_pairs(name, *pair))
                if shares := [model.reference.task.agreement(*it) for it in both]:
                    yield _agreement(f"{AGREEMENT} of {name}", job, shares)

    def _renamed(self, name: str, answers: Answers) -> Answers:
        """Keeps the boxes that a part has answered for, with its best class and pose as theirs."""

        def renamed(answer: Predictions) -> Iterator[Prediction]:
            for it in answer:
                if found := self._metrics.part_answer(name, it):
                    yield replace(found[0], score=it.score, box=it.box)

        return [(list(renamed(answer)), geometry) for answer, geometry in answers]

    def _recorded(self, got: Answers) -> RecordedAnswers | None:
        """They go to the server, so they hold only classes: a step's own text may be private."""
        job, recorder = self._job, Recorder(self._job)
        names = set(job.labels)
        is_classes = all(
            it.label in names or it.label == label_of(it.index, ()) for a, _ in got for it in a
        )
        if not (job.has_data and job.reference.task.has_classes and is_classes):
            return None
        for index, (answer, geometry) in enumerate(got):
            if recorder.wants(index):
                kept = [self._classes_only(it, n < RECORDED_BOXES) for n, it in enumerate(answer)]
                recorder.add(index, kept, geometry)
        return recorder.answers

    def _classes_only(self, prediction: Prediction, with_parts: bool) -> Prediction:
        extra = {}
        for name, model in self._chain.models.items() if with_parts else ():
            found = self._metrics.part_answer(name, prediction)
            if found and model.reference.task.has_classes:
                extra[name] = [
                    Prediction(
                        it.index,
                        label_of(it.index, model.labels),
                        round(it.score, 3),
                        it.box,
                        keypoints=it.keypoints,
                        corners=it.corners,
                        mask=mask_sketch(it),
                    )
                    for it in found[:RECORDED_CLASSES]
                ]
        return replace(prediction, shape=None, values=None, extra=extra or None)


def _answers(job: Job, program: Program) -> Answers:
    samples = job.progress.track(job.evaluation.samples, "scoring from end to end")
    answers = (answer_sample(program, it) for it in samples)
    return [(shorten_answer(shortened(found)), geometry) for found, geometry in answers]


def _accuracy(metric: str, job: Job, expected: Answers, got: Answers) -> Measure:
    """How right each final answer is, as `release compare` has it."""

    def rightness(answers: Answers) -> Iterator[float]:
        for index, (answer, geometry) in enumerate(answers):
            size = (geometry.y.source, geometry.x.source) if geometry else (0, 0)
            truth = job.task.true_answer(job.truths, index, job.labels, size) or []
            share = job.reference.task.agreement(truth, answer)
            yield 1.0 if share is None else share

    was, now = list(rightness(expected)), list(rightness(got))
    return _measure(metric, was, now, job.spec.budget.max_drop, labelled=True)


def _agreement(metric: str, job: Job, shares: Sequence[float | None]) -> Measure:
    """Two empty answers are no evidence. With none at all, it has no samples and judges nothing."""
    judged = [it for it in shares if it is not None]
    budget = 100 * (1 - job.spec.budget.min_agreement)
    return _measure(metric, [1.0] * len(judged), judged, budget, labelled=False)


def _measure(
    metric: str, was: Sequence[float], now: Sequence[float], budget: float, *, labelled: bool
) -> Measure:
    if not was:
        return Measure(metric, 0, 0, (0, 100), round(budget, 9), 0, labelled)
    drops = [100 * (a - b) for a, b in zip(was, now, strict=True)]
    drop, margin = fmean(drops), Z95 * pstdev(drops) / len(drops) ** 0.5
    low = drop - margin if labelled else max(drop - margin, 0)
    score, reference = (round(100 * fmean(it), 3) for it in (now, was))
    interval = round(low, 2), round(drop + margin, 2)
    return Measure(metric, score, reference, interval, round(budget, 9), len(was), labelled)
