"""Alerts have subjects, webhooks have names, and deliveries have an order."""

import json
import re
import time
from datetime import datetime
from urllib.parse import urlsplit

import sqlalchemy as sa
from alembic import op

from edgefleet_server.store.migrations.versions.first import LARGE, STRING

revision = "7"
down_revision = "6"

# Where each kind of message named its subject.
_SUBJECTS = {
    "camera_lost": r"Camera (\S+) is lost",
    "fallback": r"([^\s:]+): ",
    "rolled_back": r"([^\s:]+):\S+: ",
    "cannot_roll_back": r"([^\s:]+):\S+: ",
}


def upgrade() -> None:
    op.add_column("alert", sa.Column("subject", STRING, nullable=False, server_default=""))
    run = op.get_bind().execute
    revoked = "SELECT revoked FROM device WHERE device.id = alert.device"
    run(sa.text(f"UPDATE alert SET resolved = ({revoked}) WHERE resolved IS NULL"))
    for id, code, message in run(
        sa.text("SELECT id, code, message FROM alert WHERE resolved IS NULL")
    ).all():
        if code in _SUBJECTS and (found := re.match(_SUBJECTS[code], message)):
            update = sa.text("UPDATE alert SET subject = :subject WHERE id = :id")
            run(update, {"subject": found[1], "id": id})
    _name_webhooks()
    _number_deliveries()


def _name_webhooks() -> None:
    op.add_column("webhook", sa.Column("name", STRING, nullable=False, server_default=""))
    op.add_column("webhook", sa.Column("delivered", sa.Float(), nullable=True))
    op.add_column(
        "webhook", sa.Column("failures", sa.Integer(), nullable=False, server_default="0")
    )
    op.add_column("webhook", sa.Column("due", sa.Float(), nullable=False, server_default="0"))
    run, taken = op.get_bind().execute, set()
    for id, url in run(sa.text("SELECT id, url FROM webhook ORDER BY id")).all():
        try:
            host = (urlsplit(url).hostname or "webhook")[:56]
        except ValueError:
            host = "webhook"
        taken.add(name := f"{host} {id}" if host in taken or host.isdigit() else host)
        run(sa.text("UPDATE webhook SET name = :name WHERE id = :id"), {"name": name, "id": id})


def _number_deliveries() -> None:
    waiting = op.get_bind().execute(sa.text("SELECT id, webhook, body FROM delivery")).all()
    op.drop_table("delivery")
    delivery = op.create_table(
        "delivery",
        sa.Column("number", LARGE, nullable=False),
        sa.Column("id", STRING, nullable=False),
        sa.Column("webhook", sa.Integer(), nullable=False),
        sa.Column("topic", STRING, nullable=False),
        sa.Column("body", STRING, nullable=False),
        sa.Column("created", sa.Float(), nullable=False),
        sa.Column("due", sa.Float(), nullable=False),
        sa.Column("tries", sa.Integer(), nullable=False),
        sa.ForeignKeyConstraint(["webhook"], ["webhook.id"]),
        sa.PrimaryKeyConstraint("number"),
    )
    op.create_index("ix_delivery_queue", "delivery", ["webhook", "number"])
    op.create_index("ix_delivery_topic", "delivery", ["webhook", "topic", "number"])

    def when(body: str) -> tuple[datetime, str]:
        said = json.loads(body)
        return datetime.fromisoformat(said["timestamp"]), said["type"]  # "raised" sorts first.

    fresh = {"topic": "", "created": time.time(), "due": 0, "tries": 0}
    op.bulk_insert(
        delivery, [it._asdict() | fresh for it in sorted(waiting, key=lambda it: when(it.body))]
    )
