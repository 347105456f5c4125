"""Compares two artifacts that may have steps: their final answers, and each further model. No I/O.

A part is judged as a lone model would be, on its own data. It is also judged on the boxes that both
releases gave it, which shows a mistake in the steps too.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean

from msgspec.structs import replace

from edgefleet_ota.comparison import FLOOR, Check, Comparison, Pair, is_under
from edgefleet_ota.comparison.agreement import Correction
from edgefleet_ota.comparison.contract import Side, has_other_code, settings_of
from edgefleet_ota.comparison.recorded import Recorded, RecordedAnswers
from edgefleet_ota.comparison.verdict import Records, compare
from edgefleet_targets.programs import MAIN
from edgefleet_targets.programs.answers import AnswerMetrics

NO_RECORDS: Records = None, None
Trials = Mapping[str, Callable[[], Correction | None]]


def compare_programs(
    old: Side, new: Side, records: Mapping[str, Records], try_settings: Trials | None = None
) -> Comparison:
    """`records` and `try_settings` are by part, and each is as `compare` takes it."""
    trials, whole = try_settings or {}, records.get(MAIN, NO_RECORDS)
    made = compare(old, new, whole, trials.get(MAIN))
    checks, settled = list(made.checks), not has_other_code(old, new)
    for name, (was, now) in changed_parts(old, new).items():
        alone = compare(was, now, records.get(name, NO_RECORDS), trials.get(name))
        found = list(alone.checks)
        if not (alone.settled_by_labels and _is_used_alike(name, old, new)):
            settled = False
            if not alone.objections:
                found = _with_boxes(found, was, now, _pairs(whole))
        checks += [replace(it, sentence=f"The part {name!r}: {it.sentence}") for it in found]
    checks += check_fields(new, _pairs(whole))
    ordered = sorted(checks[:64], key=lambda it: it.subject not in ("contract", "size"))
    made = replace(made, checks=tuple(ordered))
    return replace(made, settled_by_labels=made.settled_by_labels and settled and not made.faults)


def changed_parts(old: Side, new: Side) -> dict[str, tuple[Side, Side]]:
    """The further models that both have, where the model or its use has changed."""
    theirs = old.parts
    return {
        name: (theirs[name], now)
        for name, now in new.parts.items()
        if name in theirs
        and not (_is_used_alike(name, old, new) and _facts(theirs[name]) == _facts(now))
    }


def metrics_of(side: Side) -> AnswerMetrics:
    return AnswerMetrics(side.task, {n: it.task for n, it in side.parts.items() if it.has_task})


def _facts(side: Side) -> tuple[object, ...]:
    spec = side.pipeline
    return side.model.source_sha256, spec.task, settings_of(spec), list(side.labels)


def _is_used_alike(name: str, old: Side, new: Side) -> bool:
    was, now = ([it for it in side.manifest.steps if it.part == name] for side in (old, new))
    return was == now and not has_other_code(old, new)


def _pairs(records: Records) -> list[Pair]:
    was, now = records
    if not (was and now):
        return []
    keys = sorted(was.samples.keys() & now.samples.keys())
    return [(was.samples[key].answer, now.samples[key].answer) for key in keys]


def _with_boxes(checks: list[Check], was: Side, now: Side, pairs: Sequence[Pair]) -> list[Check]:
    """Adds how the part answered within the program, where there is anything to judge."""
    if was.pipeline.task != now.pipeline.task or not now.has_task:
        return checks
    metrics = AnswerMetrics(now.task, {now.part: now.task})
    answers = [it for pair in pairs for _, it in metrics.part_pairs(now.part, *pair)]
    if not answers:
        return checks
    old, new = (
        RecordedAnswers(samples={str(n): Recorded(tuple(it)) for n, it in enumerate(side)})
        for side in zip(*answers, strict=True)
    )
    last = compare(was, now, (old, new)).checks[-1]
    kept = [it for it in checks if (it.subject, it.outcome) != ("answers", "not judged")]
    return [*kept, replace(last, sentence=f"Within the program: {last.sentence}")]


def check_fields(new: Side, pairs: Sequence[Pair]) -> Iterator[Check]:
    """Judges the fields that Python steps add, where the answers still hold them."""
    if not (pairs and new.has_task):
        return
    metrics = metrics_of(new)
    shares = (metrics.field_agreement(*pair, of_parts=False) for pair in pairs)
    if judged := [it for it in shares if it is not None]:
        said = f"The fields that its steps add agree {fmean(judged):.0%} on {len(judged)} samples."
        is_low = is_under(FLOOR, fmean(judged), len(judged))
        yield Check("answers", "fail" if is_low else "pass", said)
