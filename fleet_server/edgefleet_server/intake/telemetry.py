"""Takes in devices' telemetry, and counts each record exactly once."""

from collections.abc import Collection, Iterator, Sequence

import msgspec
from sqlalchemy import bindparam, func, select

from edgefleet_ota.counts import CameraReport
from edgefleet_ota.messages import MAX_MODELS
from edgefleet_ota.telemetry import Batch, Benchmark, Body, Event, Metrics, Vitals
from edgefleet_ota.timing import Timing
from edgefleet_server.devices import timings
from edgefleet_server.domain.stats import stats_of
from edgefleet_server.fleet import Fleet, Work
from edgefleet_server.monitoring import device_alerts, overload, rollups, rule_counts
from edgefleet_server.monitoring.rollups import Traffic
from edgefleet_server.rollouts import evidence
from edgefleet_server.store.bulk import insert_into, slices, table_of
from edgefleet_server.store.tables.devices import Device
from edgefleet_server.store.tables.telemetry import DeviceEvent, Received

# All that this reads of a device.
COLUMNS = (Device.name, Device.enrolled, Device.revoked, Device.windows)

_BODY: msgspec.json.Decoder[Body] = msgspec.json.Decoder(Body)

# A device repeats only its oldest batch, so once it has moved on, only a late copy can come.
REMEMBERED_SECONDS = 3600
REMEMBERED_FROM_A_FILE_SECONDS = 400 * 86_400

Key = tuple[str, str]  # A device, and its id for a record.

_TABLE = table_of(Received)
_OF_DEVICE = _TABLE.c.device == bindparam("sender")
_EARLIER = _TABLE.c.at < bindparam("moment")


def store(work: Work, batches: Sequence[tuple[Device, Batch]], written: float | None = None) -> int:
    """Stores batches of records, and returns how many were new.

    `written` is when a file was written, if they came in one.
    """
    for device, batch in batches:
        if isinstance(batch.kept_through, str):
            _remember_for_long(work, device.id, batch.kept_through)
    records = _readable(batches, written or work.now)
    new = _note_received(work, records, in_a_file=written is not None)
    traffic, vitals, cameras = [], [], []
    for device, at, body, restarted in (record for key, record in records.items() if key in new):
        if isinstance(body, Event):
            _take_event(work, device, at, body)
        elif isinstance(body, Vitals):
            device.vitals = body
            vitals.append((device.id, at, body))
            device_alerts.watch_vitals(work, device, body)
        elif isinstance(body, CameraReport):
            cameras.append(rule_counts.Arrived(device, body, at, restarted))
        elif isinstance(body, Timing):
            timings.take(work, device.id, body)
        elif isinstance(body, Benchmark):
            device.benchmarks = (body, *device.benchmarks)[:MAX_MODELS]
            device.benchmarks_done += 1
        else:
            traffic.append(Traffic(device.id, at, body, stats_of(body)))
            if isinstance(body, Metrics):
                device_alerts.watch_drift(work, device, at, body)
                device_alerts.watch_cameras(work, device, at, body)
    work.db.flush()
    overload.watch(work, [device for device, _ in batches], traffic)
    rollups.add_vitals(work, vitals)
    rule_counts.add(work, cameras, written or work.now)
    evidence.add(work, traffic)
    rollups.add_traffic(work, traffic)
    return len(new)


def _readable(
    batches: Sequence[tuple[Device, Batch]], sent: float
) -> dict[Key, tuple[Device, float, Body, bool]]:
    """Decodes the records, and skips those of a kind that this version does not know."""
    records = {}
    for device, batch in batches:
        for record in batch.records:
            try:
                body = _BODY.decode(record.body)
            except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError):
                continue
            at = min(max(sent - record.age, device.enrolled), sent)
            records[device.id, record.id] = device, at, body, record.restarted
    return records


def _take_event(work: Work, device: Device, at: float, event: Event) -> None:
    said = {name: getattr(event, name) for name in ("code", "message", "model", "version")}
    work.db.add(DeviceEvent(device=device.id, at=at, **said))
    device_alerts.watch_event(work, device, event)


def _note_received(work: Work, records: Collection[Key], *, in_a_file: bool) -> set[Key]:
    """Remembers these records, and returns those that are new."""
    if not records:
        return set()
    run = work.db.connection().execute
    at = work.now + (REMEMBERED_FROM_A_FILE_SECONDS if in_a_file else 0)
    insert = insert_into(work.db, Received).on_conflict_do_nothing()
    rows = [{"device": device, "record": record, "at": at} for device, record in records]
    new = set(map(tuple, run(insert.returning(_TABLE.c.device, _TABLE.c.record), rows)))
    if repeats := [{"sender": it[0], "id": it[1], "moment": at} for it in records if it not in new]:
        again = _TABLE.update().where(_OF_DEVICE, _TABLE.c.record == bindparam("id"), _EARLIER)
        run(again.values(at=bindparam("moment")), repeats)
    return new


def _remember_for_long(work: Work, device: str, through: str) -> None:
    """Keeps the ids of what a device's disk would not delete, as long as those from a file."""
    run, ours = work.db.connection().execute, _TABLE.c.device == device
    at = run(select(_TABLE.c.at).where(ours, _TABLE.c.record == through)).scalar()
    if at is not None and at <= work.now:
        update = _TABLE.update().where(ours, _TABLE.c.at <= at)
        run(update.values(at=work.now + REMEMBERED_FROM_A_FILE_SECONDS))


def forget_old_records(fleet: Fleet) -> Iterator[None]:
    """Forgets the records that came long before a device's latest batch.

    That batch is remembered however long the device is away, as it may be repeated.
    """
    with fleet.read() as work:
        horizon = func.max(_TABLE.c.at) - REMEMBERED_SECONDS
        query = select(_TABLE.c.device.label("sender"), horizon.label("moment"))
        query = query.where(_TABLE.c.at <= work.time.trusted).group_by(_TABLE.c.device)
        due = work.db.connection().execute(query.having(func.min(_TABLE.c.at) < horizon)).all()
    for some in slices(due):
        with fleet.write(devices=[it.sender for it in some]) as work:
            delete = _TABLE.delete().where(_OF_DEVICE, _EARLIER)
            work.db.connection().execute(delete, [it._asdict() for it in some])
        yield
