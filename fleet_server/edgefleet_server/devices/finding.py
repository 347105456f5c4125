"""Finds devices in SQL by their labels, and by name even once they are revoked."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from sqlalchemy import Text, type_coerce
from sqlmodel import col, func, select
from sqlmodel.sql.expression import SelectOfScalar

from edgefleet_server.devices import inventory
from edgefleet_server.fleet import Work
from edgefleet_server.store.tables.devices import Device

LABELS = type_coerce(Device.labels, Text)


def by_labels(selector: Mapping[str, str]) -> list[Any]:
    """As `labels.matches` does. In JSON, a quoted pair cannot be part of another key or value."""

    def holds(key: str, value: str) -> Any:
        pair = msgspec.json.encode({key: value}).decode()[1:-1]
        return func.replace(LABELS, pair, "") != LABELS  # LIKE would ignore case.

    return [Device.name == it if key == "name" else holds(key, it) for key, it in selector.items()]


def count(work: Work, selector: Mapping[str, str]) -> int:
    """Of those that are not revoked."""
    query = select(func.count()).select_from(Device).where(col(Device.revoked).is_(None))
    return work.db.exec(query.where(*by_labels(selector))).one()


def revoked_ids(selectors: Iterable[Mapping[str, str]]) -> SelectOfScalar[str]:
    query = select(Device.id).where(col(Device.revoked).is_not(None))
    conditions = (it for selector in selectors for it in by_labels(selector))
    return query.where(*conditions).order_by(Device.name, Device.id)


def even_if_revoked(work: Work, name_or_id: str) -> Device:
    """For looking only. A name means the device that has it now, or else the last that had it."""
    newest = (col(Device.revoked).is_not(None), col(Device.revoked).desc())
    query = select(Device).where(Device.name == name_or_id).order_by(*newest).limit(1)
    found = work.db.get(Device, name_or_id) or work.db.exec(query).first()
    return found or inventory.find_device(work, name_or_id)
