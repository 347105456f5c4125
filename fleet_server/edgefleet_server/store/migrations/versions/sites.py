"""Releases are compared at each site, and a rollout can be held at one."""

import sqlalchemy as sa
from alembic import op

from edgefleet_server.store.migrations.versions.first import STRING

revision = "11"
down_revision = "10"


def upgrade() -> None:
    op.create_table(
        "fieldcomparison",
        sa.Column("name", STRING, nullable=False),
        sa.Column("version", STRING, nullable=False),
        sa.Column("old", STRING, nullable=False),
        sa.Column("found", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("name", "version", "old"),
    )
    op.add_column("rollout", sa.Column("held", sa.Text(), nullable=False, server_default="{}"))
