"""Keeps each member's traffic, before and after, as it arrives, and shows it to the judge."""

from sqlmodel import col, select

from fleet_server.devices.inventory import is_online
from fleet_server.fleet import Work
from fleet_server.monitoring.rollups import HOUR, MINUTE
from fleet_server.monitoring.stats import Stats, merged
from fleet_server.rollouts.gates.cohort import Observed
from fleet_server.rollouts.states import OPEN
from fleet_server.store.history import Rollup
from fleet_server.store.tables import Device, Member, Rollout
from ota.telemetry import Feedback, Metrics

PAST_SECONDS = 86_400
SILENT_SECONDS = 300


def past(work: Work, model: str, device: Device) -> Stats:
    """What it has lately done on the release that it serves."""
    if (now := device.serving(model)) is None:
        return Stats()
    query = select(col(Rollup.stats)).where(
        Rollup.device == device.id,
        col(Rollup.span).in_((MINUTE, HOUR)),  # With this, the primary key finds them.
        Rollup.start > work.now - PAST_SECONDS - HOUR,
        Rollup.model == model,
        Rollup.version == now.version,
    )
    return merged(work.db.exec(query))


def add(work: Work, device: Device, about: Metrics | Feedback, stats: Stats) -> None:
    query = select(Member, Rollout).join(Rollout).where(Member.device == device.id)
    for member, rollout in work.db.exec(
        query.where(Rollout.model == about.model, col(Rollout.state).in_(OPEN))
    ):
        if about.version == rollout.version:
            member.new = merged([member.new, stats])
        else:
            member.old = merged([member.old, stats])


def observe(work: Work, rollout: Rollout, member: Member, device: Device) -> Observed:
    online, last_seen = is_online(device, work.now), device.last_seen or 0
    spoke = last_seen >= rollout.wave_began
    # After a restart the server has heard from nobody, which is not the devices' silence.
    away = work.now - max(last_seen, work.listening_since)
    status = device.status.models.get(rollout.model) if device.status else None
    return Observed(
        name=device.name,
        target=member.target or "",
        wave=member.wave,
        step=member.state,
        online=online,
        reason=member.reason,
        silent=spoke and not online and away > SILENT_SECONDS,
        spoke=spoke,
        excused=member.excused,
        agreement=status.agreement if status and status.wanted == rollout.version else None,
        past=member.past,
        old=member.old,
        new=member.new,
    )
