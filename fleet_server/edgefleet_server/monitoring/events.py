"""The alerts that devices' events raise and end."""

import re

from edgefleet_ota.telemetry import CAMERA_FAULTS, Event, Metrics
from edgefleet_server.alerting.alerts import raise_alert, resolve, unresolved
from edgefleet_server.fleet import Work
from edgefleet_server.store.tables.devices import Device

_OF_A_MODEL = frozenset({"cannot_roll_back", "rolled_back"})
_ENDED_BY = {ending: fault for fault, ending in CAMERA_FAULTS.items()}
_CAMERA_IN_WORDS = re.compile(r"Camera (\S{1,64}) is lost\.")  # A 0.1.0 agent names it only there.


def watch_event(work: Work, device: Device, event: Event) -> None:
    if event.code in _OF_A_MODEL:
        release = f"{event.model}:{event.version}: " if event.version else ""
        raise_alert(work, event.code, release + event.message, device, subject=event.model or "")
    elif event.code in CAMERA_FAULTS:
        raise_alert(work, event.code, event.message, device, subject=_camera_of(event))
    elif event.code in _ENDED_BY:
        resolve(work, _ENDED_BY[event.code], device, subject=_camera_of(event))


def watch_cameras(work: Work, device: Device, at: float, metrics: Metrics) -> None:
    """Answers to a camera's frames end its faults too, in case no event says so."""
    for alert in unresolved(work, device) if metrics.cameras else ():
        later = at - metrics.seconds > alert.raised
        if alert.code in CAMERA_FAULTS and alert.subject in metrics.cameras and later:
            resolve(work, alert.code, device, subject=alert.subject)


def _camera_of(event: Event) -> str:
    found = _CAMERA_IN_WORDS.match(event.message)
    return event.camera or (found[1] if found else "")
