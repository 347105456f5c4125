"""Builds a generator for each target, and reports on it."""

from collections.abc import Sequence
from pathlib import Path
from statistics import median

import numpy as np
from msgspec.structs import replace

from edgefleet_builder.errors import RefusedError
from edgefleet_builder.generation import weights
from edgefleet_builder.generation.artifact import (
    METRIC,
    Tried,
    memory_needed,
    try_out,
    write_artifact,
)
from edgefleet_builder.generation.job import ChatJob, open_job
from edgefleet_builder.progress import Progress
from edgefleet_builder.report import ArtifactReport, Language, Performance, Reference, Report
from edgefleet_builder.report.cards import Card, ShownAnswer
from edgefleet_builder.report.performance import describe_hardware
from edgefleet_builder.report.sheet import Section
from edgefleet_builder.spec import Spec
from edgefleet_ota.manifest import Origin
from edgefleet_ota.release import Artifact
from edgefleet_targets.chat.spec import LLAMA_CPP, generator_target
from edgefleet_targets.pipeline_spec import Execution
from edgefleet_targets.probe import missing_hardware
from edgefleet_targets.profiles import Target

SHOWN_QUESTIONS = 12
FEW_TOKENS = 1800  # Then 95% of them may be a point more or less.
AS_IT_IS = "It is the source as it is, so its top tokens were not scored."
NO_NPU = "llama.cpp cannot use this NPU. Build for the board's CPU, as arm-cpu or x86-cpu."


def build_generator(
    spec: Spec,
    path: Path,
    targets: Sequence[Target],
    previous: Sequence[Artifact],
    stage: Path,
    progress: Progress,
    *,
    rebuild: bool,
) -> tuple[Report, list[Section], Origin]:
    """Every target that quantises gets the same weights, as llama.cpp suits them to each itself."""
    usable = {it.name: own for it in targets if (own := generator_target(it))}
    quantised = {name for name, it in usable.items() if "mixed" in it.precisions}
    job = open_job(spec, path, progress, quantises=bool(quantised), rebuild=rebuild)
    tried: dict[bool, Tried] = {}
    reports = []
    for target in targets:
        progress.subject, quantises = target.name, bool(job.shares) and target.name in quantised
        try:
            if target.name not in usable:
                raise RefusedError(NO_NPU)
            if quantises not in tried:
                chosen = weights.searched(job, previous) if quantises else weights.as_it_is(job)
                tried[quantises] = try_out(job, chosen)
            reports.append(_artifact(job, tried[quantises], target, stage))
        except RefusedError as error:
            refused = {"status": "refused", "precision": "mixed", "reason": str(error)}
            reports.append(ArtifactReport(target=target.name, **refused))  # type: ignore[arg-type]
    found = tried[True].weights.found if True in tried else None
    budget = round(100 * (1 - spec.budget.min_agreement), 6)
    size, tokens = job.source.path.stat().st_size, found.score.tokens if found else 0
    report = Report(
        name=spec.name,
        version=spec.version,
        reference=Reference(METRIC, 100, budget, tokens, size, None),
        artifacts=tuple(reports),
        warnings=tuple(dict.fromkeys(job.warnings)),
        data={role: it.used for role, it in job.data.items()},
    )
    return report, _sheet(job, tried.get(True)), job.source.origin


def _artifact(job: ChatJob, tried: Tried, hardware: Target, stage: Path) -> ArtifactReport:
    target = generator_target(hardware, needed := memory_needed(job, tried.weights))
    assert target is not None
    stand_in = target.processor != "cpu" or missing_hardware(target) is not None
    where = "on a stand-in CPU" if stand_in else "on this kind of hardware"
    manifest = write_artifact(job, tried, target, where, stage)
    method = describe_hardware(Execution(LLAMA_CPP, tried.runtime_version, "cpu", stand_in))
    each = [it.writing_ms / max(it.tokens - 1, 1) for it in tried.timings]
    p50, p95, p99 = (round(float(it), 3) for it in np.percentile(each, [50, 95, 99]))
    rate = {"1": round(1000 / max(p50, 1e-3), 1)}
    language = Language(
        bits=round(
            8 * sum(it.length for it in tried.weights.facts.spans) / tried.weights.facts.weights, 2
        ),
        prompt_per_second=round(
            median(1000 * it.prompt_tokens / it.first_token_ms for it in tried.timings), 1
        ),
        memory_bytes=needed,
    )
    report = ArtifactReport(
        target=target.name,
        status="passed",
        precision=manifest.precision,
        score=100,
        bytes=manifest.model_bytes,
        method=method,
        recipe="The source as it is",
        performance=Performance(p50, p95, p99, len(each), rate, tried.peak_bytes, method, stand_in),
        measures=(tried.recall,) if tried.recall else (),
        language=language,
    )
    if (found := tried.weights.found) is None:
        return replace(report, notes=(AS_IT_IS,))
    score, margin = found.score, found.score.margin
    return replace(
        report,
        score=score.same_top,
        agreement=round(score.same_top, 2),
        drop=score.drop,
        interval=(round(max(0, score.drop - margin), 2), round(score.drop + margin, 2)),
        recipe=str(found.recipe),
        trials=found.trials,
        notes=_notes(job, tried),
        language=replace(
            language,
            kl_divergence=score.kl_divergence,
            perplexity=score.perplexity,
            source_perplexity=score.source_perplexity,
        ),
    )


def _notes(job: ChatJob, tried: Tried) -> tuple[str, ...]:
    notes = []
    if job.shares and job.shares.is_held_out:
        notes.append("It was judged on a third of the calibration text, which the search left out.")
    if (found := tried.weights.found) and found.score.tokens < FEW_TOKENS:
        notes.append(f"It was judged on only {found.score.tokens:,} tokens. Give more text.")
    if not tried.weights.facts.is_quantised:
        notes.append("Not even 8 bits keep the budget, so this artifact is FP16.")
    if tried.recall and not tried.recall.passed:
        notes.append(
            f"It loses {tried.recall.drop:.1f} points of {tried.recall.metric}, which chance could "
            f"explain on {tried.recall.samples} questions. More would settle it."
        )
    return tuple(notes)


def _sheet(job: ChatJob, tried: Tried | None) -> list[Section]:
    sides = {"right": [it.answer for it in job.questions], "source": job.source_answers}
    sides |= {"artifact": tried.answers} if tried else {}
    cards = [
        Card(
            f"Question {at + 1}",
            [ShownAnswer(author, [answers[at][:400]]) for author, answers in sides.items()],
            question.chat.messages[-1].text[:400],
        )
        for at, question in enumerate(job.questions[:SHOWN_QUESTIONS])
    ]
    note = "Each model took its likeliest token at every step."
    return [Section("Answers to your questions", note, cards)] if cards else []
