"""From a camera to a site's own programs, and the same rules on a file."""

import json
import queue
import shutil
import subprocess
from contextlib import closing

import av
import pytest
from paho.mqtt.client import CallbackAPIVersion, Client

from edgefleet_builder import build
from tests.builder import real_models
from tests.builder.environments import new_cache
from tests.support.engines import free_ports
from tests.support.processes import OPERATOR, call_json
from tests.support.receivers import Receiver
from tests.support.releases import MODEL, make_release
from tests.support.rtsp import Camera, frame_of
from tests.support.waiting import eventually

COLOURS = {"red": (220, 20, 20), "green": (20, 220, 20), "blue": (20, 20, 220)}
VISITORS = """
[cameras.door]
source = "rtsp://camera/1"
model = "test"
classes = ["person"]
lines.exit.points = [[0.72, 0], [0.72, 1]]
zones.table = { points = [[0.4, 0.1], [0.7, 0.1], [0.7, 1], [0.4, 1]], dwell = "5s" }
"""


@pytest.fixture
def own_broker(require):
    """The port of a site's broker, and the messages that reach it."""
    (port,), heard = free_ports(1), queue.SimpleQueue()
    program = require(shutil.which("mosquitto") or shutil.which("/usr/sbin/mosquitto"), "Mosquitto")
    with subprocess.Popen([program, "-p", str(port)], stderr=subprocess.DEVNULL) as broker:
        client = Client(CallbackAPIVersion.VERSION2)
        client.on_connect = lambda *_: client.subscribe("shop/door", 1)
        client.on_subscribe = lambda *_: heard.put(None)
        client.on_message = lambda _client, _data, message: heard.put(json.loads(message.payload))
        client.connect_async("127.0.0.1", port)
        client.loop_start()
        heard.get(timeout=60)
        yield port, heard
        client.loop_stop()
        broker.terminate()


def test_events_outlast_a_receivers_outage_a_kill_and_the_server(site, agent_process, own_broker):
    agent, (port, heard), status = agent_process.start(), own_broker, [503]
    site.deploy("1")

    def stored():
        return agent.http.get(f"{agent.url}/v1/events").json()

    def settles_on(label):
        camera.colour = COLOURS[label]
        eventually(
            lambda: (
                agent.http.get(f"{agent.url}/v1/cameras")
                .json()
                .get("door", {})
                .get("rules", {})
                .get("lamp", {})
                .get("label")
                == label
            )
        )

    with Camera(COLOURS["red"]) as camera, closing(Receiver(lambda _: status[0])) as receiver:
        door = {"source": camera.url, "model": MODEL, "max_fps": 10, "states.lamp.debounce": "0.2s"}
        values = {f"cameras.door.{key}": it for key, it in door.items()}
        values |= {
            "outputs.till.webhook": "http://127.0.0.1:{secrets.port}/",
            "secrets.port": str(receiver.server_port),
        }
        values |= {"outputs.bus.mqtt": f"mqtt://127.0.0.1:{port}", "outputs.bus.topic": "shop/door"}
        site.client.wait_for_settings(site.client.set_settings(values)["change"]["id"])
        site.stop()
        for label in ("red", "green", "blue"):
            settles_on(label)
        assert [heard.get(timeout=60)["label"] for _ in range(2)] == ["green", "blue"]
        assert (
            agent.http.get(f"{agent.url}/v1/outputs").json()["till"]["problem"]
            == "It answered 503."
        )
        agent.kill()
        status[0] = 204
        agent.start()
        for label in ("blue", "red"):
            settles_on(label)
        eventually(lambda: len(receiver.taken) == 3)
    assert receiver.taken == stored()
    assert [(it["id"], it["previous"], it["label"]) for it in stored()] == [
        (1, "red", "green"), (2, "green", "blue"), (3, "blue", "red"),
    ]  # fmt: skip
    assert agent.http.get(f"{agent.url}/v1/events?after=2").json() == stored()[2:]


def test_watch_lists_a_files_events_and_draws_them(tmp_path):
    with av.open(clip := tmp_path / "clip.mp4", "w") as file:
        stream = file.add_stream("libx264", 10, width=160, height=120)
        for frame in (*(frame_of(COLOURS[it]) for it in ["red"] * 20 + ["blue"] * 20), None):
            file.mux(stream.encode(frame))
    (config := tmp_path / "agent.toml").write_text(
        f"[cameras.door]\nsource = '/dev/video0'\nmodel = '{MODEL}'\nstates.lamp.debounce = 0.5"
    )
    command = ["watch", make_release(tmp_path, "1"), clip, "--config", config]
    result = call_json(OPERATOR, *command, "--out", tmp_path / "drawn.mp4")
    assert result["frames"] == 40
    assert [(it["id"], it["camera"], it["time"], it["label"]) for it in result["events"]] == [
        (1, "door", 2, "blue")
    ]
    with av.open(tmp_path / "drawn.mp4") as drawn:
        frames = list(drawn.decode(video=0))
    assert (len(frames), round(frames[-1].time, 1)) == (40, 3.9)


@pytest.mark.slow
@pytest.mark.parametrize("options", [("--fps", 5), ()])
def test_six_visitors_stay_at_the_table_and_leave(test_data, tmp_path, monkeypatch, options):
    monkeypatch.setenv("EDGEFLEET_CACHE", new_cache(tmp_path))
    build(real_models.yolox(test_data, tmp_path, data={}), ["cpu"], tmp_path / "release")
    (config := tmp_path / "agent.toml").write_text(VISITORS)
    video = test_data / "video/visitors.mp4"
    events = call_json(
        OPERATOR, "watch", tmp_path / "release", video, "--config", config, *options
    )["events"]
    leaving = [it["time"] for it in events if it["type"] == "crossed"]
    assert leaving == pytest.approx([18.7, 43.9, 68.9, 85.7, 118.6, 134.8], abs=0.5)
    assert sum(it["type"] == "dwelt" for it in events) == 6
