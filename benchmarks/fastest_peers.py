"""The other searches for an accurate INT8 model, on the builder's data and by its metric."""

import os
import shutil
import time
from pathlib import Path

import onnx

from benchmarks.builder_vendors import quietly
from benchmarks.peers import use_peers
from benchmarks.timing import interleaved_medians
from edgefleet_builder.backends import Built
from edgefleet_builder.job import Job, prepare
from edgefleet_builder.search.evaluator import Evaluator
from edgefleet_targets.profiles import find_target

# Each of its steps may rank every layer again, which takes minutes.
NNCF_LIMITS = {"ranking_subset_size": 16, "max_num_iterations": 4}
OLIVE = """
    colorlog==6.12.0 kernels==0.19.3 lightning-utilities==0.15.3 olive-ai==0.13.0 onnx-ir==1.2.0
    onnxscript==0.7.2 optuna==5.1.0 pandas==3.1.2 prompt-toolkit==3.0.53 questionary==2.1.1
    opentelemetry-api==1.39.1 opentelemetry-sdk==1.39.1 opentelemetry-semantic-conventions==0.60b1
    importlib-metadata==8.7.0 zipp==3.23.0
    regex==2026.12.32 tomlkit==0.15.3 torch==2.13.0 torchmetrics==1.9.0 transformers==5.27.1
    wcwidth==0.9.6
"""
OLIVE_TRIALS, OLIVE_SAMPLES = 8, 32  # Its histograms hold every activation in memory.


@quietly()
def nncf_with_accuracy_control(job: Job) -> Built:
    import nncf
    import openvino as ov

    pipeline, metric = job.reference, job.metric
    shapes = {info.name: list(info.least_shape) for info in pipeline.spec.inputs}
    given = [prepare(pipeline, it) for it in job.evaluation.samples]
    expected = [metric.observe(pipeline.outputs(it), it.geometry) for it in given]

    def validate(model, indices):
        """NNCF ranks layers on single samples, where only the error against float is defined."""
        indices = list(indices)
        outputs = ({k.any_name: v for k, v in model(given[i].tensors).items()} for i in indices)
        pairs = zip(indices, outputs, strict=True)
        if len(indices) < len(given):
            raise ValueError("This metric needs the whole set.")
        seen = [metric.observe(it, given[i].geometry) for i, it in pairs]
        return float(metric.score(zip(expected, seen, strict=True)).score), None

    model = nncf.quantize_with_accuracy_control(
        ov.convert_model(job.source.path, input=shapes),
        nncf.Dataset(list(job.calibration_inputs("", pipeline))),
        nncf.Dataset(range(len(given)), lambda index: given[index].tensors),
        validate,
        max_drop=metric.budget,
        advanced_accuracy_restorer_parameters=nncf.AdvancedAccuracyRestorerParameters(
            **NNCF_LIMITS
        ),
    )
    ov.save_model(model, path := job.new_folder() / "model.xml")
    return Built(find_target("intel-cpu"), (path, path.with_suffix(".bin")))


@quietly()
def olive_search(job: Job) -> Built:
    """Of the trials that keep the budget the fastest, or else the most accurate."""
    os.environ |= {"OLIVE_DISABLE_TELEMETRY": "1", "CI": "1"}  # Only both stop its heartbeat.
    use_peers("olive", OLIVE)
    from olive.data.registry import Registry as Loaders
    from olive.evaluator.metric_result import MetricResult
    from olive.evaluator.olive_evaluator import OliveEvaluator
    from olive.evaluator.registry import Registry as Evaluators
    from olive.workflows import run

    evaluator, target, trials = Evaluator(job), find_target("cpu"), []
    name = f"job{id(job)}"  # Its registries keep the first of each name.

    @Loaders.register_dataloader(name)
    def calibration(dataset, **_):
        return [(job.static_inputs(it), 0) for it in job.search_samples[:OLIVE_SAMPLES]]

    @Evaluators.register(name)
    class ByOurMetric(OliveEvaluator):
        def evaluate(self, model, *_, **__):
            built = Built(target, (Path(shutil.copy(model.model_path, job.new_folder())),))
            trials.append((built, found := evaluator.score(built)[0]))
            score = {"value": float(found.score), "priority": 1, "higher_is_better": True}
            return MetricResult.model_validate({"score-accuracy_score": score})

    run(_olive_config(job, name))
    if kept := [built for built, it in trials if it.drop <= job.metric.budget]:
        return min(kept, key=lambda it: _milliseconds(job, it))
    return max(trials, key=lambda it: it[1].score)[0]


def _milliseconds(job: Job, built: Built) -> float:
    runtime, tensors = (
        built.open(job, threads=1)[0].runtime,
        job.static_inputs(job.search_samples[0]),
    )
    return interleaved_medians({"": lambda: runtime.infer(tensors)}, 20, time.process_time)[""]


def _olive_config(job: Job, name: str) -> dict:
    folder, score = job.new_folder(), {"name": "accuracy_score", "priority": 1}
    source = folder / "source.onnx"  # In an opset that has a scale for each channel.
    onnx.save(onnx.version_converter.convert_version(onnx.load(job.source.path), 17), source)
    metric = {"name": "score", "type": "accuracy", "sub_types": [score]}
    data = {"name": "photos", "dataloader_config": {"type": name}}
    return {
        "input_model": {"type": "ONNXModel", "model_path": str(source)},
        "evaluate_input_model": False,
        "data_configs": [data],
        "passes": {"int8": {"type": "OnnxStaticQuantization", "data_config": "photos"}},
        "evaluator": {"type": name, "metrics": [metric]},
        "search_strategy": {
            "execution_order": "joint",
            "sampler": "tpe",
            "max_iter": OLIVE_TRIALS,
            "seed": 0,
        },
        "cache_dir": str(folder / "cache"),
        "output_dir": str(folder / "out"),
        "log_severity_level": 4,
    }
