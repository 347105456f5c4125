"""The one rule for what a device should run. No I/O.

It is the latest release that has reached the device, or whose turn there has come, and that nobody
has taken back. Operations only record the facts that this reads.
"""

from collections.abc import Iterator
from typing import NamedTuple

from edgefleet_server.domain.states import OPEN, UNFINISHED, State, Step
from edgefleet_server.rollouts.members import has_refused
from edgefleet_server.rollouts.situation import Situation
from edgefleet_server.store.tables.devices import OutsideRelease
from edgefleet_server.store.tables.rollouts import Rollout


class DesiredRelease(NamedTuple):
    """The release that a device should run, and how it gets there."""

    version: str
    rollout: Rollout | None = None  # That brought it, or is to.
    installs: bool = False  # As that rollout's work, under its checks and gates.


def should_run(situation: Situation) -> DesiredRelease | None:
    """Returns the release that a device should run, or None if it should stay as it is."""
    if situation.is_pinned:
        return _while_pinned(situation)
    latest = next(_offers(situation), None)
    if not situation.is_taken_back(situation.serving):
        return latest
    if latest and latest.installs and latest.rollout:
        # It leaves at once for a release that it holds, as an install may take hours.
        if held := next((it for it in _ways_back(situation) if it.version in situation.held), None):
            return held
        if latest.rollout.state != State.COMPLETED:
            return latest
    return way_back(situation) or latest


def way_back(situation: Situation) -> DesiredRelease | None:
    return next(_ways_back(situation), None)


def _offers(situation: Situation, *, urgent: bool = False) -> Iterator[DesiredRelease]:
    """Yields the releases that a device could run, best first.

    An `urgent` device waits for no window, and takes nothing that is unproven.
    """
    reserved = False  # By a later rollout that is still open.
    for rollout in _sources(situation):
        if isinstance(rollout, OutsideRelease):
            yield from _if_usable(situation, rollout.version)
            continue
        member, version = situation.members.get(rollout.id), rollout.version
        follows = rollout.state == State.COMPLETED and situation.is_wanted_by(rollout)
        waits = reserved and gives_way(situation, rollout)
        if situation.has_arrived(rollout) or (urgent and follows):
            yield from _if_usable(situation, version, rollout)
        elif not (urgent or waits) and situation.is_due(rollout):
            yield DesiredRelease(version, rollout, installs=True)
        elif follows and version == situation.serving:
            yield DesiredRelease(version, rollout)
        elif member and member.state in UNFINISHED and rollout.state in OPEN:
            reserved = True


def gives_way(situation: Situation, rollout: Rollout) -> bool:
    """Whether a rollout waits for a later open one.

    A completed one does not, for a latecomer or for a device that has no release at all.
    """
    if rollout.state != State.COMPLETED:
        return True
    member = situation.members.get(rollout.id)
    return bool(situation.serving and member and member.state == Step.SUPERSEDED)


def _sources(situation: Situation) -> Iterator[Rollout | OutsideRelease]:
    """Yields the rollouts that still count, newest first, with outside releases in their places."""
    found = sorted(situation.local_history.found, key=lambda it: -it.after)
    refused = set[str]()
    for rollout in situation.history.rollouts.values():
        while found and rollout.id <= found[0].after:
            yield found.pop(0)
        if rollout.is_pin or rollout.version in refused or situation.is_undone(rollout):
            continue
        member = situation.members.get(rollout.id)
        if member and has_refused(member):
            refused.add(rollout.version)
        elif not (situation.has_left(rollout) or _is_held(situation, rollout)):
            yield rollout
    yield from found


def _is_held(situation: Situation, rollout: Rollout) -> bool:
    """A release that arrived before its site was held stays, unless devices there refused it."""
    hold = situation.hold(rollout)
    return hold is not None and (hold.on_devices or not situation.has_arrived(rollout))


def _ways_back(situation: Situation) -> Iterator[DesiredRelease]:
    yield from _offers(situation, urgent=True)
    members = [situation.members[it] for it in sorted(situation.members, reverse=True)]
    failed = {situation.history.rollouts[it.rollout].version for it in members if has_refused(it)}
    for version in (*(it.before.version for it in members if it.before), *situation.held):
        if version not in failed and version not in situation.local_history.left:
            yield from _if_usable(situation, version)


def _if_usable(
    situation: Situation, version: str, rollout: Rollout | None = None
) -> Iterator[DesiredRelease]:
    if rollout is None and situation.is_taken_back(version):
        return
    if version == situation.serving or (
        not situation.has_refused(version)
        and _can_be_ordered(situation, version, proven=rollout is not None)
    ):
        yield DesiredRelease(version, rollout)


def _can_be_ordered(situation: Situation, version: str, *, proven: bool) -> bool:
    if version not in situation.history.published:  # Such as an agent that was installed by hand.
        had = (it.before.version for it in situation.members.values() if it.before)
        return version in situation.held and version in had
    return (
        version not in situation.history.collected
        and (proven or situation.was_given(version))
        and (version in situation.held or not situation.why_unfit(version, None))
    )


def _while_pinned(situation: Situation) -> DesiredRelease | None:
    """Decides for a pinned device, which only its pin or a withdrawal moves.

    After a withdrawal it goes to nothing newer than it had. If it has lost its records, it gets
    what it last served.
    """
    history, pin = situation.history, situation.pin
    serving = situation.serving or situation.local_history.served
    if pin and not situation.is_undone(pin) and situation.is_due(pin):
        return DesiredRelease(pin.version, pin, installs=True)
    if serving is None:
        return None
    pin_undone = pin and pin.version == serving and pin.reverting
    if not (serving in history.withdrawn or pin_undone):
        is_wanted = not situation.status and _can_be_ordered(situation, serving, proven=False)
        return DesiredRelease(serving) if is_wanted else None
    since = history.published.get(serving, 0)
    had = {*situation.held, *(it.before.version for it in situation.members.values() if it.before)}
    ways = _ways_back(situation)
    return next(
        (it for it in ways if it.version in had or history.published.get(it.version, 0) < since),
        None,
    )
