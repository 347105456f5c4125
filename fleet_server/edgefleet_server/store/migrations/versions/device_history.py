"""Devices get a log of their connections, and audit entries a link to their device."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import sqlalchemy as sa
from alembic import op

from edgefleet_server.store.migrations.versions.first import STRING

revision = "3"
down_revision = "2"

_ABOUT_A_DEVICE = (
    *("enrol", "change_device", "approve_device", "revoke_device", "pin_device", "unpin_device"),
    *("ask_for_benchmark", "import_report", "label_devices"),
)


def upgrade() -> None:
    op.create_table(
        "connectionlog",
        sa.Column("device", STRING, nullable=False),
        sa.Column("changes", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["device"], ["device.id"]),
        sa.PrimaryKeyConstraint("device"),
    )
    links = op.create_table(
        "auditeddevice",
        sa.Column("entry", sa.Integer(), nullable=False),
        sa.Column("device", STRING, nullable=False),
        sa.PrimaryKeyConstraint("entry", "device"),
    )
    op.create_index(op.f("ix_auditeddevice_device"), "auditeddevice", ["device"], unique=False)
    database = op.get_bind()
    known = set(database.scalars(sa.text("SELECT id FROM device")))
    query = sa.text(
        "SELECT id, who, action, subject FROM auditentry WHERE action IN :a ORDER BY id"
    )
    entries = database.execute(query.bindparams(sa.bindparam("a", _ABOUT_A_DEVICE, expanding=True)))
    op.bulk_insert(links, [{"entry": a, "device": b} for a, b in _links(entries, known)])


def _links(entries: Iterable[Any], known: set[str]) -> Iterator[tuple[int, str]]:
    """Follows enrolments, renames and revocations, to know who had each name at the time."""
    holders: dict[str, str] = {}  # Ids by name.
    names: dict[str, str] = {}
    for number, who, action, subject in entries:
        if action == "label_devices":  # Its JSON may be cut short.
            listed = set(re.findall(r'"([^"]+)":\{', subject.removeprefix('{"devices":')))
            yield from ((number, holders[it]) for it in listed if it in holders)
            continue
        first, _, rest = subject.partition(" ")
        first = first.rstrip(",")
        if not (device := first if first in known else holders.get(first)):
            continue
        yield number, device
        renamed = re.match(r'\{"name":"([^"]+)"', rest) if action == "change_device" else None
        if renamed or action == "revoke_device":
            holders.pop(names.pop(device, ""), None)
        if renamed or action == "enrol":
            names[device] = renamed[1] if renamed else who.removeprefix("device:")
            holders[names[device]] = device
