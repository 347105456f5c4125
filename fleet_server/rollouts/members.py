"""One device's part in a rollout: giving it orders, and following what it reports."""

from collections.abc import Sequence

from sqlmodel import select

from fleet_server.devices import assignments
from fleet_server.devices.placement import MAX_CHOICES, choices_for
from fleet_server.fleet import Work
from fleet_server.registry.releases import artifacts_of
from fleet_server.rollouts.states import IN_FLIGHT, UNFINISHED, Step
from fleet_server.store.tables import Artifact, Device, Intent, Member, Release, Rollout
from ota.assignment import Choice, Order
from ota.messages import MAX_MODELS, Installed, ModelStatus
from ota.telemetry import Metrics

NOTHING_EARLIER = "It has no earlier release to go back to, so it keeps serving this one."


def members_of(work: Work, rollout: Rollout) -> list[tuple[Member, Device]]:
    query = select(Member, Device).join(Device).where(Member.rollout == rollout.id)
    return [(member, device) for member, device in work.db.exec(query.order_by(Device.name))]


def serving(device: Device, model: str) -> Installed | None:
    status = device.status.models.get(model) if device.status else None
    return status.serving if status else None


def settle(member: Member, step: Step, reason: str = "") -> None:
    member.state, member.reason = step.value, reason


def order_install(
    work: Work, rollout: Rollout, member: Member, device: Device, artifacts: Sequence[Artifact]
) -> None:
    choices, why_not = choices_for(device, artifacts)
    if not choices:
        settle(member, Step.SKIPPED, f"No artifact suits it. {why_not}")
    elif not assignments.has_room(work, device, rollout.model):
        settle(member, Step.SKIPPED, f"It already has {MAX_MODELS} models, which is the limit.")
    else:
        member.target = choices[0].target
        _note_before(member, serving(device, rollout.model), rollout)
        _give(
            work, rollout, member, device, Order(0, rollout.version, choices, rollout.plan.limits)
        )
        settle(member, Step.WAITING)


def call_off(
    work: Work, rollout: Rollout, member: Member, device: Device, step: Step, reason: str
) -> None:
    """Stop an install that has not finished. The device keeps what it serves."""
    if member.state in IN_FLIGHT:
        _give(work, rollout, member, device, Order(0))
    settle(member, step, reason)


def order_return(work: Work, rollout: Rollout, member: Member, device: Device) -> None:
    """Send a device back to what it had before, unless something later has taken it elsewhere."""
    intent, now = work.db.get(Intent, (device.id, rollout.model)), serving(device, rollout.model)
    has_it = now is not None and now.version == rollout.version
    ours = intent is not None and intent.rollout == rollout.id
    if not ours and not (
        has_it and (not intent or intent.order.version in (None, rollout.version))
    ):
        reached = member.state not in UNFINISHED
        settle(member, Step.SUPERSEDED if reached else Step.CANCELLED, "It is not on this release.")
        return
    before = member.before
    release = before and work.db.get(Release, (rollout.model, before.version))
    if before is None or (release and release.withdrawn):
        _give(work, rollout, member, device, Order(0))
        if has_it:
            settle(member, Step.FAILED, NOTHING_EARLIER)
        else:
            settle(member, Step.CANCELLED, member.reason)
        return
    # The artifact that it had comes first: it still holds that one, so nothing is downloaded.
    others, _ = choices_for(device, artifacts_of(work, rollout.model, before.version))
    choices = tuple(dict.fromkeys((Choice(before.target, before.manifest), *others)))
    order = Order(0, before.version, choices[:MAX_CHOICES], rollback=True)
    _give(work, rollout, member, device, order)
    settle(member, Step.ROLLING_BACK, member.reason if member.state == Step.FAILED else "")


def observe(work: Work, device: Device) -> None:
    """Bring the device's rollouts up to date with its latest status."""
    assert device.status is not None
    for intent in assignments.intents_of(work, device):
        member = work.db.get_one(Member, (intent.rollout, device.id))
        status = device.status.models.get(intent.model)
        if status and intent.order.attempt < status.attempt <= device.issued:
            work.db.delete(intent)  # A later order reached it in a bundle, and stands.
            if member.state in (*UNFINISHED, Step.ROLLING_BACK):
                settle(member, Step.SUPERSEDED, "It installed an offline bundle.")
        elif status and status.attempt == intent.order.attempt:
            member.bytes_now = status.bytes_received
            _follow(work.db.get_one(Rollout, intent.rollout), member, intent.order, status)
        elif device.status.refusal and member.state in (Step.WAITING, Step.ROLLING_BACK):
            member.reason = device.status.refusal.message


def count_samples(work: Work, device: Device, metrics: Metrics) -> None:
    intent = work.db.get(Intent, (device.id, metrics.model))
    if intent and intent.order.version == metrics.version and not intent.order.rollback:
        member = work.db.get_one(Member, (intent.rollout, device.id))
        member.samples = min(member.samples + metrics.requests, 2**53)


def _follow(rollout: Rollout, member: Member, order: Order, status: ModelStatus) -> None:
    version = status.serving.version if status.serving else None
    if member.state in (Step.SUPERSEDED, Step.SKIPPED):
        return
    if order.version is None:  # Called off. It may have switched before it heard.
        if version == rollout.version and rollout.reverting:
            settle(member, Step.FAILED, NOTHING_EARLIER)
        elif version == rollout.version:
            settle(member, Step.UPDATED)
    elif status.failure:
        settle(member, Step.FAILED, status.failure.message)
    elif order.rollback:
        done = version == order.version
        reason = status.delay.message if status.delay else member.reason
        settle(member, Step.ROLLED_BACK if done else Step.ROLLING_BACK, reason)
    elif status.serving and version == order.version:
        member.target = status.serving.target
        settle(member, Step.UPDATED, status.fallback or "")
    elif status.phase in ("fetching", "proving"):
        step = Step.PROVING if status.phase == "proving" else Step.DOWNLOADING
        settle(member, step, status.delay.message if status.delay else "")
    if not order.rollback and not status.failure and member.state in UNFINISHED:
        _note_before(member, status.serving, rollout)


def _note_before(member: Member, installed: Installed | None, rollout: Rollout) -> None:
    if installed and (installed.version != rollout.version or member.before is None):
        member.before = installed


def _give(work: Work, rollout: Rollout, member: Member, device: Device, order: Order) -> None:
    member.bytes_earlier = min(member.bytes_earlier + member.bytes_now, 2**53)
    member.bytes_now = 0
    assignments.give_order(work, device, rollout.model, order, rollout.id)
