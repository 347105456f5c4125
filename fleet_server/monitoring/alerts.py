"""What needs an operator. An alert is open until it is acknowledged, or its cause has passed."""

import logging

from pydantic import BaseModel
from sqlmodel import col, select
from sqlmodel.sql.expression import SelectOfScalar

from fleet_server.errors import UnknownError
from fleet_server.fleet import Work
from fleet_server.monitoring import webhooks
from fleet_server.store.history import Alert
from fleet_server.store.tables import Device
from ota.units import printable

log = logging.getLogger(__name__)


class AlertView(BaseModel):
    id: int
    code: str
    device: str | None
    rollout: int | None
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
    lasting: bool = False,
    rollout: int | None = None,
) -> None:
    """Unless it stands already. A device has at most one of each code.

    A `lasting` cause is seen again and again, so acknowledging it holds until it has passed.
    """
    same = Alert.device == device.id if device else Alert.message == message
    query = (_unresolved() if lasting else listed(everything=False)).where(Alert.code == code, same)
    if standing := work.db.exec(query).first():
        standing.message = message
        return
    alert = Alert(
        code=code,
        device=device.id if device else None,
        rollout=rollout,
        message=message,
        raised=work.now,
    )
    work.db.add(alert)
    work.db.flush()
    webhooks.announce(work, "alert.raised", view(work, alert))
    log.warning("%s%s", f"{device.name}: " if device else "", printable(message))


def resolve(work: Work, code: str, device: Device) -> None:
    for alert in work.db.exec(
        _unresolved().where(Alert.code == code, Alert.device == device.id)
    ).all():
        alert.resolved = work.now
        webhooks.announce(work, "alert.resolved", view(work, alert))


def listed(*, everything: bool) -> SelectOfScalar[Alert]:
    query = select(Alert) if everything else _unresolved().where(col(Alert.acknowledged).is_(None))
    return query.order_by(col(Alert.id).desc())


def acknowledge(work: Work, alert_id: int) -> AlertView:
    if (alert := work.db.get(Alert, alert_id)) is None:
        raise UnknownError(f"There is no alert {alert_id}. See `edgefleet alert list`.")
    alert.acknowledged = alert.acknowledged or work.now
    return view(work, alert)


def view(work: Work, alert: Alert) -> AlertView:
    name = work.db.get_one(Device, alert.device).name if alert.device else None
    return AlertView(**alert.model_dump(exclude={"device"}), device=name)


def _unresolved() -> SelectOfScalar[Alert]:
    return select(Alert).where(col(Alert.resolved).is_(None))
