"""Pins keep rollouts and bundles away from a device. One with a version is a rollout of its own."""

from collections.abc import Sequence

from edgefleet_server.domain.plan import Plan
from edgefleet_server.domain.states import OPEN, UNFINISHED, State, Step
from edgefleet_server.errors import ConflictError
from edgefleet_server.fleet import Work
from edgefleet_server.registry.releases import check_installable
from edgefleet_server.rollouts import speed, starting
from edgefleet_server.rollouts.history import history_of, situation_of
from edgefleet_server.rollouts.members import set_step
from edgefleet_server.rollouts.reconciler import reconcile
from edgefleet_server.rollouts.survey import survey
from edgefleet_server.store.tables.devices import Device


def pin(work: Work, device: Device, model: str, version: str | None, accept_changes: bool) -> None:
    """Pins a device. With a version, it first goes to that one.

    A pin on an earlier release is a way back, so it is compared no more than a rollback is.
    """
    if not version:
        hold(work, [device], model)
        return
    _end_pin_rollouts(work, device, model, "Another pin has replaced it.")
    device.pins = tuple(it for it in device.pins if it != model)
    wanted, now = check_installable(work, model, version), device.serving(model)
    since = history_of(work, model).published.get(now.version, 0) if now else 0
    plan = Plan(
        select={"name": device.name},
        soak_seconds=0,
        min_samples=0,
        roll_back=False,
        accept_changes=accept_changes or wanted.published < since,
    )
    found = survey(work, model, version, plan, is_gated=False)
    rollout = starting.create(work, found, is_pin=True)
    starting.add_members(work, rollout, found, found.devices)
    rollout.state, rollout.reason, rollout.wave_began = State.RUNNING, "", work.now
    work.remembered.clear()
    device.pins = (*device.pins, model)
    reconcile(work, device, model)


def hold(work: Work, devices: Sequence[Device], model: str) -> None:
    """Pins each device to the release that it serves."""
    for device in devices:
        _end_pin_rollouts(work, device, model, "Another pin has replaced it.")
        device.pins = tuple(dict.fromkeys((*device.pins, model)))
        speed.call_off_move(work, device, model)
        reconcile(work, device, model)


def unpin(work: Work, device: Device, model: str) -> None:
    if model not in device.pins:
        raise ConflictError(f"{device.name} has no pin on {model}.")
    _end_pin_rollouts(work, device, model, "The pin was lifted.")
    device.pins = tuple(it for it in device.pins if it != model)
    reconcile(work, device, model)


def _end_pin_rollouts(work: Work, device: Device, model: str, reason: str) -> None:
    situation = situation_of(work, device, model)
    for member in situation.members.values():
        rollout = situation.history.rollouts[member.rollout]
        if rollout.is_pin and not rollout.reverting:
            if member.state in UNFINISHED and not member.arrived:
                set_step(member, Step.CANCELLED, reason)
            if rollout.state in OPEN:
                rollout.state = State.COMPLETED if member.arrived else State.ABORTED
                rollout.reason = "" if member.arrived else reason
