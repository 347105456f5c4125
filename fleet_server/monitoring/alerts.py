"""What needs an operator. An alert is open until it is acknowledged, or its cause has passed."""

import logging
from collections.abc import Iterable

from pydantic import BaseModel
from sqlmodel import col, select
from sqlmodel.sql.expression import SelectOfScalar

from fleet_server.errors import UnknownError
from fleet_server.fleet import Work
from fleet_server.monitoring import webhooks
from fleet_server.store.tables.alerts import Alert
from fleet_server.store.tables.devices import Device
from ota.units import printable

log = logging.getLogger(__name__)

OPEN = (col(Alert.resolved).is_(None), col(Alert.acknowledged).is_(None))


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
    about_fleet = select(Alert).where(*OPEN, Alert.message == message)
    for standing in work.rows.of(Alert, device.id) if device else work.db.exec(about_fleet).all():
        unheeded = lasting or standing.acknowledged is None
        if standing.code == code and standing.resolved is None and unheeded:
            standing.message = message
            return
    alert = Alert(
        code=code,
        device=device.id if device else None,
        rollout=rollout,
        message=message,
        raised=work.now,
    )
    work.rows.add(alert)
    work.db.flush()
    webhooks.announce(work, "alert.raised", view(work, alert))
    log.warning("%s%s", f"{device.name}: " if device else "", printable(message))


def resolve(work: Work, code: str, device: Device) -> None:
    _resolve(work, code, work.rows.of(Alert, device.id))


def resolve_for_rollout(work: Work, code: str, rollout: int) -> None:
    query = select(Alert).filter_by(resolved=None, code=code, rollout=rollout)
    _resolve(work, code, work.db.exec(query).all())


def _resolve(work: Work, code: str, alerts: Iterable[Alert]) -> None:
    for alert in alerts:
        if alert.code == code and alert.resolved is None:
            alert.resolved = work.now
            webhooks.announce(work, "alert.resolved", view(work, alert))


def listed(*, everything: bool) -> SelectOfScalar[Alert]:
    return select(Alert).where(*() if everything else OPEN).order_by(col(Alert.id).desc())


def acknowledge(work: Work, alert_id: int) -> AlertView:
    if (alert := work.db.get(Alert, alert_id)) is None:
        raise UnknownError(f"There is no alert {alert_id}. See `edgefleet alert list`.")
    alert.acknowledged = alert.acknowledged or work.now
    return view(work, alert)


def view(work: Work, alert: Alert) -> AlertView:
    name = work.db.get_one(Device, alert.device).name if alert.device else None
    return AlertView(**alert.model_dump(exclude={"device"}), device=name)
