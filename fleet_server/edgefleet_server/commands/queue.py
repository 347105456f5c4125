"""Each device's commands, which it is given one at a time, oldest first."""

from collections.abc import Iterator, Sequence
from enum import Enum

from sqlalchemy import ColumnElement, Text, type_coerce
from sqlmodel import col, select

from edgefleet_ota.commands import Action, Command, LogQuery
from edgefleet_ota.formats import REMOTE
from edgefleet_ota.trust.envelope import Envelope
from edgefleet_server.batches import purge
from edgefleet_server.errors import ConflictError, ThrottledError, UnknownError
from edgefleet_server.fleet import Fleet, Work
from edgefleet_server.store.tables.devices import Device
from edgefleet_server.store.tables.remote import DeviceCommand
from edgefleet_server.trust import repository

MAX_WAITING, MAX_A_MINUTE = 4, 60  # For each device.
MAX_RESTARTS_A_MINUTE = 2
FOLLOWERS_SHARE = 0.75  # Of both limits, so that those who follow a log lock out no restart.
KEPT_SECONDS = 86_400
SAME_READING_SECONDS = 600
_ROOM = 2**52


class CommandState(str, Enum):
    WAITING = "waiting"
    DONE = "done"
    FAILED = "failed"
    EXPIRED = "expired"


def require_remote(device: Device, what: str) -> None:
    if REMOTE not in device.hello.features:
        raise ConflictError(f"The agent on {device.name} is too old to {what}. Update it first.")


def add(
    work: Work,
    device: Device,
    who: str,
    action: Action,
    query: LogQuery,
    seconds: float,
    camera: str = "",
) -> DeviceCommand:
    require_remote(device, "take commands")
    if (status := device.status) is None:
        raise ConflictError(f"{device.name} has never connected.")
    recent = _latest(work, device, MAX_A_MINUTE)
    minute = [it.action for it in recent if abs(work.now - it.created) < 60]
    is_restless = action is Action.RESTART and minute.count(action) >= MAX_RESTARTS_A_MINUTE
    used = max(len(minute) / MAX_A_MINUTE, len(_waiting(work, device)) / MAX_WAITING)
    if is_restless or used >= (1 if query.after is None else FOLLOWERS_SHARE):
        raise ThrottledError(f"{device.name} has had too many commands. Try again in a minute.")
    # The device's own count is ahead after a restore, and once old commands have been deleted.
    last = max(
        recent[0].number if recent else 0,
        min(status.command.number, _ROOM) if status.command else 0,
    )
    command = DeviceCommand(
        device=device.id,
        number=max(last + 1, int(work.now)),
        action=action.value,
        query=query,
        camera=camera,
        instance=status.instance,
        who=who,
        created=work.now,
        expires=work.now + seconds,
    )
    work.db.add(command)
    device.has_commands = True
    work.to_notify.add(device.id)
    return command


def continues_a_reading(work: Work, device: Device, who: str, query: LogQuery) -> bool:
    """Whether this only follows a log that the same person asked for, which the audit log has."""
    return query.after is not None and any(
        (it.who, it.action) == (who, Action.LOGS) and work.now - it.created < SAME_READING_SECONDS
        for it in _latest(work, device, MAX_A_MINUTE)
    )


def find(work: Work, device: Device, number: int) -> DeviceCommand:
    if (command := work.db.get(DeviceCommand, (device.id, number))) is None:
        raise UnknownError(f"{device.name} has no command {number}. They are kept for a day.")
    return command


def latest_asked(work: Work, device: Device, most: int) -> Sequence[DeviceCommand]:
    """Newest first, without those that only follow a log."""
    is_following = type_coerce(DeviceCommand.query, Text).contains('"after"')
    return _latest(work, device, most, ~is_following)


def state_of(command: DeviceCommand, now: float) -> str:
    has_expired = command.state == CommandState.WAITING and now > command.expires
    return CommandState.EXPIRED.value if has_expired else command.state


def signed(work: Work, device: Device) -> Envelope | None:
    """The command that a device should carry out now, made out to its latest status."""
    if not (waiting := _waiting(work, device)) or (status := device.status) is None:
        return None
    command = Command(
        device=device.id,
        number=waiting[0].number,
        action=waiting[0].action,
        instance=status.instance,
        counter=status.counter,
        seconds=round(waiting[0].expires - (device.last_seen or work.now), 1),
        query=waiting[0].query,
        camera=waiting[0].camera,
    )
    return repository.sealed(work, command)


def note_status(work: Work, device: Device) -> None:
    """Ends the commands that a status shows to be over. One that ends after its expiry counts."""
    assert device.status
    told, is_open = device.status.command, False
    query = select(DeviceCommand).filter_by(device=device.id, state=CommandState.WAITING)
    for it in work.db.exec(query).all():
        if told and told.number == it.number:
            it.state = (CommandState.FAILED if told.problem else CommandState.DONE).value
            it.reason = told.problem.message if told.problem else ""
        elif work.now > it.expires:
            it.state = CommandState.EXPIRED.value
        elif it.action == Action.RESTART and it.instance != device.status.instance:
            it.state = CommandState.DONE.value
        is_open |= it.state == CommandState.WAITING
    device.has_commands = is_open


def forget_old(fleet: Fleet) -> Iterator[None]:
    with fleet.read() as work:
        before = work.time.trusted - KEPT_SECONDS
    return purge(fleet, DeviceCommand, col(DeviceCommand.created) < before)


def _waiting(work: Work, device: Device) -> Sequence[DeviceCommand]:
    query = select(DeviceCommand).filter_by(device=device.id, state=CommandState.WAITING)
    return work.db.exec(
        query.where(DeviceCommand.expires > work.now).order_by(col(DeviceCommand.number))
    ).all()


def _latest(
    work: Work, device: Device, most: int, *only: ColumnElement[bool]
) -> Sequence[DeviceCommand]:
    query = select(DeviceCommand).filter_by(device=device.id).where(*only)
    return work.db.exec(query.order_by(col(DeviceCommand.number).desc()).limit(most)).all()
