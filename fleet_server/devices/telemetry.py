"""Takes in devices' telemetry, and counts each record exactly once."""

import msgspec
from sqlmodel import col, delete, select

from fleet_server.fleet import Work
from fleet_server.monitoring import rollups, watch
from fleet_server.monitoring.alerts import raise_alert
from fleet_server.monitoring.stats import stats_of
from fleet_server.rollouts import evidence
from fleet_server.store.history import DeviceEvent, Received
from fleet_server.store.tables import Device
from ota.messages import MAX_MODELS
from ota.telemetry import Batch, Benchmark, Body, Event, Metrics, Receipt, Vitals

ALERTING_EVENTS = frozenset({"cannot_roll_back", "rolled_back", "camera_lost"})
# A device repeats only its oldest batch, so once it has moved on, only a late copy can come.
REMEMBERED_SECONDS = 3600
REMEMBERED_FROM_A_FILE_SECONDS = 400 * 86_400
_LOOKUPS_AT_ONCE = 500

_BODY: msgspec.json.Decoder[Body] = msgspec.json.Decoder(Body)


def store(work: Work, device: Device, batch: Batch, written: float | None = None) -> int:
    """How many records were new. One of a kind that this version does not know is passed over.

    `written` is when a file was written, for a batch that came in one.
    """
    known, added = _known(work, device, [record.id for record in batch.records]), 0
    kept = work.now + (REMEMBERED_FROM_A_FILE_SECONDS if written else 0)
    for record in batch.records:
        if row := known.get(record.id):
            row.at = max(row.at, kept)
            continue
        try:
            body = _BODY.decode(record.body)
        except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError):
            continue
        known[record.id] = Received(device=device.id, record=record.id, at=kept)
        work.db.add(known[record.id])
        _take(work, device, max((written or work.now) - record.age, device.enrolled), body)
        added += 1
    passed = col(Received.at) < work.now - REMEMBERED_SECONDS
    work.db.exec(delete(Received).where(col(Received.device) == device.id, passed))
    return added


def last_receipt(device: Device) -> Receipt | None:
    """For what arrived in a file. The device's next bundle carries it back."""
    return Receipt(device.imported_through) if device.imported_through else None


def _take(work: Work, device: Device, at: float, body: Body) -> None:
    if isinstance(body, Event):
        work.db.add(DeviceEvent(device=device.id, at=at, **msgspec.structs.asdict(body)))
        if body.code in ALERTING_EVENTS:
            subject = f"{body.model}:{body.version}: " if body.version else ""
            raise_alert(work, body.code, subject + body.message, device)
    elif isinstance(body, Vitals):
        device.vitals = body
        rollups.add_vitals(work, device, at, body)
        watch.watch_vitals(work, device, body)
    elif isinstance(body, Benchmark):
        device.benchmarks = (body, *device.benchmarks)[:MAX_MODELS]
        device.benchmarks_done += 1
    else:
        stats = stats_of(body)
        rollups.add_traffic(work, device, at, body, stats)
        evidence.add(work, device, body, stats)
        if isinstance(body, Metrics):
            watch.watch_drift(work, device, body, stats)


def _known(work: Work, device: Device, ids: list[str]) -> dict[str, Received]:
    query = select(Received).where(Received.device == device.id)
    return {
        row.record: row
        for at in range(0, len(ids), _LOOKUPS_AT_ONCE)
        for row in work.db.exec(
            query.where(col(Received.record).in_(ids[at : at + _LOOKUPS_AT_ONCE]))
        )
    }
