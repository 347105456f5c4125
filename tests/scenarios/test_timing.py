"""Devices time a release's artifacts, and the server gives the winner to the rest."""

import zipfile

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from edgefleet_agent.update.fetcher import Fetcher
from edgefleet_agent.update.prover import Prover
from edgefleet_ota.formats import digest_of_file
from edgefleet_targets.profiles import RESERVE, find_target
from tests.support.browser import barriers
from tests.support.fake_hardware import FakeHardware
from tests.support.processes import OPERATOR, Traffic, call
from tests.support.releases import BLACK, MODEL, picture
from tests.support.waiting import eventually
from tests.support.workers import ThreadWorker

LARGER = {"ballast": 50_000}


class Clocked(ThreadWorker):
    """Reports the time that its profile gives, however busy this machine is."""

    def __init__(self, load, *more):
        times = find_target(load.target).options["reported_ms"]
        self.ms = times.get(str(load.threads), times["any"])
        super().__init__(load, *more)

    def ask(self, *given):
        answer, body = super().ask(*given)
        return replace(answer, prepare_ms=0, model_ms=self.ms), body


@pytest.fixture
def fake(tmp_path, monkeypatch):
    monkeypatch.setattr("edgefleet_agent.decisions.timing.MOST_PAIRS", 15)
    monkeypatch.setattr("edgefleet_agent.update.timer.REST", 1)
    monkeypatch.setattr("edgefleet_server.domain.fastest.BUSY", 1)  # Other tests run meanwhile.
    fake = FakeHardware(tmp_path, monkeypatch)
    fake.target("small", 20, "options.reported_ms.any = 25")
    fake.target(RESERVE, -1, "options.reported_ms.any = 2")
    return fake


def add(site, fake, name="one", **settings):
    return site.add(name, probe=fake.probe, launch=Clocked, **settings)


def on(agent):
    active = agent.dispatcher.active
    return active and (active.installed.version, active.installed.target)


def switches(site, name):
    events = reversed(site.client.device(name)["events"])
    return [it["message"].split()[1] for it in events if it["code"] == "switched"]


def timed(site, version="1"):
    kinds = site.client.timings(f"{MODEL}:{version}")
    return [it for kind in kinds for it in kind["devices"] if it["state"] != "timing"]


def test_the_first_device_times_and_the_rest_download_only_the_winner(site, fake, tmp_path):
    first, second, third = (add(site, fake, name) for name in "abc")
    metered = add(site, fake, "metered", metered=True)
    site.client.publish(folder := fake.release("1", "small", **LARGER))
    assert [it["target"] for it in site.client.release(f"{MODEL}:1")["artifacts"]] == ["small"]
    for name in ("b", "c", "metered"):  # So that `a` goes first.
        site.client.pin_device(name, MODEL)
    rollout = site.start_rollout("1", waves=["1", "100%"], soak_seconds=3600)
    first.await_version("1")
    with Traffic(first.serves, threads=1) as traffic:
        (report,) = eventually(lambda: timed(site))
    assert traffic.failures == []
    assert [it["target"] for it in report["figures"]] == [RESERVE, "small"]
    assert on(first) == ("1", "small")  # The gates are judging that one.

    for name in ("b", "c", "metered"):
        site.client.unpin_device(name, MODEL)
    while site.client.rollout(rollout["id"])["state"] == "running":
        site.client.steer_rollout(rollout["id"], "promote")
    eventually(lambda: {on(it) for it in (first, second, third)} == {("1", RESERVE)})
    eventually(
        lambda: [switches(site, it) for it in "abc"] == [["small", RESERVE], *[[RESERVE]] * 2]
    )
    metered.await_version("1")
    assert on(metered) == ("1", "small")
    eventually(lambda: site.client.timings(f"{MODEL}:1")[0]["settled"])
    assert len(timed(site)) == 2
    assert "metered" not in [it["device"] for it in timed(site)]
    assert site.client.device("c")["timings"][f"{MODEL}:1"]["target"] == RESERVE
    assert site.alerts() == []

    site.client.export(f"{MODEL}:1", tmp_path / "bundle", unencrypted=True)
    held = " ".join(zipfile.ZipFile(tmp_path / "bundle").namelist())
    assert digest_of_file(folder / "small/model.onnx") in held
    assert digest_of_file(folder / ".reserve" / RESERVE / "model.onnx") not in held

    # The next release begins with this one's winner. `a` had not finished its trial of that.
    site.client.publish(fake.release("2", "small", **LARGER))
    later = site.roll_out("2")
    assert [on(first), on(metered)] == [("2", RESERVE), ("2", "small")]
    site.steer(later, "rollback")
    assert [on(first), on(second), on(metered)] == [("1", "small"), ("1", RESERVE), ("1", "small")]


@pytest.mark.slow
def test_the_fastest_count_of_threads_is_used_unless_the_user_sets_one(site, fake, monkeypatch):
    monkeypatch.setattr("edgefleet_agent.decisions.timing.thread_counts", lambda *_: [0, 1])
    fake.target("small", 20, "options.reported_ms = { any = 25, 1 = 2 }")
    agent = add(site, fake, threads=0)
    site.deploy("1", targets=("small",))
    eventually(lambda: agent.dispatcher.active.threads == 1)
    site.stop()
    agent.restart(probe=fake.probe, launch=Clocked, threads=0).await_version("1")
    assert agent.dispatcher.active.threads == 1
    agent.restart(probe=fake.probe, launch=Clocked, threads=2).await_version("1")
    assert agent.dispatcher.active.threads == 2


@pytest.mark.slow
def test_an_artifact_that_fails_its_known_answers_is_not_timed(site, fake):
    agent = add(site, fake)
    site.client.publish(fake.release("1", "small", fault="swapped"))
    site.roll_out("1")
    (report,) = eventually(lambda: timed(site))
    assert [it["target"] for it in report["figures"]] == ["small"]
    assert "known" in report["problems"][RESERVE]
    eventually(lambda: len(list((agent.folder / "models" / MODEL).iterdir())) == 1)
    assert (on(agent), site.alerts()) == (("1", "small"), [])


def test_a_winner_that_fails_its_trial_gives_way_and_the_release_stays(site, fake):
    agent = add(site, fake)
    site.client.publish(fake.release("1", "small", fault="nan"))
    rollout = site.roll_out("1")
    eventually(lambda: on(agent) == ("1", RESERVE))
    assert [agent.ask(BLACK)[0] for _ in range(3)] == ["1"] * 3  # The other one answers these.
    eventually(lambda: on(agent) == ("1", "small"))
    eventually(lambda: site.alerts() == ["fallback"])
    assert f"{RESERVE} failed its trial" in agent.status.fallback
    assert site.member(rollout)["state"] == "updated"
    assert (agent.status.failure, agent.status.previous) == (None, None)
    eventually(lambda: "has failed" in site.client.timings(f"{MODEL}:1")[0]["verdict"])


@pytest.mark.slow
def test_a_device_with_no_room_for_the_winner_keeps_the_release(site, fake, monkeypatch):
    agent = add(site, fake)
    site.client.publish(fake.release("1", "small", **LARGER))
    rollout = site.start_rollout("1", soak_seconds=3600)
    eventually(lambda: timed(site))
    worker = agent.dispatcher.active
    monkeypatch.setattr(Prover, "free_memory", lambda _: 0)
    site.steer(rollout, "promote")
    eventually(lambda: site.alerts() == ["fallback"])
    assert "MB of memory" in agent.status.fallback
    assert (agent.dispatcher.active, agent.status.failure) == (worker, None)
    assert site.member(rollout)["state"] == "updated"


@pytest.mark.slow
def test_requests_that_a_timing_slows_do_not_count_against_the_release(site, fake):
    waits = []

    def launch(load, *more):
        if load.target == RESERVE:  # It is being loaded to be timed.
            before = agent.dispatcher.health()
            agent.serves()
            after = agent.dispatcher.health()
            waits.append((after.requests - before.requests, after.latency - before.latency))
        return Clocked(load, *more)

    agent = site.add(probe=fake.probe, launch=launch)
    site.client.publish(fake.release("1", "small", **LARGER))
    site.start_rollout("1", soak_seconds=3600)
    eventually(lambda: timed(site))
    assert waits == [(1, {})]
    eventually(lambda: agent.serves() and agent.dispatcher.health().latency)


@pytest.mark.slow
def test_threads_that_break_a_latency_limit_are_given_up_and_the_release_stays(
    site, fake, monkeypatch
):
    monkeypatch.setattr("edgefleet_agent.decisions.timing.thread_counts", lambda *_: [0, 1])
    fake.target("small", 20, "options.reported_ms = { any = 25, 1 = 2 }")
    agent = add(site, fake, threads=0)
    site.deploy("1", limits={"latency_ms": 500}, targets=("small",))
    eventually(lambda: agent.dispatcher.active.threads == 1)
    agent.dispatcher.active.worker.ms = 900
    eventually(lambda: agent.serves() and agent.dispatcher.active.threads == 0)
    assert agent.status.failure is None


@pytest.mark.slow
def test_a_device_that_goes_down_in_each_timing_gives_up_and_serves(site, fake, agent_process):
    fake.target("small", 20, "options.ms.any = 50")
    fake.target(RESERVE, -1, "options.ms.any = 140")
    agent = agent_process.start()
    site.await_online("one")
    site.client.publish(fake.release("1", "small", **LARGER))
    site.roll_out("1")
    for _ in range(2):
        eventually(lambda: len(agent.workers()) == 2)
        agent.kill_family()
        agent.start()
    (report,) = eventually(lambda: timed(site))
    assert (report["state"], agent.serves()) == ("failed", "1")
    assert "went down" in report["problems"]["small"]


@pytest.mark.slow
def test_a_timing_that_brings_down_the_worker_that_serves_is_given_up(site, fake):
    loads = []

    def launch(load, *more):
        if load.target == RESERVE:  # As if both did not fit in a graphics card's memory.
            loads.append(serving := agent.dispatcher.active)
            serving.worker.stop()
            eventually(lambda: agent.dispatcher.active not in (serving, None))
        return Clocked(load, *more)

    agent = site.add(probe=fake.probe, launch=launch)
    site.client.publish(fake.release("1", "small", **LARGER))
    site.roll_out("1")
    (report,) = eventually(lambda: timed(site))
    assert (report["state"], len(loads), agent.serves()) == ("failed", 2, "1")
    assert agent.status.failure is None


@pytest.mark.slow
def test_a_link_that_becomes_metered_stops_the_download_for_a_timing(site, fake, monkeypatch):
    fetch = Fetcher.fetch

    def fetch_once_metered(self, installed):
        if installed.target == RESERVE:
            change = site.client.set_settings({"metered": True})["change"]
            site.client.wait_for_settings(change["id"])
        fetch(self, installed)

    monkeypatch.setattr(Fetcher, "fetch", fetch_once_metered)
    add(site, fake)
    site.client.publish(fake.release("1", "small", **LARGER))
    site.roll_out("1")
    (report,) = eventually(lambda: timed(site))
    assert report["problems"] == {RESERVE: "Its link is metered."}


@pytest.mark.slow
def test_a_winner_that_answers_the_sites_inputs_otherwise_does_not_serve(site, fake):
    agent = add(site, fake)
    site.client.publish(fake.release("1", "small", fault="needs light"))
    rollout = site.start_rollout("1", soak_seconds=3600)
    agent.await_version("1")
    for level in range(30, 62):
        assert agent.ask(picture((0, level, 0))) == ("1", "green")
    eventually(lambda: timed(site))
    site.steer(rollout, "promote")
    assert "agreement" in eventually(lambda: agent.status.fallback)
    assert (on(agent), agent.status.failure) == (("1", "small"), None)
    assert site.member(rollout)["state"] == "updated"


@pytest.mark.slow
def test_the_pages_and_the_commands_show_the_figures(site, fake, page):
    agent = add(site, fake)
    site.client.publish(fake.release("1", "small", **LARGER))
    site.roll_out("1")
    eventually(lambda: on(agent) == ("1", RESERVE))
    verdict = "times as fast as small, the first by rank"
    for path in (f"/releases/{MODEL}/1", "/devices/one"):
        page.goto(path)
        expect(page.locator(".timing")).to_contain_text(verdict)
        expect(page.locator(".timing tr", has_text="chosen")).to_contain_text(RESERVE)
        assert barriers(page) == []
    login = {"EDGEFLEET_URL": site.client.url, "EDGEFLEET_TOKEN": site.token}
    for command in (("release", "show", f"{MODEL}:1"), ("device", "show", "one")):
        shown = " ".join(call(OPERATOR, *command, env=login).stdout.split())
        assert verdict in shown
        assert "Measured on each device" in shown
