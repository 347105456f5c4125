"""The server keeps count of its running time, and notes when each upload was last offered."""

import json
import time
from datetime import datetime, timedelta, timezone

import sqlalchemy as sa
from alembic import op

from edgefleet_server.store.migrations.versions.first import STRING

revision = "5"
down_revision = "4"


def upgrade() -> None:
    op.create_table(
        "upload",
        sa.Column("sha256", STRING, nullable=False),
        sa.Column("offered", sa.Float(), nullable=False),
        sa.PrimaryKeyConstraint("sha256"),
    )
    saved = op.create_table(
        "savedtimeline",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("timeline", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    # The clock may be wrong at this very start. The server signed a timestamp on its last day.
    newest = "SELECT text FROM signedmetadata WHERE role = 'timestamp' ORDER BY version DESC"
    if text := op.get_bind().execute(sa.text(newest)).scalar():
        expires = datetime.fromisoformat(json.loads(text)["signed"]["expires"].removesuffix("Z"))
        signed = (expires.replace(tzinfo=timezone.utc) - timedelta(days=14)).timestamp()
        timeline = {"ran": 0, "stretches": [[0, min(signed, time.time())]]}
        op.bulk_insert(saved, [{"id": 1, "timeline": json.dumps(timeline)}])
