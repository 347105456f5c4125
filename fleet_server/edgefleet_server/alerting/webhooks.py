"""The operator's webhooks and their queues of messages, which `webhook_sender` empties.

A delivery is stored with the alert that causes it, so a restart loses none.
"""

import base64
import json
import secrets
from datetime import datetime, timezone
from itertools import count
from typing import Literal

import httpx
from cryptography.fernet import Fernet, InvalidToken
from pydantic import BaseModel
from sqlmodel import col, delete, func, select

from edgefleet_common.errors import InputError, TooLargeError
from edgefleet_server.alerting.posting import SECRET_PREFIX, Receiver, why_unusable
from edgefleet_server.batches import purge, rest_between
from edgefleet_server.errors import ConflictError, UnknownError
from edgefleet_server.fleet import Fleet, Work, once
from edgefleet_server.store.keys import wrong_database_key
from edgefleet_server.store.tables.alerts import Delivery, Webhook

MAX_WEBHOOKS = 16
MAX_NAME = 64


class WebhookView(BaseModel):
    id: int
    name: str
    url: str
    state: Literal["untried", "working", "failing"]
    waiting: int
    problem: str | None  # With the last try.
    delivered: float | None  # When its receiver last took something.
    secret: str | None = None  # Shown once, when it is made.


def add(work: Work, url: str, name: str | None) -> WebhookView:
    """Adds a webhook. Without a name, it is named after its host."""
    if problem := why_unusable(url := url.strip()):
        raise InputError(problem)
    taken = {it.name for it in work.db.exec(select(Webhook))}
    if len(taken) >= MAX_WEBHOOKS:
        raise TooLargeError(f"A server has at most {MAX_WEBHOOKS} webhooks.")
    if name is None:
        host = httpx.URL(url).host[: MAX_NAME - 8]
        names = (f"{host} {n}" if n > 1 or host.isdigit() else host for n in count(1))
        name = next(it for it in names if it not in taken)
    secret = SECRET_PREFIX + base64.b64encode(secrets.token_bytes(32)).decode()
    webhook = Webhook(name=_free_name(work, name), url=url, secret=secret)
    _encrypt(work, webhook)
    work.db.add(webhook)
    work.db.flush()
    work.remembered.clear()
    return view(work, webhook).model_copy(update={"secret": secret})


def receiver_of(work: Work, webhook: Webhook) -> Receiver:
    cipher = Fernet(work.keys.for_database)
    try:
        return Receiver(*(cipher.decrypt(it).decode() for it in (webhook.url, webhook.secret)))
    except InvalidToken:
        raise wrong_database_key(f"the webhook {webhook.name}") from None


def encrypt_old(work: Work) -> bool:
    """Encrypts those that 0.1.0 stored, and says if there were any. A migration has no keys."""
    old = [it for it in work.db.exec(select(Webhook)) if it.secret.startswith(SECRET_PREFIX)]
    for webhook in old:
        _encrypt(work, webhook)
    return bool(old)


def rename(work: Work, webhook: Webhook, name: str) -> None:
    if name.strip() != webhook.name:
        webhook.name = _free_name(work, name)


def empty_queue(fleet: Fleet, webhook_id: int) -> None:
    """Deletes a webhook's waiting messages in batches, because there may be many."""
    rest_between(purge(fleet, Delivery, Delivery.webhook == webhook_id))


def remove(work: Work, webhook: Webhook) -> None:
    work.db.exec(delete(Delivery).where(col(Delivery.webhook) == webhook.id))
    work.db.delete(webhook)
    work.remembered.clear()


def find(work: Work, webhook_id: int) -> Webhook:
    if (webhook := work.db.get(Webhook, webhook_id)) is None:
        raise UnknownError(f"There is no webhook {webhook_id}. See `edgefleet webhook list`.")
    return webhook


def everything(work: Work) -> list[WebhookView]:
    return [view(work, it) for it in work.db.exec(select(Webhook).order_by(col(Webhook.id))).all()]


def announce(work: Work, kind: str, topic: str, data: BaseModel) -> None:
    for webhook in _ids(work):
        body = body_of(kind, data, work.now)
        work.db.add(
            Delivery(id=new_id(), webhook=webhook, topic=topic, body=body, created=work.now)
        )


def body_of(kind: str, data: BaseModel, now: float) -> str:
    when = datetime.fromtimestamp(now, timezone.utc).isoformat()
    return json.dumps({"format": 1, "type": kind, "timestamp": when, "data": data.model_dump()})


def new_id() -> str:
    return f"msg_{secrets.token_hex(12)}"


def view(work: Work, webhook: Webhook) -> WebhookView:
    address = receiver_of(work, webhook).url
    url = httpx.URL(address)  # Its path, query and login often are secrets.
    problem = why_unusable(address) or webhook.problem  # 0.1.0 stored such addresses.
    return WebhookView(
        id=webhook.id,
        name=webhook.name,
        url=f"{url.scheme}://{url.netloc.decode()}{'/…' * (url.raw_path != b'/')}",
        state="failing" if problem else "working" if webhook.delivered else "untried",
        waiting=work.db.exec(select(func.count()).where(Delivery.webhook == webhook.id)).one(),
        problem=problem,
        delivered=webhook.delivered,
    )


@once
def _ids(work: Work) -> list[int]:
    return list(work.db.exec(select(Webhook.id)))


def _encrypt(work: Work, webhook: Webhook) -> None:
    cipher = Fernet(work.keys.for_database)
    webhook.url = cipher.encrypt(webhook.url.encode()).decode()
    webhook.secret = cipher.encrypt(webhook.secret.encode()).decode()


def _free_name(work: Work, name: str) -> str:
    """Checks that a name is valid and unused. Digits alone would pass for an id."""
    if not 0 < len(name := name.strip()) <= MAX_NAME or not name.isprintable() or name.isdigit():
        raise InputError(f"A webhook's name has 1 to {MAX_NAME} characters, and is not a number.")
    if work.db.exec(select(Webhook).where(Webhook.name == name)).first():
        raise ConflictError(f"A webhook is already named {name}. Choose another name.")
    return name
