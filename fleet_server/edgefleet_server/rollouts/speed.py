"""Has the first devices of each kind of hardware time a release, and gives the winner to the rest.

While a rollout is open, the winner goes only to devices that it has yet to update. They form a
cohort of their own, which the gates judge like any other. The others move once it has completed,
in the steps of `moves`.
"""

from edgefleet_ota.assignment import Choice, Order, TimingRequest
from edgefleet_ota.manifest import AGENT
from edgefleet_ota.messages import Installed
from edgefleet_server.devices import assignments, timings
from edgefleet_server.devices.placement import MAX_CHOICES, Placement
from edgefleet_server.domain import fastest
from edgefleet_server.domain.fastest import Option
from edgefleet_server.domain.states import OPEN, State, Step
from edgefleet_server.fleet import Work
from edgefleet_server.rollouts import moves, windows
from edgefleet_server.rollouts.history import place
from edgefleet_server.rollouts.rule import DesiredRelease
from edgefleet_server.rollouts.situation import Situation
from edgefleet_server.store.tables.devices import Device, DeviceTiming, Intent
from edgefleet_server.store.tables.rollouts import Rollout


def follow(work: Work, situation: Situation, desired: DesiredRelease | None) -> None:
    """Call it after the device has been given its order."""
    device, model = situation.device, situation.history.model
    if model == AGENT:
        return
    _regroup(work, situation)
    intent = assignments.intent_of(work, device, model)
    rollout = desired.rollout if desired else None
    if intent and rollout:
        _note_refusal(work, situation, intent.order, rollout)
    serving = _settled_on(situation, intent, rollout) if intent and rollout else None
    if not (intent and rollout and serving):
        if intent and intent.timing and _must_not_time(situation, intent.timing):
            intent.timing = None
            assignments.advance(work, device)
        return
    placement = place(work, device, model, serving.version, rollout)
    if serving.manifest not in {it.manifest for it in placement.suited}:
        return
    rows = timings.of_kind(work, model, timings.kind_of(device.hello), serving.version)
    own = next((it for it in rows if it.device == device.id), None)
    if own and own.found:
        intent.timing = None
    # A pin, a later order or a restore may have dropped a request that it had not answered.
    elif not (own and intent.timing) and _may_be_asked(work, situation, rollout):
        _ask_if_needed(work, device, intent, placement, rows)
    # A window or a cap on downloads would not hold a move, so those wait for the next release.
    if rollout.state == State.COMPLETED and not rollout.plan.is_paced:
        _move_if_faster(work, device, intent, placement, rows)


def call_off_move(work: Work, device: Device, model: str) -> None:
    """Keeps a device on the artifact that it serves, if it has yet to take a better one."""
    intent = assignments.intent_of(work, device, model)
    status = device.status.models.get(model) if device.status else None
    if intent and status and (now := status.serving) and not status.fallback:
        choices = tuple(sorted(intent.order.choices, key=lambda it: it.manifest != now.manifest))
        if choices != intent.order.choices:
            assignments.change_choices(work, device, intent, choices)


def _note_refusal(work: Work, situation: Situation, order: Order, rollout: Rollout) -> None:
    """Records that a device was given a timing's winner, and serves another artifact."""
    device, status = situation.device, situation.status
    if not (status and status.fallback and (now := status.serving) and order.choices):
        return
    winner = order.choices[0].target
    is_over = status.attempt == order.attempt and status.phase in ("steady", "trial")
    if not (is_over and now.version == order.version == rollout.version) or now.target == winner:
        return
    suited = place(work, device, rollout.model, now.version, rollout).suited
    if order.rollback or not suited or winner == suited[0].target:
        return
    rows = timings.of_kind(work, rollout.model, timings.kind_of(device.hello), now.version)
    if winner not in timings.barred_in(rows):
        row = _row_of(work, device, rollout.model, now.version, rows)
        row.refused = row.refused | {winner: status.fallback}


def _row_of(
    work: Work, device: Device, model: str, version: str, rows: list[DeviceTiming]
) -> DeviceTiming:
    """A device's row among those of its kind, which is added if it has none."""
    if found := next((it for it in rows if it.device == device.id), None):
        return found
    row = DeviceTiming(
        model=model,
        kind=timings.kind_of(device.hello),
        version=version,
        device=device.id,
        hardware=timings.in_words(device.hello),
        number=0,
        asked=work.now,
        is_open=False,
    )
    work.db.add(row)
    rows.append(row)
    return row


def _regroup(work: Work, situation: Situation) -> None:
    """Puts a device that waits for a rollout in the cohort of the artifact that it will get."""
    for member in situation.members.values():
        rollout = situation.history.rollouts[member.rollout]
        waits = member.state == Step.PENDING and member.target and rollout.state in OPEN
        if waits and timings.by_kind(work, rollout.model, rollout.version):
            choices = place(work, situation.device, rollout.model, rollout.version, rollout).choices
            member.target = choices[0].target if choices else member.target


def _settled_on(situation: Situation, intent: Intent, rollout: Rollout) -> Installed | None:
    """What the device serves, if that is its order's first choice and nothing is amiss."""
    status, order = situation.status, intent.order
    if not (status and (serving := status.serving)) or situation.is_pinned or order.rollback:
        return None
    if status.attempt != order.attempt or status.failure or status.fallback:
        return None
    if not order.choices or serving.manifest != order.choices[0].manifest:
        return None
    # A stand-in is there to run its target's artifact, however slowly.
    is_real = status.execution is not None and not status.execution.stand_in
    is_moving = rollout.state in (State.RUNNING, State.PAUSED, State.COMPLETED)
    if not (is_real and is_moving and situation.is_allowed and serving.version == rollout.version):
        return None
    hello = situation.device.hello
    return serving if hello.resources and not hello.capabilities.stand_in else None


def _must_not_time(situation: Situation, asked: TimingRequest) -> bool:
    return situation.is_pinned or not situation.is_allowed or situation.is_taken_back(asked.version)


def _may_be_asked(work: Work, situation: Situation, rollout: Rollout) -> bool:
    device, plan = situation.device, rollout.plan
    if not situation.online:
        return False
    zone = device.labels.get(windows.TIMEZONE_LABEL, plan.timezone)
    return not (plan.windows and windows.why_closed(plan.windows, zone, work.now))


def _ask_if_needed(
    work: Work, device: Device, intent: Intent, placement: Placement, rows: list[DeviceTiming]
) -> None:
    hello, order, suited = device.hello, intent.order, placement.suited
    sizes, reports = {it.target: it.size for it in suited}, timings.reports_in(rows)
    has_threads = not timings.fixed_threads(hello) and hello.capabilities.hardware.cores > 1
    if len(suited) == 1 and not (has_threads and suited[0].profile.processor == "cpu"):
        return
    settled = fastest.is_settled(Option(suited[0].target), list(sizes), reports)
    others = [it for it in rows if it.number and it.device != device.id]
    awaited = sum(it.found is None and it.is_open for it in others)
    if not fastest.wants_another(settled, len(reports), awaited, len(others)):
        return
    free = device.vitals.disk_free_bytes if device.vitals else None
    if not fastest.can_time(sizes, hello.resources, free):
        return
    assert order.version
    assignments.advance(work, device)
    choices = tuple(Choice(it.target, it.manifest) for it in suited)
    intent.timing = TimingRequest(device.sequence, order.version, choices)
    assignments.record_permits(work, device.id, intent.model, Order(0, order.version, choices))
    row = _row_of(work, device, intent.model, order.version, rows)
    row.number, row.asked, row.is_open = device.sequence, work.now, True


def _move_if_faster(
    work: Work, device: Device, intent: Intent, placement: Placement, rows: list[DeviceTiming]
) -> None:
    model, version = intent.model, intent.order.version or ""
    now, best, reports = intent.order.choices[0], placement.choices[0], timings.reports_in(rows)
    resources = device.hello.resources
    if best == now or (best.target != now.target and resources and resources.metered):
        return
    is_own = len(reports) == 1 and any(
        it.device == device.id and it.found in reports for it in rows
    )
    to, left = (Option(it.target, it.threads) for it in (best, now))
    if not fastest.may_move(reports, to, left, is_own=is_own):
        return
    # Other threads need no download, and give the same answers.
    if best.manifest == now.manifest or moves.take_turn(
        work, device, model, version, best.manifest
    ):
        # What it serves stays on offer, to go back to.
        stays = [now] if now.manifest != best.manifest else []
        others = [it for it in placement.choices[1:] if it.manifest != now.manifest]
        assignments.change_choices(work, device, intent, (best, *stays, *others)[:MAX_CHOICES])
