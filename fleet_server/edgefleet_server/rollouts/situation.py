"""The facts about one model on one device, and what has been taken back from it. No I/O.

A withdrawal takes a release back from everyone, for good. A rollback takes it back from every
device that its rollout selects, however the release got there, until a rollout, pin or bundle that
is made after the rollback brings it again.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from edgefleet_ota.messages import ModelStatus
from edgefleet_server.devices.labels import matches, site_of
from edgefleet_server.domain.site_tests import Hold, hold_on
from edgefleet_server.domain.states import IN_FLIGHT, OPEN, UNFINISHED, State, Step
from edgefleet_server.store.tables.devices import Device, LocalHistory
from edgefleet_server.store.tables.remote import Removal
from edgefleet_server.store.tables.rollouts import Member, Rollout


@dataclass(frozen=True)
class History:
    """What operators have done with one model."""

    model: str
    rollouts: Mapping[int, Rollout]  # Newest first.
    published: Mapping[str, float]
    withdrawn: frozenset[str]
    collected: frozenset[str]
    groups: Mapping[str, Mapping[str, str]]
    removals: Sequence[Removal] = ()

    def since_removal(self, device: str, facts: Mapping[str, str]) -> "History":
        """What counts for one device: its latest removal, if any, and the rollouts after that."""
        own = [it for it in self.removals if it.scope.covers(device, facts, {})]
        if (latest := max(own, key=lambda it: it.id, default=None)) is None:
            return replace(self, removals=())
        return replace(self.after(latest.after), removals=(latest,))

    def after(self, rollout: int) -> "History":
        return replace(self, rollouts={n: it for n, it in self.rollouts.items() if n > rollout})

    @cached_property
    def tick(self) -> int:
        return max(
            (
                max(it.begun_tick, it.rollback_tick, it.retry_tick, it.resume_tick)
                for it in self.rollouts.values()
            ),
            default=0,
        )

    @cached_property
    def rollbacks(self) -> list[Rollout]:
        return [it for it in self.rollouts.values() if it.rollback_tick]


@dataclass
class Situation:
    """One device's facts for one model."""

    history: History
    device: Device
    local_history: LocalHistory
    members: dict[int, Member]  # By rollout.
    online: bool
    is_allowed: bool  # By the model's restriction.
    why_unfit: Callable[[str, Rollout | None], str | None]  # For a version, as a rollout brings it.
    was_given: Callable[[str], bool]  # Its own word that it had a version opens no files to it.
    turn: int | None = None  # The paced rollout that has just let it go ahead.
    status: ModelStatus | None = field(init=False)
    held: tuple[str, ...] = field(init=False)
    serving: str | None = field(init=False)

    def __post_init__(self) -> None:
        status = self.device.status.models.get(self.history.model) if self.device.status else None
        self.status, self.held = status, status.held if status else ()
        # While a worker restarts, nothing serves, but the device still has its release.
        last = self.local_history.served if status else None
        self.serving = status.serving.version if status and status.serving else last

    @property
    def is_pinned(self) -> bool:
        return self.history.model in self.device.pins

    @property
    def pin(self) -> Rollout | None:
        """The rollout of the device's latest pin on a version, while it is pinned."""
        pins = (it for it in self.history.rollouts.values() if it.is_pin and it.id in self.members)
        return next(pins, None) if self.is_pinned else None

    def selects(self, rollout: Rollout, group: Mapping[str, str] | None) -> bool:
        """Whether a rollout selects the device.

        `group` is its group's selector, or None if gone.
        """
        if rollout.is_pin or (rollout.plan.group and group is None):
            return False
        return matches(self.device, rollout.plan.select) and matches(self.device, group or {})

    def rollback_of(self, version: str) -> Rollout | None:
        """Returns the latest rollout whose rollback took this version off the device."""
        found = (
            it
            for it in self.history.rollbacks
            if it.version == version
            and (it.id in self.members or self.selects(it, it.rollback_group))
        )
        return max(found, key=lambda it: it.rollback_tick, default=None)

    def is_void(self, version: str, since_tick: int) -> bool:
        rollback = self.rollback_of(version)
        return version in self.history.withdrawn or (
            rollback is not None and rollback.rollback_tick > since_tick
        )

    def is_undone(self, rollout: Rollout) -> bool:
        return rollout.reverting or self.is_void(rollout.version, rollout.begun_tick)

    def is_taken_back(self, version: str | None) -> bool:
        """Whether a version was withdrawn or rolled back, and has not been brought again."""
        ticks = (it.tick for it in self.local_history.found if it.version == version)
        if version is None or not self.is_void(version, max(ticks, default=0)):
            return False
        return not any(
            it.version == version
            and not self.is_undone(it)
            and (not it.is_pin or it is self.pin)
            and (self.has_arrived(it) or self.is_due(it))
            for it in self.history.rollouts.values()
        )

    def has_left(self, rollout: Rollout) -> bool:
        """Whether the device left the release by itself since the rollout's start or retry."""
        return self.local_history.left.get(rollout.version, 0) >= max(
            rollout.begun_tick, rollout.retry_tick
        )

    def has_refused(self, version: str) -> bool:
        """Whether the device failed to go back to a version, since its last rollback or retry."""
        ours = (self.history.rollouts[it] for it in self.members)
        asked = max((max(it.rollback_tick, it.retry_tick) for it in ours), default=0)
        return self.local_history.refused.get(version, -1) >= asked

    def has_arrived(self, rollout: Rollout) -> bool:
        return rollout.id in self.members and self.members[rollout.id].arrived

    def hold(self, rollout: Rollout) -> Hold | None:
        """Returns the hold that keeps a rollout from the device, if one does."""
        hold = hold_on(rollout.held, site_of(self.device), self.device.name)
        stops = hold and hold.stops(self.serving, rollout.version)
        return hold if stops and not self._needs_any_release else None

    def why_held(self, rollout: Rollout) -> str | None:
        return hold.reason if (hold := self.hold(rollout)) else None

    @property
    def _needs_any_release(self) -> bool:
        """Whether holds would leave it with no model, or on one that was withdrawn."""
        if self.device.status is None:
            return False
        gone, site = self.history.withdrawn, site_of(self.device)
        if any(it and it not in gone for it in (self.serving, *self.held)):
            return False
        return not any(
            it.state == State.COMPLETED
            and not (self.is_undone(it) or hold_on(it.held, site, self.device.name))
            and it.version not in self.history.collected
            and self.selects(it, self.history.groups.get(it.plan.group or ""))
            and not (it.id in self.members and self.members[it.id].state == Step.FAILED)
            and not self.why_unfit(it.version, it)
            for it in self.history.rollouts.values()
        )

    def is_wanted_by(self, rollout: Rollout) -> bool:
        """Whether the rollout has yet to update the device, now or later."""
        member = self.members.get(rollout.id)
        if rollout.state not in (*OPEN, State.COMPLETED) or (member and member.arrived):
            return False
        if rollout.is_pin and rollout is not self.pin:
            return False
        if member and member.state in UNFINISHED:
            return True
        group = self.history.groups.get(rollout.plan.group or "")
        passed_over = member is None or member.state in (Step.SKIPPED, Step.SUPERSEDED)
        return passed_over and rollout.followed and self.selects(rollout, group)

    def is_due(self, rollout: Rollout) -> bool:
        if not (self.is_allowed and self.is_wanted_by(rollout)) or self.why_held(rollout):
            return False
        member = self.members.get(rollout.id)
        step = member.state if member else Step.SKIPPED
        if rollout.state == State.HALTED:
            return False
        if rollout.state == State.PAUSED and not rollout.awaits_approval:
            return step in IN_FLIGHT and step != Step.WAITING  # Its download is not wasted.
        if step in IN_FLIGHT:
            return step != Step.WAITING or self.online or not rollout.plan.is_paced
        wave = member.wave if member and step != Step.SKIPPED else rollout.waves - 1
        return (
            wave <= rollout.wave
            and (not rollout.plan.is_paced or self.turn == rollout.id)
            and not self.why_unfit(rollout.version, rollout)
        )
