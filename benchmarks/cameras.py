"""An agent's memory while four RTSP cameras share float YOLOX-nano.

It runs for an hour, or the minutes that are given.
Each plays visitors.mp4 through MediaMTX, at 2 frames a second, with rules, pictures and a webhook.
"""

import itertools
import os
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import av

from benchmarks.serving import alone
from benchmarks.transfer import fleet_of_one
from edgefleet import build
from tests.builder import real_models
from tests.scenarios.test_events import VISITORS
from tests.support.mediamtx import RtspServer, find_mediamtx
from tests.support.receivers import Receiver

DATA, CAMERAS, SAMPLES = Path(os.environ["EDGEFLEET_TEST_DATA"]), "abcd", 12


def play(url):
    """Sends the file's own packets, round and round."""
    with (
        suppress(av.FFmpegError),  # The server ends first.
        av.open(DATA / "video/visitors.mp4") as file,
        av.open(url, "w", "rtsp", {"rtsp_transport": "tcp"}) as out,
    ):
        source, start = file.streams.video[0], time.monotonic()
        stream = out.add_stream_from_template(source)
        for offset in itertools.count(0, source.duration):
            file.seek(0)
            for packet in (it for it in file.demux(source) if it.size):
                packet.pts, packet.dts = packet.pts + offset, packet.dts + offset
                time.sleep(max(0, start + packet.dts * source.time_base - time.monotonic()))
                packet.stream = stream
                out.mux(packet)


def main(minutes=60):
    with ExitStack() as stack:
        work = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        _, _, client, agent = stack.enter_context(fleet_of_one())
        rtsp = stack.enter_context(closing(RtspServer(find_mediamtx(), work)))
        receiver = stack.enter_context(closing(Receiver()))
        threading.Thread(target=play, args=[rtsp.url("shop")], daemon=True).start()
        door = VISITORS.replace("rtsp://camera/1", rtsp.url("shop"))
        tables = (
            f"{door.replace('door', it)}max_fps = 2\nkeep_pictures = '1M'\n" for it in CAMERAS
        )
        config = work / "agent.toml"
        config.write_text(f"{''.join(tables)}[outputs.till]\nwebhook = '{receiver.url}'")
        build(real_models.yolox(DATA, work, data={}), ["cpu"], work / "release")
        agent.start("--config", config, "--heartbeat", "30s")
        release = client.publish(work / "release")
        client.start_rollout(
            f"{release['name']}:{release['version']}", soak_seconds=0, min_samples=0
        )
        print("Minute, MB of all the agent's processes, open files, results of each camera, events")
        for number in range(1, SAMPLES + 1):
            time.sleep(60 * float(minutes) / SAMPLES)
            family, cameras = agent.family(), agent.http.get(f"{agent.url}/v1/cameras").json()
            files, frames = (
                sum(it.num_fds() for it in family),
                [it["frames"] for it in cameras.values()],
            )
            minute = number * float(minutes) / SAMPLES
            print(f"{minute:4g}{alone(family) / 1e6:7.1f}{files:5} {frames} {len(receiver.taken)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
