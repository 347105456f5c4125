"""Takes a model off devices. Only a later rollout, pin or bundle brings it back."""

from collections import Counter

from msgspec.structs import replace
from sqlalchemy import Text, type_coerce
from sqlmodel import col, select

from edgefleet_common.errors import InputError
from edgefleet_ota.assignment import Order
from edgefleet_ota.formats import REMOTE
from edgefleet_ota.manifest import AGENT
from edgefleet_server.alerting import alerts
from edgefleet_server.devices import assignments, inventory, labels, version_index
from edgefleet_server.domain.layers import Scope
from edgefleet_server.errors import ConflictError, UnknownError
from edgefleet_server.fleet import Work
from edgefleet_server.rollouts.history import history_of
from edgefleet_server.rollouts.situation import Situation
from edgefleet_server.store.tables.devices import Device, Intent, LocalHistory
from edgefleet_server.store.tables.remote import Removal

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


def is_under_way(work: Work, situation: Situation) -> bool:
    """Orders the device's removal, if it has one to carry out. True until that is over."""
    (removal,), device, status = situation.history.removals, situation.device, situation.status
    if situation.local_history.removal >= removal.id:
        return False
    model, rollouts = removal.model, situation.history.rollouts.values()
    intent = assignments.intent_of(work, device, model)
    ordered = intent.order.attempt if intent and intent.order.remove else None
    is_brought_again = any(
        not situation.is_undone(it) and (situation.has_arrived(it) or situation.is_due(it))
        for it in rollouts
    ) or bool(ordered and status and status.attempt > ordered)
    if not is_brought_again:
        if ordered is None and (status or intent or situation.local_history.exported):
            assignments.give_order(work, device, model, Order(0, remove=True), None)
            device.pins = tuple(it for it in device.pins if it != model)
            return True
        if ordered and (status or not device.status or device.status.serial[1] < ordered):
            return True
    if intent and ordered:
        work.rows.delete(intent)
    version_index.note(work, device, model, Order(0))
    for alert in alerts.unresolved(work, device) if not is_brought_again else ():
        if alert.code in _ALERTS and alert.subject.partition("/")[0] == model:
            alerts.resolve(work, alert.code, device, subject=alert.subject)
    earlier = situation.local_history
    bundles = tuple(it for it in earlier.exported if ordered and it.attempt > ordered)
    fresh = LocalHistory(exported=bundles, withdrawals=earlier.withdrawals, removal=removal.id)
    situation.local_history = replace(fresh, served=earlier.served if status else None)
    return False


def remaining(work: Work, removal: Removal) -> Counter[str]:
    """The devices that have yet to carry a removal out: online, offline, or too old."""
    is_removal = type_coerce(Intent.order, Text).contains('"remove":true')
    ids = work.db.exec(select(Intent.device).where(col(Intent.model) == removal.model, is_removal))
    columns = (Device.name, Device.labels, Device.hello, Device.online_until, Device.revoked)
    found = Counter[str]()
    for it in inventory.load(work, ids.all(), *columns):
        if not it.revoked and removal.scope.covers(it.id, labels.facts_of(it), {}):
            is_online = inventory.is_online(it, work.now)
            found[
                "too_old"
                if REMOTE not in it.hello.features
                else "online"
                if is_online
                else "offline"
            ] += 1
    return found
