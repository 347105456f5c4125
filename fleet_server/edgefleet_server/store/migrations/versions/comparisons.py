"""Releases are compared with each other, and drift no longer with a release's own samples."""

import sqlalchemy as sa
from alembic import op

from edgefleet_server.store.migrations.versions.first import STRING

revision = "2"
down_revision = "1"


def upgrade() -> None:
    op.create_table(
        "buildercomparison",
        sa.Column("name", STRING, nullable=False),
        sa.Column("version", STRING, nullable=False),
        sa.Column("old", STRING, nullable=False),
        sa.Column("found", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("name", "version", "old"),
    )
    op.add_column(
        "rollout", sa.Column("comparisons", sa.Text(), nullable=False, server_default="[]")
    )
    op.add_column("member", sa.Column("compared", sa.Text(), nullable=True))
    op.add_column("artifact", sa.Column("synthetic", sa.Boolean(), nullable=True))
    with op.batch_alter_table("artifact") as artifact:
        artifact.drop_column("baseline")  # A copy of what the manifest holds.
