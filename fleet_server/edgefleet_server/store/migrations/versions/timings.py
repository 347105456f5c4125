"""Devices time a release's artifacts for their kind of hardware."""

import sqlalchemy as sa
from alembic import op

from edgefleet_server.store.migrations.versions.first import LARGE, STRING

revision = "12"
down_revision = "11"


def upgrade() -> None:
    op.add_column("intent", sa.Column("timing", sa.Text(), nullable=True))
    key = ("model", "version", "kind", "device")
    op.create_table(
        "devicetiming",
        *(sa.Column(name, STRING, nullable=False) for name in (*key, "hardware")),
        sa.Column("number", LARGE, nullable=False),
        sa.Column("asked", sa.Float(), nullable=False),
        sa.Column("found", sa.Text(), nullable=True),
        sa.Column("refused", sa.Text(), nullable=False),
        sa.Column("is_open", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(["device"], ["device.id"]),
        sa.PrimaryKeyConstraint(*key),
    )
    op.create_index("ix_devicetiming_is_open", "devicetiming", ["is_open"])
