"""Webhooks: signed, in order, and each on its own."""

import json
from contextlib import ExitStack, closing

import pytest
from alembic import command
from playwright.sync_api import expect
from sqlalchemy import text
from standardwebhooks import Webhook as Verifier

from edgefleet_common.errors import EdgefleetError
from edgefleet_server.alerting import alerts, posting, webhooks
from edgefleet_server.store.database import Database, locate, migration_config
from edgefleet_server.store.tables.alerts import Webhook
from tests.support.browser import NARROW, barriers, dialog, press
from tests.support.clocks import pass_time
from tests.support.processes import OPERATOR, call
from tests.support.receivers import Receiver
from tests.support.waiting import eventually

BAD_URLS = (
    "http://hooks..localhost/x",
    "http://.localhost/",
    f"http://{'a' * 64}.localhost/",
    "http://a b.localhost/",
    "http://xn--.localhost/",
    "http://localhost:0/",
    "http://localhost:70000/",
    "ftp://localhost/",
    "localhost/x",
    "",
)


@pytest.fixture
def receive():
    with ExitStack() as stack:
        yield lambda *answer: stack.enter_context(closing(Receiver(*answer)))


def flap(site, subject, *, ends=True):
    with site.server.fleet.write() as work:
        alerts.raise_alert(work, "key_needed", '"<b>', subject=subject)
    with site.server.fleet.write() as work:
        if ends:
            alerts.resolve(work, "key_needed", subject=subject)


def test_after_an_outage_and_a_restart_all_arrives_signed_and_in_order(site, receive):
    receiver = receive(lambda _: 503)
    secret = site.client.add_webhook(receiver.url)["secret"]
    flap(site, "a")
    for tries in (1, 2, 3):  # So that the first has a longer wait behind it than any other.
        eventually(lambda tries=tries: len(receiver.tries) >= tries and pass_time(site, 1) is None)
        pass_time(site, 30)
    flap(site, "b")
    flap(site, "a", ends=False)
    assert site.client.webhooks()[0]["problem"] == "It answered 503."
    site.stop()
    receiver.answer = lambda _: 204
    site.start()
    pass_time(site, 60)
    eventually(lambda: site.client.webhooks()[0]["waiting"] == 0)
    steps = ("raised", "resolved")
    assert receiver.said() == [*((step, it) for it in "ab" for step in steps), ("raised", "a")]
    messages = [Verifier(secret).verify(*it) for it in receiver.tries]
    assert messages[0] == receiver.taken[0]
    assert len({headers["webhook-id"] for _, headers in receiver.tries}) == 5
    assert site.client.webhooks()[0]["state"] == "working"
    assert "hunter2" not in str([site.client.webhooks(), site.client.audit()])


@pytest.mark.slow
def test_a_refused_message_holds_back_only_its_own_topic_and_is_given_up_in_a_day(site, receive):
    receiver = receive(lambda it: 400 if it["data"]["subject"] == "odd" else 204)
    site.client.add_webhook(receiver.url)
    flap(site, "odd")
    flap(site, "plain")
    eventually(lambda: receiver.said() == [("raised", "plain"), ("resolved", "plain")])
    assert {json.loads(body)["data"]["state"] for body, _ in receiver.tries if b"odd" in body} == {
        "open"
    }
    eventually(lambda: site.client.webhooks()[0]["waiting"] == 2)
    site.skew += 20 * 86_400  # A jump of the clock gives nothing up.
    site.server.housekeeping.tidy()
    assert site.client.webhooks()[0]["waiting"] == 2
    pass_time(site, 86_400)
    eventually(lambda: site.client.webhooks()[0]["waiting"] == 0)


@pytest.mark.slow
def test_neither_a_hanging_receiver_nor_a_stored_bad_address_delays_another(
    site, receive, monkeypatch
):
    monkeypatch.setattr(posting, "TIMEOUT_SECONDS", 600)
    hanging, good, send = receive(lambda _: None), receive(), posting._send

    def only_to_receivers(url, *rest):
        assert url in (hanging.url, good.url)
        return send(url, *rest)

    monkeypatch.setattr(posting, "_send", only_to_receivers)
    with site.server.fleet.write() as work:  # As 0.1.0 did.
        work.db.add(Webhook(name="typo", url=BAD_URLS[0], secret="whsec_"))
        assert webhooks.encrypt_old(work)
    site.client.add_webhook(hanging.url, name="hanging")
    site.client.add_webhook(good.url, name="good")
    flap(site, "a")
    eventually(lambda: hanging.tries)
    flap(site, "b")
    eventually(lambda: len(good.taken) == 4)
    assert len(hanging.tries) == 1
    typo = site.client.test_webhook("typo")
    assert (typo["state"], typo["waiting"]) == ("failing", 4)
    assert typo["problem"].endswith("'hooks..localhost' is not a host name.")

    monkeypatch.setattr(
        posting, "TIMEOUT_SECONDS", 0.5
    )  # Though a byte comes more often than that.
    assert site.client.test_webhook("hanging")["problem"] == "It did not answer within 0.5 s."
    site.client.remove_webhook("typo")
    assert [it["name"] for it in site.client.webhooks()] == ["hanging", "good"]


def test_bad_addresses_and_names_are_refused(site, receive):
    for url in BAD_URLS:
        with pytest.raises(EdgefleetError, match="not a webhook's URL"):
            site.client.add_webhook(url)
    url = receive().url
    assert [site.client.add_webhook(url)["name"] for _ in "12"] == ["127.0.0.1", "127.0.0.1 2"]
    for name, cause in (("127.0.0.1", "already named"), ("7", "not a number"), (" ", "1 to 64")):
        with pytest.raises(EdgefleetError, match=cause):
            site.client.add_webhook(url, name=name)
    assert len(site.client.webhooks()) == 2
    for url in ("https://bücher.example./a?b", "http://[::1]:80/", "http://my_service:8080"):
        assert posting.why_unusable(url) is None


@pytest.mark.slow
def test_the_cli_names_and_tests_a_webhook(site, receive):
    receiver = receive()
    login = {"EDGEFLEET_URL": site.client.url, "EDGEFLEET_TOKEN": site.token}

    def webhook(*words, **options):
        return call(OPERATOR, "webhook", *words, env=login, **options)

    assert "Added On call." in webhook("add", receiver.url, "--name", "On call").stdout
    assert "On call took the test." in webhook("test", "On call").stdout
    assert [(it["type"], it["data"]["webhook"]) for it in receiver.taken] == [
        ("webhook.test", "On call")
    ]
    receiver.answer = lambda _: 404
    assert "The test of On call failed. It answered 404." in webhook("test", "1", status=1).stderr


@pytest.mark.slow
def test_the_dashboard_adds_tests_and_renames_a_webhook(page, receive):
    receiver, name = receive(), "<b>Chat"
    page.goto("/settings")
    press(page, "Add a webhook")
    dialog(page).locator("[name=url]").fill(receiver.url)
    dialog(page).locator("[name=name]").fill(name)
    press(dialog(page), "Add")
    expect(dialog(page)).to_contain_text("whsec_")
    page.keyboard.press("Escape")
    section = page.locator("#webhooks")
    expect(section).to_contain_text("Not tried yet")
    press(page, f"Test {name}")
    expect(page.locator("#toast")).to_have_text(f"{name} took the test.")
    expect(section).to_contain_text("Working")
    receiver.answer = lambda _: 500
    press(page, f"Test {name}")
    expect(page.locator("#toast")).to_have_text(f"The test of {name} failed. It answered 500.")
    expect(section).to_contain_text("Failing")
    press(page, f"Rename {name}")
    dialog(page).locator("[name=name]").fill("Pager")
    press(dialog(page), "Save")
    expect(section).to_contain_text("Pager")
    page.set_viewport_size(NARROW)
    assert barriers(page) == []


def test_an_upgrade_names_webhooks_and_orders_what_waits(tmp_path):
    def body(kind, second):
        return json.dumps({"type": kind, "timestamp": f"2026-01-01T00:00:0{second}+00:00"})

    bodies = {
        "c": body("alert.raised", 2),
        "b": body("alert.resolved", 1),
        "a": body("alert.raised", 1),
    }
    with closing(Database(locate(tmp_path))) as database:
        with database.write() as session:
            command.upgrade(migration_config(session.connection()), "1")
            for url in ("http://localhost/a", "http://localhost/b", BAD_URLS[0]):
                session.execute(
                    text("INSERT INTO webhook (url, secret) VALUES (:url, '')"), {"url": url}
                )
            for id, it in bodies.items():
                session.execute(
                    text("INSERT INTO delivery VALUES (:id, 1, :it, 0, 3)"), {"id": id, "it": it}
                )
        database.migrate()
        with database.read() as session:
            names = session.scalars(text("SELECT name FROM webhook ORDER BY id")).all()
            order = session.scalars(text("SELECT id FROM delivery ORDER BY number")).all()
    assert (names, order) == (["localhost", "localhost 2", "hooks..localhost"], ["a", "b", "c"])
