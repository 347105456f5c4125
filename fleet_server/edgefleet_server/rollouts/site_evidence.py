"""Reads what devices found when they tried a release on their own labelled samples."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import msgspec
from sqlalchemy import Text, select, type_coerce
from sqlmodel import col

from edgefleet_ota.comparison import FEWEST_SAMPLES, Comparison, SiteResult
from edgefleet_ota.comparison.scores import NOISE
from edgefleet_ota.comparison.sites import Tally
from edgefleet_ota.messages import SiteScore
from edgefleet_server.devices.labels import Labelled, site_of
from edgefleet_server.domain.site_tests import DeviceTest, Hold, SiteTests, Witness, holds_from
from edgefleet_server.domain.states import OPEN, UNFINISHED, State, Step
from edgefleet_server.fleet import Work
from edgefleet_server.rollouts import sweeps
from edgefleet_server.rollouts.members import at
from edgefleet_server.store.bulk import table_of
from edgefleet_server.store.tables.devices import Device
from edgefleet_server.store.tables.rollouts import Member, Rollout

LOOKED_AT = 1000  # Devices, for a witness.

_MEMBER, _DEVICE = table_of(Member).c, table_of(Device).c


def observe(work: Work, rollout: Rollout) -> SiteTests:
    """Reads the tests for the judge, and who else could speak if a site is worse."""
    found = tests_of(work, rollout)
    if not found.worse:
        return found
    ours = select(*_DEVICE["name", "labels"], _MEMBER.wave).join_from(Member, Device)
    ours = ours.where(_MEMBER.rollout == rollout.id, _DEVICE.revoked.is_(None))
    run, stopped = work.db.connection().execute, found.worse | rollout.held.keys()
    others = run(ours.where(at(Step.UPDATED, *UNFINISHED))).all()
    untried = ours.add_columns(_DEVICE.status).where(
        at(*UNFINISHED),
        _DEVICE.online_until > work.now,
        type_coerce(_DEVICE.status, Text).contains('"labelled"'),
    )
    tried = found.tallies.keys()
    witnesses = [
        Witness(row.name, row.wave)
        for row in run(untried.order_by(_MEMBER.wave, _DEVICE.name).limit(LOOKED_AT))
        if (kept := row.status.capture.get(rollout.model)) and kept.labelled >= FEWEST_SAMPLES
        if (site := site_of(row)) not in stopped and site not in tried
    ]
    has_others = any(site_of(row) not in stopped for row in others)
    return replace(found, witnesses=witnesses, has_others=has_others)


def tests_of(work: Work, rollout: Rollout) -> SiteTests:
    tests = [test for _, _, test in _tests(work, _MEMBER.rollout == rollout.id)]
    return SiteTests(tests, rollout.plan.gates.accuracy or NOISE, rollout.held)


def results(work: Work, model: str, old: str, new: str) -> list[SiteResult]:
    """Sums each device's latest test of one release against another, in any rollout or bundle."""
    return SiteTests([it for it in _latest_tests(work, model, new) if it.old == old]).results


def holds_of(work: Work, model: str, version: str, *, anew: bool) -> dict[str, Hold]:
    """Finds where devices have already stopped a release.

    With `anew`, a rollout that halted holds nothing: its sites must be able to halt this one.
    """
    ended_well = col(Rollout.state) != State.HALTED, col(Rollout.reverting).is_(False)
    found = SiteTests(_latest_tests(work, model, version, *(ended_well if anew else ())))
    return {site: Hold(it.reason, True, (version,)) for site, it in found.new_holds.items()}


def hold_where_worse(work: Work, model: str, found: Comparison) -> None:
    """Applies a comparison by site to the rollouts that began before it was made."""
    for rollout in work.db.scalars(select(Rollout).filter_by(model=model, version=found.new)).all():
        if rollout.plan.accept_changes or rollout.state not in (*OPEN, State.COMPLETED):
            continue
        holds = holds_from([found if it.old == found.old else it for it in rollout.comparisons])
        if holds.keys() - rollout.held.keys():
            rollout.held = holds | rollout.held
            sweeps.begin(work, model, urgent=True)


def _latest_tests(work: Work, model: str, version: str, *conditions: Any) -> list[DeviceTest]:
    ours = select(*table_of(Rollout).c["id", "begun_tick", "retry_tick"])
    ours = ours.filter_by(model=model, version=version).where(*conditions)
    ticks = {number: max(both) for number, *both in work.db.connection().execute(ours)}
    found = {
        device: (ticks[rollout], test)
        for device, rollout, test in _tests(work, _MEMBER.rollout.in_(ticks))
    }
    bundled = select(*_DEVICE["id", "name", "labels", "courses"])
    bundled = bundled.where(type_coerce(_DEVICE.courses, Text).contains('"tested":['))
    for row in work.db.connection().execute(bundled):
        for it in row.courses[model].tested if model in row.courses else ():
            is_latest = it.version == version and it.tick >= found.get(row.id, (0,))[0]
            if is_latest and (test := _test(row, "", it.score, refused=it.refused)):
                found[row.id] = it.tick, test
    return [test for _, test in found.values()]


def _tests(work: Work, wanted: Any) -> Iterator[tuple[str, int, DeviceTest]]:
    """Yields each test with its device and its rollout, oldest first."""
    facts = _MEMBER["device", "rollout", "target", "state", "excused", "compared"]
    query = select(*_DEVICE["name", "labels"], *facts).join_from(Member, Device)
    query = query.where(wanted, _MEMBER.state != Step.PENDING)  # A retry has it test again.
    query = query.where(type_coerce(_MEMBER.compared, Text).contains('"on_site":{'))
    work.db.flush()
    for row in work.db.connection().execute(query.order_by(_MEMBER.rollout)):
        seen, vouches = row.compared, row.state == Step.UPDATED and row.compared.is_vouched
        if test := _test(row, row.target, seen.agreement.on_site, refused=seen.by_samples):
            yield row.device, row.rollout, test._replace(excused=row.excused, vouches=vouches)


def _test(device: Labelled, target: str, score: SiteScore, *, refused: bool) -> DeviceTest | None:
    old, *sums = msgspec.structs.astuple(score)
    tally = Tally(*sums)
    return DeviceTest(site_of(device), target, old, tally, refused) if tally.is_possible else None
