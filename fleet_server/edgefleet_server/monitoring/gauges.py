"""The fleet as gauges, for Prometheus and OpenTelemetry alike."""

from collections.abc import Iterator, Sequence
from typing import Any

from sqlmodel import col, func, select

from edgefleet_ota.telemetry import Outcome, percentile
from edgefleet_server.alerting import alerts
from edgefleet_server.domain.stats import merged_by
from edgefleet_server.fleet import Work
from edgefleet_server.monitoring import rollups
from edgefleet_server.store.tables.alerts import Alert
from edgefleet_server.store.tables.devices import Device, DeviceVersion
from edgefleet_server.store.tables.rollouts import Rollout
from edgefleet_server.store.tables.telemetry import Total
from edgefleet_server.trust import repository

RECENT_SECONDS = 300
_ARTIFACT = ("model", "version", "target")
GAUGES: dict[str, tuple[str, tuple[str, ...]]] = {
    "edgefleet_devices": ("Enrolled devices", ("connection",)),
    "edgefleet_serving": ("Devices serving an artifact", _ARTIFACT),
    "edgefleet_rollouts": ("Rollouts", ("state",)),
    "edgefleet_alerts_open": ("Open alerts", ("code",)),
    "edgefleet_metadata_expiry_timestamp_seconds": ("When signed metadata expires", ("role",)),
    "edgefleet_recent_requests": ("Requests in about the last five minutes", _ARTIFACT),
    "edgefleet_recent_errors": ("Sound requests that got no answer in that time", _ARTIFACT),
    "edgefleet_recent_outcomes": ("Requests by what their callers got", (*_ARTIFACT, "outcome")),
    "edgefleet_recent_model_failures": ("Failed runs, covered or not", _ARTIFACT),
    "edgefleet_recent_latency_seconds": ("From arrival to answer", (*_ARTIFACT, "percentile")),
}

Figure = tuple[str, tuple[str, ...], float]  # A gauge, the values of its labels, and its value.


def figures(work: Work) -> Iterator[Figure]:
    active, online = col(Device.revoked).is_(None), col(Device.online_until) > work.now
    for word, connection in (("online", online), ("offline", ~online)):
        count = work.db.exec(select(func.count()).where(active, connection)).one()
        yield "edgefleet_devices", (word,), count
    artifact = (DeviceVersion.model, DeviceVersion.version, DeviceVersion.target)
    yield from _counts(work, "edgefleet_serving", artifact, col(DeviceVersion.version).is_not(None))
    yield from _counts(work, "edgefleet_rollouts", (Rollout.state,))
    yield from _counts(work, "edgefleet_alerts_open", (Alert.code,), *alerts.OPEN)
    for role in ("root", "targets", "snapshot", "timestamp"):
        expires = repository.newest(work, role).expires.timestamp()
        yield "edgefleet_metadata_expiry_timestamp_seconds", (role,), expires
    yield from _traffic(work)


def _counts(work: Work, gauge: str, keys: Sequence[Any], *conditions: Any) -> Iterator[Figure]:
    query = select(func.count()).add_columns(*keys).where(*conditions).group_by(*keys)
    for count, *labels in work.db.connection().execute(query):
        yield gauge, tuple(labels), count


def _traffic(work: Work) -> Iterator[Figure]:
    rows = work.db.exec(select(Total).where(rollups.ends_after(Total, work.now - RECENT_SECONDS)))
    for artifact, stats in merged_by(
        ((row.model, row.version, row.target), row.stats) for row in rows
    ).items():
        yield "edgefleet_recent_requests", artifact, stats.calls
        yield "edgefleet_recent_errors", artifact, stats.unanswered
        yield "edgefleet_recent_model_failures", artifact, stats.errors
        for it in Outcome:
            yield "edgefleet_recent_outcomes", (*artifact, it.value), stats.by_outcome.get(it, 0)
        for share in (50, 95, 99):
            if (milliseconds := percentile(stats.latency, share / 100)) is not None:
                yield (
                    "edgefleet_recent_latency_seconds",
                    (*artifact, str(share)),
                    milliseconds / 1000,
                )
