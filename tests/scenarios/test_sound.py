"""Models of sound on a real agent: files as requests, and microphones and streams as cameras."""

import json
import threading
import time
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import av
import numpy as np
import pytest

from edgefleet.rehearsing import watch
from edgefleet_builder import build
from edgefleet_common.errors import InputError
from edgefleet_targets.sound.decoding import Sound, decode_sound, encode_wav
from tests.support import sounds
from tests.support.chains import skip_timing
from tests.support.mediamtx import RtspServer, find_mediamtx
from tests.support.processes import OPERATOR, Traffic, call_json
from tests.support.receivers import Receiver
from tests.support.sounds import pitch_project, tone, wav
from tests.support.waiting import eventually

RULE = "sounds.alarm = { classes = ['beep', 'whistle'], quiet = '1s' }"


@pytest.fixture
def release(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEFLEET_CACHE", str(tmp_path / "cache"))
    skip_timing(monkeypatch)

    def make(version="1", **changes):
        spec = pitch_project(tmp_path / "project", name="pitch", version=version, **changes)
        out = tmp_path / f"pitch-{version}"
        assert build(spec, ["cpu"], out).passed
        return out

    return make


def configure(folder, source, more=RULE):
    text = f"[cameras.yard]\nsource = {json.dumps(str(source))}\nmodel = 'pitch'\n{more}"
    text = f"heartbeat = '0.5s'\n{text}"
    (config := folder / "agent.toml").write_text(text)
    return config


def deploy(site, folder, version="1", model="pitch", **plan):
    site.await_online("one")
    site.client.publish(folder)
    assert site.roll_out(version, model=model, **plan)["state"] == "completed"


def get(agent, path):
    return agent.http.get(f"{agent.url}/v1/{path}").raise_for_status().json()


def kinds(agent):
    return [(it["type"], it["label"]) for it in get(agent, "events")]


def test_a_device_answers_files_and_raises_events_from_sound(site, agent_process, release):
    (site.folder / "yard.wav").write_bytes(wav(("quiet", 1.5), ("beep", 0.75)))
    with closing(Receiver()) as receiver:
        more = f"{RULE}\n[outputs.siren]\nwebhook = '{receiver.url}'"
        agent_process.start("--config", configure(site.folder, "yard.wav", more))
        deploy(site, folder := release())
        song = sounds.encoded([tone("whistle", 3, 44_100)] * 2, 44_100, "ipod")
        assert agent_process.post(song, "pitch").json()["predictions"][0]["label"] == "whistle"
        assert agent_process.post(b"\x89PNG", "pitch").status_code == 400
        assert agent_process.post(wav(("hum", 601), rate=1000), "pitch").status_code == 413
        eventually(lambda: len(receiver.taken) >= 2)
    assert kinds(agent_process)[:2] == [("heard", "beep"), ("ended", "beep")]
    state = get(agent_process, "cameras")["yard"]
    assert (state["problem"], state["decoder"]) == (None, "pcm_s16le, 8000 Hz, 1 channel")
    assert (
        agent_process.http.get(f"{agent_process.url}/v1/cameras/yard/snapshot").status_code == 400
    )
    eventually(lambda: any(it["kind"] == "heard" and it["count"] for it in site.client.counts()))
    assert [(it["listens"], it["rules"]) for it in site.client.cameras("one")] == [
        (True, {"alarm": "sound"})
    ]
    known = {it.read_bytes() for it in folder.glob("*/known/*")}
    kept = (it.read_bytes() for it in agent_process.folder.rglob("*") if it.is_file())
    assert not [it for it in kept if b"WAVEfmt" in it and it not in known]

    parts = ("quiet", 2), ("beep", 1), ("quiet", 0.6), ("whistle", 1), ("hum", 3), ("beep", 0.5)
    (file := site.folder / "day.wav").write_bytes(wav(*parts, ("quiet", 2), rate=16_000))
    events = watch(folder, file, site.folder / "agent.toml")
    assert [it["type"] for it in events["events"]] == ["heard", "ended"] * 2
    times = [it["time"] for it in events["events"]]
    assert times == pytest.approx([2.3, 4.7, 7.9, 8.2], abs=0.4)
    steady = configure(site.folder, "x", "sounds.alarm = { classes = ['beep'], debounce = '2s' }")
    assert watch(folder, file, steady)["events"] == []
    with pytest.raises(InputError, match="no class 'bep'"):
        watch(folder, file, configure(site.folder, "x", "sounds.alarm.classes = ['bep']"))
    with pytest.raises(InputError, match="listen = true"):
        watch(folder, file, configure(site.folder, "x", ""))


class Radio(ThreadingHTTPServer):
    """An endless WAV stream of `label`, or with none a broken one."""

    label = "quiet"

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            with suppress(OSError):
                self.wfile.write(wav(("quiet", 0))[:40] + b"\xff" * 4)
                while label := self.server.label:
                    self.wfile.write(wav((label, 0.25))[44:])
                    time.sleep(0.25)

    def __init__(self):
        super().__init__(("127.0.0.1", 0), self.Handler)
        threading.Thread(target=self.serve_forever, daemon=True).start()


@pytest.mark.slow
def test_a_stream_is_set_from_afar_comes_back_and_outlasts_an_update(site, agent_process, release):
    agent_process.start()
    deploy(site, release())
    with Radio() as radio:
        values = {"source": f"http://127.0.0.1:{radio.server_port}/", "model": "pitch"}
        values["sounds.alarm.classes"] = ["beep"]
        site.client.set_settings({f"cameras.yard.{k}": v for k, v in values.items()}, device="one")
        radio.label = "beep"
        eventually(lambda: kinds(agent_process) == [("heard", "beep")])
        radio.label = None
        eventually(lambda: "camera_lost" in site.alerts())
        radio.label = "beep"
        eventually(lambda: "camera_lost" not in site.alerts())
        agent_process.stop()
        agent_process.start()
        deploy(site, release("2", audio={"overlap": 0.8}), "2")
        eventually(lambda: get(agent_process, "cameras")["yard"]["fps"] > 8)
        assert kinds(agent_process) == [("heard", "beep")]  # It went on all the while.
        radio.label = "hum"
        eventually(lambda: kinds(agent_process) == [("heard", "beep"), ("ended", "beep")])
        radio.label = None
        radio.shutdown()


@pytest.mark.slow
def test_the_sound_of_an_rtsp_camera_is_heard(site, agent_process, release, require, tmp_path):
    with closing(RtspServer(require(find_mediamtx(), "MediaMTX"), tmp_path)) as server:
        agent_process.start("--config", configure(site.folder, server.url("yard")))
        deploy(site, release())
        with av.open(server.url("yard"), "w", "rtsp", {"rtsp_transport": "tcp"}) as out:
            stream = out.add_stream("pcm_alaw", 8000, layout="mono")

            def is_heard():
                frame = av.AudioFrame.from_ndarray(tone("whistle", 0.1)[None], "flt", "mono")
                frame.sample_rate = 8000
                out.mux(stream.encode(frame))
                return kinds(agent_process) == [("heard", "whistle")]

            eventually(is_heard)


@pytest.mark.slow
def test_a_long_clip_is_no_hang_and_holds_no_more_memory(site, agent_process, release):
    agent_process.start()
    deploy(site, release(audio={"overlap": 0.95}), limits={"request_seconds": 1})
    clip, (worker,) = wav(("hum", 200), ("beep", 400)), agent_process.workers()
    before, start = worker.memory_info().rss, time.monotonic()
    with Traffic(lambda: agent_process.post(wav(("hum", 1)), "pitch").status_code) as traffic:
        reply = agent_process.post(clip, "pitch").raise_for_status().json()
    assert time.monotonic() - start > 1, "The clip is too short to show anything."
    assert [round(it["score"], 1) for it in reply["predictions"][:2]] == [0.7, 0.3]
    assert (set(traffic.answers), agent_process.workers()) == ({200}, [worker])
    status = dict(
        it.split(":") for it in Path(f"/proc/{worker.pid}/status").read_text().splitlines()
    )
    assert int(status.get("VmHWM", status["VmRSS"]).split()[0]) * 1024 < before + 100e6


@pytest.mark.slow
def test_a_muted_microphone_is_told(site, release, monkeypatch, tmp_path):
    monkeypatch.setattr("edgefleet_agent.cameras.feed.MUTE_SECONDS", 1)
    (file := tmp_path / "muted.wav").write_bytes(encode_wav(Sound(np.zeros(8000, "f"), 8000)))
    given = {
        "cameras.yard.source": str(file),
        "cameras.yard.model": "pitch",
        "cameras.yard.listen": True,
    }
    site.add("one", heartbeat_seconds=0.2, given=given)
    deploy(site, release())
    eventually(lambda: "only silence" in str(site.client.cameras("one")))


@pytest.mark.slow
def test_a_device_without_the_decoder_is_passed_over(site, release, monkeypatch):
    site.add("able")
    monkeypatch.setattr("edgefleet_agent.hello.find_spec", lambda name: None)
    site.add("bare")
    site.client.publish(release())
    member = site.member(site.roll_out("1", model="pitch"), "bare")
    assert member["state"] == "skipped"
    assert "extra `audio`" in member["reason"]


@pytest.mark.slow
def test_yamnet_goes_from_its_file_to_a_device(site, agent_process, test_data, tmp_path, release):
    spec, speech = tmp_path / "yamnet.toml", test_data / "audio/speech.wav"
    drafted = call_json(OPERATOR, "init", test_data / "models/yamnet.tflite", "--out", spec)
    assert (drafted["task"], drafted["unset"]) == ("classification", [])
    assert build(spec, ["cpu"], tmp_path / "yamnet").passed
    config = configure(site.folder, speech, "sounds.talk.classes = ['Speech']")
    config.write_text(config.read_text().replace("'pitch'", "'yamnet'"))
    agent_process.start("--config", config)
    deploy(site, tmp_path / "yamnet", "1.0.0", "yamnet")
    samples = decode_sound(speech.read_bytes(), 44_100).samples
    late = np.concatenate([np.zeros(20 * 44_100, "f"), samples])
    for body in (speech.read_bytes(), sounds.encoded([late] * 2, 44_100, "mp3")):
        found = agent_process.post(body, "yamnet").json()["predictions"]
        assert {it["label"]: it["score"] for it in found}["Speech"] > 0.9
    eventually(lambda: ("heard", "Speech") in kinds(agent_process))

    watched = call_json(OPERATOR, "watch", tmp_path / "yamnet", speech, "--config", config)
    assert [it["type"] for it in watched["events"]] == ["heard"]

    spec.write_text(spec.read_text().replace("16000", "8000"))
    with pytest.raises(InputError, match="metadata says 16000"):
        build(spec, ["cpu"], tmp_path / "wrong")
