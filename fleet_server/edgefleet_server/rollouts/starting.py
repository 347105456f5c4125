"""Starts a rollout. It is paused until all its members are written, which may take batches."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

from msgspec.structs import replace

from edgefleet_ota.comparison import Comparison
from edgefleet_server.domain.states import State, Step
from edgefleet_server.errors import ConflictError
from edgefleet_server.fleet import Fleet, Work
from edgefleet_server.registry.releases import check_installable
from edgefleet_server.rollouts import sweeps
from edgefleet_server.rollouts.history import next_tick
from edgefleet_server.rollouts.survey import Survey, SurveyedDevice
from edgefleet_server.store.bulk import insert_into, slices
from edgefleet_server.store.tables.rollouts import Member, Rollout

MEMBERS_AT_ONCE = 2000
FEW_IDS = 5
_BEING_CREATED = "Its devices are being added. If this lasts, the start was cut short: abort it."


def start(fleet: Fleet, audited: AbstractContextManager[Work], found: Survey) -> Rollout:
    """Creates a rollout in the transaction `audited`, adds its members, and launches it."""
    first, *rest = slices(found.devices, MEMBERS_AT_ONCE)
    with audited as work:
        rollout = create(work, found)
        work.subject = str(rollout.id)
        add_members(work, rollout, found, first)
        if not rest:
            launch(work, rollout)
    for some in rest:
        with fleet.write() as work:
            add_members(work, rollout, found, some)
            if some is rest[-1]:
                launch(work, work.db.get_one(Rollout, rollout.id))
    return rollout


def check_as_previewed(found: Survey, fingerprint: str | None) -> None:
    if fingerprint not in (None, found.fingerprint):
        before, now = (it.partition("-")[0] for it in (fingerprint or "", found.fingerprint))
        change = f"it would reach {now}, not {before}" if before != now else "they are others"
        raise ConflictError(
            f"The devices have changed since the preview: {change}. "
            "Nothing was started. Preview it again."
        )


def create(work: Work, found: Survey, *, is_pin: bool = False) -> Rollout:
    found.require_acceptable()
    check_installable(work, found.model, found.version)
    rollout = Rollout(
        model=found.model,
        version=found.version,
        plan=found.plan,
        comparisons=tuple(map(_with_few_ids, found.comparisons)),
        held=dict(found.held),
        state=State.PAUSED,
        reason=_BEING_CREATED,
        followed=False,
        is_pin=is_pin,
        begun_tick=next_tick(work, found.model),
        waves=max(found.wave_of.values()) + 1,
        created=work.now,
        wave_began=0,
    )
    work.db.add(rollout)
    work.db.flush()
    return rollout


def _with_few_ids(found: Comparison) -> Comparison:
    """Shortens a rollout's copy of a comparison, as every transaction reads it."""
    sites = (replace(it, gained=it.gained[:FEW_IDS], lost=it.lost[:FEW_IDS]) for it in found.sites)
    return replace(found, sites=tuple(sites))


def add_members(
    work: Work, rollout: Rollout, found: Survey, some: Sequence[SurveyedDevice]
) -> None:
    blank = Member(rollout=rollout.id, device="", wave=0)
    usual = {name: getattr(blank, name) for name in Member.model_fields}
    rows = [
        usual
        | {
            "device": it.device,
            "wave": found.wave_of.get(it.device, 0),
            "state": (Step.PENDING if it.target else Step.SKIPPED).value,
            "reason": it.why_not,
            "target": it.target,
        }
        for it in some
    ]
    work.db.execute(insert_into(work.db, Member).on_conflict_do_nothing(), rows)
    work.rows.forget(it.device for it in some)


def launch(work: Work, rollout: Rollout) -> None:
    rollout.followed = True
    if rollout.is_being_created:
        rollout.state, rollout.reason, rollout.wave_began = State.RUNNING, "", work.now
    sweeps.begin(work, rollout.model)


def require_started(rollout: Rollout) -> None:
    if rollout.is_being_created:
        raise ConflictError(f"Rollout {rollout.id} has not started. {_BEING_CREATED}")
