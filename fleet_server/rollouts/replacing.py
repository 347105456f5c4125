"""Which release a new one is held against on each device, and what the device is told of that."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from sqlmodel import col, select

from fleet_server.fleet import Work
from fleet_server.registry import comparisons
from fleet_server.rollouts.plan import Plan
from fleet_server.rollouts.states import UNFINISHED, State, Step
from fleet_server.store.bulk import slices
from fleet_server.store.tables.devices import Device
from fleet_server.store.tables.registry import Release
from fleet_server.store.tables.rollouts import Member, Rollout
from ota.assignment import Comparing
from ota.comparison import FLOOR, ChangesError, Comparison, refusal
from ota.manifest import AGENT

MOST_COMPARED = 8  # The commonest. Devices on any other compare it themselves.
MOST_SHADOWED = 50


class Predecessors:
    """Mostly the release that a device serves. But a mend is not held against what it mends, and
    a device that missed an accepted change is not asked to accept it again.
    """

    def __init__(self, work: Work, model: str, version: str) -> None:
        self._model, self._version = model, version
        self._releases = {
            it.version: it for it in work.db.exec(select(Release).filter_by(name=model))
        }
        self._taken_back: dict[str, tuple[str, str | None]] = {}  # And what it had before.
        self._missed: dict[str, str] = {}
        for rollout in work.db.exec(select(Rollout).filter_by(model=model).order_by("id")).all():
            self._take_in(work, rollout)

    def of(self, device: Device) -> str | None:
        if (now := device.serving(self._model)) is None:
            return None if device.status and device.status.connection != "file" else self._exported
        left, before = self._taken_back.get(device.id, ("", None))
        version, missed = (
            before if left == now.version else now.version,
            self._missed.get(device.id),
        )
        if version and missed and self._published(version) < self._published(missed):
            version = missed
        release = self._releases.get(version or "")
        return None if release and release.withdrawn else version

    def _take_in(self, work: Work, rollout: Rollout) -> None:
        """Oldest first. A device that has since reached any release is judged by what it serves."""
        members = select(Member).filter_by(rollout=rollout.id)
        for some in slices({*self._taken_back, *self._missed}):
            for it in work.db.exec(members.where(col(Member.device).in_(some))):
                if it.state in (Step.UPDATED, Step.ROLLED_BACK):
                    self._taken_back.pop(it.device, None)
                if it.state in (Step.UPDATED, Step.ROLLED_BACK, Step.CANCELLED):
                    self._missed.pop(it.device, None)
        release = self._releases.get(rollout.version)
        if rollout.reverting:
            going = col(Member.state).in_([Step.ROLLING_BACK, Step.SUPERSEDED])
            stranded = (col(Member.state) == Step.FAILED) & col(Member.before).is_(None)
            for it in work.db.exec(members.where(going | stranded)):
                before = it.before.version if it.before else None
                self._taken_back[it.device] = rollout.version, before
        elif rollout.plan.accept_changes and rollout.state != State.ABORTED and release:
            behind = members.where(col(Member.state).in_([*UNFINISHED, Step.SUPERSEDED]))
            for it in () if release.withdrawn else work.db.exec(behind):
                self._missed[it.device] = rollout.version

    def commonest(self, devices: Iterable[Device]) -> list[str]:
        """Those that the server still holds."""
        counts = Counter(filter(None, map(self.of, devices)))
        held = (self._releases.get(it) for it, _ in counts.most_common() if it != self._version)
        return [it.version for it in held if it and not it.collected][:MOST_COMPARED]

    def comparing(
        self, device: Device, plan: Plan, found: Sequence[Comparison], *, goes_first: bool
    ) -> Comparing | None:
        """The device's own part. Only one that goes first judges by its callers' inputs."""
        if plan.accept_changes or self._model == AGENT:
            return None
        exempt = [it.old for it in found if it.mends_labels]
        vouched = tuple(it.old for it in found if it.settled_by_labels)
        if (now := device.serving(self._model)) and self.of(device) != now.version:
            exempt.append(now.version)
        if not goes_first:
            return Comparing(tuple(exempt), vouched)
        return Comparing(tuple(exempt), vouched, FLOOR, min(plan.min_samples, MOST_SHADOWED))

    @property
    def _exported(self) -> str | None:
        """What a device that never reports was most likely given."""
        sent = [it for it in self._releases.values() if it.exported_until and not it.withdrawn]
        earlier = [it for it in sent if it.published < self._published(self._version)]
        return max(earlier, key=lambda it: it.published).version if earlier else None

    def _published(self, version: str) -> float:
        return release.published if (release := self._releases.get(version)) else math.inf


def predecessors(work: Work, model: str, version: str) -> Predecessors:
    if (key := (Predecessors, model, version)) not in work.remembered:
        work.remembered[key] = Predecessors(work, model, version)
    found: Predecessors = work.remembered[key]
    return found


def compare_with_replaced(
    work: Work, model: str, version: str, devices: Iterable[Device]
) -> tuple[Comparison, ...]:
    replaced = [] if model == AGENT else predecessors(work, model, version).commonest(devices)
    return tuple(comparisons.compare(work, model, old, version) for old in replaced)


def require_sound(model: str, found: Sequence[Comparison], plan: Plan) -> None:
    if not plan.accept_changes and (why := refusal(model, found)):
        raise ChangesError(why)
