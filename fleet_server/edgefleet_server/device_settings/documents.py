"""Keeps each device's document in line with the edits, signs it, and follows how it fares."""

import base64
import hmac
from enum import Enum

import msgspec

from edgefleet_ota.settings.document import DeviceSettings, encrypt
from edgefleet_ota.settings.keys import part_of
from edgefleet_ota.settings.values import is_secret
from edgefleet_ota.trust.envelope import Envelope
from edgefleet_server.alerting import alerts
from edgefleet_server.device_settings import edits
from edgefleet_server.domain.layers import Resolved
from edgefleet_server.errors import ConflictError
from edgefleet_server.fleet import Work
from edgefleet_server.store.tables.devices import Device
from edgefleet_server.store.tables.remote import IssuedSettings, SettingsOfDevice
from edgefleet_server.trust import repository

REFUSED = "settings_refused"
KEPT = 8  # Documents, of which a device that is slow to report may have any.


class Progress(str, Enum):
    WAITING = "waiting"
    TRIAL = "trial"
    APPLIED = "applied"
    FAILED = "failed"
    TOO_OLD = "too-old"  # Its agent takes no settings. It gets them once it is updated.


def row_of(work: Work, device: Device) -> SettingsOfDevice | None:
    return next(iter(work.rows.of(SettingsOfDevice, device.id)), None)


def takes_settings(device: Device) -> bool:
    return device.approved and not (device.revoked or device.retiring)


def would_change(work: Work, device: Device, change: int) -> bool:
    row, resolved = row_of(work, device), edits.resolve(work, device, change)
    return _digest(work, resolved) != (row.digest if row else "")


def refresh(work: Work, device: Device, change: int = 0, *, early: bool = False) -> None:
    """Gives a device a new document if its values differ. `change` is what is being sent."""
    if not (edits.exist(work) and takes_settings(device)):
        return
    row = row_of(work, device)
    resolved = edits.resolve(work, device, change if early else row.admitted if row else 0)
    if row is None:
        if not any(resolved):
            return
        work.rows.add(row := SettingsOfDevice(device=device.id))
    if early:
        row.admitted = change
    if (digest := _digest(work, resolved)) == row.digest:
        return
    secrets = {key: it for key, it in resolved.values.items() if is_secret(key)}
    row.plain = {key: it for key, it in resolved.values.items() if key not in secrets}
    row.secrets = base64.b64encode(encrypt(secrets, device.public_key)).decode()
    row.digest, row.problems, row.change = digest, resolved.problems, change or row.change
    earlier = row.issued[-1].origins if row.issued else ()
    kept = (it for it in earlier if part_of(it.key) in row.problems)
    _issue(
        work, device, row, IssuedSettings(_next_serial(work, device), (*resolved.origins, *kept))
    )


def retry(work: Work, device: Device) -> None:
    """Sends a device its settings again, and has it try what it went back from."""
    if not takes_settings(device):
        raise ConflictError(f"{device.name} awaits approval or is retiring, and gets no settings.")
    if (row := row_of(work, device)) is None:
        work.rows.add(row := SettingsOfDevice(device=device.id))
    row.attempt += 1
    origins = row.issued[-1].origins if row.issued else ()
    _issue(work, device, row, IssuedSettings(_next_serial(work, device), origins))


def forget(work: Work, device: Device) -> None:
    if row := row_of(work, device):
        work.rows.delete(row)
        device.settings_serial = (0, 0)


def is_behind(device: Device) -> bool:
    told = device.status.settings if device.status else None
    return told is not None and told.serial < device.settings_serial


def signed(work: Work, device: Device) -> Envelope | None:
    if (row := row_of(work, device)) is None:
        return None
    document = DeviceSettings(
        device=device.id,
        serial=(repository.trust(work).fleet.epoch, device.settings_serial[1]),
        values=row.plain,
        secrets=base64.b64decode(row.secrets),
        keep=tuple(row.problems),
        attempt=row.attempt,
    )
    return repository.sealed(work, document)


def held_by(device: Device, row: SettingsOfDevice) -> IssuedSettings | None:
    """The document that a device last said it has, if this server still knows it."""
    told = device.status.settings if device.status else None
    found = (it for it in row.issued if told and it.serial <= told.serial)
    return next((it for it in found if told and it.serial[1] == told.serial[1]), None)


def note_progress(work: Work, device: Device) -> None:
    if device.settings_serial == (0, 0) or (row := row_of(work, device)) is None:
        return
    told = device.status.settings if device.status else None
    refused = told.refused if told else {}
    faults = row.problems | {part: it.reason for part, it in refused.items()}
    latest = [part for part, it in refused.items() if it.sequence == device.settings_serial[1]]
    if device.status and told is None:
        state, reason = Progress.TOO_OLD, "Its agent is too old to take settings. Update it."
    elif told is None or is_behind(device):
        state, reason = Progress.WAITING, ""
    elif latest:
        state, reason = Progress.FAILED, " ".join(f"{it}: {faults[it]}" for it in latest)
    else:
        state, reason = Progress.TRIAL if told.on_trial else Progress.APPLIED, ""
    row.state, row.reason = state.value, reason
    if held := held_by(device, row):
        row.issued = row.issued[row.issued.index(held) :]
    if faults:
        said = " ".join(f"{part}: {why}" for part, why in faults.items())
        alerts.raise_alert(
            work, REFUSED, f"Some settings are not in force. {said}", device, lasting=True
        )
    else:
        alerts.resolve(work, REFUSED, device)


def _issue(work: Work, device: Device, row: SettingsOfDevice, issued: IssuedSettings) -> None:
    device.settings_serial = issued.serial
    row.issued = (*row.issued[:1], *row.issued[1:][2 - KEPT :], issued)
    note_progress(work, device)
    work.to_notify.add(device.id)


def _next_serial(work: Work, device: Device) -> tuple[int, int]:
    """A restore raises the epoch. So what a lost server sent stays until the next change."""
    return repository.trust(work).fleet.epoch, device.settings_serial[1] + 1


def _digest(work: Work, resolved: Resolved) -> str:
    """It is keyed, or the database alone would let a password be guessed."""
    if not any(resolved):
        return ""
    origins = [(it.key, it.scope) for it in resolved.origins]
    data = msgspec.json.encode((resolved.values, origins, resolved.problems), order="deterministic")
    return hmac.new(work.keys.for_settings, data, "sha256").hexdigest()
