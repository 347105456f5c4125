"""Runs a whole build, from a spec and some targets to a release and its report."""

import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from edgefleet_builder import output, reserve
from edgefleet_builder.backends import Recipe, changes_numbers
from edgefleet_builder.chains.building import ChainBuilder
from edgefleet_builder.chains.opening import naming_part, open_chain
from edgefleet_builder.checks.warnings import data_warnings, field_warnings, release_warnings
from edgefleet_builder.data.field import Fetch
from edgefleet_builder.job import Job
from edgefleet_builder.mlflow import open_experiment
from edgefleet_builder.progress import Progress, Step
from edgefleet_builder.report import ArtifactReport, Reference, Report
from edgefleet_builder.report.page import render_page
from edgefleet_builder.report.sheet import sample_sheet
from edgefleet_builder.runner import BuildRunner
from edgefleet_builder.spec import Spec, read_spec
from edgefleet_common.durable import AnyPath
from edgefleet_common.errors import InputError
from edgefleet_ota.build_figures import REPORT_FILE, REPORT_PAGE
from edgefleet_ota.comparison import FEWEST_SAMPLES
from edgefleet_ota.formats import encode_readably
from edgefleet_ota.manifest import Manifest, Origin
from edgefleet_ota.release import Artifact, read_release
from edgefleet_targets.chat.spec import GENERATION
from edgefleet_targets.profiles import Target, find_target
from edgefleet_targets.programs import MAIN
from edgefleet_targets.speech.spec import TRANSCRIPTION

if TYPE_CHECKING:
    from edgefleet_builder.cluster import Cluster

SLOWER = 1.1
NOTICEABLE_MS = 0.1


def build(
    spec_path: AnyPath,
    targets: Iterable[str],
    out: AnyPath,
    *,
    previous: AnyPath | None = None,
    rebuild: bool = False,
    allow_pickle: bool = False,
    mlflow: str | None = None,
    progress: Callable[[Step], None] | None = None,
    ray: str | None = None,
    place: Mapping[str, Mapping[str, str]] | None = None,
    fetch: Fetch | None = None,
) -> Report:
    """Writes an artifact for each target that keeps the budget. The report names the others.

    `targets` are names, or paths of profiles. The recipes of the `previous` release are tried
    first; by default that is an earlier version in `out`. `rebuild` ignores cached work.
    `allow_pickle` loads a source that holds pickled code. `mlflow` names an experiment to log to.
    With `ray`, a cluster's address, its nodes build the targets. `place` gives, by target, the
    labels that its node must have. `fetch` gets the samples that `fleet:` names.
    Raises InputError for a wrong spec, model or data, and then leaves `out` as it was.
    """
    folder, profiles = Path(out), _profiles(targets)
    _check_places(place or {}, profiles, ray)
    output.check_output(folder, list(profiles))
    experiment = open_experiment(mlflow) if mlflow else None  # Before the work, as it may fail.
    if (spec := read_spec(Path(spec_path))).task in (GENERATION, TRANSCRIPTION):
        if ray:
            raise InputError(
                f"A model for {spec.task} is built on this machine. Build without --ray."
            )
        found = _earlier_artifacts(spec, Path(previous) if previous else None, folder)
        reporter = Progress(progress)
        report, origin = _build_writer(
            spec, Path(spec_path), profiles, found, folder, reporter, rebuild=rebuild
        )
        if experiment:
            experiment.log(report, origin, folder)
        return report
    with (
        tempfile.TemporaryDirectory(prefix="edgefleet-") as scratch,
        output.staging(folder) as stage,
    ):
        chain = open_chain(
            Path(spec_path),
            Path(scratch),
            Progress(progress),
            allow_pickle=allow_pickle,
            fetch=fetch,
        )
        job, wanted = chain.whole, list(profiles.values())
        earlier = _earlier_manifests(job, Path(previous) if previous else None, folder)
        data = job.data_used  # Before the work, as a pinned set may have changed.
        for name, model in chain.models.items():
            with naming_part(name):
                _check_data(model, wanted)
                _check_speedup(model, is_alone=not chain.program.steps, ray=ray)
        wanted += (spare := reserve.targets(chain.models.values(), wanted))
        with _cluster(ray, place or {}) as cluster:

            def build_model(name: str, targets: Sequence[Target], into: Path) -> Report:
                recipes = _recipes(job, earlier, name, any_version=bool(previous))
                orders = [(it, recipes.get(it.name)) for it in targets]
                model = chain.models[name]
                return _build_model(model, orders, earlier, into, cluster, rebuild=rebuild)

            program = ChainBuilder(chain, build_model, stage) if chain.program.steps else None
            report = program.build(wanted) if program else build_model(MAIN, wanted, stage)
        if any(it.spec.sealed for it in (job, *chain.models.values())):
            output.require_sealing(stage)
        report = reserve.set_aside(report, stage) if spare else report
        warnings = (*report.warnings, *field_warnings(job, earlier))
        report = msgspec.structs.replace(report, data=data, warnings=tuple(dict.fromkeys(warnings)))
        (stage / REPORT_FILE).write_bytes(encode_readably(report))
        for model in chain.models.values():
            model.progress.subject = "report"
        sheet = (
            program.sheet(rebuild=rebuild) if program else sample_sheet(job, stage, rebuild=rebuild)
        )
        (stage / REPORT_PAGE).write_text(render_page(report, sheet), "utf-8")
        keeps_reserve = reserve.is_allowed(chain.models.values())
        output.install(stage, folder, list(profiles), keeps_reserve=keeps_reserve)
    if experiment:
        job.progress.say("logging to MLflow")
        experiment.log(report, job.source.origin, folder)
    return report


def _build_writer(
    spec: Spec,
    path: Path,
    profiles: Mapping[str, Target],
    earlier: Sequence[Artifact],
    out: Path,
    progress: Progress,
    *,
    rebuild: bool,
) -> tuple[Report, Origin]:
    """Builds a model that writes text, and so is no single pass over tensors."""
    from edgefleet_builder.generation.building import build_generator
    from edgefleet_builder.transcription.building import build_transcriber

    make = build_generator if spec.task == GENERATION else build_transcriber
    with output.staging(out) as stage:
        report, sheet, origin = make(
            spec, path, list(profiles.values()), earlier, stage, progress, rebuild=rebuild
        )
        if spec.sealed:
            output.require_sealing(stage)
        (stage / REPORT_FILE).write_bytes(encode_readably(report))
        (stage / REPORT_PAGE).write_text(render_page(report, sheet), "utf-8")
        output.install(stage, out, list(profiles))
    return report, origin


def _earlier_artifacts(spec: Spec, previous: Path | None, out: Path) -> list[Artifact]:
    if previous:
        return list(read_release(previous).values())
    return [Artifact(out, it) for it in output.artifacts_in(out).values() if it.name == spec.name]


def _build_model(
    job: Job,
    orders: Sequence[tuple[Target, Recipe | None]],
    earlier: Sequence[Manifest],
    stage: Path,
    cluster: "Cluster | None",
    *,
    rebuild: bool,
) -> Report:
    runner = BuildRunner(job, stage, rebuild)
    reference = runner.reference()
    faster = None
    if job.spec.budget.min_speedup:
        from edgefleet_builder.shrinking.building import build_faster  # With it comes a back end.

        faster = build_faster(job, orders, earlier, stage, rebuild=rebuild)
        artifacts = list(faster.artifacts)
    elif cluster:
        artifacts = cluster.build(job, orders, stage, rebuild=rebuild)
    else:
        artifacts = [_with_speed_note(runner.artifact(*order), reference) for order in orders]
    quantising = any(changes_numbers(job, target) for target, _ in orders)
    return Report(
        name=job.spec.name,
        version=job.spec.version,
        reference=reference,
        artifacts=tuple(artifacts),
        warnings=(
            *reference.warnings,
            *data_warnings(job, quantising=quantising),
            *release_warnings(job),
            *(faster.warnings if faster else ()),
        ),
        tradeoff=faster.tradeoff if faster else None,
    )


def _cluster(
    address: str | None, places: Mapping[str, Mapping[str, str]]
) -> AbstractContextManager["Cluster | None"]:
    if not address:
        return nullcontext()
    from edgefleet_builder.cluster import open_cluster  # An extra.

    return open_cluster(address, places)


def _profiles(names: Iterable[str]) -> dict[str, Target]:
    found = map(find_target, [names] if isinstance(names, str) else map(str, names))
    profiles = {target.name: target for target in found}
    if not profiles:
        raise InputError("Name at least one target. `edgefleet target list` shows them.")
    return profiles


def _check_places(places: Iterable[str], profiles: dict[str, Target], ray: str | None) -> None:
    for name in places:
        if not ray:
            raise InputError("Placing a target needs a cluster. Give its address with --ray.")
        if name not in profiles:
            raise InputError(f"--place names {name}, which is not among the targets to build.")


def _check_data(job: Job, targets: Iterable[Target]) -> None:
    for target in (it for it in targets if changes_numbers(job, it)):
        if not (job.calibration if "int8" in target.precisions else job.has_data):
            raise InputError(
                f"The target {target.name} needs calibration data. Under [data], set `calibration` "
                "to a folder of about 100 typical inputs. They need no labels."
            )


def _check_speedup(job: Job, *, is_alone: bool, ray: str | None) -> None:
    if not job.spec.budget.min_speedup:
        return
    if not is_alone:
        raise InputError("min_speedup is for a lone model. Remove it, or the steps.")
    if ray:
        raise InputError("min_speedup times and trains on this machine. Build without --ray.")
    if not job.has_data or len(job.evaluation.samples) < FEWEST_SAMPLES:
        raise InputError(
            f"min_speedup needs at least {FEWEST_SAMPLES} samples to judge by. Under [data], set "
            "`calibration` and `evaluation`."
        )


def _earlier_manifests(job: Job, previous: Path | None, out: Path) -> list[Manifest]:
    if previous:
        return [it.manifest for it in read_release(previous).values()]
    return [it for it in output.artifacts_in(out).values() if it.name == job.spec.name]


def _recipes(
    job: Job, earlier: Iterable[Manifest], part: str, *, any_version: bool
) -> dict[str, Recipe]:
    """One model's recipes in the earlier release, by target."""
    recipes = {}
    for manifest in (it for it in earlier if part in it.all_parts):
        recipe = manifest.all_parts[part].recipe
        # Building the same version again must give what it gave the first time.
        if any_version or manifest.version != job.spec.version or recipe.get("inherited"):
            with suppress(msgspec.ValidationError):  # From a back end that records something else.
                recipes[manifest.target.name] = msgspec.convert(recipe, Recipe)
    return {name: recipe for name, recipe in recipes.items() if recipe.quantises}


def _with_speed_note(artifact: ArtifactReport, reference: Reference) -> ArtifactReport:
    ours, theirs = artifact.performance, reference.performance
    comparable = artifact.int8_mac_share and ours and not ours.stand_in
    if not (
        comparable and ours and theirs and ours.p50_ms > SLOWER * theirs.p50_ms + NOTICEABLE_MS
    ):
        return artifact
    note = f"It ran slower here than the source: {ours.p50_ms:.3g} ms, not {theirs.p50_ms:.3g}."
    return msgspec.structs.replace(artifact, notes=(*artifact.notes, note))
