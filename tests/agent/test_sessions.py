"""A program that holds state and streams, in real workers."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from edgefleet_agent.serving import worker as workers
from edgefleet_agent.serving.call import AbandonedError, Call, NotServingError, Session
from edgefleet_agent.serving.dispatcher import Dispatcher
from edgefleet_agent.serving.wire import Feed, File, Load, RawFrame
from edgefleet_agent.serving.worker import HungError, ModelInstance, ProcessWorker
from edgefleet_common.errors import ModelError
from edgefleet_ota.assignment import Limits
from edgefleet_ota.formats import digest_of
from edgefleet_ota.messages import Installed
from tests.support.processes import call
from tests.support.programs import counting_release, step_plugin
from tests.support.releases import BLACK, BLUE, MODEL, RED
from tests.support.waiting import eventually


@pytest.fixture
def dispatcher():
    with closing(Dispatcher(MODEL, lambda: None, lambda: None)) as dispatcher:
        yield dispatcher


@pytest.fixture
def start(dispatcher, tmp_path, monkeypatch):
    """Puts a release in front, with the one before it as the standby."""

    monkeypatch.setenv("PYTHONPATH", step_plugin(tmp_path))

    def place(version, on_black=""):
        load = Load(str(counting_release(tmp_path, version, on_black)), "cpu", True, 1, True, False)
        installed = Installed(version, "cpu", digest_of(version.encode()))
        running = ModelInstance(installed, ProcessWorker(load, 60, lambda: None))
        dispatcher.place(running, keep_standby=True)
        return running

    return place


def ask(dispatcher, call, data=RED):
    with dispatcher.counting(call):
        return dispatcher.answer(call, File(), data)


def said(reply):
    return json.loads(bytes(reply.body))[0]


def test_each_session_has_its_own_state_until_it_ends(dispatcher, start, tmp_path):
    start("1")
    (log := tmp_path / "ended").unlink()
    door, yard = Session(), Session()
    turns = [door, door, yard, None, door, None, yard]
    assert [said(ask(dispatcher, Call(session=it)))["input"] for it in turns] == [
        1,
        2,
        1,
        1,
        3,
        1,
        2,
    ]
    door.close()
    assert said(ask(dispatcher, Call(session=yard)))["input"] == 3
    assert log.read_text().split() == ["1", "1", "3"]
    start("2")
    assert said(ask(dispatcher, Call(session=yard)))["input"] == 1


def test_results_stream_in_order_and_count_as_one_request(dispatcher, start):
    running, early = start("1"), []
    last = ask(dispatcher, Call(on_result=early.append), BLUE)
    assert [(said(it)["label"], said(it)["index"]) for it in early] == [("word", 0), ("word", 1)]
    assert said(last)["label"] == "blue"
    tally = dispatcher.totals()[running.installed]
    assert (tally.outcomes, tally.runs) == ({"answered": 1}, 1)


def test_a_single_request_is_one_message_each_way(dispatcher, start, monkeypatch):
    start("1")
    messages, send, receive = [], workers.send, workers.receive
    monkeypatch.setattr(workers, "send", lambda *it: (messages.append(it[1]), send(*it)))
    monkeypatch.setattr(
        workers, "receive", lambda it: (messages.append(got := receive(it)), got)[1]
    )
    reply = dispatcher.ask(frame := RawFrame("rgb", 1, 1), b"\xff\0\0")
    assert messages == [Feed(frame), (reply.answer, reply.body)]


@pytest.mark.parametrize("on_black", ["go on", "fall silent"])
def test_a_cancelled_call_frees_its_worker_and_keeps_its_session(dispatcher, start, on_black):
    running, session, early = start("1", on_black), Session(), []
    call = Call(session=session, on_result=early.append)
    with ThreadPoolExecutor() as threads:
        job = threads.submit(ask, dispatcher, call, BLACK)
        eventually(lambda: len(early) >= 2)
        call.is_gone = True
        assert isinstance(job.exception(10), AbandonedError)
    assert said(ask(dispatcher, Call(session=session)))["input"] == 2
    assert (dispatcher.active, dispatcher.health().errors, dispatcher.health().crashes) == (
        running,
        0,
        0,
    )
    assert dispatcher.totals()[running.installed].outcomes == {"abandoned": 1, "answered": 1}


def test_work_that_is_cancelled_for_being_late_earns_more_time(dispatcher, start):
    running, call = start("1", "fall silent"), Call()
    dispatcher.usual_seconds = 0.1
    with ThreadPoolExecutor() as threads:
        job = threads.submit(ask, dispatcher, call, BLACK)
        eventually(lambda: dispatcher.is_late(running))
        call.is_gone = True
        assert isinstance(job.exception(10), AbandonedError)
    assert dispatcher.late_seconds > 1.5


@pytest.mark.slow
def test_the_standby_takes_a_request_only_before_its_first_result(dispatcher, start):
    start("1")
    start("2", "fail at once")
    early = []
    assert ask(dispatcher, Call(on_result=early.append), BLACK).installed.version == "1"
    assert [it.installed.version for it in early] == ["1", "1"]

    for on_black, error in (("fail later", ModelError), ("crash later", NotServingError)):
        start("1")
        start(on_black.replace(" ", "-"), on_black)
        early = []
        if on_black == "fail later":  # A caller that takes only the last result has had none.
            assert ask(dispatcher, Call(), BLACK).installed.version == "1"
        with pytest.raises(error):
            ask(dispatcher, Call(on_result=early.append), BLACK)
        assert [it.installed.version for it in early] == [on_black.replace(" ", "-")] * 2
        assert (dispatcher.health().errors, dispatcher.health().crashes) in ((2, 0), (0, 1))


@pytest.mark.slow
def test_a_stream_outlasts_the_time_limit_and_a_switch_but_not_a_stop(dispatcher, start):
    dispatcher.limits = Limits(request_seconds=0.5)
    old, early = start("1", "go on"), []
    with ThreadPoolExecutor() as threads:
        job = threads.submit(ask, dispatcher, Call(on_result=early.append), BLACK)
        eventually(lambda: len(early) > 120)
        assert not dispatcher.is_late(old)
        start("2")
        dispatcher.release_standby()
        dispatcher.stop_retired()
        assert ask(dispatcher, Call()).installed.version == "2"
        count = len(early)
        eventually(lambda: len(early) > count)
        dispatcher.stop_retired(wait=True)
        assert "stopped during its answer" in str(job.exception(10))
    assert {it.installed.version for it in early} == {"1"}
    assert old.worker.death()


def test_results_that_nobody_takes_do_not_excuse_a_hang(start):
    with pytest.raises(HungError):
        start("1", "go on").worker.ask(File(), BLACK, 0.3)


def test_a_worker_loads_no_signing_library():
    script = "import sys, edgefleet_agent.serving.worker_main; print(*sys.modules)"
    loaded = set(call([sys.executable, "-c", script]).stdout.split())
    assert "numpy" in loaded
    assert not loaded & {"cryptography", "securesystemslib", "tuf"}
