"""The fleet as gauges, for Prometheus and OpenTelemetry alike."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from sqlmodel import func, select

from fleet_server.devices import inventory
from fleet_server.fleet import Work
from fleet_server.monitoring import alerts, rollups
from fleet_server.monitoring.stats import merged
from fleet_server.store.tables import Rollout
from ota.telemetry import percentile

RECENT_SECONDS = 300
_ARTIFACT = ("model", "version", "target")
GAUGES: dict[str, tuple[str, tuple[str, ...]]] = {
    "edgefleet_devices": ("Enrolled devices", ("connection",)),
    "edgefleet_serving": ("Devices serving an artifact", _ARTIFACT),
    "edgefleet_rollouts": ("Rollouts", ("state",)),
    "edgefleet_alerts_open": ("Open alerts", ("code",)),
    "edgefleet_recent_requests": ("Requests in about the last five minutes", _ARTIFACT),
    "edgefleet_recent_errors": ("Failed requests in that time", _ARTIFACT),
    "edgefleet_recent_latency_seconds": ("Latency in that time", (*_ARTIFACT, "percentile")),
}

Figure = tuple[str, tuple[str, ...], float]  # A gauge, the values of its labels, and its value.


def figures(work: Work) -> Iterator[Figure]:
    counts: Counter[tuple[str, tuple[str, ...]]] = Counter()
    counts.update({("edgefleet_devices", (word,)): 0 for word in ("online", "offline")})
    for device in inventory.active_devices(work):
        counts[
            "edgefleet_devices", ("online" if inventory.is_online(device, work.now) else "offline",)
        ] += 1
        for name, model in device.status.models.items() if device.status else ():
            if model.serving:
                counts[
                    "edgefleet_serving", (name, model.serving.version, model.serving.target)
                ] += 1
    for state, count in work.db.exec(select(Rollout.state, func.count()).group_by(Rollout.state)):
        counts["edgefleet_rollouts", (state,)] = count
    for alert in work.db.exec(alerts.listed(everything=False)):
        counts["edgefleet_alerts_open", (alert.code,)] += 1
    yield from ((name, labels, count) for (name, labels), count in counts.items())
    yield from _traffic(work)


def _traffic(work: Work) -> Iterator[Figure]:
    parts = defaultdict(list)
    for row in rollups.traffic(work, work.now - RECENT_SECONDS):
        parts[row.model, row.version, row.target].append(row.stats)
    for artifact, stats in zip(parts, map(merged, parts.values()), strict=True):
        yield "edgefleet_recent_requests", artifact, stats.requests
        yield "edgefleet_recent_errors", artifact, stats.errors
        for share in (50, 95, 99):
            if (milliseconds := percentile(stats.latency, share / 100)) is not None:
                yield (
                    "edgefleet_recent_latency_seconds",
                    (*artifact, str(share)),
                    milliseconds / 1000,
                )
