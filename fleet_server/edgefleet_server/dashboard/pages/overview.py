"""The first page: whether anything needs the operator, and how the fleet is doing."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fastapi import APIRouter, Response
from sqlmodel import col, func, select

from edgefleet_ota.telemetry import percentile
from edgefleet_server.alerting import alerts
from edgefleet_server.api.common import Ctx
from edgefleet_server.dashboard import census, traffic
from edgefleet_server.dashboard.census import Progress
from edgefleet_server.dashboard.figures import counted
from edgefleet_server.dashboard.pages.alerts import kind_of
from edgefleet_server.dashboard.rendering import link, render
from edgefleet_server.domain.states import OPEN, State
from edgefleet_server.domain.stats import merged
from edgefleet_server.fleet import Work
from edgefleet_server.monitoring import series
from edgefleet_server.store.tables.alerts import Alert
from edgefleet_server.store.tables.devices import Device
from edgefleet_server.store.tables.registry import Release
from edgefleet_server.store.tables.rollouts import Rollout
from edgefleet_server.store.tables.telemetry import Total

router = APIRouter()

MOST_ROLLOUTS = 20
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
        going_back = col(Rollout.reverting) & (col(Rollout.state) != State.ROLLED_BACK)
        query = select(Rollout).order_by(col(Rollout.id).desc())
        unfinished = query.where(col(Rollout.state).in_(OPEN) | going_back).limit(MOST_ROLLOUTS)
        active = census.progress_of(work, work.db.exec(unfinished).all())
        recent = [] if active else census.progress_of(work, work.db.exec(query.limit(2)).all())
        concerns = [*_of_rollouts(active), *_of_alerts(work, active)]
        if not ctx.gateway.connected.is_set():
            detail = "The server cannot hear its devices. They keep serving what they have."
            concerns.insert(0, Concern("bad", "The broker is not connected", detail, "/settings"))
        first = work.db.exec(select(func.min(Total.start))).one()
        period = period or traffic.period_for(work.now - (first or work.now))
        frame = traffic.frame_of(period, work.now)
        steps = series.fleet_traffic(work, frame, *([Total.model == model] if model else []))
        devices = select(func.count(), func.count().filter(col(Device.online_until) > work.now))
        enrolled, online = work.db.exec(devices.where(col(Device.revoked).is_(None))).one()
        counts = census.take(work)
        returning = _returning(work) if work.is_settling else 0
        concerns += _of_devices(counts.states["failed"], enrolled - online - returning, enrolled)
        return render(
            ctx.request,
            "overview",
            work,
            concerns=sorted(concerns, key=lambda it: it.tone != "bad"),
            active=active,
            recent=recent,
            census=counts,
            enrolled=enrolled,
            online=online,
            returning=returning,
            published=work.db.exec(select(Release.name).limit(1)).first() is not None,
            period=period,
            charts=traffic.usual_charts(frame, steps),
            total=(total := merged(steps)),
            p95=percentile(total.latency, 0.95),
            error_rate=traffic.error_rate(total),
        )


def _returning(work: Work) -> int:
    """Devices that were online when the server last listened, and have not been heard since."""
    before = (col(Device.revoked).is_(None), col(Device.last_seen) < work.listening_since)
    last_heard = work.db.exec(select(func.max(Device.last_seen)).where(*before)).one() or 0
    lapsed = col(Device.online_until).between(last_heard, work.now)
    return work.db.exec(select(func.count()).select_from(Device).where(*before, lapsed)).one()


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
        detail = "They keep serving what they have, and catch up when they return."
        title = f"{offline:,} of {counted(enrolled, 'device')} offline"
        yield Concern("warn", title, detail, "/devices?connection=offline")


def _of_alerts(work: Work, active: Sequence[Progress]) -> Iterator[Concern]:
    """One line for each kind, with its newest."""
    shown = {it.rollout.id for it in active if it.rollout.state == State.HALTED}
    waiting = alerts.listed(everything=False).order_by(None).subquery()
    query = select(func.count(), func.max(waiting.c.id)).group_by(waiting.c.code)
    for count, newest in work.db.exec(query.order_by(func.max(waiting.c.id).desc())).all():
        alert = alerts.view(work, work.db.get_one(Alert, newest))
        if count == 1 and alert.rollout in shown:
            continue
        kind, others = kind_of(alert.code), ""
        if count > 1:
            others = f" ({counted(count, 'device' if alert.device else 'alert')})"
        detail = f"{alert.device}: {alert.message}" if alert.device else alert.message
        page = link("/alerts", code=alert.code)
        yield Concern(kind.tone, kind.title + others, detail, page, alert.raised)
