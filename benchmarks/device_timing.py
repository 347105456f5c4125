"""What a real agent finds when it times a release, and what its callers feel meanwhile.

    python -m benchmarks.device_timing [RELEASE_FOLDER]

The release is by default ResNet-18 for ONNX Runtime and OpenVINO. The agent has default settings,
and a caller sends ten pictures a second.
"""

import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from benchmarks.resnet import build_release
from edgefleet.cli.timing_view import show_timing
from edgefleet_ota.release import read_release
from tests.support.processes import AgentProcess
from tests.support.site import Site
from tests.support.waiting import eventually

PERIOD, SECONDS = 0.1, 15
TARGETS = ["x86-cpu", "intel-cpu"]


def call_until(ask, is_over, title):
    """Prints how long the caller waited."""
    waits, began = [], time.monotonic()
    while not is_over(time.monotonic() - began):
        for _ in range(5):
            start = time.monotonic()
            ask().raise_for_status()
            waits.append(1000 * (taken := time.monotonic() - start))
            time.sleep(max(0, PERIOD - taken))
    p95, seconds = statistics.quantiles(waits, n=20)[-1], time.monotonic() - began
    figures = f"{statistics.median(waits):.1f} ms, p95 {p95:.1f}, longest {max(waits):.0f}"
    print(f"{title}, {seconds:.0f} s: {figures}", flush=True)


def run(site, agent, folder):
    artifact = next(iter(read_release(folder).values()))
    name, version, data = artifact.manifest.name, artifact.manifest.version, artifact.known_input()

    def ask():
        return agent.post(data, name)

    def timings():
        kinds = site.client.timings(f"{name}:{version}")
        return [it for it in kinds if it["devices"][0]["state"] != "timing"]

    site.client.publish(folder)
    rollout = site.start_rollout(version, name, soak_seconds=3600)
    eventually(lambda: ask().is_success, 120)
    call_until(ask, lambda _: timings(), "While it is timed")
    call_until(ask, lambda it: it > SECONDS, "Afterwards")
    site.steer(rollout, "promote")
    call_until(ask, lambda it: it > SECONDS, "While it moves, if another won")
    call_until(ask, lambda it: it > SECONDS, "In the end")
    show_timing("On", timings()[0])
    print("It serves", site.client.device("one")["models"][name]["target"])


def main(folder=None):
    with tempfile.TemporaryDirectory() as scratch, closing(Site(Path(scratch))) as site:
        folder = folder or build_release(Path(scratch), "1", TARGETS, reserve=True)
        agent = AgentProcess(site.enrol("one").folder).start("--threads", 0, "--heartbeat", "30s")
        try:
            site.await_online("one")
            run(site, agent, folder)
        finally:
            agent.stop()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
