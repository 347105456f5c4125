"""Reads what devices found when they tried a release on their own labelled samples."""

from dataclasses import replace
from typing import Any

import msgspec
from sqlalchemy import Text, select, type_coerce
from sqlmodel import col

from edgefleet_ota.comparison import FEWEST_SAMPLES, SiteResult
from edgefleet_ota.comparison.scores import NOISE
from edgefleet_ota.comparison.sites import Tally
from edgefleet_server.devices.labels import site_of
from edgefleet_server.domain.site_tests import DeviceTest, Hold, SiteTests, Witness
from edgefleet_server.domain.states import UNFINISHED, Step
from edgefleet_server.fleet import Work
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
    tests = list(_tests(work, _MEMBER.rollout == rollout.id).values())
    return SiteTests(tests, rollout.plan.gates.accuracy or NOISE, rollout.held)


def results(work: Work, model: str, old: str, new: str) -> list[SiteResult]:
    """Sums each device's latest test of one release against another, in any rollout."""
    rollouts = select(col(Rollout.id)).filter_by(model=model, version=new)
    tests = _tests(work, _MEMBER.rollout.in_(rollouts)).values()
    return SiteTests([it for it in tests if it.old == old]).results


def holds_of(work: Work, model: str, version: str) -> dict[str, Hold]:
    """Finds where devices have stopped a release in its latest rollout, for a bundle of it."""
    query = select(col(Rollout.held)).filter_by(model=model, version=version, is_pin=False)
    held = work.db.scalars(query.order_by(col(Rollout.id).desc()).limit(1)).first() or {}
    return {site: it for site, it in held.items() if it.on_devices}


def _tests(work: Work, wanted: Any) -> dict[str, DeviceTest]:
    facts = _MEMBER["device", "target", "state", "excused", "compared"]
    query = select(*_DEVICE["name", "labels"], *facts).join_from(Member, Device)
    query = query.where(wanted, _MEMBER.state != Step.PENDING)  # A retry has it test again.
    query = query.where(type_coerce(_MEMBER.compared, Text).contains('"on_site":{'))
    work.db.flush()
    tests = {}
    for row in work.db.connection().execute(query.order_by(_MEMBER.rollout)):
        old, *sums = msgspec.structs.astuple(row.compared.agreement.on_site)
        if (tally := Tally(*sums)).is_possible:
            vouches = row.state == Step.UPDATED and row.compared.is_vouched
            tests[row.device] = DeviceTest(
                site_of(row), row.target, old, tally, row.compared.by_samples, row.excused, vouches
            )
    return tests
