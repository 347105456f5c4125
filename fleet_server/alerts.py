"""What needs an operator. An alert stays open until someone acknowledges it."""

import logging

from pydantic import BaseModel
from sqlmodel import col, select

from fleet_server.errors import UnknownError
from fleet_server.fleet import Work
from fleet_server.store.tables import Alert, Device
from ota.units import printable

log = logging.getLogger(__name__)

MAX_LISTED = 1000


class AlertView(BaseModel):
    id: int
    code: str
    device: str | None
    message: str
    raised: float
    acknowledged: float | None


def raise_alert(work: Work, code: str, message: str, device: Device | None = None) -> None:
    """Unless it is open already. A device has at most one open alert of each code."""
    query = select(Alert).where(Alert.code == code, col(Alert.acknowledged).is_(None))
    same = Alert.device == device.id if device else Alert.message == message
    if standing := work.db.exec(query.where(same)).first():
        standing.message = message
        return
    work.db.add(
        Alert(code=code, device=device.id if device else None, message=message, raised=work.now)
    )
    log.warning("%s%s", f"{device.name}: " if device else "", printable(message))


def list_alerts(work: Work, *, acknowledged: bool) -> list[AlertView]:
    query = select(Alert).order_by(col(Alert.id).desc()).limit(MAX_LISTED)
    if not acknowledged:
        query = query.where(col(Alert.acknowledged).is_(None))
    return [_view(work, alert) for alert in work.db.exec(query)]


def acknowledge(work: Work, alert_id: int) -> AlertView:
    if (alert := work.db.get(Alert, alert_id)) is None:
        raise UnknownError(f"There is no alert {alert_id}. See `edgefleet alert list`.")
    alert.acknowledged = alert.acknowledged or work.now
    return _view(work, alert)


def _view(work: Work, alert: Alert) -> AlertView:
    name = work.db.get_one(Device, alert.device).name if alert.device else None
    return AlertView(**alert.model_dump(exclude={"device"}), device=name)
