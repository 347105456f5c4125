"""Time and accuracy of the builder's artifacts, beside float runtimes and the other searches.

    python -m benchmarks.fastest [yolox nanodet resnet18]

Every search gets the same calibration data, and the same data for its budget. The drops are on
other pictures, which chose nothing. The models' CPU times are interleaved, on one thread.
"""

import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks import fastest_peers
from benchmarks.timing import interleaved_medians
from edgefleet_builder.backends import Recipe, open_backend
from edgefleet_builder.job import prepare
from edgefleet_builder.opening import open_job
from edgefleet_builder.progress import Progress
from edgefleet_builder.report.tables import drop_text
from edgefleet_builder.search import Search
from edgefleet_builder.search.evaluator import Evaluator
from edgefleet_targets.profiles import find_target
from tests.builder import real_models

DATA = Path(os.environ["EDGEFLEET_TEST_DATA"]).resolve()
COCO = [DATA / "coco/instances.json", DATA / "coco_masks/instances.json"]
ROUNDS = 60


def halves(folder):
    header, *rows = (DATA / "photos/evaluation.csv").read_text().splitlines()
    for half in (0, 1):
        lines = [header, *(f"{DATA}/photos/{it}" for it in rows[half::2])]
        (table := folder / f"{half}.csv").write_text("\n".join(lines))
        yield table


def new_job(project, folder, evaluation):
    """With nothing worked out yet, so that each search pays for its own calibration."""
    data = real_models.photos(DATA) | {"evaluation": str(evaluation)}
    spec = project(DATA, own := Path(tempfile.mkdtemp(dir=folder)), data=data)
    return open_job(spec, Path(tempfile.mkdtemp(dir=own)), Progress())


def in_float(target, job):
    return open_backend(job, find_target(target)).make(Recipe("fp32"), job.new_folder())


def ours(target, job):
    return Search(open_backend(job, find_target(target)), Evaluator(job)).run(None).built


METHODS = {
    "Float, ONNX Runtime": partial(in_float, "x86-cpu"),
    "Float, OpenVINO": partial(in_float, "intel-cpu"),
    "Edgefleet, `x86-cpu`": partial(ours, "x86-cpu"),
    "Edgefleet, `intel-cpu`": partial(ours, "intel-cpu"),
    "NNCF with accuracy control": fastest_peers.nncf_with_accuracy_control,
    "Olive's search": fastest_peers.olive_search,
}


def compare(name, folder):
    project = getattr(real_models, name)
    for_budget, for_score = halves(folder) if name == "resnet18" else COCO
    judge, rows, runs = new_job(project, folder, for_score), {}, {}
    evaluator = Evaluator(judge)
    for method, make in METHODS.items():
        job, start = new_job(project, folder, for_budget), time.process_time()
        built, seconds = make(job), time.process_time() - start
        score, size = evaluator.score(built)[0], sum(it.stat().st_size for it in built.files)
        drop = drop_text(score.drop, score.interval)
        rows[method] = f"{drop} | {size / job.source.size:.0%} | {seconds:.0f} s"
        pipeline = built.open(judge, threads=1)[0]
        given = prepare(pipeline, judge.evaluation.samples[0])
        runs[method] = partial(pipeline.outputs, given)
        print(method, rows[method], file=sys.stderr)
    times = interleaved_medians(runs, ROUNDS, time.process_time)
    fastest_float = min(it for method, it in times.items() if method.startswith("Float"))
    print(f"\n{name}: {judge.metric.name} {evaluator.reference.score:.1f}")
    print("| | Time | Speed | Drop (95%) | Size | Search's CPU |")
    for method, ms in times.items():
        print(f"| {method} | {ms:.1f} ms | {fastest_float / ms:.2f} | {rows[method]} |", flush=True)


if __name__ == "__main__":
    for model in sys.argv[1:] or ["yolox", "nanodet", "resnet18"]:
        with tempfile.TemporaryDirectory() as scratch:
            compare(model, Path(scratch))
