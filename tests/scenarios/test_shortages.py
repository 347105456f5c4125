"""A device that is short of memory or of open files for a while gives nothing up."""

import threading
from pathlib import Path

import pytest

from edgefleet_agent.serving import worker as workers
from edgefleet_agent.serving.call import NotServingError
from edgefleet_agent.serving.worker import (
    CrashedError,
    NoResourcesError,
    OutOfMemoryError,
    ProcessWorker,
)
from edgefleet_agent.shortage import shortage_behind
from edgefleet_common.errors import ModelError
from tests.support.processes import Traffic
from tests.support.releases import BLUE, GREEN, MODEL
from tests.support.shortages import no_more_files
from tests.support.waiting import eventually
from tests.support.workers import ThreadWorker

NO_TRIAL = {"trial_seconds": 0, "trial_requests": 0}


def _is_version(load, version):
    return f'"version": "{version}"' in Path(load.release, "cpu/manifest.json").read_text()


@pytest.mark.parametrize("error", [OutOfMemoryError, NoResourcesError, CrashedError])
@pytest.mark.slow
def test_a_release_that_cannot_be_loaded_for_a_while_is_kept(site, error):
    short = threading.Event()

    def launch(load, seconds, check):
        if short.is_set() and _is_version(load, "2"):
            raise error("There is no room.")
        return ThreadWorker(load, seconds, check)

    agent = site.add(launch=launch)
    site.deploy("1")
    site.deploy("2", NO_TRIAL)
    short.set()
    agent.dispatcher.active.worker.stop()
    eventually(lambda: agent.status.delay)
    assert agent.serves() == "1"
    short.clear()
    agent.await_version("2")
    assert (agent.status.failure, agent.status.previous) == (None, "1")


@pytest.mark.slow
def test_a_worker_that_cannot_even_start_only_delays_an_update(site, monkeypatch):
    agent = site.add()
    site.deploy("1")
    site.publish("2")
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONHOME", "/nowhere")
        rollout = site.start_rollout("2")
        assert eventually(lambda: agent.status.delay).code == "shortage"
    assert (site.wait(rollout)["state"], agent.serves()) == ("completed", "2")


def test_too_many_open_files_is_no_damage_and_keeps_no_lock(site):
    agent = site.add()
    site.deploy("1")
    site.stop()
    slots, running = agent.device.slots, agent.dispatcher.active
    with no_more_files():
        assert running.worker.memory_bytes() > 0
        with pytest.raises(OSError, match="Too many open files"):
            slots.is_whole(MODEL, running.installed)
    assert agent.serves() == "1"


def test_a_reply_that_could_not_be_read_never_goes_to_the_next_caller(site, monkeypatch):
    agent = site.add(launch=ThreadWorker)
    site.deploy("1")

    def once(link):
        monkeypatch.undo()
        raise MemoryError

    monkeypatch.setattr(workers, "receive", once)
    with pytest.raises(NotServingError, match="short of memory"):
        agent.ask(GREEN)
    assert (agent.ask(BLUE), agent.dispatcher.health().crashes) == (("1", "blue"), 0)


@pytest.mark.slow
def test_a_request_whose_worker_dies_when_no_other_can_load_is_told_to_try_again(site, monkeypatch):
    launches = iter([ThreadWorker])

    def launch(*load):
        if not (kind := next(launches, None)):
            raise OutOfMemoryError("There is no room.")
        return kind(*load)

    def die(link):
        raise EOFError

    agent = site.add(launch=launch)
    site.deploy("1")
    monkeypatch.setattr(workers, "receive", die)
    with pytest.raises(NotServingError, match="is not loaded"):
        agent.ask()


def test_a_runtime_says_in_words_that_memory_ran_out():
    error = ModelError("It could not be loaded.")
    assert shortage_behind(error) is None
    error.__cause__ = RuntimeError("Exception during initialization: std::bad_alloc")
    assert shortage_behind(error) == "too_much_memory"


def test_stop_then_start_restores_the_old_release_however_the_new_one_fails(site):
    loading = threading.Event()

    def launch(load, seconds, check):
        while _is_version(load, "4") and not loading.is_set():
            if agent.dispatcher.is_unloaded:
                loading.set()
                agent.device.stopping.wait()
            check()
        if _is_version(load, "3"):
            raise CrashedError("The worker died of signal 9.")
        return ProcessWorker(load, seconds, check)

    agent = site.add()
    site.deploy("1")
    budget = int(1.5 * agent.dispatcher.active.worker.memory_bytes())
    agent.restart(launch=launch, memory_budget=budget).serves()
    limits = {"stop_then_start": True}
    with Traffic(agent.serves, threads=1) as traffic:
        for version, fault in (("2", "swapped"), ("3", None)):
            site.publish(version, fault=fault)
            assert site.roll_out(version, limits=limits)["counts"] == {"failed": 1}
            assert agent.serves() == "1"
    assert (traffic.failures, set(traffic.answers)) == ([], {"1"})
    eventually(lambda: site.events().count("stopping_first") == 2)

    site.publish("4")
    site.start_rollout("4", limits=limits)
    eventually(loading.is_set)
    site.stop()
    assert agent.restart(memory_budget=budget).serves() == "1"
