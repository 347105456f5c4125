"""What shadowing adds to the latency of INT8 ResNet-18, with one thread for each of two workers.

The peer is a bare script that runs the same model as often. It shows what the other core costs.
"""

import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.resnet import build_release
from benchmarks.serving import NAME, caller, photo
from benchmarks.transfer import fleet_of_one
from edgefleet.demo.script import OWN_TARGET
from edgefleet_ota.release import read_release
from tests.support.waiting import eventually

TURNS, REQUESTS = 8, 300
NEIGHBOUR = """
import sys, time, numpy, onnxruntime
options = onnxruntime.SessionOptions(); options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(sys.argv[1], options)
print(flush=True)
while start := time.monotonic():
    session.run(None, {"image": numpy.zeros((1, 3, 224, 224), "f4")})
    time.sleep(time.monotonic() - start)
"""


@contextmanager
def alone():
    yield


@contextmanager
def neighboured(model):
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR, model], stdout=-1) as script:
        try:
            script.stdout.readline()
            yield
        finally:
            script.kill()


@contextmanager
def shadowed(client, agent, compared):
    rollout = client.start_rollout(f"{NAME}:2", min_agreement=0, min_samples=1000)["id"]
    eventually(lambda: client.rollout(rollout)["counts"] == {"shadowing": 1})
    yield
    compared.append(agent.http.get(f"{agent.url}/v1/models").json()[NAME]["agreement"]["compared"])
    client.steer_rollout(rollout, "abort")
    eventually(lambda: len(agent.family()) == 2)


def p95(ask):
    times = []
    for _ in range(REQUESTS):
        start = time.perf_counter()
        ask()
        times.append((time.perf_counter() - start) * 1000)
    return np.percentile(times, 95)


def main():
    with tempfile.TemporaryDirectory() as name, fleet_of_one() as (_, _, client, agent):
        client.publish(first := build_release(Path(name), "1", [OWN_TARGET]))
        shutil.copy(Path(name, "1.onnx"), Path(name, "2.onnx"))
        client.publish(build_release(Path(name), "2", [OWN_TARGET], first_photo=32, previous=first))
        agent.start("--heartbeat", "30s")
        client.wait_for_rollout(
            client.start_rollout(f"{NAME}:1", soak_seconds=0, min_samples=0)["id"]
        )
        model = first / read_release(first)[OWN_TARGET].manifest.model_files[0].path
        cases = {
            "alone": alone,
            "shadowed": partial(shadowed, client, agent, compared := []),
            "beside a bare script": partial(neighboured, model),
        }
        seen, frame = {name: [] for name in cases}, photo(224, 224)
        for _ in range(TURNS):
            for case, setting in cases.items():
                with setting():
                    time.sleep(1)
                    seen[case].append(p95(caller(agent.url, frame)))
    print(f"p95 of {REQUESTS} requests: the median of {TURNS} turns, and their range")
    for case, turns in seen.items():
        more = np.median(turns) / np.median(seen["alone"]) - 1
        spread = f"{min(turns):.1f} to {max(turns):.1f}"
        print(f"  {case:22}{np.median(turns):6.2f} ms {more:+7.1%}  ({spread})")
    print(f"The shadow saw {np.mean(compared) / REQUESTS:.0%} of the inputs.")


if __name__ == "__main__":
    main()
