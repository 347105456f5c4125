"""Alerts, and the webhooks that pass them on."""

from sqlmodel import Field, Index

from fleet_server.store.columns import Table


class Alert(Table, table=True):
    __table_args__ = (Index("ix_alert_open", "resolved", "acknowledged", "code"),)

    id: int = Field(default=None, primary_key=True)
    code: str
    device: str | None = Field(default=None, foreign_key="device.id", index=True)
    rollout: int | None = Field(default=None, foreign_key="rollout.id")
    message: str
    raised: float
    acknowledged: float | None = None
    resolved: float | None = None


class Webhook(Table, table=True):
    id: int = Field(default=None, primary_key=True)
    url: str
    secret: str
    problem: str | None = None


class Delivery(Table, table=True):
    id: str = Field(primary_key=True)
    webhook: int = Field(foreign_key="webhook.id")
    body: str
    due: float = Field(index=True)
    tries: int = 0
