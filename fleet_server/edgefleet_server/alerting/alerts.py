"""Raises and ends alerts. One is open until it is acknowledged, or its cause has passed."""

import logging
from collections.abc import Iterable, Sequence
from typing import Literal

from pydantic import BaseModel
from sqlmodel import col, select, update

from edgefleet_common.units import printable
from edgefleet_server.alerting import webhooks
from edgefleet_server.batches import in_batches
from edgefleet_server.errors import UnknownError
from edgefleet_server.fleet import Fleet, Work
from edgefleet_server.store.bulk import AT_ONCE
from edgefleet_server.store.columns import LAST_ID
from edgefleet_server.store.tables.alerts import Alert
from edgefleet_server.store.tables.devices import Device

log = logging.getLogger(__name__)

MAX_ON_A_DEVICE = 200  # Open at once. It names their subjects, and could invent any number.
OPEN = (col(Alert.resolved).is_(None), col(Alert.acknowledged).is_(None))


class AlertView(BaseModel):
    id: int
    code: str
    state: Literal["open", "acknowledged", "resolved"]
    device: str | None
    rollout: int | None
    subject: str  # The camera, model or key, where there may be several.
    message: str
    raised: float
    acknowledged: float | None
    resolved: float | None


def raise_alert(
    work: Work,
    code: str,
    message: str,
    device: Device | None = None,
    *,
    subject: str = "",
    lasting: bool = False,
    rollout: int | None = None,
) -> None:
    """Raises an alert, unless it is open already.

    A device has at most one for each code and subject. A `lasting` cause is seen again and again,
    so acknowledging it holds until it has passed.
    """
    for existing in _unresolved_with(work, code, device, subject):
        same = device or subject or existing.message == message
        if same and (lasting or existing.acknowledged is None):
            existing.message = message
            return
    waiting = [it for it in unresolved(work, device) if not it.acknowledged] if device else []
    if subject and len(waiting) >= MAX_ON_A_DEVICE:
        return
    alert = Alert(
        code=code,
        device=device.id if device else None,
        rollout=rollout,
        subject=subject,
        message=message,
        raised=work.now,
    )
    work.rows.add(alert)
    work.db.flush()
    _announce(work, "alert.raised", alert)
    log.warning("%s%s", f"{device.name}: " if device else "", printable(message))


def resolve(
    work: Work, code: str, device: Device | None = None, *, subject: str | None = None
) -> None:
    """Ends the alerts with a code, on a device or else on the server itself.

    Without a subject, it ends those of every subject.
    """
    _resolve(work, _unresolved_with(work, code, device, subject))


def resolve_all(work: Work, device: Device) -> None:
    """Ends every alert of a device that has left the fleet."""
    _resolve(work, unresolved(work, device))


def resolve_for_rollout(work: Work, code: str, rollout: int) -> None:
    _resolve(
        work, work.db.exec(select(Alert).filter_by(resolved=None, code=code, rollout=rollout)).all()
    )


def unresolved(work: Work, device: Device) -> list[Alert]:
    return [it for it in work.rows.of(Alert, device.id) if it.resolved is None]


def acknowledge(work: Work, alert_id: int) -> AlertView:
    if (alert := work.db.get(Alert, alert_id)) is None:
        raise UnknownError(f"There is no alert {alert_id}. See `edgefleet alert list`.")
    alert.acknowledged = alert.acknowledged or work.now
    return view(work, alert)


def acknowledge_all(fleet: Fleet, code: str, through: int) -> int:
    """Acknowledges the open alerts up to an id, and counts them. An empty code means any."""
    seen = [*OPEN, col(Alert.id) <= min(abs(through), LAST_ID)]
    seen += [col(Alert.code) == code] if code else []

    def acknowledge_some(work: Work, ids: Sequence[int]) -> int:
        query = update(Alert).where(col(Alert.id).in_(ids), *seen)
        return work.db.exec(query.values(acknowledged=work.now)).rowcount

    with fleet.read() as work:
        ids = work.db.exec(select(Alert.id).where(*seen)).all()
    return in_batches(fleet, ids, acknowledge_some, AT_ONCE)


def view(work: Work, alert: Alert) -> AlertView:
    name = work.db.get_one(Device, alert.device).name if alert.device else None
    return AlertView(
        **alert.model_dump(exclude={"device"}),
        device=name,
        state="resolved" if alert.resolved else "acknowledged" if alert.acknowledged else "open",
    )


def _unresolved_with(
    work: Work, code: str, device: Device | None, subject: str | None
) -> list[Alert]:
    of_server = select(Alert).filter_by(resolved=None, code=code, device=None)
    found = unresolved(work, device) if device else work.db.exec(of_server)
    return [it for it in found if it.code == code and subject in (None, it.subject)]


def _resolve(work: Work, alerts: Iterable[Alert]) -> None:
    for alert in alerts:
        alert.resolved = work.now
        _announce(work, "alert.resolved", alert)


def _announce(work: Work, kind: str, alert: Alert) -> None:
    topic = f"{alert.code} {alert.device or alert.rollout} {alert.subject}"
    webhooks.announce(work, kind, topic, view(work, alert))
