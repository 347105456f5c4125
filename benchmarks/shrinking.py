"""What `min_speedup` makes of two real models, built for `x86-cpu` with an empty cache.

    python -m benchmarks.shrinking [CASE ...] [--time-limit 10m] [--size H W] [--curve]

`scene` asks YOLOX-nano for 3 times its speed at a box F1 of 0.95, with the first half of a fixed
camera's video to learn from and the second half to be judged on. `sure_scene` is the same with a
score threshold of 0.5. `resnet18` asks for more than it can give, so that the build tries every
way. The peer of each is the smaller input alone.
"""

import argparse
import os
import resource
import sys
import tempfile
from pathlib import Path

import edgefleet
from edgefleet_builder.opening import open_job
from edgefleet_builder.progress import Progress
from edgefleet_builder.report import Tradeoff
from edgefleet_builder.report.tradeoff import tradeoff_table
from edgefleet_builder.shrinking.candidates import Candidate
from edgefleet_builder.shrinking.curve import Curve
from edgefleet_builder.shrinking.plan import Plan
from edgefleet_builder.shrinking.speed import Speeds
from edgefleet_targets.profiles import find_target
from tests.builder import real_models
from tests.builder.environments import new_cache

HALF_SECONDS, TARGET = 69.7, "x86-cpu"


def scene(data, folder, shrink, **changes):
    video = data / "video/visitors.mp4"
    halves = {
        "calibration": f"{video}#t=0,{HALF_SECONDS}",
        "evaluation": f"{video}#t={HALF_SECONDS}",
    }
    budget = {"min_agreement": 0.95, "min_speedup": 3}
    return real_models.yolox(data, folder, data=halves, budget=budget, shrink=shrink, **changes)


def sure_scene(data, folder, shrink):
    """In the first half, the source also sees a skateboard and a television, but is unsure."""
    return scene(data, folder, shrink, output={"decoder": "yolox", "score_threshold": 0.5})


def resnet18(data, folder, shrink):
    budget = {"max_drop": 1, "min_speedup": 5}
    return real_models.resnet18(data, folder, budget=budget, shrink=shrink)


def cpu_seconds():
    used = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(it.ru_utime + it.ru_stime for it in used)


def whole_build(spec, folder):
    report = edgefleet.build(spec, [TARGET], folder / "release")
    return report.tradeoff, report.remarks


def curve_alone(spec, folder):
    """Follows the build's plan to its end, and builds no artifact."""
    source = Candidate(job := open_job(spec, folder, Progress()))
    curve = Curve(source, speeds := Speeds(source, [find_target(TARGET)]))
    plan = Plan(source, speeds, curve.keeps_budget, job.spec.shrink.size, None)
    promising = [f"Worth quantising: {it.name}" for it in plan.candidates()]
    points, wanted = tuple(curve.points.values()), job.spec.budget.min_speedup
    return Tradeoff(wanted, 1000 * speeds.source_seconds, points), [*plan.notes, *promising]


def run(case, data, folder, given):
    (cache := folder / "cache").mkdir(parents=True)
    os.environ["EDGEFLEET_CACHE"] = new_cache(cache)
    shrink = {"time_limit": given.time_limit} | ({"size": given.size} if given.size else {})
    spec, start = case(data, folder, shrink), cpu_seconds()
    tradeoff, remarks = (curve_alone if given.curve else whole_build)(spec, folder)
    print(f"\n{case.__name__}\n")
    headings, rows = tradeoff_table(tradeoff)
    for row in (headings, ("---",) * len(headings), *rows):
        print("|", " | ".join(row), "|")
    print("", *remarks, f"It took {cpu_seconds() - start:.0f} s of CPU.", sep="\n")


def main():
    cases = {it.__name__: it for it in (scene, sure_scene, resnet18)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(cases))
    parser.add_argument("--time-limit", default="10m")
    parser.add_argument("--size", type=int, nargs=2, help="The only input size to try.")
    parser.add_argument("--curve", action="store_true", help="Leave out the search for a recipe.")
    parser.add_argument("--keep", type=Path, help="A new folder, for the releases and reports.")
    given = parser.parse_args()
    if "EDGEFLEET_TEST_DATA" not in os.environ:
        sys.exit("Set EDGEFLEET_TEST_DATA to the folder of real models and photos.")
    data = Path(os.environ["EDGEFLEET_TEST_DATA"]).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        for name in given.cases:
            run(cases[name], data, (given.keep or Path(scratch)).resolve() / name, given)


if __name__ == "__main__":
    main()
