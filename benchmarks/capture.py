"""How many of a model's errors `uncertain` finds, and what capture adds to its latency.

A real agent serves INT8 ResNet-18 and answers the 800 evaluation photos. The peers are a random
sample of the same size, and the same agent with no capture.
"""

import csv
import itertools
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.resnet import build_release, photos
from benchmarks.serving import NAME
from benchmarks.transfer import fleet_of_one
from edgefleet.demo.script import OWN_TARGET
from edgefleet_ota.settings.capture import RULES
from tests.support.waiting import eventually

TURNS, REQUESTS = 8, 150


def capture(client, run, rules):
    values = {f"rules.{it}.enabled": it in rules for it in RULES} | {"run": run, "limit": 100_000}
    change = client.set_settings({f"capture.{NAME}.{key}": it for key, it in values.items()})
    client.wait_for_settings(change["change"]["id"])


def yield_of_uncertain(client, agent, labelled):
    capture(client, "yield", ["uncertain"])
    is_wrong = {}
    for data, label in labelled:
        reply = agent.post(data, NAME).json()
        is_wrong[reply["id"][-16:]] = reply["predictions"][0]["index"] != label
    time.sleep(2)
    kept = agent.http.get(f"{agent.url}/v1/models/{NAME}/samples").json()
    eventually(lambda: len(client.samples(NAME)) == len(kept))
    found, by_chance = sum(is_wrong[it["id"]] for it in kept), np.mean([*is_wrong.values()])
    print(f"It is wrong on {by_chance:.1%} of {len(is_wrong)} photos.")
    print(f"`uncertain` took {len(kept)}, with {found} errors. ", end="")
    print(
        f"A random sample holds {by_chance * len(kept):.1f}: {found / by_chance / len(kept):.1f}x"
    )


def cost(client, agent, labelled):
    cases = {"no capture": [], "all five rules": RULES}
    times, kept = {case: [] for case in cases}, 0
    inputs = itertools.cycle(data for data, _ in labelled)
    for turn in range(TURNS):
        batch = list(itertools.islice(inputs, REQUESTS))
        for case in sorted(cases, reverse=turn % 2):
            capture(client, f"{turn} {case}", cases[case])
            for data in batch:
                start = time.perf_counter()
                agent.post(data, NAME)
                times[case].append((time.perf_counter() - start) * 1000)
            time.sleep(0.5)
            kept += agent.http.delete(f"{agent.url}/v1/models/{NAME}/samples").json()["deleted"]
    print(f"{TURNS} turns of {REQUESTS} requests each, in which {kept} samples were kept and sent")
    for case, seen in times.items():
        figures = np.percentile(seen, [50, 95])
        more = figures / np.percentile(times["no capture"], [50, 95]) - 1
        print(f"  {case:16}p50 {figures[0]:6.2f} ms {more[0]:+6.1%}", end="")
        print(f"   p95 {figures[1]:6.2f} ms {more[1]:+6.1%}")


def main():
    with (photos() / "evaluation.csv").open() as file:
        rows = list(csv.DictReader(file))
    labelled = [((photos() / it["path"]).read_bytes(), int(it["label"])) for it in rows]
    with tempfile.TemporaryDirectory() as name, fleet_of_one() as (folder, _, client, agent):
        client.publish(build_release(Path(name), "1", [OWN_TARGET]))
        (config := folder / "agent.toml").write_text("share_inputs = true")
        agent.start("--heartbeat", "5s", "--config", config)
        rollout = client.start_rollout(f"{NAME}:1", soak_seconds=0, min_samples=0)
        client.wait_for_rollout(rollout["id"])
        yield_of_uncertain(client, agent, labelled)
        agent.http.delete(f"{agent.url}/v1/models/{NAME}/samples")
        cost(client, agent, labelled)


if __name__ == "__main__":
    main()
