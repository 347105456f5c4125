"""The builder beside each vendor's default INT8 recipe, on the same data and through one pipeline.

    python -m benchmarks.builder [resnet18 yolox mobilenet samples] [TARGET...]

Each target is built alone, in a new process with an empty cache, and then again unchanged.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.builder_vendors import DEFAULTS
from edgefleet_builder.errors import refuse_on_error
from edgefleet_builder.job import Job
from edgefleet_builder.opening import open_job
from edgefleet_builder.progress import Progress
from edgefleet_builder.report.tables import drop_text
from edgefleet_builder.search.evaluator import Evaluator
from edgefleet_common.errors import EdgefleetError
from edgefleet_targets.profiles import find_target
from tests.builder import real_models
from tests.builder.environments import new_cache

ONNX_TARGETS = ("x86-cpu", "arm-cpu", "intel-npu", "jetson", "arm-litert")
MODELS = {
    "resnet18": (real_models.resnet18, ONNX_TARGETS),
    "yolox": (real_models.yolox, ONNX_TARGETS),
    "mobilenet": (real_models.mobilenet, ("arm-litert", "ethos-u65")),
}
COLUMNS = (
    "Target", "Default's drop", "Precision", "Drop (95%)", "Size", "INT8 MACs", "Speed",
    "Build's CPU", "Memory", "Rebuild",
)  # fmt: skip
# A child's peak memory starts from its parent's, so a small process stands in between.
MEASURED = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:]); "
    "used = resource.getrusage(resource.RUSAGE_CHILDREN); "
    "print(used.ru_utime + used.ru_stime, used.ru_maxrss)"
)


def build(spec: Path, target: str, cache: str) -> tuple[dict[str, Any], float, float]:
    """The report, the seconds of CPU time and the peak gigabytes."""
    command = [
        sys.executable,
        "-c",
        MEASURED,
        sys.executable,
        "-m",
        "edgefleet",
        "build",
        str(spec),
    ]
    command += ["--target", target, "--out", str(spec.with_name("release")), "--json"]
    printed = subprocess.check_output(
        command, env=os.environ | {"EDGEFLEET_CACHE": cache}, stderr=subprocess.DEVNULL, text=True
    )
    report, _, used = printed.strip().rpartition("\n")
    seconds, kibibytes = map(float, used.split())
    return json.loads(report), seconds, kibibytes * 1024 / 1e9


def empty_cache(folder: Path) -> str:
    return new_cache(Path(tempfile.mkdtemp(dir=folder)))


def default_drop(job: Job, evaluator: Evaluator, target: str) -> str:
    if target not in DEFAULTS:
        return ""
    try:
        with refuse_on_error(target):
            return f"{evaluator.score(DEFAULTS[target](job, find_target(target)))[0].drop:.1f}"
    except EdgefleetError as error:
        print(error, file=sys.stderr)
        return "fails"


def compare(spec: Path, targets: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    os.environ["EDGEFLEET_CACHE"] = empty_cache(spec.parent)
    job = open_job(spec, Path(tempfile.mkdtemp(dir=spec.parent)), Progress())
    evaluator = Evaluator(job)
    print(
        f"{evaluator.metric.name} {evaluator.reference.score:.1f}, {job.source.size / 1e6:.1f} MB\n"
    )
    yield COLUMNS
    yield ("---",) * len(COLUMNS)
    for target in targets:
        theirs = default_drop(job, evaluator, target)
        report, seconds, memory = build(spec, target, cache := empty_cache(spec.parent))
        (ours,) = report["artifacts"]
        yield (
            f"`{target}`",
            theirs,
            ours["precision"] if ours["status"] == "passed" else "refused",
            drop_text(ours["drop"], ours["interval"]),
            f"{ours['bytes'] / job.source.size:.0%}",
            f"{ours['int8_mac_share'] or 0:.0%}",
            f"{ours['speedup']}x" if ours.get("speedup") else "",
            f"{seconds:.0f} s",
            f"{memory:.2f} GB",
            f"{build(spec, target, cache)[1]:.1f} s",
        )


def memory_by_samples(data: Path, folder: Path) -> None:
    header, *rows = (data / "photos/evaluation.csv").read_text().splitlines()
    for copies in (1, 10):
        table = folder / f"{copies}.csv"
        table.write_text("\n".join([header, *[f"{data}/photos/{row}" for row in rows] * copies]))
        given = {"calibration": str(table), "evaluation": str(table), "label_offset": 1}
        spec = real_models.mobilenet(data, folder, data=given, budget={"max_drop": 20})
        memory = build(spec, "arm-litert", empty_cache(folder))[2]
        print(f"{copies * len(rows)} samples: {memory:.2f} GB", flush=True)


def main() -> None:
    if "EDGEFLEET_TEST_DATA" not in os.environ:
        sys.exit("Set EDGEFLEET_TEST_DATA to the folder of real models and photos.")
    data = Path(os.environ["EDGEFLEET_TEST_DATA"]).resolve()
    cases = [*MODELS, "samples"]
    only = set(sys.argv[1:]) - set(cases)
    for name in [it for it in sys.argv[1:] if it in cases] or cases:
        print(f"\n{name}: ", end="", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            if name == "samples":
                memory_by_samples(data, Path(folder))
                continue
            project, targets = MODELS[name]
            targets = tuple(it for it in targets if it in (only or targets))
            for row in compare(project(data, Path(folder)), targets):
                print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
