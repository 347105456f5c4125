"""Models that score how unusual an input is, in the builder."""

import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import compress, cycle

import msgspec
import numpy as np
from numpy.typing import NDArray

from edgefleet_builder.data.matching import is_number
from edgefleet_builder.data.samples import Dataset, names_of
from edgefleet_builder.data.truths import Truths
from edgefleet_builder.graph.scores import Kind, ScoreGraph
from edgefleet_builder.job import Job, prepare
from edgefleet_builder.metrics import Metric
from edgefleet_builder.metrics.values import RankedScores, usual_of
from edgefleet_builder.source import Source
from edgefleet_builder.spec import Budget, Spec, how_to_accept
from edgefleet_builder.spec.rows import output_size
from edgefleet_builder.spec.text import takes_tokens
from edgefleet_builder.tasks import BuildTask, Certainty, Size
from edgefleet_builder.tasks.regression import SCORE_NAMES
from edgefleet_common.errors import InputError, ModelError
from edgefleet_targets.pipeline import Pipeline, PipelineSpec
from edgefleet_targets.tasks import OutputSpec, Prediction
from edgefleet_targets.tasks.anomaly import (
    HIGH,
    LOW,
    RECONSTRUCTION,
    SCORES,
    VERDICTS,
    Anomaly,
    verdict,
)
from edgefleet_targets.tensors import Tensors

FEWEST_NORMAL, MOST_NORMAL, FEWEST_MISSED = 20, 5000, 5
EXTREMES, FAR = 96, (-300, -30, -8, 8, 30, 300)  # How many are tried, at these deviations.
MOST_FLAGGED = 0.9  # OneClassSVM's default flags half of its own training data.
NORMAL = re.compile(r"false|no?|ok|good|normal|healthy|inlier|pass|none", re.IGNORECASE)
ANOMALOUS = re.compile(r"true|y(es)?|nok|bad|anomal\w*|abnormal|outlier|fault\w*", re.IGNORECASE)


class AnomalyTask(BuildTask):
    reads_values = True
    labelled_metric = "AUC"

    def recognise(self, source: Source, size: Size | None) -> Certainty:
        if _is_outlier_detector(source):
            return Certainty.STATED
        if size or takes_tokens(source) or len(source.inputs) + len(source.outputs) != 2:
            return Certainty.NONE
        (given,), (output,) = source.inputs, source.outputs
        is_score = re.search(SCORE_NAMES, output.name, re.IGNORECASE)
        if is_score or ScoreGraph(source.path).kind(output.name) is Kind.PROBABILITIES:
            return Certainty.NONE
        if output.name == "variable" and any(
            "ai.onnx.ml" in it for it in source.contents.operators if "Regressor" in it
        ):
            return Certainty.NONE
        is_alike = output.shape == given.shape or output.name == "variable"
        is_copy = is_alike and 1 < output_size(source) == math.prod(given.least_shape[1:])
        return Certainty.STATED if is_copy else Certainty.NONE  # An autoencoder.

    def outputs_to_read(
        self, source: Source, pipeline: PipelineSpec, seen: Iterable[Tensors], labels: int
    ) -> Sequence[str]:
        real = [name for name, it in next(iter(seen)).items() if it.dtype.kind == "f"]
        real = [it for it in real if it in {info.name for info in source.outputs}]
        real = [it for it in real if re.search("score|recon", source.output_name(it))] or real
        if len(real) != 1:
            raise ModelError(
                f"It gives {', '.join(map(str, source.outputs))}. Name the one with its score or "
                'its reconstruction under [output], as tensors = ["NAME"].'
            )
        return real

    def resolve_output(
        self, spec: Spec, source: Source, trial: Pipeline, seen: Sequence[Tensors]
    ) -> tuple[OutputSpec, int | None]:
        options, is_one = trial.spec.output.options, next(iter(seen[0].values())).size == 1
        own = RECONSTRUCTION if not is_one else LOW if _is_outlier_detector(source) else HIGH
        score = options["score"] or own
        if score not in SCORES:
            raise ModelError(f"Under [output.options], score is one of {', '.join(SCORES)}.")
        if own == LOW != score:
            raise ModelError("scikit-learn scores an anomaly low. Remove score from the spec.")
        if score == RECONSTRUCTION and (
            trial.spec.input_kind not in ("rows", "tensors") or len(source.inputs) > 1
        ):
            raise ModelError("It gives no single score. Export it with its error as the output.")
        if not 0 < options["false_alarms"] < 1 or math.isinf(options["threshold"]):
            raise ModelError("false_alarms lies between 0 and 1, and threshold is finite.")
        return msgspec.structs.replace(trial.spec.output, options=options | {"score": score}), None

    def usual_labels(self, output: OutputSpec, classes: int | None) -> list[str]:
        return list(VERDICTS)

    def fitted(self, job: Job) -> Job:
        """Sets the threshold from the normal calibration samples, and reads the true verdicts."""
        data, model = job.calibration or job.evaluation, job.reference
        task, flags = Anomaly(model.spec.output, ()), _flags(data) or [False] * len(data.samples)
        normal = [it for it, flag in zip(data.samples, flags, strict=True) if not flag]
        threshold, is_classical = task.options["threshold"], _is_outlier_detector(job.source)
        if math.isnan(threshold) and is_classical and not job.has_data:
            threshold = 0.0  # Its own.
        if math.isnan(threshold) and (not job.has_data or len(normal) < FEWEST_NORMAL):
            raise InputError(
                f"The threshold needs at least {FEWEST_NORMAL} normal samples, best some hundreds. "
                "Give them as calibration under [data], or set threshold under [output.options]."
            )
        normal = normal or list(data.samples)
        tracked = job.progress.track(
            normal[:: -(-len(normal) // MOST_NORMAL)], "scoring normal samples"
        )
        try:
            scores = np.array([task.score(model.outputs(prepare(model, it))) for it in tracked])
        except ModelError as error:
            raise InputError(
                f"{job.source.origin.location} does not suit the spec. {error}"
            ) from error
        is_lost = is_classical and job.has_data and (scores > 0).mean() > MOST_FLAGGED
        if is_lost and "low-score" not in job.spec.checks.accept:
            raise InputError(
                f"By its own threshold, the model takes {(scores > 0).mean():.0%} of the normal "
                f"samples for anomalies. Check the order of the columns, and their units. "
                f"{how_to_accept('low-score')}"
            )
        spread = usual_of(scores).spread or float(np.abs(scores).max()) or 1.0
        # Midway to the next score, so that one which many samples share cannot come and go.
        passed = float(np.quantile(scores, 1 - task.options["false_alarms"], method="higher"))
        beyond = min(scores[scores > passed].min(initial=math.inf), passed + spread / 5)
        usual = float(f"{(passed + beyond) / 2:.9g}")
        flags = _flags(job.evaluation) if job.spec.data.evaluation else []
        if math.isnan(threshold):
            threshold = usual
        elif job.has_data and "low-score" not in job.spec.checks.accept:
            _check_threshold(job, task, usual, scores, flags)
        classes = list(map(int, flags))
        truths = (
            Truths(classes, values=[np.array([it]) for it in classes])
            if len(set(flags)) > 1
            else Truths()
        )
        return replace(job.with_options(threshold=threshold, spread=spread), truths=truths)

    def check_artifact(self, job: Job, artifact: Pipeline) -> None:
        """INT8 cuts a reading off at the edge of the normal ones, where it may pass for normal."""
        extremes = job.shared(_flagged_extremes, lambda: _flagged_extremes(job))
        answers = (artifact.answer(artifact.input.adopt(it)) for it in extremes)
        if missed := sum(not it[0].index for it in answers):
            raise ModelError(
                f"It takes {missed} of {len(extremes)} extreme readings for normal, which the "
                "source flags. For INT8, export the model with its reconstruction as the output."
            )

    def metric(self, output: OutputSpec, budget: Budget, truths: Truths) -> Metric:
        return RankedScores(output, budget, truths.values)

    def true_answer(
        self, truths: Truths, sample: int, labels: Sequence[str], size: tuple[int, int]
    ) -> list[Prediction] | None:
        if truths.classes is None:
            return None
        return [verdict(truths.classes[sample], bool(truths.classes[sample]))]


def _flagged_extremes(job: Job) -> list[Tensors]:
    """Samples with one reading far out of its range, which the source clearly flags."""
    model, samples = job.reference, job.search_samples[:EXTREMES]
    if model.spec.input_kind not in ("rows", "tensors"):
        return []
    usual = [prepare(model, it).real or {} for it in samples]
    names = [it.name for it in model.spec.inputs if it.dtype.startswith("float")]
    task, random, found = Anomaly(model.spec.output, ()), np.random.RandomState(0), []
    for given, _ in zip(cycle(usual), range(EXTREMES if names else 0)):
        name = str(random.choice(names))
        at, moved = random.randint(given[name].size), given[name].copy()
        spread = np.std([it[name].flat[at % it[name].size] for it in usual]) or 1
        moved.flat[at] += random.choice(FAR) * spread
        with suppress(ModelError):
            score = task.score(model.outputs(model.input.adopt(given | {name: moved})))
            if score > task.options["threshold"] + task.options["spread"]:
                found.append(given | {name: moved})
    return found


def _check_threshold(
    job: Job, task: Anomaly, usual: float, normal: NDArray[np.float64], flags: Sequence[bool]
) -> None:
    """Refuses a spec's own threshold if it tells nothing apart. The AUC cannot show that."""
    model, threshold = job.reference, task.options["threshold"]
    faulty = list(compress(job.evaluation.samples, flags))
    faulty = faulty[:: len(faulty) // MOST_NORMAL + 1]
    scores = np.array([task.score(model.outputs(prepare(model, it))) for it in faulty])
    if len(normal) >= FEWEST_NORMAL and (share := (normal > threshold).mean()) > MOST_FLAGGED:
        problem = f"flags {share:.0%} of the normal samples"
    elif (found := (scores > usual).sum()) >= FEWEST_MISSED and scores.max() <= threshold:
        problem = f"flags none of {len(scores)} anomalies, where {usual:.3g} flags {found}"
    else:
        return
    raise InputError(
        f"The threshold {threshold:g} {problem}. Remove it from [output.options], and the build "
        f"sets one. {how_to_accept('low-score')}"
    )


def _is_outlier_detector(source: Source) -> bool:
    """Whether it is one of scikit-learn's, whose decision function is below 0 for an outlier."""
    return [(it.name, it.shape[1:]) for it in source.outputs] == [("label", (1,)), ("scores", (1,))]


def _flags(data: Dataset) -> list[bool]:
    """Whether each sample is anomalous. Empty for data without labels.

    0 is normal. So is 1 where -1 occurs and 0 does not, as scikit-learn has it. Beside a word for
    normal, any other word is a kind of fault.
    """
    if not data.labelled:
        return []
    words = {word for it in data.samples for word in names_of(it.label)}
    numbers = {word: int(float(word)) for word in words if is_number(word)}
    usual = 1 if set(numbers.values()) - {1} == {-1} else 0
    normal = {it for it in words if numbers.get(it) == usual or NORMAL.fullmatch(it)}
    unknown = [it for it in words - normal - numbers.keys() if not ANOMALOUS.fullmatch(it)]
    if unknown and (
        not normal or "" in unknown or any(re.match(r"[-+.]?\d", it) for it in unknown)
    ):
        raise InputError(
            f"{data.path} has the label {min(unknown)[:40]!r}. Write 0 for a normal sample and 1 "
            "for an anomaly, or name another column as target under [data]."
        )
    return [not normal.issuperset(names_of(it.label)) for it in data.samples]
