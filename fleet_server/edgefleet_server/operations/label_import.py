"""Imports labels for many devices by name, of which some may not have enrolled yet."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel
from sqlalchemy import select
from sqlmodel import col

from edgefleet_server.batches import in_batches
from edgefleet_server.fleet import Fleet, Work
from edgefleet_server.governance import audit
from edgefleet_server.operations import device_changes
from edgefleet_server.store.bulk import AT_ONCE, insert_into, slices
from edgefleet_server.store.tables.devices import Device, ExpectedDevice

Rows = Mapping[str, Mapping[str, str]]  # Changes to labels, by name.


class Labelled(BaseModel):
    updated: int
    unchanged: int  # Enrolled, and had those labels already.
    expected: list[str]  # Not enrolled yet. They get their labels when they do.


def import_labels(fleet: Fleet, who: str, rows: Rows) -> Labelled:
    """Checks every row before it writes any. A repeat changes nothing more."""
    with fleet.read() as work:
        ids = _enrolled(work, list(rows))
        change = device_changes.Label({device: rows[name] for name, device in ids.items()})
        altered = device_changes.check(work, change, list(ids.values()))
        expected = rows.keys() - ids.keys()
        news = list(_news(work, rows, sorted(expected)))

    def expect(work: Work, names: Sequence[str]) -> int:
        late = _enrolled(work, names)  # Since the check.
        expected.difference_update(late)
        _keep(work, who, _news(work, rows, [it for it in names if it not in late]))
        labelling = device_changes.Label({device: rows[name] for name, device in late.items()})
        return device_changes.apply(work, who, labelling, list(late.values()))

    updated = device_changes.carry_out(fleet, who, change, altered) + in_batches(
        fleet, news, expect, AT_ONCE
    )
    unchanged = len(rows) - len(expected) - updated
    return Labelled(updated=updated, unchanged=unchanged, expected=sorted(expected))


def _enrolled(work: Work, names: Sequence[str]) -> dict[str, str]:
    """Returns the ids, by name, of the devices that are enrolled."""
    query = select(col(Device.name), col(Device.id)).where(col(Device.revoked).is_(None))
    return _by_name(work, query, Device.name, names)


def _news(work: Work, rows: Rows, names: Sequence[str]) -> dict[str, dict[str, str]]:
    """Returns the labels that will wait for each of these devices, where those change."""
    held = _by_name(
        work,
        select(col(ExpectedDevice.name), col(ExpectedDevice.labels)),
        ExpectedDevice.name,
        names,
    )
    after = (
        (name, device_changes.relabelled(name, held.get(name, {}), rows[name])) for name in names
    )
    return {name: labels for name, labels in after if labels != held.get(name)}


def _keep(work: Work, who: str, news: Rows) -> None:
    if news:
        insert = insert_into(work.db, ExpectedDevice)
        upsert = insert.on_conflict_do_update(
            index_elements=["name"], set_={"labels": insert.excluded.labels}
        )
        work.db.execute(upsert, [{"name": name, "labels": it} for name, it in news.items()])
        audit.record(work, who, "expect_devices", " ".join(news))


def _by_name(work: Work, query: Any, column: str, names: Sequence[str]) -> dict[str, Any]:
    found = (work.db.execute(query.where(col(column).in_(some))) for some in slices(names))
    return {row[0]: row[1] for rows in found for row in rows}
