"""Devices move to a timing's winner in steps."""

import sqlalchemy as sa
from alembic import op

from edgefleet_server.store.migrations.versions.first import STRING

revision = "13"
down_revision = "12"


def upgrade() -> None:
    key = ("model", "version", "kind")
    op.create_table(
        "movestep",
        *(sa.Column(name, STRING, nullable=False) for name in (*key, "winner")),
        sa.Column("room", sa.Integer(), nullable=False),
        sa.Column("moving", sa.Text(), nullable=False),
        sa.Column("joined", sa.Float(), nullable=False),
        sa.Column("is_awaited", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint(*key),
    )
