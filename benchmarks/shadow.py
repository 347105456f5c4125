"""What shadowing adds to the latency of INT8 ResNet-18, with one thread for each of two workers."""

import shutil
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.resnet import build_release
from benchmarks.serving import NAME, caller, photo
from benchmarks.transfer import fleet_of_one
from edgefleet.demo.story import OWN_TARGET
from tests.support.waiting import eventually

TURNS, REQUESTS = 4, 200


def timed(ask):
    times = []
    for _ in range(REQUESTS):
        start = time.perf_counter()
        ask()
        times.append((time.perf_counter() - start) * 1000)
    return times


def main():
    with tempfile.TemporaryDirectory() as name, fleet_of_one() as (_, _, client, agent):
        client.publish(first := build_release(Path(name), "1", [OWN_TARGET]))
        shutil.copy(Path(name, "1.onnx"), Path(name, "2.onnx"))
        client.publish(build_release(Path(name), "2", [OWN_TARGET], first_photo=32, previous=first))
        agent.start("--heartbeat", "30s")
        client.wait_for_rollout(
            client.start_rollout(f"{NAME}:1", soak_seconds=0, min_samples=0)["id"]
        )
        alone, shadowed, frame = [], [], photo(224, 224)
        for _ in range(TURNS):
            alone += timed(caller(agent.url, frame))
            rollout = client.start_rollout(f"{NAME}:2", min_agreement=0, min_samples=1000)["id"]
            eventually(lambda it=rollout: client.rollout(it)["counts"] == {"shadowing": 1})
            shadowed += timed(caller(agent.url, frame))
            seen = agent.http.get(f"{agent.url}/v1/models").json()[NAME]["agreement"]["compared"]
            client.steer_rollout(rollout, "abort")
            eventually(lambda: len(agent.family()) == 2)
    before, during = (np.percentile(times, 95) for times in (alone, shadowed))
    print(f"p95: {before:.2f} ms alone, {during:.2f} ms shadowed: {during / before - 1:+.1%}")
    print(f"The shadow saw {seen} of {REQUESTS} inputs.")


if __name__ == "__main__":
    main()
