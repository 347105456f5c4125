"""Builds one target: searches for a recipe, and writes the artifact's folder and manifest."""

import shutil
from importlib.metadata import PackageNotFoundError, entry_points, version
from pathlib import Path

import msgspec

from edgefleet_builder import backends
from edgefleet_builder.backends import Built, Recipe, Simulated, open_backend
from edgefleet_builder.errors import RefusedError
from edgefleet_builder.formats import large_tensor_spans
from edgefleet_builder.job import Job
from edgefleet_builder.known_answers.cases import Case, choose_cases, sample_file
from edgefleet_builder.known_answers.tolerances import Tolerances, fit_tolerances
from edgefleet_builder.looks import usual_looks
from edgefleet_builder.report import ArtifactReport, Performance
from edgefleet_builder.report.artifact import summarise
from edgefleet_builder.report.performance import TimingRequest, describe_hardware, measure
from edgefleet_builder.search import Attempt, Search
from edgefleet_builder.search.evaluator import Evaluator
from edgefleet_builder.tasks import BUILD_TASKS
from edgefleet_builder.tool_environment import ONNX2TF
from edgefleet_common.errors import ModelError
from edgefleet_ota.formats import BATCH, ROWS, SOUND, STAND_IN_RUNTIME, TEXT, digest_of, feature_of
from edgefleet_ota.manifest import File, Manifest, Scores, TensorMap, encode_manifest
from edgefleet_ota.release import describe_file
from edgefleet_targets import runtimes
from edgefleet_targets.pipeline import Execution
from edgefleet_targets.profiles import RESERVE, Target
from edgefleet_targets.tasks import DECODER_PLUGINS, TASKS

TOOLS = (
    "edgefleet", "numpy", "pillow", "onnx", "onnxruntime", "openvino", "nncf",
    "ai-edge-litert", "ai-edge-quantizer", "ethos-u-vela", "faster-coco-eval", "tokenizers", "av",
    "onnxruntime-qnn",
)  # fmt: skip
GROUPS = (
    backends.PLUGIN_GROUP,
    runtimes.PLUGIN_GROUP,
    DECODER_PLUGINS,
    TASKS.group,
    BUILD_TASKS.group,
)


def build_artifact(
    job: Job, evaluator: Evaluator, target: Target, previous: Recipe | None, release: Path
) -> ArtifactReport:
    """Writes `release/TARGET/`, unless the target is refused."""
    try:
        search = Search(open_backend(job, target), evaluator)
        chosen = search.run(previous)
        if not chosen.passed or chosen.built is None:
            return summarise(search, None)
        pipeline, execution = chosen.built.open(job)
        on_cpu = target.processor == "cpu"
        twin = chosen.built.twin
        simulated = twin.open(job)[0] if isinstance(twin, Simulated) else None
        tolerances = fit_tolerances(known_cases(job), pipeline, on_cpu=on_cpu, simulated=simulated)
    except (RefusedError, ModelError) as error:
        precision = target.precisions[0]
        return ArtifactReport(
            target=target.name, status="refused", precision=precision, reason=str(error)
        )
    manifest = _ArtifactWriter(release, target.name).write(
        job, evaluator, chosen, tolerances, execution
    )
    (release / manifest.path).write_bytes(encode_manifest(manifest))
    report = summarise(search, _method(chosen.built, execution))
    undetected = [f"The known answers would not reveal {fault}." for fault in tolerances.undetected]
    performance = None if target.name == RESERVE else time_model(job, chosen.built)
    return msgspec.structs.replace(
        report, performance=performance, notes=(*report.notes, *undetected)
    )


def known_cases(job: Job) -> list[Case]:
    return job.shared(Case, lambda: choose_cases(job))


def time_model(job: Job, built: Built) -> Performance | None:
    model = str((built.stand_in or built.files[0]).absolute())
    # A text takes time by its length, so only one of the user's is typical.
    sample = (
        sample_file(job, job.search_samples[0]) if job.tokenizer else known_cases(job)[0].content
    )
    job.progress.say("measuring speed and memory")
    tokenizer = str(job.tokenizer.absolute()) if job.tokenizer else None
    return measure(TimingRequest(built.target, model, built.pipeline_spec(job), sample, tokenizer))


def tool_versions() -> dict[str, str]:
    found = {}
    plugins = {it.dist.name for group in GROUPS for it in entry_points(group=group) if it.dist}
    for tool in (*TOOLS, *sorted(plugins)):
        try:
            found[tool] = version(tool)
        except PackageNotFoundError:  # Such as onnxruntime, where a GPU build stands in its place.
            continue
    return found | {"onnx2tf": ONNX2TF}


def _features_needed(job: Job) -> tuple[str, ...]:
    kind = [TEXT] if job.tokenizer else [SOUND] if job.reference.spec.audio else []
    kind += [ROWS] if job.reference.spec.rows else []
    batch = [BATCH] if job.reference.spec.batch != 1 else []
    task = feature_of(TASKS, job.spec.task)
    return task, *kind, *batch, *job.task.requires(job.reference.spec.output)


def _method(built: Built, execution: Execution) -> str:
    if isinstance(built.twin, Simulated):
        return f"on {built.twin.simulator}"
    if built.twin:
        return f"{describe_hardware(execution)}, rounding to FP16 after each operator"
    return describe_hardware(execution) + (
        ", before compiling for the NPU" if built.stand_in else ""
    )


class _ArtifactWriter:
    """Writes every file of an artifact into its target's folder, so the folder can move as one."""

    def __init__(self, release: Path, target: str) -> None:
        self._release = release
        self._target = target

    def write(
        self,
        job: Job,
        evaluator: Evaluator,
        chosen: Attempt,
        known: Tolerances,
        execution: Execution,
    ) -> Manifest:
        built, score = chosen.built, chosen.score
        assert built is not None
        assert score is not None
        inputs = [
            self._add(f"known/{digest_of(case.content)[:12]}.{case.suffix}", case.content)
            for case in known.cases
        ]
        method = "on a stand-in CPU" if execution.stand_in else "on this kind of hardware"
        second_runtime = [STAND_IN_RUNTIME] if built.target.stand_in_runtime else []
        return Manifest(
            requires=(*_features_needed(job), *second_runtime),
            name=job.spec.name,
            version=job.spec.version,
            target=built.target,
            precision=chosen.recipe.precision,
            pipeline=built.pipeline_spec(job),
            model_files=tuple(map(self._add_model, built.files)),
            stand_in_file=self._add_model(built.stand_in) if built.stand_in else None,
            labels=self._add("labels.txt", job.labels_file) if job.labels else None,
            tokenizer=self._add("tokenizer.json", job.tokenizer_file) if job.tokenizer else None,
            known_answer_files=tuple(inputs),
            known_answers=known.known_answers([file.path for file in inputs]),
            scores=Scores(
                metric=evaluator.metric.name,
                score=round(score.score, 3),
                reference=round(score.reference, 3),
                samples=len(job.evaluation.samples),
                method="on its maker's simulator" if isinstance(built.twin, Simulated) else method,
                labelled=evaluator.metric.labelled,
            ),
            recorded_answers=self._add("answers.json", msgspec.json.encode(chosen.answers))
            if job.has_data and job.keeps_answers and job.reference.task.is_recorded
            else None,
            source_sha256=job.source.digest,
            usual_looks=job.shared(usual_looks, lambda: usual_looks(job)),
            recipe=msgspec.to_builtins(chosen.recipe) | {"inherited": chosen.inherited},
            tools=tool_versions(),
        )

    def _add_model(self, model: Path) -> File:
        shutil.copyfile(model, self._place(model.name))
        file = describe_file(self._release, f"{self._target}/{model.name}")
        if not (spans := large_tensor_spans(model)):
            return file
        tensor_map = self._add(f"{model.name}.tensors.json", msgspec.json.encode(TensorMap(spans)))
        return msgspec.structs.replace(file, tensor_map=tensor_map)

    def _add(self, name: str, content: bytes) -> File:
        self._place(name).write_bytes(content)
        return describe_file(self._release, f"{self._target}/{name}")

    def _place(self, name: str) -> Path:
        path = self._release / self._target / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path
