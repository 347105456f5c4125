"""Counting people beside the script that users would write, and tracking beside ByteTrack.

The peers are installed into .venv/side/peers on first use.
"""

import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.peers import use_peers
from benchmarks.timing import interleaved_medians
from edgefleet import build
from edgefleet.demo.script import OWN_TARGET
from edgefleet_targets.tracking.scene import Rules
from edgefleet_targets.tracking.tracker import Found, Tracker
from tests.builder import real_models
from tests.scenarios.test_events import VISITORS

DATA, PEERS = Path(os.environ["EDGEFLEET_TEST_DATA"]), Path(sys.prefix, "side/peers")
PACKAGES = """
    contourpy==1.3.3 cycler==0.12.1 defusedxml==0.7.1 fonttools==4.69.1 kiwisolver==1.5.1
    matplotlib==3.11.2 motmetrics==1.4.0 pandas==3.1.2 pydeprecate==0.16.0 pyparsing==3.3.4
    python-dateutil==4.0.0 six==1.17.0 supervision==0.34.3 trackers==2.6.1 xmltodict==1.1.1
"""  # Beside those of the development extra.
SCENES, SCENE_FPS = ("TUD-Campus", "TUD-Stadtmitte"), 25
ROUNDS = 2
PEERS_THRESHOLD = 0.7  # From which its ByteTrack begins a track.


def cpu_seconds(*command):
    """What a program takes from start to end, and the JSON that it prints."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    environment = os.environ | {"PYTHONPATH": str(PEERS), "OPENBLAS_NUM_THREADS": "1"}
    printed = subprocess.check_output([sys.executable, *map(str, command)], env=environment)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return sum(after[:2]) - sum(before[:2]), json.loads(printed)


def counting(folder, target):
    video, config = DATA / "video/visitors.mp4", folder / "agent.toml"
    config.write_text(f"threads = 1\n{VISITORS}")
    build(
        real_models.yolox(DATA, folder, **{"data": {}} if target == "cpu" else {}),
        [target],
        folder / "release",
    )
    ours = "-m", "edgefleet", "watch", folder / "release", video, "--config", config, "--json"
    script = Path(__file__).with_name("counting_peer.py"), DATA / "models/yolox_nano.onnx", video
    print(f"visitors.mp4 with {target}: CPU s, frames that the model saw, crossings, stays")
    for fps in (10, 5):
        commands = {"script": (*script, fps), "edgefleet": (*ours, "--fps", fps)}
        runs = [{name: cpu_seconds(*it) for name, it in commands.items()} for _ in range(ROUNDS)]
        seconds = {name: statistics.mean(it[name][0] for it in runs) for name in commands}
        for name, (_, result) in runs[0].items():
            kinds = [it["type"] for it in result["events"]]
            counts = f"{result['inferred']:6}{kinds.count('crossed'):3}{kinds.count('dwelt'):3}"
            share = seconds[name] / seconds["script"]
            print(f"  {fps:2} a second, {name:10}{seconds[name]:6.1f}{counts}{share:6.0%}")


def rows_by_frame(path):
    """Rows of id, x1, y1, x2, y2 and score."""
    table = np.loadtxt(path, delimiter=",")
    table[:, 4:6] += table[:, 2:4]
    return [table[table[:, 0] == it, 1:7] for it in range(1, int(table[:, 0].max()) + 1)]


def quality(truth, tracked):
    import motmetrics

    tally = motmetrics.MOTAccumulator(auto_id=True)
    for true, found in zip(truth, tracked, strict=True):
        a, b = true[:, None, 1:5], np.reshape([box for _, box in found], (1, -1, 4))
        shared = (np.minimum(a, b)[..., 2:] - np.maximum(a, b)[..., :2]).clip(0).prod(-1)
        areas = sum((it[..., 2:] - it[..., :2]).prod(-1) for it in (a, b))
        distance = 1 - shared / (areas - shared)
        tally.update(
            true[:, 0], [it for it, _ in found], np.where(distance > 0.5, np.nan, distance)
        )
    row = motmetrics.metrics.create().compute(tally, metrics=["idf1", "mota"]).iloc[0]
    return f"IDF1 {row['idf1']:.1%}, MOTA {row['mota']:.1%}"


def tracking(scene):
    import supervision
    import trackers

    given, truth = (
        rows_by_frame(DATA / f"tracking/{scene}.{it}.txt") for it in ("detections", "truth")
    )
    found = [[Found(tuple(it[1:5]), "person", it[5]) for it in rows.tolist()] for rows in given]
    detections = [supervision.Detections(it[:, 1:5], confidence=it[:, 5]) for it in given]

    def ours(sure):
        tracker, frames = Tracker(), []
        for number, boxes in enumerate(found):
            owners = tracker.update(boxes, number / SCENE_FPS, sure)
            frames.append([(it.id, it.box) for it in owners if it])
        return frames

    def theirs():
        tracker = trackers.ByteTrackTracker(frame_rate=SCENE_FPS)
        return [tracker.update(it) for it in detections]

    methods = {
        f"ours at {it}": partial(ours, it) for it in (Rules().track_threshold, PEERS_THRESHOLD)
    }
    results = {
        **{name: it() for name, it in methods.items()},
        "ByteTrack": [
            [
                (number, box)
                for number, box in zip(it.tracker_id, it.xyxy, strict=True)
                if number >= 0
            ]
            for it in theirs()
        ],
    }
    times = interleaved_medians(methods | {"ByteTrack": theirs}, 20)
    for name, tracked in results.items():
        each = 1000 * times[name] / len(found)
        print(f"{scene}, {name:13}{quality(truth, tracked)}, {each:.0f} µs a frame")


def main():
    """With `int8`, it builds for this processor, which takes minutes. Otherwise it runs float."""
    use_peers(PEERS.name, PACKAGES)
    for scene in SCENES:
        tracking(scene)
    with tempfile.TemporaryDirectory() as name:
        counting(Path(name), OWN_TARGET if "int8" in sys.argv else "cpu")


if __name__ == "__main__":
    main()
