"""Raises the alerts that follow from devices' state and events, and ends them when those pass."""

import re
from collections.abc import Iterator

from sqlmodel import col, select
from sqlmodel.sql.expression import SelectOfScalar

from edgefleet_ota.messages import Status
from edgefleet_ota.telemetry import CAMERA_FAULTS, Event, Metrics, Vitals
from edgefleet_server.alerting.alerts import raise_alert, resolve, unresolved
from edgefleet_server.devices import inventory
from edgefleet_server.domain import drift
from edgefleet_server.domain.stats import stats_of, summaries_of
from edgefleet_server.fleet import Fleet, Work
from edgefleet_server.registry.comparisons import labels_of, scene_looks
from edgefleet_server.store.bulk import slices
from edgefleet_server.store.tables.devices import Device
from edgefleet_server.store.tables.registry import Artifact
from edgefleet_server.store.tables.telemetry import Outage

OFFLINE_SECONDS = 3600
DEVICES_AT_ONCE = 25
MAX_SOURCES = 32  # On one device: its models and its cameras.
MUTED_SECONDS = 300
HOT_CELSIUS, COOL_CELSIUS = 85, 75
LOW_DISK_BYTES, ENOUGH_DISK_BYTES = 100 * 10**6, 200 * 10**6

_OF_A_MODEL = frozenset({"cannot_roll_back", "rolled_back"})
_ENDED_BY = {ending: fault for fault, ending in CAMERA_FAULTS.items()}
_CAMERA_IN_WORDS = re.compile(r"Camera (\S{1,64}) is lost\.")  # A 0.1.0 agent names it only there.


def watch_connections(fleet: Fleet) -> Iterator[None]:
    """Raises alerts for devices that are long offline, in one short transaction for each step."""
    with fleet.read() as work:
        ids = () if work.is_settling else work.db.exec(_newly_missed(work)).all()
    for some in slices(ids, DEVICES_AT_ONCE):
        with fleet.write(devices=some) as work:
            still = work.db.exec(_newly_missed(work).where(col(Device.id).in_(some))).all()
            for device in inventory.load(work, still, Device.name, Device.status, Device.missed):
                # One that reports by file has no connection to lose.
                if device.status is None or device.status.connection != "file":
                    device.missed = True
                    raise_alert(work, "offline", "It has been offline for over an hour.", device)
        yield


def watch_event(work: Work, device: Device, event: Event) -> None:
    if event.code in _OF_A_MODEL:
        release = f"{event.model}:{event.version}: " if event.version else ""
        raise_alert(work, event.code, release + event.message, device, subject=event.model or "")
    elif event.code in CAMERA_FAULTS:
        raise_alert(work, event.code, event.message, device, subject=_camera_of(event))
    elif event.code in _ENDED_BY:
        resolve(work, _ENDED_BY[event.code], device, subject=_camera_of(event))


def watch_cameras(work: Work, device: Device, at: float, metrics: Metrics) -> None:
    """Ends a camera's alerts once its frames are answered, in case no event says so."""
    for alert in unresolved(work, device) if metrics.cameras else ():
        later = at - metrics.seconds > alert.raised
        if alert.code in CAMERA_FAULTS and alert.subject in metrics.cameras and later:
            resolve(work, alert.code, device, subject=alert.subject)


def _newly_missed(work: Work) -> SelectOfScalar[str]:
    return select(Device.id).where(
        col(Device.revoked).is_(None),
        col(Device.last_seen) < work.time.ago(OFFLINE_SECONDS),
        Device.online_until <= work.now,
        ~col(Device.missed),
    )


def mute(work: Work, device: Device) -> None:
    """Has the broker refuse a device for a while, because even dropping its flood costs time."""
    device.muted_until = work.now + MUTED_SECONDS
    message = "It floods the broker with messages, so it is not heard for five minutes at a time."
    raise_alert(work, "noisy", message, device)


def note_return(work: Work, device: Device) -> None:
    if device.missed:
        device.missed = False
        resolve(work, "offline", device)


def watch_vitals(work: Work, device: Device, vitals: Vitals) -> None:
    """Raises and ends alerts for heat and disk. The two thresholds differ, so none flaps."""
    sensor, celsius = max(vitals.celsius.items(), key=lambda it: it[1], default=("", 0.0))
    if celsius >= HOT_CELSIUS:
        raise_alert(
            work, "hot", f"Its sensor {sensor} reads {celsius:.0f} °C.", device, lasting=True
        )
    elif celsius < COOL_CELSIUS:
        resolve(work, "hot", device)
    if (free := vitals.disk_free_bytes) < LOW_DISK_BYTES:
        raise_alert(
            work, "low_disk", f"It has {free / 1e6:.0f} MB of disk free.", device, lasting=True
        )
    elif free > ENOUGH_DISK_BYTES:
        resolve(work, "low_disk", device)


def watch_drift(work: Work, device: Device, at: float, metrics: Metrics) -> None:
    summaries = summaries_of(metrics)
    release = metrics.model, metrics.version, metrics.target
    if not summaries or not (artifact := work.look_up(Artifact, release)):
        return
    made_for = scene_looks(work, artifact)
    histories = dict(device.windows)
    for camera, summary in summaries.items():
        key = f"{metrics.model}/{camera}" if camera else metrics.model
        now = drift.advance(
            histories.pop(key, None), metrics.version, stats_of(summary), at, made_for
        )
        histories[key] = now
        if now.drifting:
            source = f"camera {camera}" if camera else "its callers"
            said = f"What {metrics.model}:{metrics.version} gets from {source} has changed."
            labels = labels_of(work, metrics.model, metrics.version)
            answers = (drift.with_label(it, labels) for it in now.answers.found)
            message = " ".join([said, *now.looks.found, *answers])
            raise_alert(work, "drift", message, device, subject=key, lasting=True)
    before, device.windows = _drifting(device), dict(list(histories.items())[-MAX_SOURCES:])
    for key in before - (after := _drifting(device)):
        resolve(work, "drift", device, subject=key if after else None)


def _drifting(device: Device) -> set[str]:
    return {key for key, history in device.windows.items() if history.drifting}


def watch_fallbacks(work: Work, device: Device, before: Status | None) -> None:
    """Raises and ends alerts for fallbacks, and keeps their times for the report."""
    models = device.status.models if device.status else {}
    falling = {name: model for name, model in models.items() if model.fallback}
    known = {it.model: it for it in work.rows.of(Outage, device.id) if it.ended is None}
    for name in known.keys() - falling.keys():
        known[name].ended = work.now
        resolve(work, "fallback", device, subject=name if falling else None)
    for name in falling.keys() - known.keys():
        last = before.models.get(name) if before else None
        serving = falling[name].serving or (last.serving if last else None)
        version, target = (serving.version, serving.target) if serving else ("", "")
        work.rows.add(
            Outage(device=device.id, model=name, version=version, target=target, began=work.now)
        )
        raise_alert(work, "fallback", f"{name}: {falling[name].fallback}", device, subject=name)


def _camera_of(event: Event) -> str:
    found = _CAMERA_IN_WORDS.match(event.message)
    return event.camera or (found[1] if found else "")
