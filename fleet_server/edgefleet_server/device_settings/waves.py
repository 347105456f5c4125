"""Sends each change of settings out: to one online device, then to a tenth, and then to all.

Devices that are offline hold nothing up. They get it when they return, and guard themselves.
"""

import math
from collections import Counter
from collections.abc import Sequence

from sqlalchemy import true
from sqlmodel import col, func, select

from edgefleet_server.alerting.alerts import raise_alert
from edgefleet_server.batches import in_batches
from edgefleet_server.device_settings import changes, documents
from edgefleet_server.device_settings.documents import Progress
from edgefleet_server.device_settings.edits import ChangeState
from edgefleet_server.devices import inventory
from edgefleet_server.fleet import Fleet, Work
from edgefleet_server.governance import audit
from edgefleet_server.store.tables.devices import Device
from edgefleet_server.store.tables.remote import SettingsChange, SettingsOfDevice

WAVE_SECONDS = 300  # The longest that a wave waits for its devices.
SECOND_WAVE = TOLERATED = 0.1  # Of the devices that it alters; of those that it has reached.


def run_once(fleet: Fleet) -> None:
    """Takes the next change as far as it can go now. Rollbacks go first."""
    while _step(fleet):
        pass


def counts(work: Work, change: SettingsChange) -> Counter[str]:
    """The devices whose settings this change was the last to alter, by their progress."""
    query = select(SettingsOfDevice.state, func.count()).filter_by(change=change.id)
    return Counter(dict(work.db.exec(query.group_by(col(SettingsOfDevice.state))).all()))


def troubled(work: Work, change: SettingsChange, most: int) -> Sequence[tuple[str, str]]:
    """The names of devices that have not taken the change, with the reasons."""
    query = select(Device.name, SettingsOfDevice.reason).join(SettingsOfDevice)
    query = query.where(SettingsOfDevice.change == change.id, SettingsOfDevice.reason != "")
    return work.db.exec(query.order_by(SettingsOfDevice.state, Device.name).limit(most)).all()


def _step(fleet: Fleet) -> bool:
    """Returns False if there is nothing to do for now."""
    with fleet.read() as work:
        if (seen := _next(work)) is None:
            return False
        is_running = seen.state == ChangeState.RUNNING
        fault = _fault(work, seen) if is_running else None
        if seen.wave_began and not fault and _is_awaited(work, seen):
            return False
        is_over = seen.reaches_all and bool(seen.wave_began)
        early = _choose_early(work, seen) if is_running and not (fault or seen.reaches_all) else []
        if early is None:
            return False
    with fleet.write() as work:
        if (change := changes.find(work, seen.id)).state != seen.state:  # An operator was quicker.
            return True
        if fault or is_over or change.state == ChangeState.QUEUED:
            _move_on(work, change, fault)
            return True
        change.reaches_all, change.wave_began = not early, 0
    _send(fleet, change, early)
    return True


def _next(work: Work) -> SettingsChange | None:
    order = (col(SettingsChange.state) != ChangeState.ROLLED_BACK, col(SettingsChange.id))
    return work.db.exec(select(SettingsChange).filter_by(is_settled=False).order_by(*order)).first()


def _move_on(work: Work, change: SettingsChange, fault: str | None) -> None:
    if fault:
        changes.roll_back(change, fault)
        raise_alert(work, "settings_halted", f"Change {change.id} was rolled back. {fault}")
        audit.record(work, audit.SERVER, "roll_back_settings", str(change.id))
    elif change.state == ChangeState.QUEUED:
        change.state = ChangeState.RUNNING.value
    else:
        change.is_settled = True
        if change.state == ChangeState.RUNNING:
            change.state = ChangeState.COMPLETED.value


def _is_late(work: Work, change: SettingsChange) -> bool:
    return work.now - max(change.wave_began, work.listening_since) > WAVE_SECONDS


def _fault(work: Work, change: SettingsChange) -> str | None:
    if not change.wave_began:
        return None
    found = counts(work, change)
    stuck = found[Progress.TRIAL] if _is_late(work, change) and not change.reaches_all else 0
    failed = found[Progress.FAILED] + stuck
    reached = failed + found[Progress.APPLIED] + _awaited(work, change) - stuck
    if failed <= TOLERATED * reached:
        return None
    if not found[Progress.FAILED]:
        return f"{stuck:,} of {reached:,} devices began to try it, and did not say how that ended."
    name, reason = troubled(work, change, 1)[0]
    return f"It failed on {failed:,} of {reached:,} devices. On {name}: {reason}"


def _is_awaited(work: Work, change: SettingsChange) -> bool:
    return not _is_late(work, change) and _awaited(work, change) > 0


def _awaited(work: Work, change: SettingsChange) -> int:
    """One on trial counts even if it is offline, because the change may have cut it off."""
    state, is_online = col(SettingsOfDevice.state), col(Device.online_until) > work.now
    is_silent = (state == Progress.WAITING) & (is_online if change.reaches_all else true())
    query = select(func.count()).select_from(SettingsOfDevice).join(Device)
    ours = SettingsOfDevice.change == change.id
    return work.db.exec(query.where(ours, is_silent | (state == Progress.TRIAL))).one()


def _choose_early(work: Work, change: SettingsChange) -> list[str] | None:
    """The devices for an early wave. None to wait, and none at all for the last wave."""
    found, online, left, may_return = counts(work, change), [], 0, False
    if found[Progress.APPLIED] and change.waves_sent > 1:
        return []
    for device in inventory.load(work, inventory.ids_in(work, change.scope)):
        if documents.takes_settings(device) and documents.would_change(work, device, change.id):
            left, can_try = left + 1, device.status and device.status.settings
            online += [device.id] if can_try and inventory.is_online(device, work.now) else []
            may_return |= bool(can_try and device.online_until)
    if not online and may_return and work.is_settling:
        return None
    sent = found.total()
    size = math.ceil(SECOND_WAVE * (sent + left)) - sent if found[Progress.APPLIED] else 1
    return online[: max(size, 0)] if size < left else []


def _send(fleet: Fleet, change: SettingsChange, early: list[str]) -> None:
    """It can be repeated, if the server stops part of the way."""

    def send(work: Work, ids: Sequence[str]) -> int:
        if changes.find(work, change.id).state == change.state:
            for device in inventory.load(work, ids):
                documents.send(work, device, change.id, early=bool(early))
        return 0

    with fleet.read() as work:
        online = set(work.db.exec(select(Device.id).where(Device.online_until > work.now)))
        ids = early or sorted(inventory.ids_in(work, change.scope), key=lambda it: it not in online)
    in_batches(fleet, ids, send)
    with fleet.write() as work:
        if (now := changes.find(work, change.id)).state == change.state:
            now.waves_sent, now.wave_began = now.waves_sent + 1, work.now
