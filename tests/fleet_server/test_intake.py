"""How devices' messages are taken in: allowances, batches, and each record once."""

import msgspec
from sqlmodel import select

from edgefleet_ota.telemetry import Batch, Event, Record
from edgefleet_ota.topics import Channel
from edgefleet_server.intake import telemetry
from edgefleet_server.mqtt import replies
from edgefleet_server.mqtt.message_queue import BACKLOG, Message, MessageQueue
from edgefleet_server.mqtt.rate_limit import BURST, PER_SECOND, RateLimiter, Verdict
from edgefleet_server.store.tables.telemetry import Received
from tests.support.clocks import pass_time
from tests.support.waiting import eventually


def test_a_device_within_its_rate_is_always_heard():
    allowances = RateLimiter()
    verdicts = {allowances.charge("one", 500, 2 * n / PER_SECOND) for n in range(10_000)}
    assert verdicts == {Verdict.TAKE}


def test_a_device_that_pauses_is_heard_again_and_one_that_does_not_is_a_flood():
    allowances = RateLimiter()
    verdicts = [allowances.charge("one", 0, 0) for _ in range(BURST + 10)]
    assert verdicts == [Verdict.TAKE] * BURST + [Verdict.DROP] * 10
    assert allowances.charge("another", 0, 0) is Verdict.TAKE
    assert allowances.charge("one", 0, 1) is Verdict.TAKE
    assert [allowances.charge("one", 60_000, 1) for _ in range(200)][-1] is Verdict.FLOOD


def _say(site, name, record, code="said"):
    body = msgspec.Raw(msgspec.json.encode(Event(code, record)))
    batch = msgspec.json.encode(Batch((Record(record, 0, body),)))
    return Message(site.client.device(name)["id"], Channel.TELEMETRY, batch)


def test_a_message_that_cannot_be_stored_costs_no_other_device_its_own(site, monkeypatch):
    take = telemetry._take_event

    def failing(work, device, at, event):
        take(work, device, at, event)
        assert event.code != "poison"

    monkeypatch.setattr(telemetry, "_take_event", failing)
    codes = {"a": "said", "b": "poison", "c": "said"}
    for name in codes:
        site.enrol(name)
    messages = [_say(site, name, "1", code) for name, code in codes.items()]
    receipts = replies.to_telemetry(site.server.fleet, messages)
    assert [it[0] for it in receipts] == [messages[0].device, messages[2].device]
    assert [site.events(name) for name in codes] == [["said"], [], ["said"]]


def test_old_records_are_forgotten_but_never_the_batch_that_may_be_repeated(site):
    site.enrol("one")
    fleet = site.server.fleet
    for record in ("first", "last"):
        replies.to_telemetry(fleet, [_say(site, "one", record)] * 2)
        pass_time(site, 30 * 86_400)
    list(telemetry.forget_old_records(fleet))
    with fleet.read() as work:
        assert work.db.exec(select(Received.record)).all() == ["last"]
    replies.to_telemetry(fleet, [_say(site, "one", "last")])
    assert site.events() == ["said", "said"]


def test_in_a_backlog_a_repeat_takes_the_place_of_the_first():
    taken = []
    lane = MessageQueue("test", taken.extend)
    backlog = [Message(str(n), Channel.STATUS, b"") for n in range(BACKLOG)]
    said = [
        Message("one", channel, payload)
        for channel in (Channel.STATUS, Channel.FETCH)
        for payload in (b"old", b"new", b"new")
    ]
    assert all(map(lane.offer, backlog + said))
    lane.start()
    eventually(lambda: taken)
    lane.close()
    assert taken == [*backlog, said[2], said[3], said[5]]
