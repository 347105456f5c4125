"""Counts devices: what they run, how many are online, and how far rollouts have got."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from sqlmodel import col, func, select

from edgefleet_server.domain.states import IN_FLIGHT, Step
from edgefleet_server.fleet import Work
from edgefleet_server.queries import rollout_views
from edgefleet_server.rollouts import actions
from edgefleet_server.store.tables.devices import Device, DeviceVersion
from edgefleet_server.store.tables.registry import Release
from edgefleet_server.store.tables.rollouts import Member, Rollout

# The parts of a bar, in order. Devices that a rollout passes over are in none.
PARTS = {
    "updated": (Step.UPDATED,),
    "installing": IN_FLIGHT,
    "failed": (Step.FAILED,),
    "rolling back": (Step.ROLLING_BACK,),
    "rolled back": (Step.ROLLED_BACK,),
    "pending": (Step.PENDING,),
    "cancelled": (Step.CANCELLED, Step.SUPERSEDED),
}


@dataclass
class VersionCounts:
    """How many devices run each version and artifact. Each model's newest version is first."""

    versions: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    artifacts: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    states: Counter[str] = field(default_factory=Counter)

    @property
    def targets(self) -> list[str]:
        return sorted({target for _, _, target in self.artifacts})

    def running(self, model: str, version: str) -> int:
        return self.versions[model][version] if model in self.versions else 0


@dataclass(frozen=True)
class Progress:
    rollout: Rollout
    waves: list[Counter[str]]  # Devices by step.
    held: dict[str, str]  # By site, the reason.

    @property
    def steps(self) -> Counter[str]:
        return sum(self.waves, Counter())

    @property
    def state(self) -> str:
        approval = self.rollout.awaits_approval and self.rollout.state == "paused"
        return "needs approval" if approval else actions.state_name(self.rollout)

    def parts(self, wave: int | None = None) -> dict[str, int]:
        steps = self.steps if wave is None else self.waves[wave]
        counts = {name: sum(steps[it.value] for it in within) for name, within in PARTS.items()}
        return {name: count for name, count in counts.items() if count}


def versions_in_use(work: Work) -> VersionCounts:
    counts, keys = (
        VersionCounts(),
        (DeviceVersion.model, DeviceVersion.version, DeviceVersion.target, DeviceVersion.state),
    )
    query = select(*keys, func.count()).group_by(*keys).order_by(*keys)  # type: ignore[call-overload]
    releases = work.db.exec(select(Release.name, Release.version, Release.published))
    published = {(name, version): at for name, version, at in releases}
    rows = sorted(work.db.exec(query), key=lambda it: (it[0], -published.get(it[:2], 0)))
    for model, version, target, state, count in rows:
        counts.states[state] += count
        if version:
            counts.versions[model][version] += count
            counts.artifacts[model, version, target] += count
    return counts


def progress_of(work: Work, rollouts: Sequence[Rollout]) -> list[Progress]:
    found = {
        it.id: Progress(it, [Counter() for _ in range(it.waves)], rollout_views.held(work, it))
        for it in rollouts
    }
    keys = (col(Member.rollout), col(Member.state), col(Member.wave))
    query = select(*keys, func.count()).where(keys[0].in_(found)).group_by(*keys)
    for rollout, step, wave, count in work.db.exec(query):
        found[rollout].waves[wave][step] = count
    return list(found.values())


def enrolled_and_online(work: Work) -> tuple[int, int]:
    query = select(func.count(), func.count().filter(col(Device.online_until) > work.now))
    return work.db.exec(query.where(col(Device.revoked).is_(None))).one()


def returning(work: Work) -> int:
    """Counts the devices that were online when the server went away, and are not back yet."""
    before = (col(Device.revoked).is_(None), col(Device.last_seen) < work.listening_since)
    last_heard = work.db.exec(select(func.max(Device.last_seen)).where(*before)).one() or 0
    lapsed = col(Device.online_until).between(last_heard, work.now)
    return work.db.exec(select(func.count()).select_from(Device).where(*before, lapsed)).one()


def first_certificate_expiry(work: Work) -> float | None:
    query = select(func.min(Device.certificate_expires)).where(col(Device.revoked).is_(None))
    return work.db.exec(query).one()
