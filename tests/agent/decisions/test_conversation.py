"""The device's side of the protocol, with the time as a number."""

import json

import msgspec
import pytest
from msgspec.structs import replace

from edgefleet_agent.decisions.conversation import Conversation, Ending, Reporter, Snapshot
from edgefleet_agent.decisions.reconnects import Reconnects, brokers_to_try
from edgefleet_ota.errors import MalformedError, ReplayedError, TransferError
from edgefleet_ota.messages import Desired, Hello, ModelStatus
from edgefleet_ota.telemetry import Batch, Receipt, Record
from edgefleet_ota.topics import Channel
from edgefleet_ota.trust.fleet import Endpoints, FleetInfo

HEARTBEAT, TIMEOUT, RENEW_AFTER = 30, 8, 100
FLEET = FleetInfo(
    epoch=0,
    assignment_keyid="",
    assignment_key={},
    authority="one",
    endpoints=Endpoints(("mqtts://a",), "https://a"),
)
IDLE = Snapshot((0, 1), (1, "root"), Hello("one", {}, "1", (), None), "digest", {})
BATCH = Batch((Record("last", 0, msgspec.Raw(b"{}")),))


@pytest.fixture
def reporter():
    return Reporter(HEARTBEAT)


@pytest.fixture
def talk(reporter):
    return Conversation(reporter, FLEET, TIMEOUT, RENEW_AFTER)


def answer(talk, now, **hints):
    payload = msgspec.json.encode(Desired(root_version=1, **hints))
    return talk.carried_out(talk.receive(Channel.DESIRED, payload, now))


def fetching(size):
    return IDLE._replace(models={"birds": ModelStatus("fetching", bytes_received=size)})


def test_an_unanswered_status_is_repeated_ever_less_often_until_the_device_gives_up(talk):
    sent = [now for now in range(999) if not talk.is_over(FLEET) and talk.status(IDLE, now)]
    assert sent == [0, 4, 12, 28, 60, 124, 252]
    assert talk.ending == Ending(answered=False)


def test_an_answered_status_waits_for_the_heartbeat_or_for_news(talk):
    assert talk.status(fetching(0), 0)
    assert answer(talk, 1)
    assert not talk.status(fetching(2**20 - 1), HEARTBEAT)
    assert talk.status(fetching(2**20 - 1), 1 + HEARTBEAT)
    answer(talk, 32)
    assert json.loads(talk.status(fetching(2**20), 33))["counter"] == 2


def test_the_hello_goes_once_it_is_asked_for_and_before_any_telemetry(talk):
    assert json.loads(talk.status(IDLE, 0))["hello"] is None
    assert not talk.is_batch_due(0)
    assert not answer(talk, 1, send_hello=True)
    assert json.loads(talk.status(IDLE, 1))["hello"]["name"] == "one"
    answer(talk, 2, send_hello=True)  # A server that keeps asking gets no flood.
    assert (talk.status(IDLE, 2), talk.is_batch_due(2)) == (None, False)
    assert answer(talk, 3)
    assert talk.is_batch_due(3)


def test_a_batch_is_repeated_until_its_receipt(talk):
    answer(talk, 0)
    assert talk.batch(Batch(()), 0) is None
    sent = [now for now in range(60) if talk.is_batch_due(now) and talk.batch(BATCH, now)]
    assert sent == [0, 8, 24, 56]
    receipt = Receipt("last")
    assert talk.receive(Channel.RECEIPT, msgspec.json.encode(receipt), 60) == receipt
    assert talk.is_batch_due(60)


def test_a_refusal_is_reported_once_and_stays_in_the_status_until_a_message_is_taken(talk):
    with pytest.raises(MalformedError):
        talk.receive(Channel.DESIRED, b"[", 0)
    answer(talk, 0)
    events = [talk.refuse(ReplayedError("It is old."), 1) for _ in range(2)]
    assert [it and it.message for it in events] == ["Refused a message. It is old.", None]
    assert json.loads(talk.status(IDLE, 1))["refusal"]["code"] == "replayed"
    answer(talk, 2)
    assert json.loads(talk.status(IDLE, 2))["refusal"] is None


@pytest.mark.parametrize(("error", "soon"), [(TransferError(), True), (ReplayedError(), False)])
def test_only_a_refusal_that_may_pass_is_asked_about_again_soon(talk, error, soon):
    answer(talk, 0)
    talk.refuse(error, 0)
    assert talk.is_status_due(2 * TIMEOUT) is soon


def test_what_ends_a_conversation(talk, reporter):
    assert not answer(talk, RENEW_AFTER - 1, renew_certificate=True, stand_down="another")
    assert not talk.is_over(replace(FLEET, epoch=1))
    assert talk.is_over(replace(FLEET, authority="two"))
    answer(talk, RENEW_AFTER, renew_certificate=True, stand_down=reporter.instance)
    assert (talk.is_over(FLEET), talk.ending) == (True, Ending(True, renew=True, is_clone=True))


def test_the_goodbye_names_the_connection_of_the_statuses(talk):
    said = [talk.will(), talk.goodbye(is_stopping=True), talk.goodbye(is_stopping=False)]
    assert [json.loads(it)["cause"] for it in said] == ["lost", "stopped", "reconnecting"]
    assert len({json.loads(it)["connection"] for it in (*said, talk.status(IDLE, 0))}) == 1


def test_the_last_broker_that_worked_goes_first_unless_it_is_no_longer_listed():
    orders = [brokers_to_try(("a", "b"), last) for last in (None, "b", "c")]
    assert orders == [list("ab"), list("ba"), list("abc")]


def test_a_device_that_is_cut_off_renews_unasked_but_seldom():
    reconnects, renewed = Reconnects(TIMEOUT), []
    for now in range(0, 1000, 100):
        reconnects.ended(Ending(), 1)
        if reconnects.should_renew(Ending(), now):
            reconnects.renewal_answered(now)
            renewed.append(now)
    assert renewed == [400, 800]
    assert 15 <= reconnects.delay(HEARTBEAT, metered=False) <= 60
    reconnects.ended(Ending(answered=True), 5)
    assert reconnects.delay(HEARTBEAT, metered=False) >= 15
    reconnects.ended(Ending(answered=True), 11)
    assert reconnects.delay(HEARTBEAT, metered=False) <= 1
