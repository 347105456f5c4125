"""Alerts, and the webhooks that pass them on."""

from sqlmodel import Field, Index

from edgefleet_server.store.columns import Table, large


class Alert(Table, table=True):
    __table_args__ = (Index("ix_alert_open", "resolved", "acknowledged", "code"),)

    id: int = Field(default=None, primary_key=True)
    code: str
    device: str | None = Field(default=None, foreign_key="device.id", index=True)
    rollout: int | None = Field(default=None, foreign_key="rollout.id")
    subject: str = ""  # The camera, model or key, where there may be several.
    message: str
    raised: float
    acknowledged: float | None = None
    resolved: float | None = None


class Webhook(Table, table=True):
    id: int = Field(default=None, primary_key=True)
    name: str
    url: str  # This and the next are encrypted. See `webhooks.receiver_of`.
    secret: str
    problem: str | None = None  # With the last try.
    delivered: float | None = None  # When its receiver last took something.
    failures: int = 0  # In a row.
    due: float = 0  # Nothing is tried before then.


class Delivery(Table, table=True):
    __table_args__ = (
        Index("ix_delivery_queue", "webhook", "number"),
        Index("ix_delivery_topic", "webhook", "topic", "number"),
    )

    number: int = large(default=None, primary_key=True)  # Its place in the queue.
    id: str  # As the receiver sees it.
    webhook: int = Field(foreign_key="webhook.id")
    topic: str  # None overtakes an earlier one of its topic.
    body: str
    created: float
    due: float = 0  # Once it has been set aside.
    tries: int = 0
