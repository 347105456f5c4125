"""Synthetic known answers beside real ones: what each passes, and what each stops.

    EDGEFLEET_TEST_DATA=... python -m benchmarks.known_answers [--keep FOLDER] [MODEL ...]

Each figure is the distance that a device would measure, over its limit, so above 1 it refuses the
release. A fault's last figure is the share of the user's samples whose answer it changes.
"""

import argparse
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import msgspec

from benchmarks.known_answers_faults import faulty_pipelines, honest_pipelines, retrained
from benchmarks.known_answers_models import MODELS
from edgefleet_builder import build
from edgefleet_builder.job import prepare
from edgefleet_builder.known_answers.cases import choose_cases
from edgefleet_builder.known_answers.tolerances import fit_tolerances
from edgefleet_builder.opening import open_job
from edgefleet_builder.progress import Progress
from edgefleet_builder.spec import KnownAnswerChoice
from edgefleet_common.errors import ModelError
from edgefleet_ota.release import read_release

HARM_SAMPLES = 24


def excess(known, pipeline):
    """Of the predictions alone, which every version of the agent checks."""
    try:
        seen = [
            pipeline.task.distance(c.expected, pipeline.predict(c.content)) for c in known.cases
        ]
    except ModelError:
        return float("inf")
    return max(fmean(seen) / known.max_mean_distance, max(seen) / known.max_distance)


def answers(job, pipeline):
    return [pipeline.answer(prepare(pipeline, it)) for it in job.search_samples[-HARM_SAMPLES:]]


def harm(job, right, pipeline):
    try:
        shares = map(pipeline.task.agreement, right, answers(job, pipeline))
        return 1 - fmean(it for it in shares if it is not None)
    except ModelError:
        return 1.0


def known_answers(job, pipeline, *, synthetic):
    choice = KnownAnswerChoice(synthetic=synthetic)
    job = replace(job, spec=msgspec.structs.replace(job.spec, known_answers=choice))
    return fit_tolerances(choose_cases(job), pipeline, on_cpu=True)


def measure(name, data, folder, scratch):
    write_spec, target = MODELS[name]
    folder.mkdir(parents=True, exist_ok=True)
    spec = write_spec(data, folder)
    if not (folder / "release" / target).exists():
        build(spec, [target], folder / "release")
    job, artifact = open_job(spec, scratch, Progress()), read_release(folder / "release")[target]
    pipeline, _ = artifact.open(on_cpu=True, threads=1)
    print(f"\n{name}, {artifact.manifest.precision} for {target}")
    kinds, other = [], retrained(job)
    for synthetic in (True, False):
        start = time.monotonic()
        kinds.append(known := known_answers(job, pipeline, synthetic=synthetic))
        seconds, files = time.monotonic() - start, {it.content for it in known.cases}
        again = other and known_answers(other, pipeline, synthetic=synthetic)
        same = again and len(files & {it.content for it in again.cases})
        print(
            f"  {'synthetic' if synthetic else 'real'}: {len(known.cases)} cases, "
            f"{sum(map(len, files)) / 1000:.1f} kB, {seconds:.0f} s, "
            f"limit {known.max_mean_distance}, {same} the same with other weights, "
            f"blind to {known.undetected}, outputs {known.max_output_distances}"
        )
    print(f"  {'':34}synthetic   real")
    for label, honest in honest_pipelines(job, artifact):
        print(f"  honest: {label:26}", *(f"{excess(it, honest):7.2f}" for it in kinds))
    right = answers(job, pipeline)
    for label, faulty in faulty_pipelines(job, artifact):
        figures = (f"{excess(it, faulty):7.2f}" for it in kinds)
        print(f"  fault: {label:27}", *figures, f"{harm(job, right, faulty):7.0%}", flush=True)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--keep", type=Path, help="a folder whose builds are kept and used again")
    options, data = parser.parse_args(), Path(os.environ["EDGEFLEET_TEST_DATA"]).resolve()
    for name in options.models:
        with tempfile.TemporaryDirectory() as scratch:
            measure(name, data, (options.keep or Path(scratch)) / name, Path(scratch))


if __name__ == "__main__":
    main()
