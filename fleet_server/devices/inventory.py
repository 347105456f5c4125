"""Finding and changing devices."""

from collections.abc import Mapping

from sqlmodel import col, select, update

from fleet_server.devices import assignments, labels, standing
from fleet_server.errors import ConflictError, UnknownError
from fleet_server.fleet import Work
from fleet_server.store.tables import Device


def active_devices(work: Work) -> list[Device]:
    query = select(Device).where(col(Device.revoked).is_(None))
    return list(work.db.exec(query.order_by(Device.name)))


def revoked_ids(work: Work) -> list[str]:
    query = select(Device.id).where(col(Device.revoked).is_not(None))
    return list(work.db.exec(query.order_by(Device.id)))


def select_devices(work: Work, select: Mapping[str, str], group: str | None = None) -> list[Device]:
    wanted = labels.selectors(work, select, group)
    return [it for it in active_devices(work) if all(labels.matches(it, one) for one in wanted)]


def named(work: Work, name: str) -> Device | None:
    query = select(Device).where(Device.name == name, col(Device.revoked).is_(None))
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


def mark_all_offline(work: Work) -> None:
    work.db.exec(update(Device).values(online_until=0))


def rename(work: Work, device: Device, name: str) -> None:
    if name != device.name:
        check_name_is_free(work, name)
        device.name = name


def cap_bandwidth(work: Work, device: Device, bytes_per_second: int) -> None:
    """Zero lifts the cap."""
    device.bytes_per_second = bytes_per_second or None
    assignments.advance(work, device)


def ask_for_benchmark(work: Work, device: Device) -> None:
    assignments.advance(work, device)
    device.benchmark = device.sequence


def revoke(work: Work, device: Device) -> None:
    device.revoked, device.online_until = device.revoked or work.now, 0
    standing.forget(work, device)
