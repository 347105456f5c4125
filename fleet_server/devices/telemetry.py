"""Stores devices' metrics and events, each exactly once."""

from typing import Any

import msgspec
from sqlmodel import col, delete, select

from fleet_server.alerts import raise_alert
from fleet_server.fleet import Work
from fleet_server.rollouts import members
from fleet_server.store.tables import Device, DeviceEvent, Measurement, Report
from ota.telemetry import Batch, Body, Event, Metrics, Receipt

KEEP_REPORTS_SECONDS = 30 * 86_400
KEEP_EVENTS_SECONDS = 400 * 86_400
ALERTING_EVENTS = frozenset({"cannot_roll_back", "rolled_back", "fallback", "camera_lost"})
_LOOKUPS_AT_ONCE = 500

_BODY: msgspec.json.Decoder[Body] = msgspec.json.Decoder(Body)


def store(work: Work, device: Device, batch: Batch, sent: float) -> int:
    """How many records were new. One of a kind that this version does not know is passed over."""
    known, added = _known(work, device, [record.id for record in batch.records]), 0
    for record in batch.records:
        try:
            body = _BODY.decode(record.body)
        except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError):
            continue
        if record.id in known:
            continue
        known.add(record.id)
        added += 1
        at = max(sent - record.age, device.enrolled)
        fields: dict[str, Any] = {"device": device.id, "record": record.id, "at": at}
        if isinstance(body, Metrics):
            work.db.add(Report(**fields, **msgspec.structs.asdict(body)))
            members.count_samples(work, device, body)
        elif not isinstance(body, Event):
            work.db.add(Measurement(**fields, kind=type(body).__name__, body=body))
        else:
            work.db.add(DeviceEvent(**fields, **msgspec.structs.asdict(body)))
            if body.code in ALERTING_EVENTS:
                subject = f"{body.model}:{body.version}: " if body.version else ""
                raise_alert(work, body.code, subject + body.message, device)
    return added


def last_receipt(device: Device) -> Receipt | None:
    """For what arrived in a file. The device's next bundle carries it back."""
    return Receipt(device.imported_through) if device.imported_through else None


def forget_old(work: Work) -> None:
    for table in (Report, Measurement):
        work.db.exec(delete(table).where(col(table.at) < work.now - KEEP_REPORTS_SECONDS))
    work.db.exec(delete(DeviceEvent).where(col(DeviceEvent.at) < work.now - KEEP_EVENTS_SECONDS))


def _known(work: Work, device: Device, ids: list[str]) -> set[str]:
    known: set[str] = set()
    for start in range(0, len(ids), _LOOKUPS_AT_ONCE):
        some = ids[start : start + _LOOKUPS_AT_ONCE]
        for table in (Report, Measurement, DeviceEvent):
            query = select(table.record).where(table.device == device.id)
            known.update(work.db.exec(query.where(col(table.record).in_(some))))
    return known
