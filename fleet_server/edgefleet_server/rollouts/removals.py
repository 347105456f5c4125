"""Takes a model off devices.

A removal hides the rollouts before it from the rule. It stands for as long as no later rollout, pin
or bundle gives the device a release, so it is also what taking all of those back returns to.
"""

from collections import Counter

from msgspec.structs import replace
from sqlalchemy import Text, type_coerce
from sqlmodel import select

from edgefleet_common.errors import InputError
from edgefleet_ota.assignment import Order
from edgefleet_ota.formats import REMOTE
from edgefleet_ota.manifest import AGENT
from edgefleet_server.alerting import alerts
from edgefleet_server.devices import assignments, inventory, labels
from edgefleet_server.domain.layers import Scope
from edgefleet_server.errors import ConflictError, UnknownError
from edgefleet_server.fleet import Work
from edgefleet_server.rollouts.history import history_of
from edgefleet_server.rollouts.rule import DesiredRelease
from edgefleet_server.rollouts.situation import Situation
from edgefleet_server.store.tables.devices import (
    Device,
    DeviceVersion,
    Intent,
    LocalHistory,
    SeenRemoval,
)
from edgefleet_server.store.tables.remote import Removal

_REMOVE = Order(0, remove=True)
_ALERTS = ("stranded", "cannot_roll_back", "fallback", "overloaded", "drift")


def record(work: Work, model: str, scope: Scope) -> Removal:
    """The caller begins a sweep."""
    if model == AGENT:
        raise InputError("The agent cannot be removed. See `edgefleet device retire`.")
    if not (history := history_of(work, model)).published:
        raise UnknownError(f"No model is named {model}. See `edgefleet release list`.")
    if scope.rank and not inventory.ids_in(work, scope):
        raise ConflictError("No device matches. See `edgefleet device list`.")
    of_group = labels.find_group(work, scope.group).select if scope.group else {}
    fixed = Scope(scope.device, "", tuple(sorted({*scope.select, *of_group.items()})))
    removal = Removal(
        model=model, scope=fixed, after=max(history.rollouts, default=0), created=work.now
    )
    work.db.add(removal)
    work.db.flush()
    return removal


def find(work: Work, number: int) -> Removal:
    if (removal := work.db.get(Removal, number)) is None:
        raise UnknownError(f"There is no removal {number}.")
    return removal


def note(work: Work, situation: Situation) -> None:
    """Starts a device's history afresh at a removal. Call it before its status is taken in."""
    history, device, earlier = situation.history, situation.device, situation.local_history
    removal = history.removals[0] if history.removals else None
    if removal is None or (earlier.removal and earlier.removal.id == removal.id):
        situation.local_history = earlier if removal else replace(earlier, removal=None)
        return
    # One that a lost server enrolled afterwards can only have been given the model afterwards.
    is_new = device.enrolled > removal.created and earlier == LocalHistory()
    if situation.status or earlier.exported or earlier.served:
        device.pins = tuple(it for it in device.pins if it != history.model)
    seen = SeenRemoval(removal.id, 0 if is_new else device.issued)
    situation.local_history = replace(earlier, found=(), exported=(), removal=seen)
    if earlier.exported:  # It may have installed one unheard.
        assignments.give_order(work, device, history.model, _REMOVE, None)


def stands(work: Work, situation: Situation, desired: DesiredRelease | None) -> bool:
    """Whether a device is to be without the model: nothing since the removal gives it a release."""
    if (seen := situation.local_history.removal) is None:
        return False
    status, serving = situation.status, situation.serving
    intent = assignments.intent_of(work, situation.device, situation.history.model)
    # By a bundle, or by a server that has since been lost.
    is_unordered = status and status.attempt > seen.issued and (not intent or intent.order.remove)
    if status and is_unordered and status.wanted and not status.failure:
        seen = replace(seen, brought=tuple(sorted({*seen.brought, status.wanted})))
        situation.local_history = replace(situation.local_history, removal=seen)
    arrived = (
        it.version for it in situation.history.rollouts.values() if situation.has_arrived(it)
    )
    later = {*seen.brought, *arrived}
    if desired and (desired.rollout or desired.version in later):
        return False
    kept = {serving, status.wanted if status and is_unordered else None} & later
    return not any(situation.is_pinned or not situation.is_taken_back(it) for it in kept)


def order(work: Work, situation: Situation) -> None:
    """Orders the removal of whatever the device has, and tidies up once it has nothing."""
    device, model = situation.device, situation.history.model
    intent = assignments.intent_of(work, device, model)
    if not (intent and intent.order.remove):
        if intent or situation.status:
            assignments.give_order(work, device, model, _REMOVE, None)
    elif not situation.status and device.status and device.status.serial[1] >= intent.order.attempt:
        work.rows.delete(intent)
        situation.local_history = replace(situation.local_history, served=None, found=())
        resolve_alerts(work, device, model)


def resolve_alerts(work: Work, device: Device, model: str) -> None:
    """Ends a device's alerts about a model that it no longer has."""
    for alert in alerts.unresolved(work, device):
        if alert.code in _ALERTS and alert.subject.partition("/")[0] == model:
            alerts.resolve(work, alert.code, device, subject=alert.subject)


def call_off(work: Work, situation: Situation) -> None:
    """Drops an order to remove the model, which no longer stands."""
    intent = assignments.intent_of(work, situation.device, situation.history.model)
    if intent and intent.order.remove:
        assignments.drop_order(work, situation.device, intent)
        if not situation.status:
            situation.local_history = replace(situation.local_history, served=None)


def remaining(work: Work, removal: Removal) -> Counter[str]:
    """The devices that have yet to carry a removal out: online, offline, or too old."""
    ordered = select(Intent.device).filter_by(model=removal.model)
    ordered = ordered.where(type_coerce(Intent.order, Text).contains('"remove":true'))
    unable = select(DeviceVersion.device).filter_by(model=removal.model).join(Device)
    unable = unable.where(~type_coerce(Device.hello, Text).contains(f'"{REMOTE}"'))
    too_old, found = set(work.db.exec(unable)), Counter[str]()
    columns = (Device.name, Device.labels, Device.online_until, Device.revoked)
    for it in inventory.load(work, too_old.union(work.db.exec(ordered)), *columns):
        if not it.revoked and removal.scope.covers(it.id, labels.facts_of(it), {}):
            connection = "online" if inventory.is_online(it, work.now) else "offline"
            found["too_old" if it.id in too_old else connection] += 1
    return found
