"""Since when a device has been offline, why, and its earlier comings and goings."""

from collections.abc import Iterable, Sequence
from typing import Any

from pydantic import BaseModel
from sqlmodel import col, select

from edgefleet_server.fleet import Work
from edgefleet_server.store.bulk import slices
from edgefleet_server.store.tables.devices import ConnectionChange, ConnectionLog, Device

KEPT = 40  # Changes, for each device.
CONNECTED = "connected"
COLUMNS = ("enrolled", "muted_until", "status")  # What `absence` reads, beyond a list's own.
# For each code: a few words for a list, and the whole reason.
REASONS = {
    CONNECTED: ("Connected", "It came online."),
    "stopped": ("Stopped", "Its agent was stopped, and said so."),
    "lost": (
        "Connection lost",
        "Its connection broke: the network, the power or the agent failed.",
    ),
    "silent": ("Connection lost", "Its heartbeats stopped arriving, with no word of why."),
    "reconnecting": ("Reconnecting", "Its agent ended the connection, to make a new one."),
    "closed": ("Disconnected", "Its connection ended, and its agent did not say why."),
    "unheard": ("Not heard", "It was not heard, and for some of that time the server was away."),
    "muted": ("Muted", "It flooded the broker, and is not heard for five minutes."),
    "by_file": ("Reports by file", "It has no connection, and its reports are carried as files."),
    "never_connected": ("Never connected", "It enrolled, but its agent has never connected."),
    "revoked": ("Revoked", "It was revoked. It keeps serving what it has, and gets no updates."),
}


class ConnectionView(BaseModel):
    at: float
    code: str
    title: str
    message: str


def note_status(work: Work, device: Device) -> None:
    """Logs that a device is online. Call it for each status over MQTT, before storing that."""
    if work.now < device.online_until:
        return
    log = _log_of(work, device)
    if silence := _silence(work, device, log.changes):
        heartbeat = device.status.heartbeat_seconds if device.status else 0
        if silence.code == "unheard" and work.now - silence.at <= 2 * heartbeat:
            return  # The server restarted between two heartbeats.
        _append(work, log, silence)
    _append(work, log, ConnectionChange(work.now, CONNECTED))


def note_goodbye(work: Work, device: Device, cause: str | None) -> None:
    """Logs the end of a connection. If the MQTT will follows a clean stop, the stop counts."""
    log = _log_of(work, device)
    if not _has_left(log.changes):
        code = cause if cause in ("stopped", "lost", "reconnecting") else "closed"
        # The broker may notice a dead connection long after the heartbeats have stopped.
        at = work.now if work.now < device.online_until else device.last_seen or work.now
        _append(work, log, ConnectionChange(at, code))


def find_log(work: Work, device: Device) -> ConnectionLog | None:
    return work.db.get(ConnectionLog, device.id)


def logs_of(work: Work, ids: Iterable[str]) -> dict[str, ConnectionLog]:
    found = (select(ConnectionLog).where(col(ConnectionLog.device).in_(it)) for it in slices(ids))
    return {log.device: log for query in found for log in work.db.exec(query)}


def absence(work: Work, device: Any, log: ConnectionLog | None) -> ConnectionView | None:
    """Says since when a device has been offline and why, or None while it is online."""
    changes = log.changes if log else ()
    if device.revoked:
        return _view(ConnectionChange(device.revoked, "revoked"))
    if work.now < device.online_until:
        return None
    if device.last_seen is None:
        return _view(ConnectionChange(device.enrolled, "never_connected"))
    if device.muted_until > work.now or _is_carried(device):
        return _view(
            ConnectionChange(device.last_seen, "by_file" if _is_carried(device) else "muted")
        )
    last = _silence(work, device, changes) or changes[-1]
    return _view(last if last.at <= work.now else ConnectionChange(device.last_seen, last.code))


def history(work: Work, device: Device, log: ConnectionLog | None) -> list[ConnectionView]:
    """Lists a device's connection changes since its enrolment, newest first."""
    changes = list(log.changes) if log else []
    if device.revoked:
        changes.append(ConnectionChange(device.revoked, "revoked"))
    elif device.online_until <= work.now and (silence := _silence(work, device, changes)):
        changes.append(silence)
    joined = ConnectionView(
        at=device.enrolled, code="enrolled", title="Enrolled", message="It joined the fleet."
    )
    return [*(_view(it) for it in reversed(changes) if it.at <= work.now), joined]


def _silence(
    work: Work, device: Any, changes: Sequence[ConnectionChange]
) -> ConnectionChange | None:
    """Returns the start of an absence that no goodbye announced."""
    if device.last_seen is None or _has_left(changes) or _is_carried(device):
        return None
    missed_by_the_server = device.last_seen < work.listening_since
    return ConnectionChange(device.last_seen, "unheard" if missed_by_the_server else "silent")


def _has_left(changes: Sequence[ConnectionChange]) -> bool:
    return bool(changes) and changes[-1].code != CONNECTED


def _is_carried(device: Any) -> bool:
    return bool(device.status and device.status.connection == "file")


def _log_of(work: Work, device: Device) -> ConnectionLog:
    """Returns a device's log.

    It reads for a whole transaction at once, as a fleet may reconnect.
    """
    held: dict[str, ConnectionLog | None] = work.remembered.setdefault(ConnectionLog, {})
    if device.id not in held:
        ids = {device.id, *(it.id for it in work.db if isinstance(it, Device))} - held.keys()
        held.update(dict.fromkeys(ids) | logs_of(work, ids))
    if (log := held[device.id]) is None:
        work.db.add(log := ConnectionLog(device=device.id))
        held[device.id] = log
    return log


def _append(work: Work, log: ConnectionLog, change: ConnectionChange) -> None:
    """Adds a change, and drops any that a clock which was ahead dated later."""
    log.changes = (*(it for it in log.changes if it.at <= work.now), change)[-KEPT:]


def _view(change: ConnectionChange) -> ConnectionView:
    title, message = REASONS[change.code]
    return ConnectionView(at=change.at, code=change.code, title=title, message=message)
