"""Raises an alert while a model on a device has more requests than it can answer."""

from collections.abc import Collection, Mapping, Sequence

from edgefleet_ota.telemetry import Outcome
from edgefleet_server.alerting.alerts import raise_alert, resolve
from edgefleet_server.domain.stats import LONG_WAIT_SECONDS, Stats, merged
from edgefleet_server.fleet import Work
from edgefleet_server.monitoring import rollups
from edgefleet_server.monitoring.rollups import HOUR, Traffic
from edgefleet_server.store.tables.alerts import Alert
from edgefleet_server.store.tables.devices import Device

CODE = "overloaded"
MIN_REQUESTS = 5
# Of one report, and of the last CALM_SECONDS. They differ, so that the alert does not flap.
OVERLOADED_SHARE, CALM_SHARE = 0.05, 0.01
CALM_SECONDS = 300


def is_overloaded(stats: Stats, share: float = OVERLOADED_SHARE) -> bool:
    count = sum(_symptoms(stats).values())
    return count >= MIN_REQUESTS and count >= share * stats.calls


def watch(work: Work, devices: Collection[Device], reports: Sequence[Traffic]) -> None:
    """Raises and ends the alerts of devices that have just reported. Call it before the rollup."""
    by_id, overloaded = {it.id: it for it in devices}, set()
    for it in reports:
        if it.at > work.now - HOUR and is_overloaded(it.stats):
            overloaded.add((it.device, model := it.about.model))
            message = _describe(model, it.stats)
            raise_alert(work, CODE, message, by_id[it.device], subject=model, lasting=True)
    work.rows.expect(by_id)
    for device in by_id.values():
        for alert in work.rows.of(Alert, device.id):
            may_end = alert.code == CODE and (device.id, alert.subject) not in overloaded
            if may_end and _is_calm(work, device, alert):
                resolve(work, CODE, device, subject=alert.subject)


def _is_calm(work: Work, device: Device, alert: Alert) -> bool:
    if alert.raised > (since := work.now - CALM_SECONDS):
        return False
    rows = rollups.of_devices(work, since, [device.id])
    return not is_overloaded(
        merged(it.stats for it in rows if it.model == alert.subject), CALM_SHARE
    )


def _symptoms(stats: Stats) -> Mapping[str, int]:
    return {
        "found the queue full": stats.by_outcome.get(Outcome.BUSY, 0),
        "gave up waiting": stats.by_outcome.get(Outcome.ABANDONED, 0),
        f"waited over {LONG_WAIT_SECONDS} s for their turn": stats.delayed,
    }


def _describe(model: str, stats: Stats) -> str:
    said = [f"{count:,} {what}" for what, count in _symptoms(stats).items() if count]
    return f"{model} is overloaded. Of {stats.calls:,} requests in one report, {', '.join(said)}."
