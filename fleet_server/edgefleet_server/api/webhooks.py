"""Routes for webhooks, which need the admin role."""

from fastapi import APIRouter
from pydantic import Field

from edgefleet_server.alerting import webhook_sender, webhooks
from edgefleet_server.alerting.webhooks import WebhookView
from edgefleet_server.api.common import ADMIN, Body, Ctx, Paged, RowId

router = APIRouter(prefix="/webhooks", dependencies=ADMIN)


class NewWebhook(Body):
    url: str = Field(max_length=2000)
    name: str | None = Field(default=None, description="By default, the URL's host.")


class WebhookChange(Body):
    name: str


@router.get("")
def list_webhooks(ctx: Ctx, page: Paged) -> list[WebhookView]:
    with ctx.fleet.read() as work:
        return list(page.of(webhooks.everything(work)))


@router.post("")
def add_webhook(ctx: Ctx, body: NewWebhook) -> WebhookView:
    with ctx.write() as work:
        added = webhooks.add(work, body.url, body.name)
        work.subject = f"{added.name} ({added.url})"
        return added


@router.patch("/{webhook_id}")
def change_webhook(ctx: Ctx, webhook_id: RowId, body: WebhookChange) -> WebhookView:
    with ctx.write() as work:
        webhooks.rename(work, webhook := webhooks.find(work, webhook_id), body.name)
        work.subject = webhook.name
        return webhooks.view(work, webhook)


@router.post("/{webhook_id}/test")
def test_webhook(ctx: Ctx, webhook_id: RowId) -> WebhookView:
    """Posts a `webhook.test` message at once. `problem` is null if the receiver took it."""
    with ctx.fleet.read() as work:
        webhook = webhooks.find(work, webhook_id)
    outcome = webhook_sender.send_test(ctx.fleet, webhook)
    with ctx.write() as work:
        webhook_sender.note(work, webhook := webhooks.find(work, webhook_id), outcome)
        work.subject = webhook.name
        return webhooks.view(work, webhook)


@router.delete("/{webhook_id}", status_code=204)
def remove_webhook(ctx: Ctx, webhook_id: RowId) -> None:
    webhooks.empty_queue(ctx.fleet, webhook_id)
    with ctx.write() as work:
        work.subject = (webhook := webhooks.find(work, webhook_id)).name
        webhooks.remove(work, webhook)
