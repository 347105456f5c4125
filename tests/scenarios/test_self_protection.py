"""What a device does by itself when a release, a worker or an accelerator goes wrong."""

import os
import signal
import threading
from pathlib import Path

import msgspec
import pytest

from edgefleet_agent.serving.wire import Answer
from edgefleet_agent.serving.worker import ProcessWorker
from edgefleet_common.errors import InputError, UnavailableError
from edgefleet_targets.profiles import find_target
from tests.support import releases
from tests.support.marks import slow
from tests.support.releases import BLACK, MODEL
from tests.support.waiting import eventually


def _signal_worker(agent, number):
    worker = eventually(
        lambda: (it := agent.dispatcher.active) and not it.worker.death() and it.worker
    )
    os.kill(worker._process.pid, number)
    return worker


@pytest.fixture
def on_trial(site):
    """Offline, with 2 on trial and 1 behind it."""

    def start(limits=None, **options):
        agent = site.add()
        site.deploy("1")
        site.deploy("2", limits, **options)
        site.stop()
        return agent

    return start


def test_errors_roll_back_and_the_old_release_answers_for_them(on_trial):
    agent = on_trial(fault="nan")
    assert agent.serves() == "2"
    assert [agent.ask(BLACK)[0] for _ in range(3)] == ["1"] * 3
    agent.await_version("1")
    assert agent.status.failure.code == "errors"
    assert agent.restart().serves() == "1"


@pytest.mark.slow
def test_bad_input_never_counts_against_a_release(on_trial):
    agent = on_trial()
    for _ in range(30):
        with pytest.raises(InputError):
            agent.ask(b"not a picture")
    agent.device.model(MODEL).supervisor.run_once()
    assert agent.serves() == "2"


def test_crashes_roll_back_without_a_failed_request(on_trial):
    agent = on_trial()
    for _ in range(3):
        eventually(_signal_worker(agent, signal.SIGSEGV).death)
        assert agent.serves() in ("1", "2")
    agent.await_version("1")
    assert agent.status.failure.code == "crashed"


@pytest.mark.slow
def test_hangs_roll_back_without_a_failed_request(on_trial):
    agent = on_trial({"request_seconds": 0.5})
    for _ in range(3):
        _signal_worker(agent, signal.SIGSTOP)
        assert agent.serves() in ("1", "2")
    agent.await_version("1")
    assert "no answer within" in agent.status.failure.message


@pytest.mark.slow
def test_one_crash_costs_one_worker(on_trial):
    agent = on_trial()
    dead = _signal_worker(agent, signal.SIGKILL)
    eventually(lambda: agent.dispatcher.active.worker is not dead)
    assert agent.serves() == "2"


@pytest.mark.slow
def test_latency_past_the_limit_rolls_back(on_trial, monkeypatch):
    agent = on_trial({"latency_ms": 5000})
    worker = agent.dispatcher.active.worker
    real = worker.ask
    monkeypatch.setattr(worker, "ask", lambda *asked: (Answer(0, 6000), real(*asked)[1]))
    for _ in range(25):
        agent.serves()
    agent.await_version("1")
    assert agent.status.failure.code == "too_slow"


@pytest.mark.slow
def test_a_leak_past_the_devices_memory_rolls_back(on_trial, monkeypatch):
    agent = on_trial()
    monkeypatch.setattr(agent.dispatcher.active.worker, "memory_bytes", lambda: 2**50)
    agent.await_version("1")
    assert agent.status.failure.code == "too_much_memory"


@pytest.mark.slow
def test_a_good_trial_ends_well_with_the_server_away(on_trial):
    agent = on_trial({"trial_seconds": 1, "trial_requests": 5})
    agent.restart()
    eventually(lambda: agent.serves() == "2" and agent.status.phase == "steady")
    assert (agent.status.failure, agent.status.previous) == (None, "1")


@pytest.mark.parametrize(
    ("limits", "reason"),
    [
        ({"latency_ms": 1e-4}, "the limit is 0.0001 ms"),
        slow({"memory_bytes": 10**6}, "MB of memory"),
        slow({"load_seconds": 0.001}, "did not load within"),
    ],
)
@pytest.mark.slow
def test_a_candidate_past_its_limits_never_serves(site, limits, reason):
    agent = site.add()
    site.deploy("1")
    site.publish("2")
    assert reason in site.roll_out("2", limits=limits)["devices"][0]["reason"]
    assert agent.serves() == "1"


@pytest.mark.slow
def test_a_newer_assignment_overtakes_a_stuck_engine_build(site):
    stuck = threading.Event()

    def launch(load, seconds, check):
        while '"version": "2"' in Path(load.release, "cpu/manifest.json").read_text():
            stuck.set()
            check()
        return ProcessWorker(load, seconds, check)

    agent = site.add(launch=launch)
    site.deploy("1")
    site.publish("2")
    slow = site.start_rollout("2")
    eventually(stuck.is_set)
    assert agent.serves() == "1"
    site.deploy("3")
    assert site.member(slow)["state"] == "superseded"


@pytest.mark.slow
def test_an_accelerator_that_fails_later_gives_way_to_the_cpu_and_says_so(site, monkeypatch):
    board = msgspec.structs.replace(find_target("cpu"), name="board", processor="npu", rank=9)
    monkeypatch.setattr(releases, "find_target", lambda name: board)
    monkeypatch.setattr("edgefleet_server.devices.placement.why_unsuitable", lambda *_: None)
    working = threading.Event()

    def launch(load, seconds, check):
        if not load.on_cpu and not working.is_set():
            raise UnavailableError("The driver is gone.")
        return ProcessWorker(msgspec.structs.replace(load, on_cpu=True), seconds, check)

    working.set()
    agent = site.add(launch=launch)
    site.deploy("1", targets=("board",))
    assert agent.status.fallback is None

    working.clear()
    assert agent.restart(launch=launch).serves() == "1"
    eventually(lambda: "fallback" in site.alerts())
    assert "The driver is gone" in site.client.device("one")["models"][MODEL]["fallback"]

    working.set()
    assert agent.restart(launch=launch).serves() == "1"
    assert agent.status.fallback is None


@pytest.mark.slow
def test_when_a_runtime_breaks_later_another_artifact_is_fetched(site):
    broken = set()

    def launch(load, seconds, check):
        if load.target in broken:
            raise UnavailableError("The runtime was removed.")
        return ProcessWorker(load, seconds, check)

    agent = site.add(stand_in="jetson", launch=launch)
    site.deploy("1", targets=("cpu", "jetson"))
    broken.add("jetson")
    agent.restart(launch=launch).await_version("1")
    assert agent.status.serving.target == "cpu"
    assert "The runtime was removed" in agent.status.fallback
