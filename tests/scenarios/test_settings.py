"""Settings on real agents: under traffic, with cameras and proxies that they break."""

import functools
import json
import threading
import zipfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import av
import pytest
from typer.testing import CliRunner

from edgefleet.cli import settings as cli
from edgefleet_agent.cameras import feeds
from edgefleet_agent.cameras.reader_main import frames
from edgefleet_agent.serving.wire import Answer, File, OpenCamera
from edgefleet_agent.update.spares import SpareWorkers
from edgefleet_ota.settings.values import CONFINING_OPTIONS
from edgefleet_server.device_settings import waves
from tests.support.engines import free_ports
from tests.support.processes import OPERATOR, AgentProcess, Traffic, call
from tests.support.proxy import Proxy
from tests.support.releases import MODEL, picture
from tests.support.rtsp import FPS, Camera, frame_of
from tests.support.waiting import eventually
from tests.support.workers import ThreadWorker

ORANGE = picture((255, 245, 0))  # About 0.69 red, and 0.31 green.


def _set(site, values, **scope):
    made = site.client.set_settings(values, **scope)
    return site.client.wait_for_settings(made["change"]["id"], timeout_seconds=90)


def test_thresholds_and_threads_change_under_traffic_and_no_request_fails(site, agent_process):
    agent, env = (
        agent_process.start(),
        {"EDGEFLEET_URL": site.client.url, "EDGEFLEET_TOKEN": site.token},
    )
    site.deploy("1")

    def labels(**query):
        return [it["label"] for it in agent.post(ORANGE, params=query).json()["predictions"]]

    (worker,) = agent.workers()
    with Traffic(agent.serves) as traffic:
        pairs = (f"models.{MODEL}.score_threshold=0.5", "threads=2", "heartbeat=1s")
        assert (
            "Devices: 1 applied"
            in call(OPERATOR, "settings", "set", *pairs, "--wait", env=env).stdout
        )
        assert (labels(), labels(score_threshold=0.2), labels(score_threshold=0.9)) == (
            ["red"],
            ["red", "green"],
            [],
        )
        assert agent.workers()[-1].pid != worker.pid
        _set(site, {f"models.{MODEL}.class_thresholds.green": 0.1})
        assert (labels(), labels(top_k=1), labels(score_threshold=0.5)) == (
            ["red", "green"],
            ["red"],
            ["red"],
        )
    assert traffic.failures == []
    assert agent.post(params={"threshold": 0.5}).status_code == 400


@pytest.mark.slow
def test_known_answers_shadows_and_signals_go_by_the_releases_own_thresholds(site):
    agent = site.add(launch=ThreadWorker)
    site.deploy("1")
    _set(site, {f"models.{MODEL}.score_threshold": 0.9})
    site.publish("2")
    rollout = site.start_rollout("2", min_samples=3, min_agreement=0.99)
    with Traffic(lambda: len(agent.predictions(ORANGE)), threads=1) as traffic:
        agent.await_version("2")
    assert (set(traffic.answers), site.member(rollout)["state"] != "failed") == ({0}, True)
    assert agent.status.agreement.mean == 1
    assert agent.dispatcher.ask(File(), ORANGE).answer.signals.best[0] == 0


@pytest.mark.slow
def test_a_wrong_address_breaks_one_camera_for_a_moment_and_goes_no_further(site, monkeypatch):
    monkeypatch.setattr(feeds, "TRIAL_SECONDS", 0)
    agents = [site.add(name, launch=ThreadWorker) for name in ("a", "b")]
    site.deploy("1")

    def frames(agent):
        return agent.device.cameras.feeds["door"].describe()["frames"]

    with Camera((220, 20, 20)) as camera:
        door = {"source": camera.url, "model": MODEL, "max_fps": 5}
        _set(site, {f"cameras.door.{key}": it for key, it in door.items()})
        eventually(lambda: all("door" in it.device.cameras.feeds and frames(it) for it in agents))
        change = _set(site, {"cameras.door.source": f"rtsp://127.0.0.1:{free_ports(1)[0]}/"})
        assert change["state"] == "rolled-back"
        assert (
            "failed on 1 of 1 devices. On a: cameras.door: The camera stopped" in change["reason"]
        )
        assert [it.device.settings.state.serial[1] for it in agents] == [3, 1]
        before = frames(agents[0])
        eventually(lambda: frames(agents[0]) > before and site.alerts() == ["settings_halted"])

        opened = len(camera.links)
        assert _set(site, {"cameras.door.top_k": 1})["counts"] == {"applied": 2}
        assert len(camera.links) == opened
        agents[0].device.cameras.feeds["door"].subscribers |= {(results := []).append}
        assert len(json.loads(eventually(lambda: results)[0])["predictions"]) == 1
        site.client.wait_for_settings(site.client.unset_settings(["cameras.door"])["change"]["id"])
        eventually(lambda: not any(it.device.cameras.feeds for it in agents))


@pytest.mark.slow
def test_a_failing_change_is_not_hidden_by_a_rollback_or_by_asking_again(site, monkeypatch):
    monkeypatch.setattr(feeds, "TRIAL_SECONDS", 8)
    agent, client = site.add(launch=ThreadWorker), site.client
    site.deploy("1")
    with Camera((220, 20, 20)) as camera:
        _set(site, {"cameras.door.source": camera.url, "cameras.door.model": MODEL})
        eventually(lambda: (it := agent.device.cameras.feeds.get("door")) and it.setup.has_answered)
        other = _set(site, {f"models.{MODEL}.top_k": 1})
        dead = f"rtsp://127.0.0.1:{free_ports(1)[0]}/"
        made = client.set_settings({"cameras.door.source": dead})["change"]
        eventually(lambda: client.device_settings("one")["state"] == "trial")
        again = client.set_settings({"cameras.door.source": dead})
        client.roll_back_settings(other["id"])
        change = client.wait_for_settings(made["id"], timeout_seconds=90)
        assert (change["state"], again["under_way"]) == ("rolled-back", made["id"])
        assert agent.device.settings.state.values["cameras.door.source"] == camera.url


@pytest.mark.slow
def test_threads_change_while_a_release_is_shadowed(site):
    agent = site.add(launch=ThreadWorker)
    site.deploy("1")
    site.publish("2")
    site.start_rollout("2", min_samples=3, min_agreement=0.99)
    eventually(lambda: agent.status.phase == "shadowing")
    assert _set(site, {"threads": 2})["counts"] == {"applied": 1}


@pytest.mark.slow
def test_waiting_fails_for_a_change_or_rollback_that_leaves_a_device_on_trial(site, monkeypatch):
    site.add(launch=ThreadWorker)
    site.deploy("1")
    env = {"EDGEFLEET_URL": site.client.url, "EDGEFLEET_TOKEN": site.token}

    def wait_for(*words):
        done = CliRunner().invoke(cli.app, [*words, "--wait", "--yes"], env=env)
        return done.exit_code, done.stdout.rpartition(": ")[2].strip()

    assert wait_for("set", "threads=2") == (0, "1 applied.")
    monkeypatch.setattr(SpareWorkers, "_follow_threads", lambda _: None)  # The load never ends.
    monkeypatch.setattr(waves, "_is_late", lambda *about: "trial" in waves.counts(*about))
    assert wait_for("rollback") == wait_for("set", "threads=3") == (1, "1 trial.")


@pytest.mark.slow
@pytest.mark.parametrize("always", [False, True])
def test_threads_that_slow_a_release_on_trial_go_back_before_it_does(site, always):
    class SlowWorker(ThreadWorker):
        def __init__(self, load, *more):
            self._is_slow = load.threads == 2 or (always and "threads" in has_changed)
            super().__init__(load, *more)

        def ask(self, *asked):
            answer, body = super().ask(*asked)
            return Answer(0, 6000) if self._is_slow else answer, body

    has_changed = set()
    agent = site.add(launch=SlowWorker)
    site.deploy("1")
    site.deploy("2", {"latency_ms": 5000})
    has_changed.add("threads")
    assert _set(site, {"threads": 2})["counts"] == {"applied": 1}
    agent.restart(launch=SlowWorker)
    with Traffic(agent.serves) as traffic:
        eventually(lambda: agent.status.failure or site.client.device_settings("one")["problems"])
        eventually(lambda: agent.status.failure or agent.dispatcher.active.threads == 1)
        eventually(lambda: agent.status.failure or agent.dispatcher.health().requests > 25)
    agent.device.model(MODEL).supervisor.run_once()
    assert (agent.serves(), traffic.failures) == ("1" if always else "2", [])
    assert f"make {MODEL}:2 too slow" in site.client.device_settings("one")["problems"]["threads"]


def test_what_a_device_reports_shows_no_secret_wherever_it_stands(site, monkeypatch, tmp_path):
    monkeypatch.setattr(feeds, "TRIAL_SECONDS", 0)
    site.add(launch=ThreadWorker)
    site.deploy("1")
    dead = f"127.0.0.1:{free_ports(1)[0]}"
    with Camera((220, 20, 20)) as camera:
        given = {"secrets.word": "sesame", "secrets.url": f"mqtt://sesame:x@{dead}"}
        given |= {"outputs.till.webhook": f"http://{dead}/{{secrets.word}}"}
        given |= {"outputs.hub.mqtt": "{secrets.url}", "cameras.door.model": MODEL}
        _set(site, given | {"cameras.door.source": f"{camera.url}/{{secrets.word}}"})
        eventually(lambda: site.agents[0].device.cameras.feeds["door"].setup.has_answered)
        monkeypatch.setattr(waves, "TOLERATED", 1)
        assert _set(site, {"cameras.door.source": f"rtsp://{dead}/"})["counts"] == {"failed": 1}
    site.client.diagnose_device("one", tmp_path / "one.zip")
    with zipfile.ZipFile(tmp_path / "one.zip") as archive:
        seen = {"diagnosis": archive.read("settings.json"), "database": site.stored_text()}
    seen["settings"] = shown = site.client.device_settings("one")
    assert shown["values"]["cameras.door.source"]["source"] == "an earlier change"
    assert [place for place, it in seen.items() if "sesame" in str(it)] == []


@pytest.mark.slow
def test_a_device_behind_the_servers_proxy_can_still_say_that_it_has_retired(site, daemons):
    ports = [site.server.settings.mqtt_port]
    with Proxy(ports, "me:old") as old, Proxy(ports, "me:new") as new:
        daemons(AgentProcess(site.enrol("one").folder, {"EDGEFLEET_AGENT_PROXY": old.url})).start()
        site.await_online("one")
        assert _set(site, {"proxy": new.url})["counts"] == {"applied": 1}
        old.ports = []
        site.client.retire_device("one")
        eventually(lambda: site.client.device("one")["revoked"])
        assert site.client.device("one")["wiped"]


def test_a_device_leaves_a_proxy_that_cuts_it_off_and_keeps_one_that_works(site):
    agent = site.add()
    with Proxy([site.server.settings.mqtt_port], "me:hunter2") as proxy:
        change = _set(site, {"proxy": proxy.url.replace("hunter2", "wrong")})
        assert (change["state"], agent.device.settings.now.proxy) == ("rolled-back", None)
        assert "cut the device off" in change["reason"]
        assert _set(site, {"proxy": proxy.url})["counts"] == {"applied": 1}
        assert proxy.bytes > 0
        agent.stop()


def test_a_playlist_cannot_lead_a_camera_to_a_local_file(tmp_path):
    with av.open(clip := tmp_path / "private.ts", "w") as file:
        stream = file.add_stream("libx264", FPS, width=160, height=120)
        for frame in (*[frame_of((1, 2, 3))] * 5, None):
            file.mux(stream.encode(frame))
    for name, segment in (("own", clip.name), ("local", f"file:{clip}")):
        playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{segment}\n#EXT-X-ENDLIST\n"
        (tmp_path / f"{name}.m3u8").write_text(playlist)
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()

        def read(name, options):
            url = f"http://127.0.0.1:{server.server_port}/{name}.m3u8"
            return list(frames(OpenCamera(url, options), lambda: (0, 0)))

        assert read("own", CONFINING_OPTIONS)
        assert read("local", {"protocol_whitelist": "http,tcp,file"})
        with pytest.raises(av.FFmpegError):
            read("local", CONFINING_OPTIONS)
        server.shutdown()
