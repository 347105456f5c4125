"""Delivers each webhook's queue in order, on a thread of its own, so none can delay another.

While a receiver is down, its whole queue waits. A message that the receiver refuses is set aside,
with the later ones of its topic, so that it cannot hold up the rest.
"""

import logging
import threading
from collections.abc import Iterator

from pydantic import BaseModel
from sqlalchemy import exists
from sqlalchemy.orm import aliased
from sqlmodel import col, func, select

from edgefleet_server.alerting import webhooks
from edgefleet_server.alerting.posting import Outcome, post
from edgefleet_server.batches import purge
from edgefleet_server.errors import DamagedError, StoreError
from edgefleet_server.fleet import Fleet, Work
from edgefleet_server.store.tables.alerts import Delivery, Webhook

log = logging.getLogger(__name__)

WAITS_SECONDS = (5, 30, 60)  # For a receiver that is down. The last is repeated.
ASIDE_SECONDS = (5, 30, 120, 600)  # For a message that it has refused.
KEPT_SECONDS = 86_400  # Of the server's running.
_BUSY = frozenset({408, 425, 429, 502, 503, 504})
_TRIES_AT_AN_ERROR = 3  # Another 5xx may be the receiver's trouble, or this one message's.


class TestMessage(BaseModel):
    """The data of a test message."""

    webhook: str
    message: str = "This is a test from Edgefleet. Nothing is wrong."


class WebhookSender:
    def __init__(self, fleet: Fleet, stopping: threading.Event) -> None:
        self._fleet, self._stopping = fleet, stopping
        self._threads: dict[int, threading.Thread] = {}

    def run_once(self) -> None:
        self._threads = {key: it for key, it in self._threads.items() if it.is_alive()}
        with self._fleet.read() as work:
            idle = set(work.db.exec(select(Webhook.id))) - self._threads.keys()
            due = [it for it in idle if _next(work, it)]
        for webhook in due:
            thread = threading.Thread(target=self._deliver, args=[webhook], name="webhook")
            self._threads[webhook] = thread
            thread.start()

    def close(self) -> None:
        for thread in self._threads.values():
            thread.join()

    def _deliver(self, webhook_id: int) -> None:
        try:
            while not self._stopping.is_set():
                with self._fleet.read() as work:
                    if (found := _next(work, webhook_id)) is None:
                        return
                    webhook, delivery = found
                    receiver = webhooks.receiver_of(work, webhook)
                outcome = post(receiver, delivery.id, delivery.body, work.now, self._stopping)
                if not (outcome.problem and self._stopping.is_set()):
                    with self._fleet.write(devices=()) as work:
                        _record(work, delivery, outcome)
        except (StoreError, DamagedError) as error:  # It will be sent again, so not too soon.
            log.warning("%s", error)
            self._stopping.wait(WAITS_SECONDS[-1])


def send_test(fleet: Fleet, webhook: Webhook) -> Outcome:
    """Posts a test message at once, ahead of the queue."""
    body = webhooks.body_of("webhook.test", TestMessage(webhook=webhook.name), now := fleet.clock())
    with fleet.read() as work:
        receiver = webhooks.receiver_of(work, webhook)
    return post(receiver, webhooks.new_id(), body, now)


def note(work: Work, webhook: Webhook, outcome: Outcome) -> None:
    webhook.problem = outcome.problem
    if outcome.problem is None:
        webhook.delivered, webhook.failures, webhook.due = work.now, 0, 0


def give_up_old(fleet: Fleet) -> Iterator[None]:
    """Deletes messages that are a day old, in one short transaction for each step."""
    with fleet.read() as work:
        old = col(Delivery.created) < work.time.ago(KEPT_SECONDS)
        lost = select(Webhook.name, func.count()).join(Delivery).where(old).group_by(Webhook.name)
        for name, count in work.db.exec(lost):
            log.warning(
                "Gave up %d messages that the webhook %s did not take in a day.", count, name
            )
    return purge(fleet, Delivery, old)


def _next(work: Work, webhook_id: int) -> tuple[Webhook, Delivery] | None:
    if (webhook := work.db.get(Webhook, webhook_id)) is None or webhook.due > work.now:
        return None
    earlier = aliased(Delivery)
    held_back = exists().where(
        col(earlier.webhook) == Delivery.webhook,
        col(earlier.topic) == Delivery.topic,
        col(earlier.number) < Delivery.number,
    )
    query = select(Delivery).where(
        Delivery.webhook == webhook_id, Delivery.due <= work.now, ~held_back
    )
    delivery = work.db.exec(query.order_by(col(Delivery.number)).limit(1)).first()
    return (webhook, delivery) if delivery else None


def _record(work: Work, sent: Delivery, outcome: Outcome) -> None:
    if (delivery := work.db.get(Delivery, sent.number)) is None or delivery.id != sent.id:
        return  # It was given up, or its webhook removed.
    note(work, webhook := work.db.get_one(Webhook, delivery.webhook), outcome)
    if outcome.problem is None:
        work.db.delete(delivery)
        return
    status = None if outcome.status in _BUSY else outcome.status
    delivery.tries += status is not None
    if status and (status < 500 or delivery.tries >= _TRIES_AT_AN_ERROR):
        delivery.due, webhook.failures = work.now + _wait(ASIDE_SECONDS, delivery.tries), 0
    else:
        webhook.failures += 1
        webhook.due = work.now + _wait(WAITS_SECONDS, webhook.failures)


def _wait(waits: tuple[int, ...], failures: int) -> int:
    return waits[min(failures, len(waits)) - 1]
