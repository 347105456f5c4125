"""Reads the edits that stand, and finds which of them count for a device."""

from collections.abc import Iterable
from enum import Enum

import msgspec
from cryptography.fernet import Fernet, InvalidToken
from sqlmodel import col, select

from edgefleet_ota.settings.keys import Flat
from edgefleet_server.devices.labels import facts_of, group_selectors
from edgefleet_server.domain import layers
from edgefleet_server.domain.layers import Edit, Layer, Resolved, Scope
from edgefleet_server.errors import ConflictError
from edgefleet_server.fleet import Work, once
from edgefleet_server.store.keys import SETTINGS_KEY
from edgefleet_server.store.tables.devices import Device
from edgefleet_server.store.tables.remote import SettingsChange


class ChangeState(str, Enum):
    QUEUED = "queued"  # Changes go out one at a time, so that a fault is put down to the right one.
    RUNNING = "running"
    COMPLETED = "completed"
    ROLLED_BACK = "rolled-back"


_STANDING = select(SettingsChange).where(SettingsChange.state != ChangeState.ROLLED_BACK)


def encrypted(work: Work, secrets: Flat) -> str:
    data = msgspec.json.encode(secrets)
    return Fernet(work.keys.for_settings).encrypt(data).decode() if secrets else ""


def edit_of(work: Work, change: SettingsChange) -> Edit:
    given = change.given
    if change.secrets:
        try:
            data = Fernet(work.keys.for_settings).decrypt(change.secrets)
        except InvalidToken:
            raise ConflictError(
                f"keys/{SETTINGS_KEY} is not the key of settings change {change.id}. Put the file "
                "back from a backup, or roll that change back."
            ) from None
        given = given | msgspec.json.decode(data, type=Flat)
    return Edit(change.id, change.scope, given, change.removed, change.from_file)


def every_layer(work: Work) -> dict[Scope, Layer]:
    """Each scope's settings as operators last left them, whatever has gone out."""
    changes = work.db.exec(_STANDING.order_by(col(SettingsChange.id)))
    return {scope: it for scope, it in _layers(work, changes).items() if it}


@once
def exist(work: Work) -> bool:
    return work.db.exec(select(SettingsChange.id).limit(1)).first() is not None


def under_way(work: Work) -> dict[Scope, int]:
    """For each scope, the latest change or rollback that has yet to reach all its devices."""
    query = select(SettingsChange).filter_by(is_settled=False).order_by(col(SettingsChange.id))
    return {it.scope: it.id for it in work.db.exec(query)}


def deciding_labels(work: Work) -> set[str]:
    keys = set[str]()
    for change in work.db.exec(_STANDING):
        keys.update(key for key, _ in change.scope.select)
        keys.update(*map(layers.labels_in, edit_of(work, change).given.values()))
    return keys


def resolve_with(work: Work, device: Device, known: Iterable[tuple[Scope, Layer]]) -> Resolved:
    facts, groups = facts_of(device), group_selectors(work)
    covering = {scope: it for scope, it in known if scope.covers(device.id, facts, groups)}
    claimed = {
        scope: f"{key}={value}"
        for scope in covering
        for key, value in scope.wanted(groups)
        if key != "name" and key not in device.granted
    }
    return layers.resolve(covering.values(), facts, device.hello.settings, claimed)


def resolve(work: Work, device: Device, admitted: int) -> Resolved:
    """A device's settings by the changes that have reached it. It is `admitted` to one early."""
    early = admitted if admitted == running(work) else 0
    known = _reached(work, "", early)
    if device.id in _with_their_own(work):
        known = known | _reached(work, device.id, early)
    return resolve_with(work, device, known.items())


def _reached(work: Work, device: str, early: int) -> dict[Scope, Layer]:
    if (key := (_reached, device, early)) not in work.remembered:
        has_reached = col(SettingsChange.reaches_all) | (col(SettingsChange.id) == early)
        query = _STANDING.where(SettingsChange.device == device, has_reached)
        work.remembered[key] = _layers(work, work.db.exec(query.order_by(col(SettingsChange.id))))
    found: dict[Scope, Layer] = work.remembered[key]
    return found


def _layers(work: Work, changes: Iterable[SettingsChange]) -> dict[Scope, Layer]:
    return layers.layers_of(edit_of(work, it) for it in changes)


@once
def running(work: Work) -> int:
    """The change that is on its way out, or 0."""
    query = select(SettingsChange.id).filter_by(is_settled=False, state=ChangeState.RUNNING)
    return work.db.exec(query).first() or 0


@once
def _with_their_own(work: Work) -> set[str]:
    return set(work.db.exec(select(SettingsChange.device).distinct()))
