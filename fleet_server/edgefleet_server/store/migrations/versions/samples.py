"""Samples from the field, and the permission to see them."""

from typing import Any

import sqlalchemy as sa
from alembic import op

from edgefleet_server.store.migrations.versions.first import LARGE, STRING

revision = "10"
down_revision = "9"


def _columns(kind: Any, names: str, *, nullable: bool = False) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=nullable) for name in names.split()]


def _of_a_device(name: str, key: str, *columns: sa.Column[Any]) -> None:
    op.create_table(
        name,
        *_columns(STRING, key),
        *columns,
        sa.ForeignKeyConstraint(["device"], ["device.id"]),
        sa.PrimaryKeyConstraint(*key.split()),
    )


def upgrade() -> None:
    for table in ("user", "apitoken"):
        column: Any = sa.Column("samples", sa.Boolean(), nullable=False, server_default=sa.false())
        op.add_column(table, column)
    # Only the token in the server's own folder, whose reader can read the samples' files too.
    op.execute("""UPDATE apitoken SET samples = true WHERE name = 'admin' AND role = 'admin'
        AND "user" IS NULL AND expires IS NULL""")
    op.create_table(
        "storedsample",
        *_columns(sa.Integer(), "number"),
        *_columns(STRING, "id model device own_id site version rule classes scene split"),
        *_columns(STRING, "state label_source"),
        *_columns(sa.Float(), "taken received"),
        *_columns(sa.Float(), "score", nullable=True),
        *_columns(sa.Boolean(), "disputed"),
        *_columns(LARGE, "charge"),
        sa.ForeignKeyConstraint(["device"], ["device.id"]),
        sa.PrimaryKeyConstraint("number"),
        sa.UniqueConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_sample_order", "storedsample", ["model", "number"])
    op.create_index("ix_sample_origin", "storedsample", ["device", "own_id"], unique=True)
    op.create_index(
        "ix_sample_kinds", "storedsample", ["model", "site", "rule", "version", "state"]
    )
    for name in ("received", "charge"):
        op.create_index(f"ix_storedsample_{name}", "storedsample", [name])
    op.create_table(
        "sealedsample",
        *_columns(sa.Integer(), "number"),
        *_columns(STRING, "sha256"),
        *_columns(sa.LargeBinary(), "fingerprint", nullable=True),
        *_columns(sa.LargeBinary(), "content"),
        sa.ForeignKeyConstraint(["number"], ["storedsample.number"]),
        sa.PrimaryKeyConstraint("number"),
    )
    op.create_index("ix_sealedsample_sha256", "sealedsample", ["sha256"])
    op.create_table(
        "samplekey",
        *_columns(sa.Integer(), "number"),
        *_columns(sa.LargeBinary(), "key"),
        sa.PrimaryKeyConstraint("number"),
    )
    _of_a_device("erasedsample", "device own_id")
    _of_a_device("lastupload", "device", *_columns(STRING, "sha256"))
    _of_a_device(
        "samplereceipt", "device own_id", *_columns(LARGE, "revision"), *_columns(sa.Float(), "at")
    )
