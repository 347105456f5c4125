"""Workers that hang, answer wrongly or never load, in an agent that the test can look into."""

import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from edgefleet_agent.serving import pool, probe
from edgefleet_agent.serving.call import Call, NotServingError
from edgefleet_agent.serving.wire import File
from edgefleet_agent.serving.worker import HungError, ProcessWorker
from edgefleet_agent.update import prover
from edgefleet_targets.pipeline import Pipeline
from tests.support.callers import Callers
from tests.support.releases import BLACK
from tests.support.waiting import eventually
from tests.support.workers import ThreadWorker

NO_TRIAL = {"trial_seconds": 0, "trial_requests": 0}


@pytest.mark.slow
def test_a_hanging_input_costs_one_worker_and_is_never_asked_again(site):
    agent = site.add()
    site.deploy("1", {"request_seconds": 1}, fault="hangs")
    with pytest.raises(HungError):
        agent.ask(BLACK)
    assert (agent.serves(), agent.dispatcher.health().crashes) == ("1", 1)

    site.deploy("2")
    site.deploy("3", {"request_seconds": 1}, fault="hangs")
    assert agent.dispatcher.ask(File(), BLACK).installed.version == "2"
    assert BLACK not in [it.data for it in agent.dispatcher.recent.inputs()]


@pytest.mark.slow
def test_hangs_that_nobody_waits_for_make_way_for_a_new_worker(site, agent_process):
    agent, callers = agent_process.start(), Callers(agent_process)
    site.deploy("1", NO_TRIAL | {"request_seconds": 600}, fault="hangs")
    for _ in range(pool.MOST_RETIRED + 2):
        assert callers.ask(BLACK, patience=0.5)[0] == "abandoned"
        assert callers.ask()[0] == "answered"
    assert len(agent.workers()) <= pool.MOST_RETIRED + 1


def test_a_busy_worker_that_has_begun_to_answer_wrongly_is_replaced(site, monkeypatch):
    agent = site.add(launch=ThreadWorker)
    site.deploy("1")
    outputs, broken = Pipeline.outputs, []

    def decayed(pipeline, *given):
        broken.extend([] if broken else [pipeline])
        step = -1 if pipeline is broken[0] else 1
        return {name: it[:, ::step] for name, it in outputs(pipeline, *given).items()}

    monkeypatch.setattr(Pipeline, "outputs", decayed)
    monkeypatch.setattr(probe, "BUSY_SECONDS", 0)
    monkeypatch.setattr(probe, "BUSY_FACTOR", 0)
    assert agent.ask() == ("1", "blue")
    probe.probe_models(agent.device.dispatchers, agent.device.events, agent.device.stopping)
    assert agent.ask() == ("1", "red")
    eventually(lambda: "worker_broken" in site.events())


@pytest.mark.slow
def test_a_load_that_sticks_is_told_and_then_given_up_for_the_fallback(site, monkeypatch):
    stuck, limits = [], []

    def launch(load, seconds, check):
        if not stuck:
            return ProcessWorker(load, seconds, check)
        limits.append(seconds)
        eventually(lambda: check() or not stuck)
        raise HungError("It did not load.")

    agent = site.add(launch=launch)
    site.deploy("1")
    site.deploy("2", NO_TRIAL)
    eventually(lambda: len(agent.dispatcher.workers) == 1)
    monkeypatch.setattr(pool, "WAIT_FOR_A_WORKER_SECONDS", 0.2)
    stuck.append(True)
    agent.dispatcher.active.worker.stop()
    with pytest.raises(NotServingError):
        agent.ask()
    eventually(lambda: "fallback" in site.alerts())
    monkeypatch.undo()
    stuck.clear()
    assert prover.MIN_RELOAD_SECONDS <= limits[0] < prover.FIRST_RELOAD_SECONDS
    assert agent.serves() == "1"
    agent.await_version("2")


def test_callers_wait_for_as_long_as_the_answer_that_must_finish_first(monkeypatch):
    now = [time.monotonic()]
    monkeypatch.setattr(pool, "time", Mock(monotonic=lambda: now[0]))
    worker = Mock(death=lambda: None, loaded=Mock(lanes=1, usual_seconds=0))
    old, new = (Mock(worker=worker, is_generator=True) for _ in range(2))
    (workers := pool.WorkerPool("chat", lambda: None)).place(old)
    workers.take_next(Call())

    def update():
        with workers.unloaded():
            workers.place(new)

    with ThreadPoolExecutor() as threads:
        threads.submit(update)
        eventually(lambda: workers.is_unloaded)
        waiting = threads.submit(workers.take_next, Call())
        for _ in range(2):
            now[0] += 0.9 * pool.WAIT_FOR_A_WORKER_SECONDS
            workers.note_progress(old)
        time.sleep(3 * pool.POLL_SECONDS)
        workers.give_back(old, answered=True, cancelled=False)
    assert waiting.result() is new


@pytest.mark.slow
def test_a_standby_is_not_kept_past_the_memory_budget(site):
    agent = site.add()
    site.deploy("1")
    used = agent.dispatcher.active.worker.memory_bytes()
    installed, loader = agent.dispatcher.active.installed, agent.device.prover
    loader.memory_budget = used + prover.WORKER_BYTES + 10**6  # Enough by the estimate alone.
    with pytest.raises(prover.UnfitError, match="It uses"):
        loader.reload_beside(agent.dispatcher.name, installed, lambda: None)
