"""From a camera to a site's own programs, and the same rules on a file."""

import io
import json
import math
import queue
import random
import shutil
import subprocess
import time
from collections import Counter
from contextlib import closing

import av
import numpy as np
import pytest
from paho.mqtt.client import CallbackAPIVersion, Client
from PIL import Image

from edgefleet.rehearsing import watch
from edgefleet_builder import build
from edgefleet_common.errors import InputError
from tests.builder import real_models
from tests.builder.environments import new_cache
from tests.support.chains import build_chain
from tests.support.engines import free_ports
from tests.support.mediamtx import Publisher, RtspServer, find_mediamtx
from tests.support.processes import OPERATOR, call_json
from tests.support.receivers import Receiver
from tests.support.releases import MODEL, make_release
from tests.support.rtsp import frame_of
from tests.support.waiting import eventually
from tests.support.walker import PEOPLE, RULES, camera_table, people_release, room, video_frame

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


@pytest.fixture
def rtsp(require, tmp_path):
    with closing(RtspServer(require(find_mediamtx(), "MediaMTX"), tmp_path)) as server:
        yield server


class Shop:
    """A real camera stream of a figure that the test moves, and an agent that watches it."""

    def __init__(self, site, agent, rtsp):
        self.site, self.agent, self.url = site, agent, rtsp.url("door")
        self.place, self.size = None, (160, 120)
        self.camera = Publisher(self.url, lambda: video_frame(self.place, self.size))

    def deploy(self, version):
        self.site.client.publish(people_release(self.site.folder, version))
        assert self.site.roll_out(version, model=PEOPLE)["state"] == "completed"

    def get(self, path):
        return self.agent.http.get(f"{self.agent.url}{path}")

    def state(self, name="door"):
        return self.get("/v1/cameras").json().get(name, {"frames": 0})

    def await_frames(self, count):
        enough = self.state()["frames"] + count
        eventually(lambda: self.state()["frames"] >= enough, 60)

    def walk_to(self, place):
        while abs(way := place - self.place) > 0.01:
            self.place += math.copysign(min(0.03, abs(way)), way)
            self.await_frames(1)

    def await_event(self, kind):
        eventually(lambda: kind in [it["type"] for it in self.get("/v1/events").json()])

    def told(self):
        return [(it["type"], it["track"]) for it in self.get("/v1/events").json()]


@pytest.fixture
def shop(site, agent_process, rtsp):
    yield (shop := Shop(site, agent_process, rtsp))
    shop.camera.close()


ONE_VISIT = [("entered", 1), ("dwelt", 1), ("left", 1), ("crossed", 1)]


def test_a_visit_counts_once_through_a_switch_a_kill_and_outages(site, shop, own_broker):
    agent, (port, heard), status = shop.agent.start(), own_broker, [503]
    shop.deploy("1")
    with closing(Receiver(lambda _: status[0])) as receiver:
        door = {"source": shop.url, "model": PEOPLE, "keep_pictures": "1M", **RULES}
        values = {f"cameras.door.{key}": it for key, it in door.items()}
        values |= {
            "outputs.till.webhook": "http://127.0.0.1:{secrets.port}/",
            "secrets.port": str(receiver.server_port),
        }
        values |= {"outputs.bus.mqtt": f"mqtt://127.0.0.1:{port}", "outputs.bus.topic": "shop/door"}
        shop.place = 0.35
        site.client.wait_for_settings(site.client.set_settings(values)["change"]["id"])
        shop.await_event("dwelt")
        shop.deploy("2")
        site.stop()
        assert [heard.get(timeout=60)["type"] for _ in range(2)] == ["entered", "dwelt"]
        assert shop.get("/v1/outputs").json()["till"]["problem"] == "It answered 503."
        assert shop.state()["inferred"] < shop.state()["frames"]

        agent.kill()
        status[0], shop.place = 204, 0.62
        agent.start()
        shop.await_frames(3)
        shop.size = 320, 180
        eventually(lambda: shop.state()["width"] == 320)
        snapshot = np.asarray(Image.open(io.BytesIO(shop.get("/v1/cameras/door/snapshot").content)))
        assert np.abs(snapshot.astype(int) - room(0.62, shop.size)).mean() < 4
        shop.walk_to(0.9)
        eventually(lambda: len(receiver.taken) == 4)
    assert sorted(shop.told()) == sorted(ONE_VISIT)
    stored = shop.get("/v1/events").json()
    assert receiver.taken == stored
    assert shop.get("/v1/events?after=3").json() == stored[3:]
    crossed = next(it for it in stored if it["type"] == "crossed")
    picture = Image.open(io.BytesIO(shop.get(crossed["picture"]).content))
    red, green, blue = picture.getpixel((round(0.8 * 320), 10))
    assert (crossed["direction"], min(red, green) > blue + 50) == ("right", True)  # The line.
    assert shop.get("/v1/events/99/picture").status_code == 404
    assert {it["device"] for it in stored} == {"one"}
    for path in (crossed["picture"], "/v1/cameras/door/snapshot"):
        assert agent.http.get(agent.url + path, headers={"Host": "shop.test"}).status_code == 403


@pytest.mark.slow
def test_a_stay_outlasts_a_stall_and_a_restart_of_the_rtsp_server(site, shop, rtsp):
    table = camera_table("door", shop.url, "classes = ['person', 'persons']")
    (config := site.folder / "agent.toml").write_text(table)
    shop.agent.start("--config", config)
    shop.place = 0.35
    shop.deploy("1")
    shop.await_event("dwelt")
    assert shop.state()["warning"] == "The model has no class 'persons'. Did you mean person?"
    eventually(lambda: site.client.cameras("one")[0]["warning"] == shop.state()["warning"])
    shop.camera.is_stalled = True
    eventually(lambda: shop.state()["problem"], 60)
    assert shop.get("/v1/cameras/door/snapshot").status_code == 503
    shop.place, shop.camera.is_stalled = 0.6, False
    shop.await_frames(20)
    rtsp.close()
    eventually(lambda: shop.state()["problem"])
    shop.place, shop.size = 0.4, (640, 360)
    rtsp.start()
    shop.await_frames(20)
    shop.walk_to(0.9)
    shop.await_frames(10)
    assert sorted(shop.told()) == sorted(ONE_VISIT)


@pytest.mark.slow
def test_cameras_share_a_busy_model_fairly(site, shop, rtsp):
    tables = (camera_table(it, shop.url, "skip_still = false") for it in ("door", "a", "b", "c"))
    (config := site.folder / "agent.toml").write_text("".join(tables))
    shop.agent.start("--config", config)
    shop.deploy("1")
    eventually(lambda: all(it["frames"] for it in shop.get("/v1/cameras").json().values()))
    before, (worker,) = shop.get("/v1/cameras").json(), shop.agent.workers()
    gains = [0]
    while max(gains) < 20:
        worker.suspend()  # So the model is slower than any one camera.
        time.sleep(0.2)
        now = shop.get("/v1/cameras").json()
        gains = [it["frames"] - before[name]["frames"] for name, it in now.items()]
        worker.resume()
        time.sleep(0.002)
    assert min(gains) >= 0.8 * max(gains)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_hundred_kills_and_outages_lose_no_event_and_count_nobody_twice(site, shop):
    chance, status, start, seen, period = random.Random(7), [204], time.time(), {}, 10
    route = [0, 1.5, 3.5, 5.5, 7, 7.5], [0.1, 0.35, 0.65, 0.4, 0.85, 0.93]

    def draw():
        moment = (time.time() - start) % period
        return video_frame(np.interp(moment, *route) if moment < route[0][-1] else None)

    shop.camera.close()
    shop.camera = Publisher(shop.url, draw)
    with closing(Receiver(lambda _: status[0])) as receiver:
        output = f"[outputs.till]\nwebhook = '{receiver.url}'"
        (config := site.folder / "agent.toml").write_text(camera_table("door", shop.url, output))
        shop.agent.start("--config", config)
        shop.deploy("1")
        site.stop()
        for _ in range(100):
            status[0] = chance.choice([204, 503])
            shop.await_frames(1)
            time.sleep(chance.uniform(0, 3))
            seen |= {it["id"]: it for it in shop.get("/v1/events").json()}
            time.sleep(chance.uniform(0, 0.1))
            shop.agent.kill()
            shop.agent.start("--config", config)
        status[0] = 204
        stored = shop.get("/v1/events").json()
        eventually(lambda: receiver.taken and receiver.taken[-1]["id"] >= stored[-1]["id"])
    assert stored[: len(seen)] == list(seen.values())
    assert list({it["id"]: it for it in receiver.taken}.values())[: len(stored)] == stored
    counted = Counter(
        ((it["time"] - start) // period, it["type"])
        for it in stored
        if it["type"] in ("entered", "crossed")
    )
    assert (max(counted.values()), len(counted) > 20) == (1, True)
    assert max(Counter((it["track"], it["type"]) for it in stored).values()) == 1


@pytest.mark.slow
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
    with pytest.raises(InputError, match="is the video itself"):
        watch(command[1], clip, config, out=clip)
    config.write_text(config.read_text() + "\nlines.exit.points = [[0, 0], [1, 1]]")
    with pytest.raises(InputError, match="gives no boxes"):
        watch(command[1], clip, config)


@pytest.mark.slow
def test_under_tiles_a_small_thing_that_passes_in_half_a_second_is_no_stillness(tmp_path):
    with av.open(clip := tmp_path / "clip.mkv", "w") as file:
        stream = file.add_stream("libx264", 20, {"qp": "0"}, width=3072, height=64)
        for number in range(20):
            pixels, x = np.full((64, 3072, 3), 120, np.uint8), 1505 + 3 * number
            pixels[28:38, x : x + 10] = (170, 90, 90) if 4 <= number < 18 else 120
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        file.mux(stream.encode(None))
    (config := tmp_path / "agent.toml").write_text(
        "[cameras.belt]\nsource = '/dev/video0'\nmodel = 'test'\n"
        "lines.end.points = [[0.5, 0], [0.5, 1]]"
    )
    result = watch(build_chain(tmp_path, "1", {"kind": "tile"}), clip, config)
    assert [it["type"] for it in result["events"]] == ["crossed"]
    assert result["inferred"] < result["frames"]


def test_watch_reads_joined_recordings_to_their_end(tmp_path):
    with av.open(clip := tmp_path / "clip.ts", "w") as file:
        stream = file.add_stream("libx264", 10, width=160, height=120)
        for frame in (*map(video_frame, np.linspace(0.1, 0.93, 40)), None):
            file.mux(stream.encode(frame))
    clip.write_bytes(clip.read_bytes() * 2)
    (config := tmp_path / "agent.toml").write_text(camera_table("door", clip))
    events = watch(people_release(tmp_path, "1"), clip, config, fps=5)["events"]
    assert [it["time"] for it in events if it["type"] == "crossed"] == [3.4, 7.4]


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
