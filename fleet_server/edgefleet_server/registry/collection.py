"""Finds the releases that nothing needs any more, and leaves their files to `file_cleanup`."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel
from sqlalchemy import exists, true
from sqlmodel import col, delete, select

from edgefleet_server.batches import purge
from edgefleet_server.domain.states import OPEN, State
from edgefleet_server.fleet import Fleet, Work
from edgefleet_server.store.bulk import AT_ONCE
from edgefleet_server.store.tables.devices import Device, DeviceVersion, Intent
from edgefleet_server.store.tables.registry import Artifact, ModelFile, Permit, Release
from edgefleet_server.store.tables.rollouts import Member, Rollout

Name = tuple[str, str]


class Collected(BaseModel):
    releases: list[str]
    bytes: int


def unused(work: Work, older_than: float) -> set[Name]:
    """Finds the releases that nothing needs.

    It reads every device, so call it outside a write transaction.
    """
    # Each of the two proves the age: by the time that the server has run, or by a steady clock.
    before = max(work.time.ago(older_than), work.time.trusted - older_than)
    query = select(Release.name, Release.version).where(
        col(Release.collected).is_(None), Release.published <= before
    )
    return (
        {(name, version) for name, version in work.db.exec(query)}
        - _offered(work)
        - _on_devices(work)
    )


def describe(work: Work, gone: set[Name]) -> Collected:
    """Sums up what is collected. It needs a snapshot from before the collection."""
    files = work.db.exec(select(ModelFile)).all()
    kept = {it.sha256 for it in files if (it.name, it.version) not in gone}
    sizes = (work.blobs.size(sha256) for sha256 in {it.sha256 for it in files} - kept)
    return Collected(releases=sorted(map(":".join, gone)), bytes=sum(filter(None, sizes)))


def collect(work: Work, found: set[Name]) -> set[Name]:
    """Collects those of the releases that are still unused, and returns them.

    A collected release keeps its name, so that no other can ever be published under it.
    """
    gone = found - _offered(work)
    for model, *versions in work.db.exec(
        select(DeviceVersion.model, DeviceVersion.version, DeviceVersion.wanted).distinct()
    ):
        gone -= {(model, version) for version in versions}
    for name, version in gone:
        release = work.db.get_one(Release, (name, version))
        release.collected = release.collected or work.now
        for table in (ModelFile, Artifact):
            work.db.exec(delete(table).filter_by(name=name, version=version))
    return gone


def forget_permits(fleet: Fleet) -> Iterator[None]:
    """Deletes the permits for collected releases, in one short transaction for each step."""
    return purge(fleet, Permit, ~exists().where(col(Artifact.manifest) == Permit.manifest))


def _offered(work: Work) -> set[Name]:
    """Returns each model's newest release, and those that rollouts or bundles may yet bring."""
    releases = work.db.exec(select(Release).order_by(col(Release.published))).all()
    needed = set({it.name: it.version for it in releases if not it.withdrawn}.items())
    needed |= {(it.name, it.version) for it in releases if it.exported_until > work.time.trusted}
    rollouts = work.db.exec(select(Rollout).order_by(col(Rollout.id))).all()
    needed |= {(it.model, it.version) for it in rollouts if it.state in OPEN}
    # A device that enrols later follows the latest, and after a rollback the one before that.
    sound = {(it.name, it.version) for it in releases if not it.withdrawn}
    followed: dict[tuple[object, ...], list[Name]] = defaultdict(list)
    for it in reversed(rollouts):
        if it.state == State.COMPLETED and not it.is_pin and (it.model, it.version) in sound:
            audience = (it.model, it.plan.group, *sorted(it.plan.select.items()))
            followed[audience].append((it.model, it.version))
    return needed.union(*(list(dict.fromkeys(it))[:2] for it in followed.values()))


def _on_devices(work: Work) -> set[Name]:
    """Returns the releases that devices run, hold, are ordered to run, or may go back to."""

    def stream(*columns: Any, where: Any) -> Iterator[Any]:
        yield from work.db.execute(
            select(*columns).where(where).execution_options(yield_per=AT_ONCE)
        )

    orders = stream(Intent.model, Intent.order, where=true())
    needed = {(model, order.version) for model, order in orders if order.version}
    serving: set[tuple[str, str, str]] = set()
    for device, status in stream(Device.id, Device.status, where=col(Device.revoked).is_(None)):
        for name, model in status.models.items() if status else ():
            current = model.serving.version if model.serving else None
            needed |= {(name, version) for version in (current, *model.held) if version}
            serving.add((device, name, current or ""))
    columns = (Member.device, Member.before, Rollout.model, Rollout.version, Rollout.state)
    for device, before, name, version, state in stream(
        *columns, where=Member.rollout == Rollout.id
    ):
        if before and ((device, name, version) in serving or state in OPEN):
            needed.add((name, before.version))
    return needed
