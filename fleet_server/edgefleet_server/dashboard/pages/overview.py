"""The first page: whether anything needs the operator, and how the fleet is doing."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fastapi import APIRouter, Response

from edgefleet_ota.telemetry import percentile
from edgefleet_server.alerting import alerts
from edgefleet_server.api.common import Ctx
from edgefleet_server.dashboard import traffic
from edgefleet_server.dashboard.formatting import counted
from edgefleet_server.dashboard.pages.alerts import kind_of
from edgefleet_server.dashboard.rendering import link, render
from edgefleet_server.domain.states import State
from edgefleet_server.domain.stats import merged
from edgefleet_server.fleet import Work
from edgefleet_server.monitoring import series
from edgefleet_server.queries import alert_search, counts, release_search, rollout_search
from edgefleet_server.queries.counts import Progress

router = APIRouter()

MAX_ROLLOUTS = 20
WORRYING_SHARE_OFFLINE = 0.2


class Concern(NamedTuple):
    tone: str
    title: str
    detail: str
    link: str
    since: float | None = None


@router.get("/")
def overview(ctx: Ctx, period: traffic.Period | None = None, model: str = "") -> Response:
    with ctx.fleet.read() as work:
        active = counts.progress_of(work, rollout_search.unfinished(work).first(MAX_ROLLOUTS))
        recent = [] if active else counts.progress_of(work, rollout_search.matching(work).first(2))
        concerns = [*_of_rollouts(active), *_of_alerts(work, active)]
        if not ctx.gateway.connected.is_set():
            detail = "The server cannot hear its devices. They keep serving what they have."
            concerns.insert(0, Concern("bad", "The broker is not connected", detail, "/settings"))
        first = series.first_traffic(work)
        period = period or traffic.period_for(work.now - (first or work.now))
        frame = traffic.frame_of(period, work.now)
        steps = series.fleet_traffic(work, frame, model)
        enrolled, online = counts.enrolled_and_online(work)
        versions = counts.versions_in_use(work)
        returning = counts.returning(work) if work.is_settling else 0
        concerns += _of_devices(versions.states["failed"], enrolled - online - returning, enrolled)
        return render(
            ctx.request,
            "overview",
            work,
            concerns=sorted(concerns, key=lambda it: it.tone != "bad"),
            active=active,
            recent=recent,
            version_counts=versions,
            enrolled=enrolled,
            online=online,
            returning=returning,
            published=release_search.any_is_published(work),
            period=period,
            charts=traffic.usual_charts(frame, steps),
            total=(total := merged(steps)),
            p95=percentile(total.latency, 0.95),
            error_rate=traffic.error_rate(total),
        )


def _of_rollouts(active: Sequence[Progress]) -> Iterator[Concern]:
    for it in active:
        rollout = it.rollout
        subject, page = (
            f"The rollout of {rollout.model}:{rollout.version}",
            f"/rollouts/{rollout.id}",
        )
        if rollout.state == State.HALTED:
            yield Concern("bad", f"{subject} has halted", rollout.reason, page)
        elif it.state == "needs approval":
            yield Concern("warn", f"{subject} waits for approval", rollout.reason, page)


def _of_devices(failed: int, offline: int, enrolled: int) -> Iterator[Concern]:
    if failed:
        detail = "They keep serving what they had. Retry their rollout, or send another release."
        title = f"{counted(failed, 'update')} failed"
        yield Concern("warn", title, detail, "/devices?update=failed")
    if offline > WORRYING_SHARE_OFFLINE * enrolled:
        detail = "One that has only lost the network keeps serving. Each catches up on its return."
        title = f"{offline:,} of {counted(enrolled, 'device')} offline"
        yield Concern("warn", title, detail, "/devices?connection=offline")


def _of_alerts(work: Work, active: Sequence[Progress]) -> Iterator[Concern]:
    """Yields one line for each kind of open alert, about the newest of that kind."""
    shown = {it.rollout.id for it in active if it.rollout.state == State.HALTED}
    for newest, count in alert_search.newest_of_each_kind(work):
        alert = alerts.view(work, newest)
        if count == 1 and alert.rollout in shown:
            continue
        kind, others = kind_of(alert.code), ""
        if count > 1:
            others = f" ({counted(count, 'device' if alert.device else 'alert')})"
        detail = f"{alert.device}: {alert.message}" if alert.device else alert.message
        page = link("/alerts", code=alert.code)
        yield Concern(kind.tone, kind.title + others, detail, page, alert.raised)
