"""Keeps the facts about releases that came to a device outside any rollout. No I/O."""

from collections.abc import Callable

from msgspec.structs import replace

from edgefleet_ota.messages import ModelStatus
from edgefleet_server.domain.plan import Compared
from edgefleet_server.rollouts.situation import Situation
from edgefleet_server.store.tables.devices import BundleTest, Intent, LocalHistory, OutsideRelease

KEPT = 8  # Of each kind, for one model on one device.


def with_export(situation: Situation, version: str) -> LocalHistory:
    """Returns the local history with a new bundle, whose order has the device's highest number."""
    made = OutsideRelease(version, 0, situation.history.tick, situation.device.issued)
    return replace(
        situation.local_history, exported=(made, *situation.local_history.exported)[:KEPT]
    )


def note_bundle(situation: Situation, status: ModelStatus, overtaken: Intent | None) -> None:
    """Records a bundle's release from when the device takes its order, unless that fails."""
    local_history = situation.local_history
    bundle = next((it for it in local_history.exported if it.attempt == status.attempt), None)
    if bundle and status.agreement and (score := status.agreement.on_site):
        refused = Compared.of(status.agreement, status.failure).by_samples
        others = (it for it in local_history.tested if it.version != bundle.version)
        tested = (BundleTest(bundle.version, bundle.tick, score, refused), *others)
        situation.local_history = replace(local_history, tested=tested[:KEPT])
    if bundle and status.failure:
        forget(situation, lambda it: it.attempt == bundle.attempt)
        if situation.serving != bundle.version:
            _note_left(situation, bundle.version, bundle.tick)
    elif bundle and all(it.attempt != bundle.attempt for it in local_history.found):
        note(situation, bundle.version, overtaken, bundle.tick, bundle.attempt)


def note_lost_order(situation: Situation, status: ModelStatus) -> None:
    """Records a release that the server ordered after the backup from which it was restored."""
    if not (situation.local_history.lost and status.serving):
        return
    known, restored, tick = situation.local_history.lost
    if known < status.attempt < restored and not status.failure:
        situation.local_history = replace(
            situation.local_history, lost=None, served=status.serving.version
        )
        note(situation, status.serving.version, None, tick)


def note(
    situation: Situation, version: str, overtaken: Intent | None, tick: int = 0, attempt: int = 0
) -> None:
    rollouts, earlier = situation.history.rollouts, situation.local_history.found
    members = situation.members.values()
    under = [it.rollout for it in members if it.arrived and not rollouts[it.rollout].is_pin]
    under += [it.after for it in earlier] + [overtaken.rollout or 0 if overtaken else 0]
    found = OutsideRelease(version, max(under), tick, attempt, served=not attempt)
    situation.local_history = replace(situation.local_history, found=(found, *earlier)[:KEPT])


def note_leaving(situation: Situation, version: str) -> None:
    forget(situation, lambda it: it.version == version)
    _note_left(situation, version, situation.history.tick)


def _note_left(situation: Situation, version: str, tick: int) -> None:
    left = situation.local_history.left
    left = with_entry(left, version, max(tick, left.get(version, 0)))
    situation.local_history = replace(situation.local_history, left=left)


def with_entry(ticks: dict[str, int], version: str, tick: int) -> dict[str, int]:
    return dict(sorted((ticks | {version: tick}).items(), key=lambda it: it[1])[-KEPT:])


def forget(situation: Situation, is_gone: Callable[[OutsideRelease], bool]) -> None:
    kept = tuple(it for it in situation.local_history.found if not is_gone(it))
    if kept != situation.local_history.found:
        situation.local_history = replace(situation.local_history, found=kept)


def forget_outdated(situation: Situation, status: ModelStatus, intent: Intent | None) -> None:
    """Forgets a bundle that was cancelled, and a release that was taken back.

    The first has proved nothing. The second would override a retry that brings it again.
    """
    local_history, latest = (
        situation.local_history,
        max(status.attempt, intent.order.attempt if intent else 0),
    )
    if any(not it.served and it.version == local_history.served for it in local_history.found):
        found = (
            replace(it, served=it.served or it.version == local_history.served)
            for it in local_history.found
        )
        situation.local_history = replace(local_history, found=tuple(found))
    forget(situation, lambda it: not it.served and it.attempt < latest)
    forget(situation, lambda it: situation.is_taken_back(it.version))
