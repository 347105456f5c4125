"""Takes in devices' telemetry, and counts each record exactly once."""

from collections.abc import Sequence

import msgspec

from edgefleet_ota.messages import MAX_MODELS
from edgefleet_ota.telemetry import Batch, Benchmark, Body, Event, Metrics, Vitals
from edgefleet_server.domain.stats import stats_of
from edgefleet_server.fleet import Work
from edgefleet_server.intake import received
from edgefleet_server.monitoring import events, overload, rollups, watch
from edgefleet_server.monitoring.rollups import Traffic
from edgefleet_server.rollouts import evidence
from edgefleet_server.store.tables.devices import Device
from edgefleet_server.store.tables.telemetry import DeviceEvent

# All that this reads of a device.
COLUMNS = (Device.name, Device.enrolled, Device.revoked, Device.windows)

_BODY: msgspec.json.Decoder[Body] = msgspec.json.Decoder(Body)


def store(work: Work, batches: Sequence[tuple[Device, Batch]], written: float | None = None) -> int:
    """How many records were new. `written` is when a file was written, if they came in one."""
    records = _readable(batches, written or work.now)
    new = received.note(work, records, in_a_file=written is not None)
    traffic, vitals = [], []
    for device, at, body in (record for key, record in records.items() if key in new):
        if isinstance(body, Event):
            _take_event(work, device, at, body)
        elif isinstance(body, Vitals):
            device.vitals = body
            vitals.append((device.id, at, body))
            watch.watch_vitals(work, device, body)
        elif isinstance(body, Benchmark):
            device.benchmarks = (body, *device.benchmarks)[:MAX_MODELS]
            device.benchmarks_done += 1
        else:
            traffic.append(Traffic(device.id, at, body, stats_of(body)))
            if isinstance(body, Metrics):
                watch.watch_drift(work, device, at, body)
                events.watch_cameras(work, device, at, body)
    work.db.flush()
    overload.watch(work, [device for device, _ in batches], traffic)
    rollups.add_vitals(work, vitals)
    evidence.add(work, traffic)
    rollups.add_traffic(work, traffic)
    return len(new)


def _readable(
    batches: Sequence[tuple[Device, Batch]], sent: float
) -> dict[received.Key, tuple[Device, float, Body]]:
    """A record of a kind that this version does not know is passed over."""
    records = {}
    for device, batch in batches:
        for record in batch.records:
            try:
                body = _BODY.decode(record.body)
            except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError):
                continue
            at = min(max(sent - record.age, device.enrolled), sent)
            records[device.id, record.id] = device, at, body
    return records


def _take_event(work: Work, device: Device, at: float, event: Event) -> None:
    said = {name: getattr(event, name) for name in ("code", "message", "model", "version")}
    work.db.add(DeviceEvent(device=device.id, at=at, **said))
    events.watch_event(work, device, event)
