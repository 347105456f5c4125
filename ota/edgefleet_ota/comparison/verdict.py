"""Weighs all that is known of two artifacts into one comparison. No I/O.

The contract always counts. Labels come next, and settle the rest if they can. Agreement comes last.
"""

from collections.abc import Callable, Iterable, Sequence
from statistics import fmean

import msgspec

from edgefleet_ota.comparison import (
    FEWEST_SAMPLES,
    FLOOR,
    Check,
    Comparison,
    Pair,
    agreement,
    contract,
    is_under,
    scores,
)
from edgefleet_ota.comparison.agreement import Correction
from edgefleet_ota.comparison.contract import Side
from edgefleet_ota.comparison.recorded import RecordedAnswers
from edgefleet_targets.sound.spec import AudioSpec
from edgefleet_targets.tasks import Predictions, Task

FRAMING = ("resize", "crop_fraction", "anchor", "pad")
FRAMING_GAIN = 0.15  # Another crop changes many answers, and makes few of them worse.
READING = (
    "color",
    "range",
    "mean",
    "std",
    "max_length",
    "decoder",
    "pooling",
    "layout",
    "language",
)
HEARING = AudioSpec.__struct_fields__
SAME_MODEL_AGREES = 0.95  # With itself, quantised twice.
MOST_CONFIDENCE_LOST = 0.3
NO_LABELS = "Labels in [data] evaluation would settle it."

Records = tuple[RecordedAnswers | None, RecordedAnswers | None]


def compare(
    old: Side,
    new: Side,
    records: Records,
    try_settings: Callable[[], Correction | None] | None = None,
) -> Comparison:
    """Compares two artifacts.

    `try_settings` runs the new model, and says if another setting would agree clearly better.
    """
    checks = [*contract.check_contract(old, new), contract.describe_spec(old, new)]
    made = Comparison(old=old.manifest.version, new=new.manifest.version, checks=tuple(checks))
    if not contract.is_comparable(old, new):
        return made
    if not new.has_task:
        return _without_answers(made, old, new)
    pairs = _pairs(old, new, records)
    mean = agreement.mean_of(agreement.shares_of(new.task, pairs))
    score, better_by_name = _score(old, new, records, pairs)
    settled, changes = score.outcome == "pass", _signal_changes(new.task, pairs)
    setting = (
        None
        if settled
        else try_settings()
        if try_settings
        else _changed_input_settings(old, new, mean)
    )
    if not (settled or setting):  # Samples that agree excuse nothing: all may be of one scene.
        setting = _changed_input_settings(old, new, None)
    names = _wrong_names(old, new, pairs)
    # Labels cannot vouch for names if they are mere numbers, or miss the classes that changed.
    mends_labels = bool(names and settled and better_by_name)
    fault = (
        agreement.best_correction(setting, None if mends_labels else names)
        or (None if better_by_name else agreement.collapse(new.task, pairs))
        or (None if settled else _low_agreement(new, pairs))
        or _lost_confidence(old, new, changes.get("confidence_fall", 0), settled)
    )
    wants_labels = score.outcome == "not judged" and new.task.has_truths
    return msgspec.structs.replace(
        made,
        checks=(*checks, score, _answers(fault, mean, len(pairs), wants_labels=wants_labels)),
        samples=len(pairs),
        agreement=None if mean is None else round(mean, 4),
        settled_by_labels=settled and not fault,
        mends_labels=mends_labels and not fault,
        **({} if fault else changes),
    )


def worst(comparisons: Iterable[Comparison]) -> Comparison:
    """The worst comparison among one release's artifacts."""
    return min(
        comparisons,
        key=lambda it: (not it.faults, not it.objections, it.settled_by_labels, it.agreement or 0),
    )


def least_gain(settings: Iterable[str]) -> float:
    """The gain in agreement from which another value of these settings counts as right."""
    return FRAMING_GAIN if set(settings) & set(FRAMING) else agreement.LEAST_GAIN


def _without_answers(made: Comparison, old: Side, new: Side) -> Comparison:
    """Compares only the scores and the settings, which need no task."""
    score = scores.check_build_scores(old.model, new.model)
    settled = score is not None and score.outcome == "pass"
    lacking = f"Comparing answers needs the plugin with the task {new.pipeline.task[:64]}."
    changed = None if settled else _changed_input_settings(old, new, None)
    answers = (
        Check("answers", "fail", changed.sentence)
        if changed
        else Check("answers", "not judged", lacking)
    )
    checks = (*made.checks, *filter(None, [score]), answers)
    return msgspec.structs.replace(made, checks=checks, settled_by_labels=settled)


def _shared_samples(records: Records) -> list[str]:
    old, new = records
    return sorted(old.samples.keys() & new.samples.keys()) if old and new else []


def _pairs(old: Side, new: Side, records: Records) -> list[Pair]:
    (was, now), tasks = records, (old.task, new.task)
    return [
        (agreement.with_new_names(*tasks, was.samples[key].answer), now.samples[key].answer)
        for key in _shared_samples(records)
        if was and now
    ]


def _score(old: Side, new: Side, records: Records, pairs: Sequence[Pair]) -> tuple[Check, bool]:
    """Compares their scores, and says whether named labels show the new one to be better.

    The newer labels count, if both have any.
    """
    keys, paired, by_name = _shared_samples(records), None, False
    for side, record in ((new, records[1]), (old, records[0])):
        truths = [record.samples[key].truth for key in keys] if record else []
        if record and truths and None not in truths:
            named = [agreement.with_new_names(side.task, new.task, it or ()) for it in truths]
            paired = scores.check_labelled(old.task, new.task, pairs, named)
            by_name = record.truths_by_name and scores.is_better(old.task, new.task, pairs, named)
            break
    whole = scores.check_build_scores(old.model, new.model)
    if paired is None:
        return whole or Check("score", "not judged", scores.NO_SCORE), False
    if whole is None:
        return paired, by_name
    outcome = "fail" if whole.outcome == "fail" else paired.outcome
    worse = " That is significantly worse."
    sentence = " ".join(it.sentence.removesuffix(worse) for it in (whole, paired))
    return Check("score", outcome, sentence + worse * (outcome == "fail")), by_name


def _wrong_names(old: Side, new: Side, pairs: Sequence[Pair]) -> Correction | None:
    same_model = old.model.source_sha256 == new.model.source_sha256
    known = set(new.labels)
    moved = [(a, b) for a, b in zip(old.labels, new.labels, strict=False) if a != b and a in known]
    if same_model and moved and new.task.has_classes:
        was, now = (name[:60] for name in moved[0])
        return Correction(
            1,
            f"It is the same model, with {len(moved)} of its labels in another order: it says "
            f"{now!r} where the old release says {was!r}. Check the order of its labels.",
        )
    return agreement.wrong_order(new.task, old.labels, pairs, typical=True)


def _changed_input_settings(old: Side, new: Side, mean: float | None) -> Correction | None:
    """Reports the same model with other input settings. The old ones would agree again."""
    if old.model.source_sha256 != new.model.source_sha256:
        return None
    changed = contract.other_settings(old.pipeline, new.pipeline)
    lines = {key: line for key, line in changed.items() if key in (*READING, *FRAMING, *HEARING)}
    lines |= {"tokenizer": "the old tokenizer"} if contract.has_another_tokenizer(old, new) else {}
    if mean is None:
        is_wrong = contract.scales_pixels_differently(old.pipeline.image, new.pipeline.image)
        is_wrong |= contract.hears_differently(old.pipeline.audio, new.pipeline.audio)
    else:
        is_wrong = bool(lines) and mean < SAME_MODEL_AGREES - least_gain(lines)
    # Anomalies are rare, so two releases may agree well though one finds none.
    is_wrong |= contract.scales_rows_differently(old.pipeline.rows, new.pipeline.rows)
    said = f"It is the same model, and would answer as before with {' and '.join(lines.values())}."
    return Correction(1, f"{said} Check its spec.") if is_wrong else None


def _low_agreement(new: Side, pairs: Sequence[Pair]) -> str | None:
    judged = [it for it in agreement.shares_of(new.task, pairs) if it is not None]
    if judged and is_under(FLOOR, fmean(judged), len(judged)):
        return f"Under {FLOOR:.0%}, it is more likely wrong than better."
    return agreement.unrelated_values(pairs)


def _lost_confidence(old: Side, new: Side, fall: float, settled: bool) -> str | None:
    """Reports a large fall in confidence. Labels excuse it, unless the pixels changed too."""
    rescaled = contract.scales_pixels_differently(old.pipeline.image, new.pipeline.image)
    if fall <= MOST_CONFIDENCE_LOST or (settled and not rescaled):
        return None
    return f"Its best score is {fall:.2f} lower on average. Check [input] and [output] in its spec."


def _answers(fault: str | None, mean: float | None, samples: int, *, wants_labels: bool) -> Check:
    said = "Neither found anything." if samples else "They have answered no sample in common."
    if mean is not None:
        said = f"It agrees {mean:.0%} with the old release on {samples} samples."
    if fault:
        advice = f" {NO_LABELS}" if wants_labels else ""
        repeats = mean is None or fault.startswith("With ")
        return Check("answers", "fail", f"{'' if repeats else said} {fault}{advice}".strip())
    enough = mean is not None and samples >= FEWEST_SAMPLES
    return Check("answers", "pass" if enough else "not judged", said)


def _signal_changes(task: Task, pairs: Sequence[Pair]) -> dict[str, float]:
    if not pairs:
        return {}
    (old_sureness, old_found), (new_sureness, new_found) = (
        _signals(task, side) for side in zip(*pairs, strict=True)
    )
    return {
        "confidence_fall": round(min(max(old_sureness - new_sureness, -1), 1), 3),
        "detections_factor": round((new_found + 1) / (old_found + 1), 6),
    }


def _signals(task: Task, answers: Sequence[Predictions]) -> tuple[float, int]:
    seen = list(map(task.signals, answers))
    sureness = [it.best[1] for it in seen if it.best]
    return fmean(sureness or [0]), sum(it.found or 0 for it in seen)
