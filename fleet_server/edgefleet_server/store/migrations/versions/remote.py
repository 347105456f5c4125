"""Devices get settings and commands, models can be removed, and devices retired."""

from typing import Any

import sqlalchemy as sa
from alembic import op

from edgefleet_server.store.migrations.versions.first import LARGE, STRING

revision = "8"
down_revision = "7"


def _columns(kind: Any, names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names.split()]


def upgrade() -> None:
    serial = sa.Column("settings_serial", sa.Text(), nullable=False, server_default="[0,0]")
    op.add_column("device", serial)
    for name in ("has_commands", "retiring"):
        op.add_column(
            "device", sa.Column(name, sa.Boolean(), nullable=False, server_default=sa.false())
        )
    op.create_table(
        "settingschange",
        *_columns(sa.Integer(), "id waves_sent"),
        *_columns(sa.Text(), "scope given removed differences"),
        *_columns(STRING, "device secrets who state reason"),
        *_columns(sa.Float(), "created wave_began"),
        *_columns(sa.Boolean(), "from_file reaches_all is_settled"),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "settingsofdevice",
        *_columns(STRING, "device secrets state reason"),
        *_columns(sa.Integer(), "admitted change attempt"),
        *_columns(sa.Text(), "altered digests plain problems issued"),
        sa.ForeignKeyConstraint(["device"], ["device.id"]),
        sa.PrimaryKeyConstraint("device"),
    )
    op.create_table(
        "devicecommand",
        *_columns(STRING, "device action instance who state reason"),
        *_columns(LARGE, "number"),
        *_columns(sa.Text(), "query"),
        *_columns(sa.Float(), "created expires"),
        sa.ForeignKeyConstraint(["device"], ["device.id"]),
        sa.PrimaryKeyConstraint("device", "number"),
    )
    op.create_table(
        "removal",
        *_columns(sa.Integer(), "id after"),
        *_columns(STRING, "model"),
        *_columns(sa.Text(), "scope"),
        *_columns(sa.Float(), "created"),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("ix_settings_progress", "settingsofdevice", ["change", "state"])
    for table, column in (
        ("settingschange", "device"),
        ("settingschange", "is_settled"),
        ("devicecommand", "created"),
        ("removal", "model"),
    ):
        op.create_index(f"ix_{table}_{column}", table, [column])
