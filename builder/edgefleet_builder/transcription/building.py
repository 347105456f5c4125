"""Builds a transcriber for each target, and reports on it."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from edgefleet_builder.progress import Progress
from edgefleet_builder.report import ArtifactReport, Reference, Report
from edgefleet_builder.report.cards import SHOWN_CHARACTERS, Card, ShownAnswer
from edgefleet_builder.report.performance import ProgramTimingRequest, measure
from edgefleet_builder.report.sheet import Section
from edgefleet_builder.spec import Spec
from edgefleet_builder.transcription.artifact import write_artifact
from edgefleet_builder.transcription.job import SpeechJob
from edgefleet_builder.transcription.scoring import Errors, texts_of
from edgefleet_builder.transcription.search import FLOAT, Chosen, in_float, search
from edgefleet_ota.manifest import Origin
from edgefleet_ota.release import Artifact
from edgefleet_targets.probe import missing_hardware
from edgefleet_targets.profiles import Target
from edgefleet_targets.speech.spec import can_transcribe

SHOWN_CLIPS = 12
ONLY_CPUS = "A transcriber runs on ONNX Runtime, on a CPU. Build for arm-cpu or x86-cpu."


def build_transcriber(
    spec: Spec,
    path: Path,
    targets: Sequence[Target],
    previous: Sequence[Artifact],
    stage: Path,
    progress: Progress,
    *,
    rebuild: bool,
) -> tuple[Report, list[Section], Origin]:
    """Every target that quantises gets the same graphs. Unchanged weights always round alike."""
    quantised = {it.name for it in targets if can_transcribe(it) and "mixed" in it.precisions}
    with tempfile.TemporaryDirectory(prefix="edgefleet-") as scratch:
        job = SpeechJob(
            spec, path, Path(scratch), progress, quantises=bool(quantised), rebuild=rebuild
        )
        best = search(job) if quantised else in_float(job)
        reports = tuple(
            _artifact(job, best if it.name in quantised else in_float(job), it, stage)
            if can_transcribe(it)
            else ArtifactReport(
                target=it.name, status="refused", precision="mixed", reason=ONLY_CPUS
            )
            for it in targets
        )
        size = sum(it.stat().st_size for it in job.source.graphs)
    score = round(100 - job.errors.rate, 3)
    report = Report(
        name=spec.name,
        version=spec.version,
        reference=Reference(job.metric, score, job.budget, len(job.answers), size, None),
        artifacts=reports,
        warnings=tuple(job.warnings),
        data={"evaluation": job.data.used} if job.data else {},
    )
    return report, _sheet(job, best), job.checkpoint.origin


def _artifact(job: SpeechJob, chosen: Chosen, target: Target, stage: Path) -> ArtifactReport:
    job.progress.subject = target.name
    method = "on a stand-in CPU" if missing_hardware(target) else "on this kind of hardware"
    manifest = write_artifact(job, chosen, target, method, stage)
    job.progress.say("measuring speed and memory")
    timing = ProgramTimingRequest(
        str(stage.absolute()), target.name, [Artifact(stage, manifest).known_input()]
    )
    if timed := measure(timing):
        timed = replace(timed, method=f"{timed.method}, for a sentence of 3 s")
    drop = round(chosen.errors.rate - job.errors.rate, 3)
    margin = 0 if chosen.recipe is FLOAT else chosen.errors.margin(job.errors)
    changed = Errors.of(texts_of(job.answers), texts_of(chosen.answers))
    return ArtifactReport(
        target=target.name,
        status="passed",
        precision=manifest.precision,
        score=round(100 - chosen.errors.rate, 3),
        drop=drop,
        interval=(round(drop - margin, 2), round(drop + margin, 2)),
        agreement=round(max(0, 100 - changed.rate), 2),
        bytes=manifest.model_bytes,
        method=method,
        recipe=chosen.recipe.description,
        trials=chosen.trials,
        performance=timed,
        notes=_notes(job, chosen, is_in_doubt=drop + margin > job.budget),
    )


def _notes(job: SpeechJob, chosen: Chosen, *, is_in_doubt: bool) -> tuple[str, ...]:
    notes, words = [], job.errors.total_words
    if job.data and job.truths:
        rates = f"{chosen.errors.rate:.1f}%, and the source's {job.errors.rate:.1f}%"
        names = " The folders' names were taken as transcripts." * (job.data.texts is None)
        notes.append(f"On {words:,} words its word error rate is {rates}.{names}")
    elif job.data:
        notes.append(f"With no transcripts, it was held to the source's own {words:,} words.")
    if is_in_doubt:
        notes.append("Its interval goes past the budget. More speech would settle it.")
    if chosen.trials and chosen.recipe.precision in ("fp16", "fp32"):
        notes.append("Weights of 8 bits do not keep the budget.")
    return tuple(notes)


def _sheet(job: SpeechJob, chosen: Chosen) -> list[Section]:
    if not job.data:
        return []
    sides = {"right": job.truths, "source": texts_of(job.answers)}
    sides["artifact"] = texts_of(chosen.answers)
    errors, before = chosen.errors.errors, job.errors.errors
    worst = sorted(range(len(errors)), key=lambda at: (before[at] - errors[at], -errors[at]))
    cards = [
        Card(
            "/".join(job.data.clips[at].path.parts[-2:]),
            [
                ShownAnswer(by, [it[at][:SHOWN_CHARACTERS] or "(nothing)"])
                for by, it in sides.items()
                if it
            ],
        )
        for at in worst[:SHOWN_CLIPS]
    ]
    return [Section("Transcripts", "The clips that lose most come first.", cards)]
