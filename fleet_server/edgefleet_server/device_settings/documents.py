"""Keeps each device's document in line with the edits, signs it, and follows how it fares."""

import base64
import hmac
from enum import Enum

import msgspec

from edgefleet_ota.settings.document import DeviceSettings, encrypt
from edgefleet_ota.settings.keys import by_part, part_of
from edgefleet_ota.settings.values import is_secret
from edgefleet_ota.trust.envelope import Envelope
from edgefleet_server.alerting import alerts
from edgefleet_server.device_settings import edits
from edgefleet_server.domain.layers import Origin, Resolved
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


def has_unknown(device: Device) -> bool:
    """Whether it has later settings than this server has made, as after a restore."""
    told = device.status.settings if device.status else None
    return told is not None and told.serial > device.settings_serial


def would_change(work: Work, device: Device, change: int) -> bool:
    row, resolved = row_of(work, device), edits.resolve(work, device, change)
    return _digests(work, resolved) != (row.digests if row else {})


def refresh(work: Work, device: Device, *, even_if_unheard: bool = False) -> None:
    """Follows a change to the device itself. It leaves what a lost server may have given it."""
    if edits.exist(work) and (even_if_unheard or device.status) and not has_unknown(device):
        _update(work, device)


def send(work: Work, device: Device, change: int, *, early: bool) -> None:
    """Lets a change, or its rollback, reach a device."""
    if not (altered := _update(work, device, change if early else 0)):
        return
    row = row_of(work, device)
    assert row
    # A rollback takes no device away from the change that is still being judged on it.
    if row.change in (0, change) or row.change != edits.running(work):
        row.change, row.altered = change, altered
    note_progress(work, device)


def retry(work: Work, device: Device) -> None:
    """Sends a device its settings again, and has it try what it went back from."""
    if not takes_settings(device):
        raise ConflictError(f"{device.name} awaits approval or is retiring, and gets no settings.")
    _update(work, device)
    if (row := row_of(work, device)) is None:
        work.rows.add(row := SettingsOfDevice(device=device.id))
    row.attempt += 1
    _issue(work, device, row, row.issued[-1].origins if row.issued else ())


def _update(work: Work, device: Device, admitted: int = 0) -> tuple[str, ...]:
    """Gives a device a new document if its values differ, and returns the parts that do."""
    if not takes_settings(device):
        return ()
    row = row_of(work, device)
    resolved = edits.resolve(work, device, admitted or (row.admitted if row else 0))
    old, new = row.digests if row else {}, _digests(work, resolved)
    if old == new:
        return ()
    if row is None:
        work.rows.add(row := SettingsOfDevice(device=device.id))
    secrets = {key: it for key, it in resolved.values.items() if is_secret(key)}
    row.plain = {key: it for key, it in resolved.values.items() if key not in secrets}
    row.secrets = base64.b64encode(encrypt(secrets, device.public_key)).decode()
    row.digests, row.problems, row.admitted = new, resolved.problems, admitted or row.admitted
    earlier = row.issued[-1].origins if row.issued else ()
    kept = (it for it in earlier if part_of(it.key) in row.problems)
    _issue(work, device, row, (*resolved.origins, *kept))
    return tuple(it for it in sorted({*old, *new}) if old.get(it) != new.get(it))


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
        serial=device.settings_serial,
        values=row.plain,
        secrets=base64.b64decode(row.secrets),
        keep=tuple(row.problems),
        hidden=tuple(it.key for it in row.issued[-1].origins if it.has_unmarked_secret),
        attempt=row.attempt,
    )
    return repository.sealed(work, document)


def held_by(device: Device, row: SettingsOfDevice) -> IssuedSettings | None:
    """The document that a device last said it has, if this server still knows it."""
    told = device.status.settings if device.status else None
    return next((it for it in row.issued if told and it.serial == told.serial), None)


def note_progress(work: Work, device: Device) -> None:
    if device.settings_serial == (0, 0) or (row := row_of(work, device)) is None:
        return
    told = device.status.settings if device.status else None
    refused = told.refused if told else {}
    faults = row.problems | {part: it.reason for part, it in refused.items()}
    latest = [it for it in row.altered if it in faults]  # No change is blamed for another's fault.
    if device.status and told is None:
        state, reason = Progress.TOO_OLD, "Its agent is too old to take settings. Update it."
    elif told is None or is_behind(device):
        state, reason = Progress.WAITING, ""
    elif latest:
        state, reason = Progress.FAILED, " ".join(f"{it}: {faults[it]}" for it in latest)
    else:
        is_tried = not set(row.altered).isdisjoint(told.on_trial)
        state, reason = Progress.TRIAL if is_tried else Progress.APPLIED, ""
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


def _issue(work: Work, device: Device, row: SettingsOfDevice, origins: tuple[Origin, ...]) -> None:
    """A restore raises the epoch, so a new document outranks all that a lost server made."""
    device.settings_serial = repository.trust(work).fleet.epoch, device.settings_serial[1] + 1
    issued = IssuedSettings(device.settings_serial, origins)
    row.issued = (*row.issued[:1], *row.issued[1:][2 - KEPT :], issued)
    note_progress(work, device)
    work.to_notify.add(device.id)


def _digests(work: Work, resolved: Resolved) -> dict[str, str]:
    """One for each part. They are keyed, or the database alone would let a password be guessed."""
    scopes = {it.key: it.scope for it in resolved.origins}
    parts: dict[str, object] = dict(resolved.problems)
    for part, values in by_part(resolved.values).items():
        parts[part] = sorted((key, it, scopes[key]) for key, it in values.items())
    return {
        part: hmac.new(work.keys.for_settings, msgspec.json.encode(it), "sha256").hexdigest()[:32]
        for part, it in parts.items()
    }
