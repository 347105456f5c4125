"""llama-server when it is slow, crashes, hangs or is missing."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from unittest.mock import Mock

import openai
import psutil
import pytest

from edgefleet_agent.serving.lanes import with_lanes
from edgefleet_agent.serving.probe import _is_due
from edgefleet_agent.serving.wire import Chat, Load, Probe
from edgefleet_agent.serving.worker import Caller, CrashedError, ProcessWorker
from edgefleet_common.errors import ModelError
from edgefleet_targets.runtimes.llama_cpp.programs import FOLDER_VARIABLE, SERVER, find_program
from edgefleet_targets.runtimes.llama_cpp.server import Server
from tests.support import language
from tests.support.chats import ENDLESS, in_schema
from tests.support.language import ANSWER, NAME
from tests.support.processes import AGENT, call_json
from tests.support.waiting import eventually


@pytest.fixture
def worker(fleet):
    load = Load(str(fleet.folder / "r1"), "x86-cpu", True, 1, True, False)
    yield (made := with_lanes(ProcessWorker(load, 120, lambda: None)))
    made.stop()


def test_an_error_within_an_answer_quotes_none_of_it():
    server = Mock(**{"_lines.return_value": [b"{}", b'{"error": {"message": "Quokka"}}']})
    with pytest.raises(ModelError, match=r"^llama.cpp failed in an answer, with code 500.$"):
        list(Server.complete(server, [1], 0, {}, lambda: None))


@pytest.mark.slow
def test_a_probe_that_waits_behind_a_long_prompt_is_no_hang(worker):
    prompt = json.dumps({"messages": [{"role": "user", "content": language.text(3, 1200)}]})
    begun, advances = threading.Event(), []
    with ThreadPoolExecutor() as pool:
        caller = Caller(on_advance=begun.set, is_gone=lambda: len(advances) > 2)
        pool.submit(worker.ask, Chat(), prompt.encode(), 60, caller)
        assert begun.wait(60)
        worker.ask(Probe(), b"", 60, Caller(on_advance=lambda: advances.append(True)))
    assert advances


@pytest.mark.slow
def test_a_crash_in_a_prompt_counts_against_the_model_even_with_a_schema(worker):
    short, body = (
        json.dumps(
            {"messages": [{"role": "user", "content": it}], "max_tokens": 1} | in_schema({})
        ).encode()
        for it in ("a", language.text(3, 1200))
    )
    worker.ask(Chat(), short, 60)
    caller = Caller(on_advance=cache(psutil.Process(worker.loaded.runtime_process).kill))
    with pytest.raises(CrashedError):
        worker.ask(Chat(), body, 60, caller)


@pytest.mark.slow
def test_its_runtime_is_replaced_if_it_dies_and_dies_with_the_agent(own_fleet):
    fleet = own_fleet
    stream = fleet.ask(stream=True, **ENDLESS)
    fleet.servers()[0].kill()
    with pytest.raises(openai.APIError):
        list(stream)
    assert fleet.ask().choices[0].message.content == ANSWER
    eventually(lambda: "worker_died" in fleet.site.events())
    (server,) = fleet.servers()
    fleet.site.stop()
    fleet.agent.kill()
    eventually(lambda: not server.is_running() or server.status() == psutil.STATUS_ZOMBIE)
    fleet.start()
    assert fleet.ask().choices[0].message.content == ANSWER
    checks = call_json(AGENT, "doctor", "--state", fleet.agent.folder, status=1)["checks"]
    assert {it["name"]: it["ok"] for it in checks}["runtime llama.cpp"]


@pytest.mark.slow
def test_a_runtime_that_hangs_or_is_missing_after_a_restart_costs_no_release(own_fleet):
    fleet = own_fleet
    fleet.publish("2", system="Be brief.")
    limits = {"request_seconds": 5, "trial_seconds": 0, "trial_requests": 0}
    assert fleet.site.roll_out("2", model=NAME, limits=limits)["state"] == "completed"
    for server in fleet.servers():
        server.suspend()
    eventually(lambda: fleet.ask().version == "2")
    fleet.agent.kill()
    (programs := fleet.folder / "programs").mkdir()
    fleet.agent.env[FOLDER_VARIABLE] = str(programs)
    fleet.start()
    with pytest.raises(openai.InternalServerError, match="llama-server is not installed"):
        fleet.ask()
    (programs / SERVER).symlink_to(find_program(SERVER))
    eventually(lambda: fleet.agent.http.get(f"{fleet.agent.url}/v2/health/ready").is_success, 90)
    assert fleet.ask().version == "2"


def test_quick_tokens_do_not_make_a_slow_probe_frequent():
    """A token takes 20 ms, and a known prompt 500."""
    running = Mock(is_generator=True, **{"worker.loaded.usual_seconds": 0.5})

    def is_due_after(seconds):
        since = time.monotonic() - seconds
        idle = Mock(usual_seconds=0.02, used_at=since, probed_at=since, is_busy=lambda _: False)
        return _is_due(idle, running)

    assert [is_due_after(it) for it in (11, 61, 101)] == [False, False, True]
