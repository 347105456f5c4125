"""A real agent serving INT8 ResNet-18 on one thread, beside the scripts that it replaces."""

import http.client
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import onnxruntime
import psutil
import skimage.data
from PIL import Image

import edgefleet
from benchmarks.resnet import build_release
from benchmarks.slow_link import SlowLink
from benchmarks.timing import interleaved_medians, interleaved_times
from benchmarks.transfer import fleet_of_one, publish_weights
from edgefleet.demo.script import OWN_TARGET
from edgefleet_ota.release import read_release
from tests.support.releases import MODEL
from tests.support.waiting import eventually

NAME = "resnet18"
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
IDLE_SECONDS, ROUNDS = 60, 500
BARE_SCRIPT = """
import sys, numpy, onnxruntime
options = onnxruntime.SessionOptions(); options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(sys.argv[1], options)
for _ in range(20): session.run(None, {"image": numpy.zeros((1, 3, 224, 224), "f4")})
print(flush=True); input()
"""
ROUTE_SCRIPT = """
import sys, edgefleet, numpy, uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.responses import JSONResponse
from starlette.routing import Route
pipeline = edgefleet.Pipeline.open(sys.argv[1], sys.argv[2], threads=1)
def answer(body):
    return [it.label for it in pipeline.predict(numpy.frombuffer(body, "u1").reshape(224, 224, 3))]
async def predict(request):
    return JSONResponse({"predictions": await run_in_threadpool(answer, await request.body())})
app = Starlette(routes=[Route("/v1/models/{name}/predict", predict, methods=["POST"])])
uvicorn.run(app, fd=int(sys.argv[3]), log_level="error", timeout_keep_alive=600)
"""


def photo(width, height):
    return np.array(Image.fromarray(skimage.data.coffee()).resize((width, height)))


def caller(url, frame):
    link, body = http.client.HTTPConnection(urlsplit(url).netloc), frame.tobytes()
    path = f"/v1/models/{NAME}/predict?format=rgb&width={frame.shape[1]}&height={frame.shape[0]}"

    def ask():
        link.request("POST", path, body)
        reply = link.getresponse()
        assert b"predictions" in reply.read(), reply.status

    return ask


def frame_to_answer(agent, pipeline, source):
    frame, options = photo(1920, 1080), onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(source, options)

    def script():
        small = Image.fromarray(frame).resize((455, 256), Image.Resampling.BILINEAR)
        pixels = (np.asarray(small.crop((116, 16, 340, 240)), np.float32) / 255 - MEAN) / STD
        return session.run(None, {"image": pixels.transpose(2, 0, 1)[None]})[0].argsort()[0, -5:]

    methods = {"Pillow and the float model": script, "in process": lambda: pipeline.predict(frame)}
    medians = interleaved_medians(methods | {"through the agent": caller(agent.url, frame)}, 100)
    print("1080p frame to answer")
    for name, ms in medians.items():
        print(f"  {name:28}{ms:6.1f} ms{max(medians.values()) / ms:6.1f} times")


@contextmanager
def plain_route(release):
    """The address of a script that has the same pipeline in its web server's own process."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        command = [sys.executable, "-c", ROUTE_SCRIPT, release, OWN_TARGET, str(listener.fileno())]
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as script:
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            finally:
                script.kill()


def overhead(urls, pipeline):
    frame = photo(224, 224)
    methods = {title: caller(url, frame) for title, url in urls.items()}
    times = interleaved_times(methods | {"": lambda: pipeline.predict(frame)}, ROUNDS)
    own = np.percentile(times.pop(""), [50, 99])
    for title, seen in times.items():
        more = np.percentile(seen, [50, 99]) - own
        print(f"HTTP on {own[0]:.1f} ms, {title}: {more[0]:+.2f} ms median, {more[1]:+.2f} p99")


def during_a_download(folder, client, agent, pipeline):
    publish_weights(folder, client, 200 * 10**6)
    client.change_device("one", bytes_per_second=2_500_000)
    rollout = client.start_rollout(f"{MODEL}:1", soak_seconds=0, min_samples=0)["id"]
    eventually(lambda: client.rollout(rollout)["devices"][0]["bytes_received"] > 10**6)
    overhead({"downloading at 20 Mbit/s": agent.url}, pipeline)
    assert client.rollout(rollout)["counts"] == {"downloading": 1}
    client.steer_rollout(rollout, "abort")


def start_up(agent):
    def once():
        agent.stop()
        start = time.monotonic()
        agent.start("--heartbeat", "30s")
        caller(agent.url, frame)()
        return time.monotonic() - start

    frame = photo(224, 224)
    print(f"Start to first answer, offline: {statistics.median(once() for _ in range(5)):.2f} s")


def idle(agent):
    def cpu_seconds():
        return sum(sum(process.cpu_times()[:2]) for process in agent.family())

    time.sleep(10)
    before = cpu_seconds()
    time.sleep(IDLE_SECONDS)
    print(f"Idle and connected: {(cpu_seconds() - before) / IDLE_SECONDS:.2%} of a core")


def memory(title, agent, model):
    with subprocess.Popen([sys.executable, "-c", BARE_SCRIPT, model], stdin=-1, stdout=-1) as bare:
        bare.stdout.readline()
        peer = alone([psutil.Process(bare.pid)])
        bare.communicate(b"\n")
    ours = alone(agent.family())
    print(f"Memory, {title}: the agent {ours / 1e6:.0f} MB, a bare script {peer / 1e6:.0f} MB")


def alone(processes):
    """Their PSS on a machine where nothing else runs: each file's pages count once, in full."""
    private, files = 0, {}
    for process in processes:
        for area in process.memory_maps():
            private += area.anonymous
            files[area.path] = max(files.get(area.path, 0), area.rss - area.anonymous)
    return private + sum(files.values())


def metered_traffic():
    """Counted at a fast heartbeat, then scaled: every idle message follows from a heartbeat."""
    beat, beats, link = 0.5, 60, SlowLink(10**8, 0)
    with fleet_of_one(link) as (folder, _, client, agent):
        agent.start("--metered", "--heartbeat", beat)
        publish_weights(folder, client, 10**6)
        client.wait_for_rollout(
            client.start_rollout(f"{MODEL}:1", soak_seconds=0, min_samples=0)["id"]
        )
        time.sleep(3)
        before, heard = link.wire_bytes, set()
        while len(heard) <= beats:
            heard.add(client.device("one")["last_seen"])
            time.sleep(beat / 5)
        each = (link.wire_bytes - before) / beats
    ping = 2 * (2 + 22 + 2 * 52)  # MQTT, TLS, and TCP/IP with its acknowledgement, both ways.
    day = (
        86_400 / 900 * each * 1.5 + 86_400 / 240 * ping
    )  # Half as much again, for acknowledgements.
    print(f"Metered and idle: {each:.0f} bytes a heartbeat, so about {day / 1e6:.2f} MB a day")


def main():
    with tempfile.TemporaryDirectory() as name, fleet_of_one() as (folder, server, client, agent):
        release = build_release(Path(name), "1", [OWN_TARGET])
        pipeline = edgefleet.Pipeline.open(release, OWN_TARGET, threads=1)
        agent.start("--heartbeat", "30s")
        client.publish(release)
        started = client.start_rollout(f"{NAME}:1", soak_seconds=0, min_samples=0)
        assert client.wait_for_rollout(started["id"])["state"] == "completed"
        model = release / read_release(release)[OWN_TARGET].manifest.model_files[0].path
        with plain_route(release) as url:
            overhead({"quiet": agent.url, "a plain Starlette route": url}, pipeline)
        memory("serving 224 frames", agent, model)
        frame_to_answer(agent, pipeline, Path(name) / "1.onnx")
        memory("serving 1080p frames", agent, model)
        during_a_download(folder, client, agent, pipeline)
        idle(agent)
        memory("idle after all that", agent, model)
        server.stop()
        start_up(agent)
    metered_traffic()


if __name__ == "__main__":
    main()
