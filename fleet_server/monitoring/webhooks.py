"""Posts alerts to the operator's URLs, signed as Standard Webhooks are, until each is taken.

A delivery is stored with the alert that causes it, so a restart loses none.
"""

import base64
import hmac
import json
import secrets
from datetime import datetime, timezone

import httpx
from pydantic import BaseModel
from sqlmodel import col, delete, func, select

from device_targets.errors import InputError, TooLargeError
from fleet_server.errors import UnknownError
from fleet_server.fleet import Fleet, Work
from fleet_server.store.tables.alerts import Delivery, Webhook
from ota.listen import is_loopback

MAX_WEBHOOKS = 16
WAITS_SECONDS = (5, 30, 120, 600, 1800, 3600, 3 * 3600, 6 * 3600, 12 * 3600)
TIMEOUT_SECONDS = 10
AT_ONCE = 100
_SECRET_PREFIX = "whsec_"


class WebhookView(BaseModel):
    id: int
    url: str
    waiting: int
    problem: str | None  # With the last try.
    secret: str | None = None  # Shown once, when it is made.


def add(work: Work, url: str) -> WebhookView:
    try:
        parsed = httpx.URL(url)
        if parsed.scheme not in ("http", "https") or not parsed.host or (parsed.port or 0) > 65_535:
            raise ValueError("it must start with http:// or https://, and a host")
    except (ValueError, httpx.InvalidURL) as error:
        raise InputError(f"That is not a webhook's URL: {error}.") from error
    if len(everything(work)) >= MAX_WEBHOOKS:
        raise TooLargeError(f"A server has at most {MAX_WEBHOOKS} webhooks.")
    secret = _SECRET_PREFIX + base64.b64encode(secrets.token_bytes(32)).decode()
    work.db.add(webhook := Webhook(url=url, secret=secret))
    work.db.flush()
    return _view(work, webhook).model_copy(update={"secret": secret})


def remove(work: Work, webhook_id: int) -> None:
    if (webhook := work.db.get(Webhook, webhook_id)) is None:
        raise UnknownError(f"There is no webhook {webhook_id}. See `edgefleet webhook list`.")
    work.db.exec(delete(Delivery).where(col(Delivery.webhook) == webhook_id))
    work.db.delete(webhook)


def everything(work: Work) -> list[WebhookView]:
    return [_view(work, webhook) for webhook in work.db.exec(select(Webhook)).all()]


def announce(work: Work, kind: str, data: BaseModel) -> None:
    when = datetime.fromtimestamp(work.now, timezone.utc).isoformat()
    body = json.dumps({"format": 1, "type": kind, "timestamp": when, "data": data.model_dump()})
    for webhook in work.db.exec(select(Webhook)).all():
        work.db.add(
            Delivery(id=f"msg_{secrets.token_hex(12)}", webhook=webhook.id, body=body, due=work.now)
        )


def deliver_due(fleet: Fleet) -> None:
    with fleet.read() as work:
        webhooks = work.db.exec(select(Webhook)).all()
        query = (
            select(Delivery)
            .where(Delivery.due <= work.now)
            .order_by(col(Delivery.due))
            .limit(AT_ONCE)
        )
        due = [(it, work.db.exec(query.where(Delivery.webhook == it.id)).all()) for it in webhooks]
    for webhook, deliveries in due:
        for delivery in deliveries:
            problem = _post(webhook, delivery, int(fleet.clock()))
            with fleet.write() as work:
                _record(work, delivery.id, problem)
            if problem:  # One that is down must not hold up the others for long.
                break


def _post(webhook: Webhook, delivery: Delivery, now: int) -> str | None:
    key = base64.b64decode(webhook.secret.removeprefix(_SECRET_PREFIX))
    signature = hmac.digest(key, f"{delivery.id}.{now}.{delivery.body}".encode(), "sha256")
    headers = {
        "Content-Type": "application/json",
        "webhook-id": delivery.id,
        "webhook-timestamp": str(now),
        "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
    }
    by_proxy = not is_loopback(httpx.URL(webhook.url).host)
    try:  # As a stream, so that the reply's body is never read. Redirects are not followed.
        with httpx.stream(
            "POST",
            webhook.url,
            content=delivery.body,
            headers=headers,
            timeout=TIMEOUT_SECONDS,
            trust_env=by_proxy,
        ) as reply:
            return None if reply.is_success else f"It answered {reply.status_code}."
    except httpx.HTTPError as error:
        return f"{type(error).__name__}: {error}"[:200]


def _record(work: Work, delivery_id: str, problem: str | None) -> None:
    if (delivery := work.db.get(Delivery, delivery_id)) is None:
        return
    work.db.get_one(Webhook, delivery.webhook).problem = problem
    if problem is None or delivery.tries >= len(WAITS_SECONDS):
        work.db.delete(delivery)
    else:
        delivery.due, delivery.tries = work.now + WAITS_SECONDS[delivery.tries], delivery.tries + 1


def _view(work: Work, webhook: Webhook) -> WebhookView:
    waiting = work.db.exec(select(func.count()).where(Delivery.webhook == webhook.id)).one()
    url = httpx.URL(webhook.url)  # Its path and login often are secrets.
    shown = f"{url.scheme}://{url.netloc.decode()}{'/…' * (url.path != '/')}"
    return WebhookView(id=webhook.id, url=shown, waiting=waiting, problem=webhook.problem)
