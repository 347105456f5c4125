import json

import av
import pytest
from msgspec.structs import replace

from edgefleet_agent.state.spool import Spool
from tests.support.callers import reported
from tests.support.releases import MODEL
from tests.support.rtsp import FPS, Camera, frame_of
from tests.support.waiting import eventually
from tests.support.workers import ThreadWorker

RED, GREEN, BLUE = (220, 20, 20), (20, 220, 20), (20, 20, 220)


def _start(site, agent, source, more="", limits=None):
    text = f"[cameras.door]\nsource = {json.dumps(source)}\nmodel = '{MODEL}'\n{more}"
    (site.folder / "agent.toml").write_text(text)
    agent.start("--config", site.folder / "agent.toml")
    site.deploy("1", limits)


def _results(agent):
    with agent.http.stream("GET", f"{agent.url}/v1/cameras/door/results") as reply:
        for line in reply.iter_lines():
            if line.startswith("data: "):
                yield json.loads(line.removeprefix("data: "))


def _label(result):
    return result["predictions"][0]["label"]


@pytest.mark.slow
def test_an_rtsp_camera_gives_its_newest_frame_and_comes_back_by_itself(site, agent_process):
    with Camera(RED) as camera:
        _start(site, agent_process, camera.url, "max_fps = 2")
        results = _results(agent_process)
        first = next(results)
        assert (_label(first), first["version"], first["width"]) == ("red", "1", 160)

        sent = camera.sent
        eventually(lambda: camera.sent > sent + 2 * FPS)
        camera.colour = GREEN
        green = next(it for it in results if _label(it) == "green")
        assert green["frame"] - first["frame"] < FPS  # It did not work through the frames between.

        camera.unplug()
        eventually(lambda: "camera_lost" in site.alerts())
        assert agent_process.serves() == "1"
        camera.colour, camera.plugged_in = BLUE, True
        assert any(_label(it) == "blue" for it in results)
    listed = agent_process.http.get(f"{agent_process.url}/v1/cameras").text
    assert "hunter2" not in agent_process.log + listed + str(site.client.device("one"))
    agent_process.stop()


def test_a_frame_on_which_the_model_hangs_holds_up_no_later_one(site, agent_process):
    with Camera(RED) as camera:
        _start(site, agent_process, camera.url, "max_fps = 2", {"request_seconds": 600})
        results, (worker,) = _results(agent_process), agent_process.workers()
        assert _label(next(results)) == "red"
        worker.suspend()  # As good as a hang, and for exactly one frame.
        camera.colour = GREEN
        assert any(_label(it) == "green" for it in results)
        worker.kill()
    eventually(lambda: reported(site)[MODEL, "abandoned"])


@pytest.mark.slow
def test_a_video_file_plays_round_and_round(site, agent_process):
    with av.open(site.folder / "clip.mp4", "w") as clip:
        stream = clip.add_stream("libx264", FPS, width=160, height=120)
        for frame in (*map(frame_of, [RED] * 10 + [BLUE] * 10), None):
            clip.mux(stream.encode(frame))
    _start(site, agent_process, "clip.mp4")
    results = _results(agent_process)
    for wanted in ("red", "blue", "red"):
        assert any(_label(it) == wanted for it in results)


@pytest.mark.slow
def test_each_cameras_faults_begin_and_end_by_name_even_across_a_restart(site, agent_process):
    def start(**cameras):
        tables = (
            f"[cameras.{name}]\nsource = {json.dumps(source)}\nmodel = '{model}'\n"
            for name, (source, model) in cameras.items()
        )
        (site.folder / "agent.toml").write_text("".join(tables))
        agent_process.start("--config", site.folder / "agent.toml")

    def told():
        records = Spool(agent_process.folder).oldest(10**6).records
        bodies = (json.loads(bytes(it.body)) for it in records)
        return sorted((it["camera"], it["code"]) for it in bodies if "camera" in it)

    agent_process.start()
    site.deploy("1")
    agent_process.stop()
    with Camera(RED) as camera:
        start(door=(camera.url, "colors"))
        typo = "Camera door asks for colors, which this device does not have. Did you mean colours?"
        eventually(lambda: typo in [it["message"] for it in site.client.device("one")["events"]])
        agent_process.stop()
        site.stop()  # From here on, the events stay in the spool.

        camera.unplug()
        start(door=(camera.url, MODEL), yard=("/dev/video987", MODEL))
        lost = [("door", "camera_has_model"), ("door", "camera_lost"), ("yard", "camera_lost")]
        eventually(lambda: set(told()) >= set(lost))
        camera.plugged_in = True
        eventually(lambda: ("door", "camera_back") in told())
        agent_process.stop()
    start()
    eventually(lambda: ("yard", "camera_back") in told())
    since = [it for it in told() if it[1] != "camera_without_model"]
    assert since == sorted([*lost, ("door", "camera_back"), ("yard", "camera_back")])


@pytest.mark.slow
def test_a_camera_that_is_not_there_says_why(site, agent_process):
    _start(site, agent_process, "/dev/video987")
    url = f"{agent_process.url}/v1/cameras"
    eventually(lambda: "No such file" in agent_process.http.get(url).json()["door"]["problem"])
    assert agent_process.serves() == "1"


@pytest.mark.slow
def test_a_camera_whose_model_takes_no_pictures_raises_an_alert(site):
    agent = site.add(launch=ThreadWorker)
    site.deploy("1")
    worker = agent.dispatcher.active.worker
    worker.loaded = replace(
        worker.loaded, contract=replace(worker.loaded.contract, input_kind="text")
    )
    site.client.set_settings({"cameras.door.source": "/dev/video99", "cameras.door.model": MODEL})
    (alert,) = eventually(
        lambda: [it for it in site.client.alerts() if it["code"] == "camera_without_model"]
    )
    assert "takes text" in alert["message"]
