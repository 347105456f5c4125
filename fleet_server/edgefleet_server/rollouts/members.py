"""The devices in a rollout."""

from typing import Any

from sqlalchemy import ColumnElement
from sqlalchemy.orm import load_only
from sqlmodel import col, func, select

from edgefleet_ota.messages import Installed
from edgefleet_server.domain.states import Step
from edgefleet_server.fleet import Work
from edgefleet_server.store.tables.devices import Device
from edgefleet_server.store.tables.rollouts import Member, Rollout

_SHOWN_OF_DEVICE: tuple[Any, ...] = (Device.name, Device.online_until, Device.status)
_SHOWN_OF_MEMBER: tuple[Any, ...] = (Member.state, Member.reason, Member.wave, Member.target)
_SHOWN_OF_MEMBER += (Member.bytes_earlier, Member.bytes_now)


def members_of(work: Work, rollout: Rollout, page: slice) -> list[tuple[Member, Device]]:
    """Returns one page of a rollout's members.

    The page is found by ids alone, because sorting whole rows takes seconds in a large fleet.
    """
    if page.stop <= page.start:
        return []
    ours, order = col(Member.rollout) == rollout.id, (col(Device.name), col(Device.id))
    ids = select(Device.id).join(Member).where(ours).order_by(*order).slice(page.start, page.stop)
    query = select(Member, Device).join(Device).where(ours).order_by(*order)
    query = query.options(load_only(*_SHOWN_OF_MEMBER), load_only(*_SHOWN_OF_DEVICE))
    return list(work.db.exec(query.where(col(Device.id).in_(work.db.exec(ids).all()))))


def count(work: Work, rollout: Rollout, *conditions: Any) -> int:
    query = select(func.count()).select_from(Member).join(Device)
    return work.db.exec(query.where(Member.rollout == rollout.id, *conditions)).one()


def has_any(work: Work, rollout: Rollout, *conditions: Any) -> bool:
    query = select(Member.device).where(Member.rollout == rollout.id, *conditions)
    return work.db.exec(query.limit(1)).first() is not None


def at(*steps: Step) -> ColumnElement[bool]:
    return col(Member.state).in_(steps)


def set_step(member: Member, step: Step, reason: str = "") -> None:
    if (member.state, member.reason) != (step.value, reason):
        member.state, member.reason = step.value, reason


def note_before(member: Member, installed: Installed | None, version: str) -> None:
    if installed and (installed.version != version or member.before is None):
        member.before = installed


def has_refused(member: Member) -> bool:
    """Whether the device failed the release, and is not just unable to leave it."""
    return member.state == Step.FAILED and not member.arrived


def join_last_wave_if_skipped(member: Member, rollout: Rollout) -> None:
    """Puts a device that was skipped, and so is in no wave, into the last."""
    if member.state == Step.SKIPPED:
        member.wave = rollout.waves - 1
