"""Deletes the files of releases that nothing needs any more."""

from pydantic import BaseModel
from sqlmodel import col, delete, select

from fleet_server.devices.inventory import active_devices
from fleet_server.fleet import Fleet, Work
from fleet_server.rollouts.states import OPEN, State
from fleet_server.store.tables.devices import Intent
from fleet_server.store.tables.registry import Artifact, Delta, ModelFile, Release
from fleet_server.store.tables.rollouts import Member, Rollout

UPLOAD_SECONDS = 86_400  # A file this new may belong to a release that is about to be published.

Name = tuple[str, str]


class Collected(BaseModel):
    releases: list[str]
    bytes: int


def collect(work: Work, older_than: float, *, dry_run: bool) -> Collected:
    """A collected release keeps its name, so that no other can ever be published under it."""
    needed = _needed(work)
    query = select(Release).where(
        col(Release.collected).is_(None), Release.published <= work.now - older_than
    )
    unused = [it for it in work.db.exec(query) if (it.name, it.version) not in needed]
    gone = {(it.name, it.version) for it in unused}
    files = work.db.exec(select(ModelFile)).all()
    freed = {it.sha256 for it in files} - {
        it.sha256 for it in files if (it.name, it.version) not in gone
    }
    size = sum(work.blobs.size(sha256) or 0 for sha256 in freed)
    for release in () if dry_run else unused:
        release.collected = work.now
        for table in (ModelFile, Artifact):
            work.db.exec(
                delete(table).where(
                    col(table.name) == release.name, col(table.version) == release.version
                )
            )
    return Collected(releases=sorted(map(":".join, gone)), bytes=size)


def sweep_files(fleet: Fleet, now: float) -> None:
    """In a transaction of its own, so that only a committed collection can cost a file."""
    stored = fleet.blobs.listing()  # Before it, because a bucket may be slow to answer.
    with fleet.write() as work:
        kept = set(work.db.exec(select(ModelFile.sha256)))
        for delta in work.db.exec(select(Delta)).all():
            if not {delta.result, delta.base or delta.result} <= kept:
                work.db.delete(delta)
        kept |= set(work.db.exec(select(Delta.sha256)))
        for sha256, written in stored.items():
            if sha256 not in kept and written < now - UPLOAD_SECONDS:
                work.blobs.drop(sha256)
    fleet.blobs.trim_cache(stored)


def _needed(work: Work) -> set[Name]:
    """What devices run, hold or may be sent back to, and what rollouts or bundles may yet bring."""
    releases = work.db.exec(select(Release).order_by(col(Release.published))).all()
    needed = set({it.name: it.version for it in releases if not it.withdrawn}.items())
    needed |= {(it.name, it.version) for it in releases if it.exported_until > work.now}
    needed |= {
        (it.model, it.order.version) for it in work.db.exec(select(Intent)) if it.order.version
    }
    rollouts = work.db.exec(select(Rollout).order_by(col(Rollout.id))).all()
    needed |= {(it.model, it.version) for it in rollouts if it.state in OPEN}
    latest = {
        (it.model, str(it.plan.select), it.plan.group): it
        for it in rollouts
        if it.state == State.COMPLETED
    }
    needed |= {
        (it.model, it.version) for it in latest.values()
    }  # Devices that enrol later follow these.
    serving: set[tuple[str, str, str]] = set()
    for device in active_devices(work):
        for name, model in device.status.models.items() if device.status else ():
            current = model.serving.version if model.serving else None
            needed |= {(name, version) for version in (current, *model.held) if version}
            serving.add((device.id, name, current or ""))
    for member, rollout in work.db.exec(select(Member, Rollout).join(Rollout)):
        if member.before and (
            (member.device, rollout.model, rollout.version) in serving or rollout.state in OPEN
        ):
            needed.add((rollout.model, member.before.version))
    return needed
