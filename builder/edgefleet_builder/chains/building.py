"""Builds a program for each target, within its budget from end to end.

Each model first takes the cheapest recipe within its own budget. Their errors add up, so the whole
may still miss. Then the model that does most harm goes back to float, until the budget is kept.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from edgefleet_builder.chains import Chain
from edgefleet_builder.chains.assembly import precision_of, write_program
from edgefleet_builder.chains.known_answers import choose_program_cases
from edgefleet_builder.chains.opening import naming_part
from edgefleet_builder.chains.scoring import ChainScorer
from edgefleet_builder.errors import RefusedError
from edgefleet_builder.report import (
    ArtifactReport,
    Measure,
    PartReport,
    Performance,
    Reference,
    Report,
    Trial,
)
from edgefleet_builder.report.performance import ProgramTimingRequest, describe_hardware, measure
from edgefleet_builder.report.sheet import Section, sample_sheet
from edgefleet_common.errors import ModelError
from edgefleet_ota.comparison.recorded import RecordedAnswers
from edgefleet_ota.manifest import Manifest
from edgefleet_ota.release import Artifact, read_release
from edgefleet_targets.profiles import RESERVE, Target
from edgefleet_targets.programs import MAIN, Program

TIMED_SAMPLES = 8

# Builds one model, by its part's name, for some targets and into a folder.
BuildModel = Callable[[str, Sequence[Target], Path], Report]


@dataclass
class _Model:
    """What has been built of one model."""

    folder: Path
    report: Report

    def of(self, target: Target) -> ArtifactReport:
        return next(it for it in self.report.artifacts if it.target == target.name)

    def artifact(self, target: Target) -> Artifact:
        return read_release(self.folder)[target.name]


class ChainBuilder:
    def __init__(self, chain: Chain, build_model: BuildModel, stage: Path) -> None:
        self._chain, self._build_model, self._stage = chain, build_model, stage
        self._models: dict[str, _Model] = {}

    def build(self, targets: Sequence[Target]) -> Report:
        job = self._chain.whole
        self._models = {name: self._build(name, targets) for name in self._chain.models}
        job.progress.subject = "source"
        scorer = ChainScorer(self._chain)
        artifacts = tuple(self._artifact(target, scorer) for target in targets)
        parts, first = {name: it.report for name, it in self._models.items()}, scorer.reference[0]
        size = sum(it.reference.bytes for it in parts.values())
        warnings = (f"{name}: {it}" for name, part in parts.items() for it in part.warnings)
        return Report(
            name=job.spec.name,
            version=job.spec.version,
            reference=Reference(first.metric, first.score, first.budget, first.samples, size, None),
            artifacts=artifacts,
            warnings=(*warnings, *scorer.warnings()),
            steps=tuple(map(str, self._chain.program.steps)),
            parts={name: PartReport(it.reference, it.artifacts) for name, it in parts.items()},
        )

    def sheet(self, *, rebuild: bool) -> list[Section]:
        return [
            Section(f"{name}: {it.title}", it.note, it.cards)
            for name, job in self._chain.models.items()
            for it in sample_sheet(job, self._models[name].folder, rebuild=rebuild)
        ]

    def _build(self, name: str, targets: Sequence[Target]) -> _Model:
        with naming_part(name):
            folder = self._chain.whole.new_folder()
            return _Model(folder, self._build_model(name, targets, folder))

    def _artifact(self, target: Target, scorer: ChainScorer) -> ArtifactReport:
        report = ArtifactReport(
            target=target.name, status="refused", precision=target.precisions[0]
        )
        self._chain.whole.progress.subject = target.name
        try:
            profile = self._shared_profile(target)  # Before a model is built again, for another.
            while True:
                built = {name: it.artifact(target) for name, it in self._models.items()}
                program, method = self._open(built)
                measures, recorded = scorer.score(program)
                report = replace(_scored(report, built, measures), method=method)
                if not (missed := [it for it in measures if not it.passed]):
                    return self._write(report, built, profile, program, recorded)
                report = self._raise_precision(report, target, program, scorer, missed[0])
        except (RefusedError, ModelError) as error:
            return replace(report, reason=str(error), notes=())

    def _shared_profile(self, target: Target) -> Target:
        for name, model in self._models.items():
            if model.of(target).status != "passed":
                raise RefusedError(f"Its model {name!r} was refused. {model.of(target).reason}")
        profiles = {name: it.artifact(target).manifest.target for name, it in self._models.items()}
        if len({it.runtime for it in profiles.values()}) > 1:
            needs = ", ".join(f"{name} needs {it.runtime}" for name, it in profiles.items())
            raise RefusedError(
                f"A program has one runtime, but {needs}. Give all the sources in one format, or "
                "build a LiteRT target, which takes both."
            )
        main = profiles[MAIN]
        is_mixed = any(it.options != main.options for it in profiles.values())
        # Only the main model may have weights that allow the fastest kernels.
        return (
            replace(main, options=target.options) if is_mixed and main.processor == "cpu" else main
        )

    def _open(self, built: Mapping[str, Artifact]) -> tuple[Program, str]:
        opened = {name: it.open(on_cpu=True, spin=False) for name, it in built.items()}
        source, models = self._chain.program, {name: it[0] for name, it in opened.items()}
        return Program(models, source.steps, source.code), describe_hardware(opened[MAIN][1])

    def _raise_precision(
        self,
        report: ArtifactReport,
        target: Target,
        program: Program,
        scorer: ChainScorer,
        missed: Measure,
    ) -> ArtifactReport:
        """Builds the most harmful model again, in float. Raises RefusedError if none can be."""
        lost = f"{missed.drop:.2f} points of {missed.metric}, and the budget is {missed.budget:.3g}"
        finer = {name: it for name in self._models if (it := self._finer(name, target))}
        if not finer:
            raise RefusedError(
                f"Each model keeps its own budget, but together they lose {lost}. Raise the "
                "program's budget, or lower a part's."
            )
        harm = {it: scorer.harm(it, program.parts[it]) if len(finer) > 1 else 0 for it in finer}
        name = max(harm, key=harm.__getitem__)
        model, again = self._models[name], self._build(name, [finer[name]])
        if (new := again.of(target)).status != "passed":
            raise RefusedError(f"It loses {lost}. {name!r} was refused in float. {new.reason}")
        (model.folder / target.name).rename(again.folder / ".replaced")
        (again.folder / target.name).rename(model.folder / target.name)
        artifacts = tuple(new if it.target == target.name else it for it in model.report.artifacts)
        model.report = replace(model.report, artifacts=artifacts)
        note = f"{name} is {new.precision.upper()}, because with {report.recipe} it lost {lost}."
        return replace(report, notes=(*report.notes, note))

    def _finer(self, name: str, target: Target) -> Target | None:
        """The target with only those float precisions that come after the model's own."""
        own, offered = self._models[name].of(target).precision, target.precisions
        if own not in offered or not self._chain.models[name].source.is_float:
            return None
        later = tuple(it for it in offered[offered.index(own) + 1 :] if it.startswith("fp"))
        return replace(target, precisions=later) if later else None

    def _write(
        self,
        report: ArtifactReport,
        built: Mapping[str, Artifact],
        target: Target,
        program: Program,
        recorded: RecordedAnswers | None,
    ) -> ArtifactReport:
        job, main = self._chain.whole, built[MAIN]
        inputs = [(main.release / it.path).read_bytes() for it in main.manifest.known_answer_files]
        known = choose_program_cases(job, program, inputs, on_cpu=target.processor == "cpu")
        result = report.measures[0], recorded
        manifest = write_program(self._chain, built, target, known, result, self._stage)
        notes = (
            *report.notes,
            *self._notes_of_models(target),
            *(
                f"Not judged: {it.metric}, as no sample had an answer."
                for it in report.measures
                if not it.samples
            ),
            *(
                f"The known answers would not reveal an idle step `{it}`."
                for it in known.idle_steps
            ),
        )
        return replace(report, status="passed", notes=notes, performance=self._time(manifest))

    def _notes_of_models(self, target: Target) -> Iterator[str]:
        for name, model in self._models.items():
            yield from (f"{name}: {it}" for it in model.of(target).notes)

    def _time(self, manifest: Manifest) -> Performance | None:
        """Times it on the user's samples, because its work depends on their size and contents."""
        if manifest.target.name == RESERVE:
            return None
        job, folder = self._chain.whole, self._stage.absolute()
        job.progress.say("measuring the program's speed and memory")
        given = (it.read() for it in job.search_samples[:TIMED_SAMPLES])
        files = [it for it in given if isinstance(it, bytes)]
        files = files or [Artifact(folder, manifest).known_input()]
        return measure(ProgramTimingRequest(str(folder), manifest.target.name, files))


def _scored(
    report: ArtifactReport, built: Mapping[str, Artifact], measures: Sequence[Measure]
) -> ArtifactReport:
    recipe = ", ".join(f"{name} in {it.manifest.precision.upper()}" for name, it in built.items())
    first, precision = measures[0], precision_of(built)
    worst = next((it for it in measures if not it.passed), first)
    return replace(
        report,
        precision=precision,
        recipe=recipe,
        score=first.score,
        drop=first.drop,
        interval=first.interval,
        agreement=None if first.labelled else first.score,
        bytes=sum(it.manifest.model_bytes for it in built.values()),
        measures=tuple(measures),
        trials=(*report.trials, Trial(precision, recipe, round(worst.drop, 2))),
    )
