"""Cameras report their state and counts, and a command can name one."""

from typing import Any

import sqlalchemy as sa
from alembic import op

from edgefleet_server.store.migrations.versions.first import LARGE, STRING

revision = "9"
down_revision = "8"


def _columns(kind: Any, names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names.split()]


def upgrade() -> None:
    op.add_column("devicecommand", sa.Column("camera", STRING, nullable=False, server_default=""))
    op.create_table(
        "rulecount",
        *_columns(STRING, "device camera rule kind model version setup"),
        *_columns(sa.Integer(), "span"),
        *_columns(LARGE, "start events"),
        *_columns(sa.Float(), "watched"),
        sa.ForeignKeyConstraint(["device"], ["device.id"]),
        sa.PrimaryKeyConstraint(
            "device", "span", "start", "camera", "rule", "kind", "model", "version", "setup"
        ),
    )
    op.create_index("ix_rulecount_period", "rulecount", ["span", "start"])
    op.create_table(
        "camerasofdevice",
        *_columns(STRING, "device"),
        *_columns(sa.Text(), "states series"),
        *_columns(LARGE, "shift"),
        *_columns(sa.Integer(), "day"),
        *_columns(sa.Float(), "through"),
        sa.ForeignKeyConstraint(["device"], ["device.id"]),
        sa.PrimaryKeyConstraint("device"),
    )
