"""What `min_speedup` makes of two real models, built for `x86-cpu` with an empty cache.

    python -m benchmarks.shrinking [CASE ...] [--time-limit 10m] [--keep FOLDER]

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
from edgefleet_builder.report.tradeoff import tradeoff_table
from tests.builder import real_models
from tests.builder.environments import new_cache

HALF_SECONDS = 69.7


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


def run(case, data, folder, time_limit):
    (cache := folder / "cache").mkdir(parents=True)
    os.environ["EDGEFLEET_CACHE"] = new_cache(cache)
    spec, start = case(data, folder, {"time_limit": time_limit}), cpu_seconds()
    report = edgefleet.build(spec, ["x86-cpu"], folder / "release")
    print(f"\n{case.__name__}: {report.reference.metric} on {report.reference.samples} samples\n")
    headings, rows = tradeoff_table(report.tradeoff)
    for row in (headings, ("---",) * len(headings), *rows):
        print("|", " | ".join(row), "|")
    print("", *report.remarks, f"It took {cpu_seconds() - start:.0f} s of CPU.", sep="\n")


def main():
    cases = {it.__name__: it for it in (scene, sure_scene, resnet18)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(cases))
    parser.add_argument("--time-limit", default="10m")
    parser.add_argument("--keep", type=Path, help="A new folder, for the releases and reports.")
    given = parser.parse_args()
    if "EDGEFLEET_TEST_DATA" not in os.environ:
        sys.exit("Set EDGEFLEET_TEST_DATA to the folder of real models and photos.")
    data = Path(os.environ["EDGEFLEET_TEST_DATA"]).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        for name in given.cases:
            run(cases[name], data, (given.keep or Path(scratch)).resolve() / name, given.time_limit)


if __name__ == "__main__":
    main()
