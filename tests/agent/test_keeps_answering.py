"""A real agent against callers that leak, stall and leave, and against workers that hang."""

import resource
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from edgefleet_agent.api.admission import MAX_BODY_BYTES, MAX_WAITING
from edgefleet_agent.api.connections import MAX_CONNECTIONS
from tests.support.callers import Callers, reported
from tests.support.marks import slow
from tests.support.releases import BLACK, MODEL
from tests.support.shortages import allow_many_files, no_more_files
from tests.support.waiting import eventually

NO_TRIAL = {"trial_seconds": 0, "trial_requests": 0}


def _in_hand(agent, count, model=MODEL):
    line = f'edgefleet_agent_waiting{{model="{model}"}} {count}.0'
    eventually(lambda: line in agent.http.get(f"{agent.url}/metrics").text)


def _is_ready(agent):
    return agent.http.get(f"{agent.url}/v2/health/ready").status_code == 200


def test_leaked_connections_stop_nothing(serving):
    _, agent = serving
    allow_many_files()
    resource.prlimit(agent.process.pid, resource.RLIMIT_NOFILE, (1024, 4096))
    callers, log = Callers(agent), agent.log
    with ExitStack() as leaked:
        for _ in range(1500):
            leaked.enter_context(callers.connect())
        assert callers.ask()[0] == "answered"
        assert agent.family()[0].num_fds() < MAX_CONNECTIONS + 100
        assert agent.log == log
        agent.workers()[0].kill()  # It still has the files to start another.
        assert callers.ask()[0] == "answered"


def test_stalled_uploads_take_no_place_and_give_up_their_bytes(serving):
    _, agent = serving
    callers = Callers(agent)
    with ExitStack() as stalled:
        for _ in range(2 * MAX_WAITING):
            stalled.enter_context(callers.stall())
        _in_hand(agent, 2 * MAX_WAITING)
        assert callers.ask()[0] == "answered"

        large = [callers.stall(promised=MAX_BODY_BYTES, sent=MAX_BODY_BYTES - 1) for _ in "ab"]
        for link in large:
            stalled.enter_context(link)
        time.sleep(1.5)  # They must have been silent for a second.
        assert callers.ask()[0] == "answered"
        assert large[0].recv(12) == b"HTTP/1.1 408"
    _in_hand(agent, 0)


@pytest.mark.slow
def test_with_no_file_to_open_it_answers_loses_nothing_and_logs_little(site, agent_process):
    agent = agent_process.start()
    site.deploy("1")
    site.stop()
    assert {agent.serves() for _ in range(20)} == {"1"}
    with no_more_files(agent.process.pid), Callers(agent).connect():
        for _ in range(30):  # On the connection that is open, through several heartbeats.
            assert agent.serves() == "1"
            time.sleep(0.1)
        agent.workers()[0].kill()
        eventually(lambda: "The supervisor waits" in agent.log)
    assert agent.serves() == "1"
    site.start()
    eventually(lambda: reported(site) == {(MODEL, "answered"): 51})
    assert not {"telemetry_lost", "fallback"} & set(site.events())
    assert len(agent.log) < 30_000


@pytest.mark.parametrize("trial", [slow(None), NO_TRIAL], ids=["by the standby", "by a new worker"])
@pytest.mark.slow
def test_requests_behind_a_hang_are_answered(site, agent_process, trial):
    agent, callers = agent_process.start(), Callers(agent_process)
    site.deploy("1")
    site.deploy("2", {"request_seconds": 600} | (trial or {}), fault="hangs")
    eventually(lambda: len(agent.workers()) == (1 if trial else 2))
    with ThreadPoolExecutor() as pool:
        hung = pool.submit(callers.ask, BLACK, patience=600)
        try:
            _in_hand(agent, 1)
            assert {agent.serves() for _ in range(10)} == {"2" if trial else "1"}
            assert _is_ready(agent)

            # Nor does a change of workers wait for it, or hold up the heartbeats.
            site.deploy("3")
            assert (agent.serves(), hung.done()) == ("3", False)
        finally:
            agent.kill()


@pytest.mark.slow
def test_a_model_that_is_stuck_keeps_to_its_share_and_drops_what_nobody_waits_for(
    site, agent_process
):
    agent, callers = agent_process.start(), Callers(agent_process)
    site.deploy("1", {"request_seconds": 600})
    room = int(2.8 * agent.workers()[0].memory_info().rss)
    agent.stop()
    agent.start("--memory-budget", room)  # So that no worker can take over.
    eventually(lambda: _is_ready(agent))
    (worker,), frame = agent.workers(), bytes([200, 0, 0]) * 1920 * 1080
    site.deploy("1", name="other")

    def ask_frame(model):
        return callers.ask(frame, model, query="?format=rgb&width=1920&height=1080")[0]

    worker.suspend()
    with ThreadPoolExecutor(MAX_WAITING) as pool:
        frames = [pool.submit(ask_frame, MODEL) for _ in range(25)]
        eventually(lambda: any(it.done() for it in frames))
        assert ask_frame("other") == "answered"
        eventually(lambda: not _is_ready(agent))
        worker.resume()
        assert {it.result() for it in frames} == {"answered", "busy"}
        assert _is_ready(agent)

        worker.suspend()
        with ExitStack() as leaving:
            for _ in range(MAX_WAITING):
                leaving.enter_context(callers.send())
            _in_hand(agent, MAX_WAITING)
            refused = agent.post()
            assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
        _in_hand(agent, 0)
        worker.resume()
    assert callers.ask()[0] == "answered"
    callers.note("abandoned", count=MAX_WAITING)
    callers.note("busy")
    eventually(lambda: reported(site) == callers.got)
    runs = 'latency_seconds_count{model="colours",stage="model",target="cpu",version="1"}'
    in_the_worker = 1  # When its caller left.
    text = agent.http.get(f"{agent.url}/metrics").text
    assert f"{runs} {callers.got[MODEL, 'answered'] + in_the_worker}.0" in text


@pytest.mark.slow
def test_an_idle_worker_that_is_stuck_is_found_and_the_watchdog_waits_for_its_answer(
    site, agent_process, tmp_path
):
    agent = agent_process.start()
    site.deploy("1", {"request_seconds": 12})
    room = agent.workers()[0].memory_info().rss + 30 * 10**6
    agent.stop()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(name := f"\0edgefleet-{tmp_path.name}-{id(systemd)}")
        systemd.settimeout(60)
        agent.env = {"NOTIFY_SOCKET": f"@{name[1:]}", "WATCHDOG_USEC": "1000000"}
        agent.start("--memory-budget", room)
        assert (systemd.recv(99), _is_ready(agent)) == (b"READY=1", True)

        (worker,) = agent.workers()
        worker.send_signal(signal.SIGSTOP)
        systemd.settimeout(2)
        with pytest.raises(TimeoutError):  # noqa: PT012
            while worker.is_running():
                systemd.recv(99)
        assert not _is_ready(agent)
        systemd.settimeout(60)
        assert (systemd.recv(99), agent.serves()) == (b"WATCHDOG=1", "1")
