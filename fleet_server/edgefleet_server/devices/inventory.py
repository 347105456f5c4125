"""Finding and changing devices."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgspec
from sqlalchemy import Text, type_coerce
from sqlalchemy.orm import load_only
from sqlmodel import col, func, select

from edgefleet_common.errors import InputError
from edgefleet_server.devices import assignments, labels
from edgefleet_server.domain.layers import Scope
from edgefleet_server.errors import ConflictError, UnknownError
from edgefleet_server.fleet import Work
from edgefleet_server.store.bulk import slices
from edgefleet_server.store.results import Results
from edgefleet_server.store.tables.devices import Device

_ACTIVE = col(Device.revoked).is_(None)
_ALL_IDS = select(Device.id).where(_ACTIVE).order_by(Device.name)
_REVOKED_IDS = select(Device.id).where(col(Device.revoked) > 0)

LABELS = type_coerce(Device.labels, Text)


def load(work: Work, ids: Iterable[str], *columns: Any) -> Iterator[Device]:
    """Yields the devices that exist, in the order given.

    With `columns`, reading any other column costs a query of its own.
    """
    query = select(Device).options(load_only(*columns)) if columns else select(Device)
    for some in slices(ids):
        work.rows.expect(some)
        found = {it.id: it for it in work.db.exec(query.where(col(Device.id).in_(some)))}
        yield from (found[it] for it in some if it in found)


def select_ids(work: Work, wanted: Mapping[str, str], group: str | None = None) -> list[str]:
    """Returns the ids of the devices that match, in the order of their names."""
    if not (selectors := list(filter(None, labels.selectors(work, wanted, group)))):
        return list(work.db.exec(_ALL_IDS))
    query = select(Device.id, Device.name, col(Device.labels)).where(_ACTIVE).order_by(Device.name)
    rows: Any = work.db.exec(query)
    return [it.id for it in rows if all(labels.matches(it, one) for one in selectors)]


def scope_of(work: Work, device: str | None, group: str | None, wanted: Mapping[str, str]) -> Scope:
    if device and (group or wanted):
        raise InputError("Name a device, or choose devices by group and labels, but not both.")
    if group:
        labels.find_group(work, group)
    chosen = tuple(sorted(labels.checked(dict(wanted)).items()))
    return Scope(find_device(work, device).id if device else "", group or "", chosen)


def ids_in(work: Work, scope: Scope) -> list[str]:
    if scope.device:
        return list(work.db.exec(_ALL_IDS.where(Device.id == scope.device)))
    is_gone = scope.group and not labels.group_exists(work, scope.group)
    return [] if is_gone else select_ids(work, dict(scope.select), scope.group or None)


def active_ids(work: Work) -> Results[str]:
    """Finds the devices that are not revoked, in the order of their names."""
    return Results(work.db, _ALL_IDS)


def count_revoked(work: Work, ids: Iterable[str]) -> int:
    return len(set(ids).intersection(work.db.exec(_REVOKED_IDS)))


def names_of(work: Work, ids: Sequence[str | None]) -> dict[str, str]:
    return dict(work.db.exec(select(Device.id, Device.name).where(col(Device.id).in_(ids))).all())


def blocked_ids(work: Work) -> list[str]:
    """Returns the revoked and the muted devices, which the broker must refuse."""
    muted = select(Device.id).where(Device.muted_until > work.now)
    return sorted({*work.db.exec(_REVOKED_IDS), *work.db.exec(muted)})


def named(work: Work, name: str) -> Device | None:
    query = select(Device).where(Device.name == name, _ACTIVE)
    return work.db.exec(query).first()


def find_device(work: Work, name_or_id: str) -> Device:
    if (device := work.db.get(Device, name_or_id) or named(work, name_or_id)) is None:
        raise UnknownError(f"There is no device {name_or_id!r}. See `edgefleet device list`.")
    return device


def check_name_is_free(work: Work, name: str) -> None:
    if named(work, name):
        raise ConflictError(
            f"A device is already named {name}. Choose another name, or revoke that device."
        )


def is_online(device: Device, now: float) -> bool:
    return now < device.online_until


def rename(work: Work, device: Device, name: str) -> None:
    if name != device.name:
        check_name_is_free(work, name)
        device.name = name


def cap_bandwidth(work: Work, device: Device, bytes_per_second: int) -> None:
    """Limits a device's download rate. Zero lifts the cap."""
    device.bytes_per_second = bytes_per_second or None
    assignments.advance(work, device)


def ask_for_benchmark(work: Work, device: Device) -> None:
    assignments.advance(work, device)
    device.benchmark = device.sequence


def by_labels(selector: Mapping[str, str]) -> list[Any]:
    """Builds the SQL conditions that do what `labels.matches` does.

    In JSON, a quoted pair cannot be part of another key or value.
    """

    def holds(key: str, value: str) -> Any:
        pair = msgspec.json.encode({key: value}).decode()[1:-1]
        return func.replace(LABELS, pair, "") != LABELS  # LIKE would ignore case.

    return [Device.name == it if key == "name" else holds(key, it) for key, it in selector.items()]


def count_matching(work: Work, selector: Mapping[str, str]) -> int:
    """Counts the devices that match and are not revoked."""
    query = select(func.count()).select_from(Device).where(col(Device.revoked).is_(None))
    return work.db.exec(query.where(*by_labels(selector))).one()


def revoked_ids(work: Work, wanted: Mapping[str, str], group: str | None) -> Results[str]:
    query = select(Device.id).where(col(Device.revoked).is_not(None))
    conditions = (it for one in labels.selectors(work, wanted, group) for it in by_labels(one))
    return Results(work.db, query.where(*conditions).order_by(Device.name, Device.id))


def find_even_if_revoked(work: Work, name_or_id: str) -> Device:
    """Finds a device to show.

    A name means the one that has it now, or else the last that had it.
    """
    newest = (col(Device.revoked).is_not(None), col(Device.revoked).desc())
    query = select(Device).where(Device.name == name_or_id).order_by(*newest).limit(1)
    found = work.db.get(Device, name_or_id) or work.db.exec(query).first()
    return found or find_device(work, name_or_id)
